//! Tunes one variant of a workload: searches each of its kernels alone, then confirms the choices by timing whole runs.

use std::collections::BTreeMap;

use super::budget::{Deadline, beats, interleaved, quick_time};
use super::buffers::{BenchBuffers, cold_sets, copies};
use super::kernels::{self, CLOSE, KernelTuner};
use super::workload::{Variant, Workload};
use crate::backend::{Config, Device, Pins};
use crate::error::{Error, Result};
use crate::fuse::Fused;
use crate::plan::cache::Cache;
use crate::plan::cache::results::{Choice, KernelResult, Timing, Trial, pins};
use crate::plan::choice::{self, Group};
use crate::plan::program::Program;
use crate::plan::schedule::Schedule;
use crate::plan::{cost, random, schedule_of};
use crate::tensor::Tensor;

/// How many of each kernel's runners-up are tried in the whole plan.
const RUNNERS_UP: usize = 3;

/// The state that all candidates of one call to the tuner share.
pub(super) struct TuningRun<'a> {
    /// Reports progress.
    pub tick: &'a dyn Fn(),
    /// Whether to ignore the cached trials.
    pub again: bool,
    /// The number of kernels and plans that have been timed.
    pub measured: usize,
    /// The first failure to write the cache, which does not stop the tuning.
    pub unsaved: Option<Error>,
}

impl TuningRun<'_> {
    pub(super) fn note_failure(&mut self, stored: Result<()>) {
        self.unsaved = self.unsaved.take().or(stored.err());
    }

    fn count_timing(&mut self) {
        self.measured += 1;
        (self.tick)();
    }
}

/// A variant's schedule, and the buffers that its whole runs are timed on.
pub(super) struct EndToEnd<'a> {
    variant: &'a Variant<'a>,
    device: &'a Device,
    /// The fused graph, unless the workload is a problem.
    graph: Option<Fused>,
    schedule: Schedule,
    inputs: Vec<Tensor>,
    sets: usize,
}

/// The fastest plan that has been found so far.
struct Incumbent {
    schedule: Schedule,
    pins: Pins,
    /// One copy for each set of buffers. A graph has a single set.
    programs: Vec<Program>,
}

impl<'a> EndToEnd<'a> {
    pub(super) fn new(variant: &'a Variant<'a>) -> Result<Self> {
        let (device, (schedule, graph)) = (variant.cache.device, variant.schedule()?);
        let (inputs, sets) = match variant.workload {
            Workload::Problem(problem) => {
                (problem.random_inputs(0)?, cold_sets(device, cost::bytes(problem)))
            }
            Workload::Graph(graph) => (random::inputs(graph, 0)?, 1),
        };
        Ok(Self { variant, device, graph, schedule, inputs, sets })
    }

    /// Times the untuned configurations. It is no error if they fail, because the search may find others that work.
    /// The transfers are timed too unless `transfer_us` gives them, so that noise cannot set fused and unfused apart.
    pub(super) fn time_untuned(&self, transfer_us: Option<f64>, run: &mut TuningRun<'_>) -> Result<Timing> {
        let (buffers, pins) = (self.buffers()?, self.untuned_pins()?);
        let timer = self.programs(&pins).and_then(|programs| buffers.timer(programs));
        let untuned_us = timer.and_then(|mut timer| quick_time(|| timer.sample(), f64::INFINITY)).ok();
        let transfer = || buffers.time_transfers(self.device, &self.inputs);
        let transfer_us = transfer_us.map_or_else(|| quick_time(transfer, f64::INFINITY), Ok)?;
        run.count_timing();
        let (us, steps) = (untuned_us.unwrap_or(f64::INFINITY), choices(&self.schedule, &pins));
        Ok(Timing { budget_s: None, untuned_us, us, transfer_us, steps })
    }

    /// Searches the kernels, adding what was tried to `trials`, and times the resulting plan beside the untuned one.
    pub(super) fn tune(
        &self,
        before: Timing,
        deadline: Deadline,
        trials: &mut BTreeMap<String, Vec<Trial>>,
        run: &mut TuningRun<'_>,
    ) -> Result<Timing> {
        let is_graph = self.graph.is_some();
        let mut found = self.search_kernels(deadline.share(if is_graph { 0.72 } else { 0.96 }), run)?;
        trials.extend(found.iter().map(|(group, result)| (group.signature.clone(), result.trials.clone())));
        let winners: Pins =
            found.iter().map(|(group, result)| (group.signature.clone(), result.winner.clone())).collect();
        run.count_timing();
        if deadline.has_passed() && before.untuned_us.is_some() && winners == pins(&before.steps) {
            return Ok(before);
        }
        let (buffers, untuned) = (self.buffers()?, self.untuned_pins()?);
        let mut best =
            Incumbent { schedule: self.schedule.clone(), programs: self.programs(&winners)?, pins: winners };
        let baseline = self.programs(&untuned);
        if let Some(graph) = &self.graph {
            let total_time =
                |(group, result): &(Group, KernelResult)| group.steps.len() as f64 * result.trials[0].time();
            found.sort_by(|a, b| total_time(b).total_cmp(&total_time(a)));
            let deadline = deadline.share(0.9);
            try_runners_up(&buffers, &found, &mut best, deadline.share(0.5), run)?;
            self.try_splitting(&buffers, graph, &mut best, deadline)?;
        }

        let mut timers = vec![buffers.timer(best.programs)?];
        timers.extend(baseline.and_then(|programs| buffers.timer(programs)).ok());
        let times = interleaved(&mut timers)?;
        let is_checked_default = |trial: &Trial| trial.rank == 0 && trial.checked;
        let may_stay_untuned =
            is_graph && found.iter().all(|(_, result)| result.trials.iter().any(is_checked_default));
        let (us, steps) = match times[..] {
            [tuned_us, untuned_us] if may_stay_untuned && untuned_us < tuned_us => {
                (untuned_us, choices(&self.schedule, &untuned))
            }
            _ => (times[0], choices(&best.schedule, &best.pins)),
        };
        Ok(Timing { untuned_us: times.get(1).copied(), us, steps, ..before })
    }

    /// Searches each distinct kernel alone, starting from its cached trials, and stores the results.
    fn search_kernels(
        &self,
        deadline: Deadline,
        run: &mut TuningRun<'_>,
    ) -> Result<Vec<(Group, KernelResult)>> {
        let (cache, kind) = (self.variant.cache, self.variant.workload.kernel_kind());
        let (groups, mut tuners) = (choice::groups(&self.schedule), Vec::new());
        for (group, ranked) in
            groups.iter().zip(choice::rankings(self.device, &self.schedule, &groups, cache.bounds)?)
        {
            let earlier = cache.trials(kind, &group.signature).filter(|_| !run.again).unwrap_or_default();
            let task = group.task(&self.schedule);
            tuners.push(KernelTuner::new(self.device, task, group.steps.len(), kind, ranked, earlier)?);
        }
        kernels::search(&mut tuners, deadline.share(0.9), run.tick)?;
        let finish = |(group, mut tuner): (Group, KernelTuner<'_>)| {
            let result = tuner.finish(deadline).map_err(|error| group.task(&self.schedule).blame(error))?;
            run.note_failure(cache.store(kind, &group.signature, &result));
            run.measured += tuner.measured;
            Ok((group, result))
        };
        groups.into_iter().zip(tuners).map(finish).collect()
    }

    /// Replaces each kernel that is fused across layers with separate kernels, if the whole plan is faster that way.
    fn try_splitting(
        &self,
        buffers: &BenchBuffers,
        graph: &Fused,
        best: &mut Incumbent,
        deadline: Deadline,
    ) -> Result<()> {
        let Cache { device, bounds } = self.variant.cache;
        // The planner joins only the sequences that have a pinned configuration.
        let split = |groups: &[Group], mut pins: Pins| -> Result<Incumbent> {
            pins.retain(|signature, _| groups.iter().all(|group| group.signature != *signature));
            let schedule = schedule_of(device, graph, &self.variant.fuser, bounds, Some(&pins))?;
            let configs = choice::configs(device, &schedule, bounds, Some(&pins))?;
            let programs = vec![Program::prepare(device, &schedule, &configs)?];
            Ok(Incumbent { pins: pinned(&schedule, configs), schedule, programs })
        };
        let mut joined = choice::groups(&self.schedule);
        joined.retain(|group| group.task(&self.schedule).sequence.only().is_none());
        if !joined.is_empty() && !deadline.has_passed() {
            // This compiles in parallel the kernels that the loop below would compile one after another.
            let _ = split(&joined, best.pins.clone());
        }
        for group in joined.chunks(1).take_while(|_| !deadline.has_passed()) {
            let Ok(challenger) = split(group, best.pins.clone()) else { continue };
            let timer = |plan: &Incumbent| buffers.timer(plan.programs.clone());
            // No search has checked the new kernels, so the outputs must stay the same bit for bit.
            if beats(&mut timer(&challenger)?, &mut timer(best)?, deadline)?
                && buffers.results(&challenger.programs[0], None)?
                    == buffers.results(&best.programs[0], None)?
            {
                *best = challenger;
            }
        }
        Ok(())
    }

    fn buffers(&self) -> Result<BenchBuffers> {
        BenchBuffers::new(self.device, &self.schedule, &self.inputs, self.sets)
    }

    fn untuned_pins(&self) -> Result<Pins> {
        let configs =
            choice::configs(&self.device.clone().untuned(), &self.schedule, self.variant.cache.bounds, None)?;
        Ok(pinned(&self.schedule, configs))
    }

    fn programs(&self, pins: &Pins) -> Result<Vec<Program>> {
        let configs: Vec<_> =
            self.schedule.tasks.iter().map(|task| pins[&task.signature()].clone()).collect();
        copies(self.device, &self.schedule, &configs, self.sets)
    }
}

/// Tries each kernel's close runners-up in the whole plan. The fastest configuration alone may not be the fastest there,
/// since launches overlap and each kernel finds in L2 what the one before it left.
fn try_runners_up(
    buffers: &BenchBuffers,
    found: &[(Group, KernelResult)],
    best: &mut Incumbent,
    deadline: Deadline,
    run: &mut TuningRun<'_>,
) -> Result<()> {
    let mut incumbent = buffers.timer(best.programs.clone())?;
    let attempts = (0..RUNNERS_UP).flat_map(|place| found.iter().map(move |kernel| (place, kernel)));
    for (place, (group, result)) in attempts.take_while(|_| !deadline.has_passed()) {
        let limit = CLOSE * result.trials[0].time();
        let close = result.trials.iter().filter(|trial| trial.checked && trial.time() <= limit);
        let Some(trial) = close.filter(|trial| trial.config != result.winner).nth(place) else { continue };
        let changed = vec![best.programs[0].with_config(&group.steps, &trial.config)?];
        let mut challenger = buffers.timer(changed.clone())?;
        if beats(&mut challenger, &mut incumbent, deadline)? {
            (best.programs, incumbent) = (changed, challenger);
            best.pins.insert(group.signature.clone(), trial.config.clone());
        }
        run.count_timing();
    }
    Ok(())
}

fn pinned(schedule: &Schedule, configs: Vec<Config>) -> Pins {
    schedule.tasks.iter().map(|task| task.signature()).zip(configs).collect()
}

fn choices(schedule: &Schedule, pins: &Pins) -> Vec<Choice> {
    let choice = |Group { signature, .. }| Choice { config: pins[&signature].clone(), problem: signature };
    choice::groups(schedule).into_iter().map(choice).collect()
}
