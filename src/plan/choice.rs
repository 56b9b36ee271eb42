//! Chooses each step's configuration: from a schedule file, from the tuning cache, or by the device's ranking.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use super::cache::Cache;
use super::cache::migrate::pins_for;
use super::schedule::{Schedule, Task};
use super::{Progress, earliest_error};
use crate::backend::{Bounds, Config, Device, Pins, Prepared};
use crate::error::{Result, error};
use crate::op::{Problem, Sequence};
use crate::tensor::DType;

/// How many of the top-ranked configurations may be compiled to find one that does not spill registers.
const SPILL_ATTEMPTS: usize = 4;

/// The tasks that share a signature. They compile to the same kernel, so they share a configuration too.
pub(crate) struct Group {
    pub signature: String,
    pub steps: Vec<usize>,
}

impl Group {
    pub(crate) fn task<'a>(&self, schedule: &'a Schedule) -> &'a Task {
        &schedule.tasks[self.steps[0]]
    }

    /// The configurations that can run every task. The first task decides, except where the weights' values matter.
    fn configurations(&self, device: &Device, schedule: &Schedule, bounds: &Bounds) -> Result<Vec<Config>> {
        let mut ranked = self.task(schedule).configurations(device, bounds)?;
        for task in self.steps[1..].iter().map(|&step| &schedule.tasks[step]) {
            if task.sequence.problems().any(has_offset_weights) {
                let own: HashSet<_> = task.configurations(device, bounds)?.into_iter().collect();
                ranked.retain(|config| own.contains(config));
            }
        }
        let none = || error!(Unsupported, "no configuration serves every `{}`", self.signature);
        (!ranked.is_empty()).then_some(ranked).ok_or_else(none)
    }
}

/// Whether the weights are asymmetric. Some kernels need them to fit in 8 bits once the zero point is subtracted, which
/// depends on values that the signature leaves out.
fn has_offset_weights(problem: &Problem) -> bool {
    problem.op().ungated().product().is_some_and(|(_, weights, _)| {
        weights.zero_point().fixed() != Some(if weights.dtype() == DType::U8 { 128 } else { 0 })
    })
}

/// Groups the tasks by signature, in the order of first use.
pub(crate) fn groups(schedule: &Schedule) -> Vec<Group> {
    let (mut groups, mut known) = (Vec::new(), HashMap::new());
    for (step, signature) in schedule.tasks.iter().map(Task::signature).enumerate() {
        let at = *known.entry(signature.clone()).or_insert_with(|| {
            groups.push(Group { signature, steps: Vec::new() });
            groups.len() - 1
        });
        groups[at].steps.push(step);
    }
    groups
}

/// Each group's configurations within the bounds, as the device ranks them.
///
/// A template that the bounds name is used for the steps that it can run, and the other steps may use any. It is an
/// error if it can run none.
pub(crate) fn rankings(
    device: &Device,
    schedule: &Schedule,
    groups: &[Group],
    bounds: &Bounds,
) -> Result<Vec<Vec<Config>>> {
    let any_template = bounds.any_template();
    // A released schedule is for this model and these shapes if any of its steps is recognized.
    let is_known =
        |pins: &&Pins| groups.iter().any(|group| pins_for(pins, &group.signature).next().is_some());
    let released = bounds.pins().filter(|_| bounds.pins_are_released()).filter(is_known);
    let ranked = |group: &Group| {
        let within = |bounds| group.configurations(device, schedule, bounds);
        let Some(pins) = bounds.pins() else { return within(bounds).or_else(|_| within(&any_template)) };
        match (pins.get(&group.signature), released) {
            (Some(pinned), _) => Ok(vec![pinned.clone()]),
            (None, Some(released)) => {
                let ranked = within(bounds)?;
                let migrated = pins_for(released, &group.signature).find(|config| ranked.contains(config));
                Ok(migrated.map_or(ranked, |config| vec![config.clone()]))
            }
            (None, None) => Err(group
                .task(schedule)
                .blame(error!(Invalid, "the schedule has no step `{}`", group.signature))),
        }
    };
    let rankings = earliest_error(groups.par_iter().map(ranked))?;
    bounds.check_applied(&Vec::from_iter(rankings.iter().map(|ranked| ranked[0].clone())))?;
    Ok(rankings)
}

/// The [`shortlist`] of each task. `tuned` holds the configurations that tuning chose for this very plan.
pub(crate) fn shortlists(
    device: &Device,
    schedule: &Schedule,
    bounds: &Bounds,
    tuned: Option<&Pins>,
) -> Result<Vec<Vec<Config>>> {
    let (groups, cache) = (groups(schedule), Cache { device, bounds });
    let mut lists = vec![Vec::new(); schedule.tasks.len()];
    for (group, ranked) in groups.iter().zip(rankings(device, schedule, &groups, bounds)?) {
        // The same kernel may have been tuned in a step that ended before its dynamic quantization did.
        let shorter = group.task(schedule).sequence.shorter_range_groups();
        let shorter = Vec::from_iter(shorter.iter().map(Sequence::signature));
        let found = [&group.signature].into_iter().chain(&shorter).flat_map(|signature| {
            tuned.and_then(|pins| pins.get(signature)).cloned().into_iter().chain(cache.winners(signature))
        });
        let shortlist = shortlist(found, &ranked);
        group.steps.iter().for_each(|&step| lists[step].clone_from(&shortlist));
    }
    Ok(lists)
}

/// The configurations to pass to [`first_unspilled`]: the first of those that tuning `found` which the device still
/// lists, and otherwise the top of the ranking.
fn shortlist(found: impl IntoIterator<Item = Config>, ranked: &[Config]) -> Vec<Config> {
    let tuned = found.into_iter().find(|config| ranked.contains(config));
    tuned.map_or_else(|| ranked.iter().take(SPILL_ATTEMPTS).cloned().collect(), |config| vec![config])
}

/// Prepares the best-ranked configuration that does not spill registers, which only compiling it can show. If all the
/// attempts spill, the first one is used.
pub(super) fn first_unspilled(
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

/// The configuration in which a plan would run each task.
pub(crate) fn configs(
    device: &Device,
    schedule: &Schedule,
    bounds: &Bounds,
    tuned: Option<&Pins>,
) -> Result<Vec<Config>> {
    let tasks = schedule.tasks.par_iter().zip(shortlists(device, schedule, bounds, tuned)?);
    Ok(tasks
        .with_max_len(1)
        .map(|(task, shortlist)| unspilled_first(device, task, shortlist).swap_remove(0))
        .collect())
}

/// Moves the choice of [`first_unspilled`] to the front. An error is ignored, since preparing the task will repeat it.
pub(crate) fn unspilled_first(device: &Device, task: &Task, mut ranked: Vec<Config>) -> Vec<Config> {
    if ranked.len() > 1 && device.backend.compiles_kernels() {
        let probe = first_unspilled(&ranked, |config| task.prepare(device, config));
        let at = probe.ok().and_then(|probe| ranked.iter().position(|config| config == probe.config()));
        ranked[..=at.unwrap_or(0)].rotate_right(1);
    }
    ranked
}

/// The configuration in which a plan would run the problem.
pub fn chosen_config(device: &Device, problem: &Problem, bounds: &Bounds) -> Result<Config> {
    // A plan would fall back to another template. For a lone problem, the reason for the refusal is more useful.
    device.configurations(problem, bounds)?;
    Ok(configs(device, &Schedule::of_problem(problem), bounds, None)?.swap_remove(0))
}

impl Device {
    /// Compiles a problem and packs its constants, in the configuration that tuning found if there is one.
    pub fn prepare(&self, problem: &Problem) -> Result<Prepared> {
        let bounds = &Bounds::default();
        let ranked = self.configurations(problem, bounds)?;
        let shortlist = shortlist(Cache { device: self, bounds }.winners(&problem.signature()), &ranked);
        first_unspilled(&shortlist, |config| self.prepare_with(problem, config))
    }
}

/// Prepares the configurations in parallel, and runs them one at a time while nothing compiles. It works in batches
/// that just keep every thread busy, because each prepared kernel holds a copy of the weights.
pub(crate) fn run_each<P: Send, T>(
    configs: &[Config],
    progress: Progress<'_>,
    prepare: impl Fn(&Config) -> Result<P> + Sync,
    run: impl Fn(P) -> Result<T>,
) -> Vec<Result<T>> {
    let mut outcomes = Vec::new();
    for batch in configs.chunks(2 * rayon::current_num_threads()) {
        progress(outcomes.len(), configs.len());
        let prepared: Vec<_> = batch.par_iter().map(&prepare).collect();
        outcomes.extend(prepared.into_iter().map(|prepared| run(prepared?)));
    }
    outcomes
}
