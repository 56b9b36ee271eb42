//! Which configurations of one kernel to try, whether their results are right, and the cache of what won.
//!
//! Nothing here runs or times a kernel: [`plan::tune`](crate::plan::tune) does.

mod cache;
mod judge;
mod search;
mod slab;

use serde::{Deserialize, Serialize};

pub(crate) use cache::{Cache, FORMAT, Kind, digest};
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
    /// The first of `preferred` and the cached winners that the device still lists.
    pub(crate) fn tuned(
        &self,
        signature: &str,
        preferred: Option<&Config>,
        ranked: &[Config],
    ) -> Option<Config> {
        let winners = [Kind::Problem, Kind::Step].into_iter().filter_map(|kind| self.load(kind, signature));
        let mut known = preferred.cloned().into_iter().chain(winners.map(|found: Findings| found.winner));
        known.find(|config| ranked.contains(config))
    }
}

impl Device {
    /// Compiles a problem and packs its constants, in the configuration that tuning found if there is one.
    pub fn prepare(&self, problem: &Problem) -> Result<Prepared> {
        let (bounds, prepare) = (Bounds::default(), |config: &Config| self.prepare_with(problem, config));
        let ranked = self.configurations(problem, &bounds)?;
        let tuned = Cache::of(self, &bounds).tuned(&problem.signature(), None, &ranked);
        prepare(tuned.as_ref().unwrap_or_else(|| &ranked[self.untuned_choice(&ranked, prepare)]))
    }

    /// The position of the first configuration that does not spill, which only the compiler knows.
    pub(crate) fn untuned_choice(
        &self,
        ranked: &[Config],
        prepare: impl Fn(&Config) -> Result<Prepared>,
    ) -> usize {
        if self.kernel_source().is_none() || ranked.len() == 1 {
            return 0;
        }
        // A failure is reported when the choice is prepared for use.
        let spills = |config| prepare(config).is_ok_and(|prepared| prepared.spills());
        ranked.iter().take(SPILL_ATTEMPTS).position(|config| !spills(config)).unwrap_or(0)
    }
}
