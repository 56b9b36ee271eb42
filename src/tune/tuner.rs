//! Times each candidate untuned, and divides the budget among those that might win.

use std::collections::BTreeMap;
use std::time::Duration;

use super::budget::Deadline;
use super::end_to_end::{EndToEnd, TuningRun};
use super::report::{Candidate, Tuning};
use super::workload::{Variant, Workload, fusion_modes};
use crate::backend::Device;
use crate::error::{Result, ensure};
use crate::plan::Options;
use crate::plan::cache::Kind;
use crate::plan::cache::results::{Choice, Timing};

const PROBLEM_BUDGET: Duration = Duration::from_secs(10);
const GRAPH_BUDGET: Duration = Duration::from_secs(60);
/// Budgets are capped, so that adding one to an `Instant` cannot overflow.
const MAX_BUDGET: Duration = Duration::from_secs(1_000_000);
/// The largest speedup that a search is expected to find. A candidate that is further behind is not searched.
const MAX_SPEEDUP: f64 = 1.5;
/// A device is not timed unfused if its fused run is this many times slower than the best, and longer than `COSTLY_US`.
const FAR_BEHIND: f64 = 4.0;
const COSTLY_US: f64 = 10_000.0;

/// How to tune.
#[derive(Clone, Default)]
pub struct Tuner<'a> {
    /// The fuser, whose unfused baseline is tried too, and the bounds. Progress is reported in seconds of the budget.
    pub options: Options<'a>,
    /// The default is 10 s for a problem and 60 s for a graph. However short it is, each candidate is timed untuned and
    /// each kernel is checked. A budget that is longer than the last one resumes that search.
    pub budget: Option<Duration>,
    /// Whether to measure again what the cache already holds.
    pub again: bool,
}

impl<'a> Tuner<'a> {
    /// Tries the workload on each device, fused and unfused, and stores the results in each device's cache.
    ///
    /// The first device is always searched, and the others if they come close. It fails only if no candidate works.
    pub fn tune(&'a self, devices: &[Device], workload: Workload<'_>) -> Result<Tuning> {
        let Options { fuser, bounds, progress } = &self.options;
        ensure!(!devices.is_empty(), "there is no device to tune on");
        ensure!(bounds.pins().is_none(), "a schedule leaves nothing to tune");
        let default = if let Workload::Graph(_) = workload { GRAPH_BUDGET } else { PROBLEM_BUDGET };
        let budget = self.budget.unwrap_or(default).min(MAX_BUDGET);
        let deadline = Deadline::after(budget);
        let tick = &|| progress((budget - deadline.left()).as_secs() as usize, budget.as_secs() as usize);
        let mut run = TuningRun { tick, again: self.again, measured: 0, unsaved: None };

        let (mut variants, mut candidates) = (Vec::new(), Vec::<Candidate>::new());
        for device in devices {
            let mut when_fused: Option<Timing> = None;
            for fused in fusion_modes(fuser) {
                let best = fastest_untuned(&candidates, |timing| timing.transfer_us);
                if when_fused.as_ref().and_then(|timing| timing.untuned_us)
                    > Some(COSTLY_US.max(FAR_BEHIND * best))
                {
                    continue;
                }
                let variant = Variant::new(workload, device, fuser, bounds, fused);
                let cached = variant.cache.timing(&variant.key()).filter(|_| !self.again);
                let transfer_us = when_fused.map(|timing| timing.transfer_us);
                let timing =
                    cached.map_or_else(|| EndToEnd::new(&variant)?.time_untuned(transfer_us, &mut run), Ok);
                when_fused = timing.clone().ok();
                candidates.push(Candidate { device: device.clone(), fused, timing, trials: BTreeMap::new() });
                variants.push(variant);
            }
        }
        // The first candidate is searched last, so that it gets whatever time the others have not needed.
        while let waiting @ &[.., next] = &worth_searching(&candidates, budget)[..] {
            let deadline = deadline.share(1.0 / (2 * waiting.len() - 1) as f64);
            let Candidate { timing, trials, .. } = &mut candidates[next];
            *timing = timing.clone().and_then(|before| {
                let tuned = EndToEnd::new(&variants[next])?.tune(before, deadline, trials, &mut run)?;
                Ok(Timing { budget_s: Some(budget.as_secs_f64()), ..tuned })
            });
        }

        for (Candidate { timing, trials, .. }, variant) in candidates.iter_mut().zip(&variants) {
            let (Ok(timing), cache, key) = (&*timing, variant.cache, variant.key()) else { continue };
            if cache.timing(&key).as_ref() != Some(timing) {
                run.note_failure(cache.store(Kind::Plan, &key, timing));
            } else if trials.is_empty() {
                let cached = |Choice { problem, .. }: &Choice| {
                    Some((problem.clone(), cache.trials(workload.kernel_kind(), problem)?))
                };
                *trials = timing.steps.iter().filter_map(cached).collect();
            }
        }
        Tuning::new(workload.batch_size(), candidates, run.measured, run.unsaved)
    }
}

/// The positions of the candidates that might win, and have not yet been searched with this budget.
fn worth_searching(candidates: &[Candidate], budget: Duration) -> Vec<usize> {
    let best = fastest_untuned(candidates, |timing| timing.transfer_us);
    let first = candidates.iter().position(|candidate| candidate.timing.is_ok());
    let is_worth = |&at: &usize| {
        let Ok(timing) = &candidates[at].timing else { return false };
        let hardware = candidates[at].device.description();
        let same_device = candidates.iter().filter(|each| each.device.description() == hardware);
        let best_case = timing.untuned_us.map_or(0.0, |us| us / MAX_SPEEDUP);
        let is_close =
            best_case <= fastest_untuned(same_device, |_| 0.0) && best_case + timing.transfer_us <= best;
        (is_close || Some(at) == first) && timing.budget_s.is_none_or(|given| given < budget.as_secs_f64())
    };
    (0..candidates.len()).filter(is_worth).collect()
}

/// The least untuned time plus `overhead`, in microseconds.
fn fastest_untuned<'a>(
    candidates: impl IntoIterator<Item = &'a Candidate>,
    overhead: fn(&Timing) -> f64,
) -> f64 {
    let timings = candidates.into_iter().flat_map(|candidate| &candidate.timing);
    timings.filter_map(|timing| Some(timing.untuned_us? + overhead(timing))).fold(f64::INFINITY, f64::min)
}
