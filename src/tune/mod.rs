//! Which configurations of one kernel to try, whether their results are right, and the cache of what won.
//!
//! Nothing here runs or times a kernel: [`plan::tune`](crate::plan::tune) does.

mod cache;
mod judge;
pub(crate) mod migrate;
mod search;
mod slab;

use serde::{Deserialize, Serialize};

pub(crate) use cache::{Cache, FORMAT, Kind, Loaded, digest};
pub(crate) use judge::{Judge, Verdict};
pub(crate) use search::Search;
pub use search::Trial;

use crate::backend::{Bounds, Config, Device, Prepared};
use crate::error::Result;
use crate::op::Problem;

/// What the search for one kernel found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Findings {
    pub winner: Config,
    /// The fastest first, and the failures last.
    pub trials: Vec<Trial>,
}

/// So many of a ranking's leaders are compiled, at most, to find one that does not spill.
const SPILL_ATTEMPTS: usize = 4;

impl Cache {
    /// The fastest configuration that a search found, unless its template has changed since.
    fn winner(&self, kind: Kind, signature: &str) -> Option<Config> {
        let Loaded { result: Findings { winner, .. }, changes } = self.load(kind, signature)?;
        changes.spare(&winner).then_some(winner)
    }

    /// The trials of earlier searches, without those of templates that have changed since.
    pub(crate) fn trials(&self, kind: Kind, signature: &str) -> Option<Vec<Trial>> {
        let Loaded { result: Findings { mut trials, .. }, changes } = self.load(kind, signature)?;
        trials.retain(|trial| changes.spare(&trial.config));
        Some(trials)
    }

    /// What to pick [from](first_unspilled): `preferred` or a cached winner if the device still lists it, and otherwise
    /// the ranking's leaders.
    pub(crate) fn shortlist(
        &self,
        signature: &str,
        preferred: Option<&Config>,
        ranked: &[Config],
    ) -> Vec<Config> {
        let winners = [Kind::Problem, Kind::Step].into_iter().filter_map(|kind| self.winner(kind, signature));
        let mut known = preferred.cloned().into_iter().chain(winners);
        let tuned = known.find(|config| ranked.contains(config));
        tuned.map_or_else(|| ranked.iter().take(SPILL_ATTEMPTS).cloned().collect(), |config| vec![config])
    }
}

/// The first of the leading configurations that does not spill, which only the compiler knows, or else the very first.
pub(crate) fn first_unspilled(
    ranked: &[Config],
    prepare: impl Fn(&Config) -> Result<Prepared>,
) -> Result<Prepared> {
    let first = prepare(&ranked[0])?;
    if !first.spills() {
        return Ok(first);
    }
    let mut others = ranked.iter().take(SPILL_ATTEMPTS).skip(1).flat_map(prepare);
    Ok(others.find(|prepared| !prepared.spills()).unwrap_or(first))
}

impl Device {
    /// Compiles a problem and packs its constants, in the configuration that tuning found if there is one.
    pub fn prepare(&self, problem: &Problem) -> Result<Prepared> {
        let bounds = Bounds::default();
        let ranked = self.configurations(problem, &bounds)?;
        let shortlist = Cache::of(self, &bounds).shortlist(&problem.signature(), None, &ranked);
        first_unspilled(&shortlist, |config| self.prepare_with(problem, config))
    }
}
