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

impl Cache {
    /// The first of `preferred` and the cached winners that the device still lists, or else its own first choice.
    pub(crate) fn choose(&self, signature: &str, preferred: Option<&Config>, ranked: &[Config]) -> Config {
        let winners = [Kind::Problem, Kind::Step].into_iter().filter_map(|kind| self.load(kind, signature));
        let mut known = preferred.cloned().into_iter().chain(winners.map(|found: Findings| found.winner));
        known.find(|config| ranked.contains(config)).unwrap_or_else(|| ranked[0].clone())
    }
}

impl Device {
    /// Compiles a problem and packs its constants, in the configuration that tuning found if there is one.
    pub fn prepare(&self, problem: &Problem) -> Result<Prepared> {
        let bounds = Bounds::default();
        let ranked = self.configurations(problem, &bounds)?;
        self.prepare_with(problem, &Cache::of(self, &bounds).choose(&problem.signature(), None, &ranked))
    }
}
