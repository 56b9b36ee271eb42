//! What tuning measures, in the form in which the cache and schedule files hold it.

use serde::{Deserialize, Serialize};

use super::migrate;
use crate::backend::{Config, Pins};

/// One configuration of a kernel that was tried.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Trial {
    /// The configuration.
    pub config: Config,
    /// Its position in the device's ranking, where 0 is the untuned choice.
    pub rank: usize,
    /// The time of a launch in microseconds, unless it failed.
    pub us: Option<f64>,
    /// Whether its output was checked and found correct. Large outputs are checked only if the trial might win.
    pub checked: bool,
    /// Why it can never be chosen: a wrong output, or a failure to compile or run.
    pub error: Option<String>,
}

impl Trial {
    /// The time in microseconds, which is infinite for a failure so that it sorts last.
    pub(crate) fn time(&self) -> f64 {
        self.us.unwrap_or(f64::INFINITY)
    }

    pub(crate) fn fail(&mut self, reason: impl ToString) {
        (self.us, self.checked, self.error) = (None, false, Some(reason.to_string()));
    }
}

/// The outcome of the search for one kernel.
#[derive(Serialize, Deserialize)]
pub(crate) struct KernelResult {
    pub winner: Config,
    /// Sorted from the fastest, with the failures last.
    pub trials: Vec<Trial>,
}

/// The end-to-end timing of a workload on one device, fused or unfused. Times are in microseconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Timing {
    /// The tuning budget in seconds, or `None` if this candidate was too slow to be worth a search.
    pub budget_s: Option<f64>,
    /// A run in the untuned configurations, with the inputs already on the device, or `None` if those fail.
    pub untuned_us: Option<f64>,
    /// The same run in the configurations of `steps`.
    pub us: f64,
    /// The time to copy the inputs to the device, and the outputs back.
    pub transfer_us: f64,
    /// The distinct kernels, in the order of their first use.
    pub steps: Vec<Choice>,
}

impl Timing {
    /// The time from inputs on the host to outputs on the host.
    pub fn total_us(&self) -> f64 {
        self.us + self.transfer_us
    }
}

/// The configuration of all steps that share a signature.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Choice {
    /// Their [signature](crate::Problem::signature), or those of several problems if they are fused across layers.
    pub problem: String,
    /// The configuration that they run in.
    pub config: Config,
}

pub(crate) fn pins(choices: &[Choice]) -> Pins {
    let signature = |stored: &String| migrate::signature(stored).unwrap_or_else(|| stored.clone());
    choices.iter().map(|choice| (signature(&choice.problem), choice.config.clone())).collect()
}
