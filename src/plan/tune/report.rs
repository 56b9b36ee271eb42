//! What tuning found.

use std::collections::BTreeMap;

use super::{Timing, Trial};
use crate::backend::Device;
use crate::error::{Error, Result};

/// One way to run a subject.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// Where it runs.
    pub device: Device,
    /// False for the baseline.
    pub fused: bool,
    /// Its times and its kernels, or why it does not run.
    pub timing: Result<Timing>,
    /// For the signature of each kernel that was searched, what was tried: the fastest first, and the failures last.
    pub trials: BTreeMap<String, Vec<Trial>>,
}

/// The outcome for one subject, and so for one batch size.
#[derive(Clone, Debug)]
pub struct Tuning {
    samples: usize,
    candidates: Vec<Candidate>,
    selected: usize,
    measured: usize,
    unsaved: Option<Error>,
}

/// What decides among batch sizes. For one of them, the two agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aim {
    /// The shortest run.
    Latency,
    /// The most samples a second.
    Throughput,
}

impl Tuning {
    /// Fails as the first candidate does, if all do.
    pub(super) fn new(
        samples: usize,
        candidates: Vec<Candidate>,
        measured: usize,
        unsaved: Option<Error>,
    ) -> Result<Self> {
        let score =
            |(at, each): (usize, &Candidate)| Some((each.timing.as_ref().ok()?.score(each.fused)?, at));
        match candidates.iter().enumerate().filter_map(score).min_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((_, selected)) => Ok(Self { samples, candidates, selected, measured, unsaved }),
            None => Err(candidates[0].timing.clone().expect_err("the first that works is searched")),
        }
    }

    /// The batch size: the length of the first input's first axis.
    pub fn samples(&self) -> usize {
        self.samples
    }

    /// Each device in the order given, fused and then unfused.
    pub fn candidates(&self) -> &[Candidate] {
        &self.candidates
    }

    /// The fastest with its transfers.
    pub fn selected(&self) -> (&Candidate, &Timing) {
        let candidate = &self.candidates[self.selected];
        (candidate, candidate.timing.as_ref().expect("a failure is never selected"))
    }

    /// A candidate's rate, with its transfers.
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
