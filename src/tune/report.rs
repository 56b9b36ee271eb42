//! What tuning found.

use std::collections::BTreeMap;

use super::workload::score;
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::plan::cache::results::{Timing, Trial};

/// One way to run a workload.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// The device that it runs on.
    pub device: Device,
    /// False for the unfused baseline.
    pub fused: bool,
    /// Its times and its kernels, or why it does not run.
    pub timing: Result<Timing>,
    /// For the signature of each kernel that was searched, what was tried: the fastest first, and the failures last.
    pub trials: BTreeMap<String, Vec<Trial>>,
}

/// The outcome for one workload, and so for one batch size.
#[derive(Clone, Debug)]
pub struct Tuning {
    samples: usize,
    candidates: Vec<Candidate>,
    selected: usize,
    measured: usize,
    unsaved: Option<Error>,
}

/// What to optimize when choosing among batch sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aim {
    /// The shortest run.
    Latency,
    /// The most samples a second.
    Throughput,
}

impl Tuning {
    /// Selects the fastest candidate. If all have failed, returns the first one's error.
    pub(super) fn new(
        samples: usize,
        candidates: Vec<Candidate>,
        measured: usize,
        unsaved: Option<Error>,
    ) -> Result<Self> {
        let scored =
            |(at, each): (usize, &Candidate)| Some((score(each.timing.as_ref().ok()?, each.fused)?, at));
        match candidates.iter().enumerate().filter_map(scored).min_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((_, selected)) => Ok(Self { samples, candidates, selected, measured, unsaved }),
            None => Err(candidates[0].timing.clone().expect_err("the first that works is searched")),
        }
    }

    /// The batch size: the length of the first input's first axis.
    pub fn samples(&self) -> usize {
        self.samples
    }

    /// The candidates of each device in the order given, fused and then unfused.
    pub fn candidates(&self) -> &[Candidate] {
        &self.candidates
    }

    /// The fastest candidate, transfers included, and its timing.
    pub fn selected(&self) -> (&Candidate, &Timing) {
        let candidate = &self.candidates[self.selected];
        (candidate, candidate.timing.as_ref().expect("a failure is never selected"))
    }

    /// A candidate's throughput, transfers included.
    pub fn samples_per_second(&self, timing: &Timing) -> f64 {
        1e6 * self.samples as f64 / timing.total_us()
    }

    /// How many kernels and plans were timed: 0 if the cache held everything.
    pub fn measured(&self) -> usize {
        self.measured
    }

    /// Why the results are not all in the cache, if they are not.
    pub fn unsaved(&self) -> Option<&Error> {
        self.unsaved.as_ref()
    }
}

impl Aim {
    /// The position of the best of one model's tunings at several batch sizes.
    pub fn select<'a>(self, tunings: impl IntoIterator<Item = &'a Tuning>) -> Option<usize> {
        let merit = |tuning: &Tuning| match (self, tuning.selected().1) {
            (Self::Latency, timing) => -timing.total_us(),
            (Self::Throughput, timing) => tuning.samples_per_second(timing),
        };
        tunings.into_iter().map(merit).enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(at, _)| at)
    }
}
