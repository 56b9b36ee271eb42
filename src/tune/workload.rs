//! What is tuned, and the variants of it that tuning compares.

use crate::backend::{Bounds, Device};
use crate::error::Result;
use crate::fuse::{Fused, Fuser};
use crate::graph::Graph;
use crate::op::Problem;
use crate::plan::cache::results::Timing;
use crate::plan::cache::{Cache, Kind, graph_key, problem_key};
use crate::plan::schedule::Schedule;
use crate::plan::unfuse::unfused;
use crate::plan::{Options, fuse_for, schedule_of};

/// Unfused must be faster by this factor to be selected, since it also takes more memory and more launches.
const UNFUSED_PENALTY: f64 = 1.05;

/// What is tuned. Tuning never changes it.
#[derive(Clone, Copy, Debug)]
pub enum Workload<'a> {
    /// One fused operation.
    Problem(&'a Problem),
    /// A whole model, as it was imported or built.
    Graph(&'a Graph),
}

impl Workload<'_> {
    /// The device that tuning found fastest, among `first` and its [alternatives](Device::alternatives), and whether to
    /// fuse there. Returns `None` if the workload has not been tuned on `first`.
    pub fn preferred(self, first: &Device, options: &Options<'_>) -> Option<(Device, bool)> {
        let fastest_on = |device: Device| {
            let scored = fusion_modes(&options.fuser).filter_map(|fused| {
                let variant = Variant::new(self, &device, &options.fuser, &options.bounds, fused);
                Some((score(&variant.cache.timing(&variant.key())?, fused)?, device.clone(), fused))
            });
            scored.min_by(|a, b| a.0.total_cmp(&b.0))
        };
        let all = [fastest_on(first.clone())?]
            .into_iter()
            .chain(first.alternatives().flatten().filter_map(fastest_on));
        all.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, device, fused)| (device, fused))
    }

    /// The kind of cache entry that its kernels get, which says how they are timed.
    pub(super) fn kernel_kind(self) -> Kind {
        match self {
            Self::Problem(_) => Kind::Problem,
            Self::Graph(_) => Kind::Step,
        }
    }

    /// The length of the first input's first axis.
    pub(super) fn batch_size(self) -> usize {
        let first = match self {
            Self::Problem(problem) => problem.inputs().first(),
            Self::Graph(graph) => graph.inputs().first().map(|port| graph[port.value].desc()),
        };
        first.and_then(|desc| desc.dims().first().copied()).unwrap_or(1)
    }
}

/// A workload on one device, fused or unfused.
pub(super) struct Variant<'a> {
    pub workload: Workload<'a>,
    pub fuser: Fuser,
    /// It also names the device and the bounds.
    pub cache: Cache<'a>,
}

impl<'a> Variant<'a> {
    pub(super) fn new(
        workload: Workload<'a>,
        device: &'a Device,
        fuser: &Fuser,
        bounds: &'a Bounds,
        fused: bool,
    ) -> Self {
        let fuser = if fused { fuser.clone() } else { fuser.clone().without_chains() };
        Self { workload, fuser, cache: Cache { device, bounds } }
    }

    /// Identifies its end-to-end timing in the cache.
    pub(super) fn key(&self) -> String {
        match self.workload {
            Workload::Problem(problem) => problem_key(problem, &self.fuser),
            Workload::Graph(graph) => graph_key(graph, &self.fuser),
        }
    }

    /// Returns its steps, and for a graph the result of fusion that they came from.
    pub(super) fn schedule(&self) -> Result<(Schedule, Option<Fused>)> {
        let Cache { device, bounds } = self.cache;
        match self.workload {
            Workload::Problem(problem) if self.fuser.fuses_chains() => {
                Ok((Schedule::of_problem(problem), None))
            }
            Workload::Problem(problem) => Ok((unfused(problem)?, None)),
            Workload::Graph(graph) => {
                let fused = fuse_for(device, graph, &self.fuser)?;
                Ok((schedule_of(device, &fused, &self.fuser, bounds, None)?, Some(fused)))
            }
        }
    }
}

/// Fused and then unfused, or unfused alone if the fuser is the baseline.
pub(super) fn fusion_modes(fuser: &Fuser) -> impl Iterator<Item = bool> {
    [true, false].into_iter().skip(usize::from(!fuser.fuses_chains()))
}

/// The time that selection minimizes. A candidate that was not searched has none, because its output was not checked.
pub(super) fn score(timing: &Timing, fused: bool) -> Option<f64> {
    timing.budget_s.map(|_| timing.transfer_us + timing.us * if fused { 1.0 } else { UNFUSED_PENALTY })
}
