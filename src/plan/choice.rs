//! Chooses each step's configuration. Nothing else in a plan does.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use super::earliest_error;
use super::schedule::{Schedule, Task};
use crate::backend::{Bounds, Config, Device, Pins};
use crate::error::{Result, error};
use crate::op::{Op, Problem};
use crate::tensor::DType;
use crate::tune::{Cache, first_unspilled};

/// The tasks that have one signature. They run alike, so one choice serves them all.
pub(super) struct Group {
    pub signature: String,
    pub steps: Vec<usize>,
}

impl Group {
    pub(super) fn task<'a>(&self, schedule: &'a Schedule) -> &'a Task {
        &schedule.tasks[self.steps[0]]
    }

    /// Those that serve every task. The device is asked about the first, and about any whose values may matter.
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

/// Whether such weights less their zero points fit in 8 bits depends on their values, which no signature holds.
fn has_offset_weights(problem: &Problem) -> bool {
    problem.op().ungated().product().is_some_and(|(_, weights, _)| {
        weights.zero_point().fixed() != Some(if weights.dtype() == DType::U8 { 128 } else { 0 })
    })
}

/// In the order of their first steps.
pub(super) fn groups(schedule: &Schedule) -> Vec<Group> {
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
/// No template serves every kind of step, so one that the bounds name is used wherever it can be. It is an error if
/// that is nowhere.
pub(super) fn rankings(
    device: &Device,
    schedule: &Schedule,
    groups: &[Group],
    bounds: &Bounds,
) -> Result<Vec<Vec<Config>>> {
    let any_template = bounds.any_template();
    let ranked = |group: &Group| {
        // Where version 0.1.0 did not join the steps of a dynamic quantization, its schedules have none for them.
        let is_range = matches!(group.task(schedule).sequence.last().op(), Op::DynamicQuant { .. });
        let Some(pins) = bounds.pins().filter(|pins| !is_range || pins.contains_key(&group.signature)) else {
            let within = |bounds| group.configurations(device, schedule, bounds);
            return within(bounds).or_else(|_| within(&any_template));
        };
        let missing =
            || group.task(schedule).blame(error!(Invalid, "the schedule has no step `{}`", group.signature));
        Ok(vec![pins.get(&group.signature).ok_or_else(missing)?.clone()])
    };
    let rankings = earliest_error(groups.par_iter().map(ranked))?;
    bounds.check_applied(&Vec::from_iter(rankings.iter().map(|ranked| ranked[0].clone())))?;
    Ok(rankings)
}

/// For each task: what was `tuned` for this very plan, or else for the task alone, or else the device's first choices.
pub(super) fn shortlists(
    device: &Device,
    schedule: &Schedule,
    bounds: &Bounds,
    tuned: Option<&Pins>,
) -> Result<Vec<Vec<Config>>> {
    let (groups, cache) = (groups(schedule), Cache::of(device, bounds));
    let mut lists = vec![Vec::new(); schedule.tasks.len()];
    for (Group { signature, steps }, ranked) in
        groups.iter().zip(rankings(device, schedule, &groups, bounds)?)
    {
        let shortlist = cache.shortlist(signature, tuned.and_then(|pins| pins.get(signature)), &ranked);
        steps.iter().for_each(|&step| lists[step].clone_from(&shortlist));
    }
    Ok(lists)
}

/// What a plan would pick from each task's [shortlist](shortlists).
pub(super) fn configs(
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

/// The ranking, with [`first_unspilled`] in front. A failure is left to whoever prepares that for use.
pub(super) fn unspilled_first(device: &Device, task: &Task, mut ranked: Vec<Config>) -> Vec<Config> {
    if ranked.len() > 1 && device.compiles_kernels() {
        let probe = first_unspilled(&ranked, |config| task.prepare(device, config));
        let at = probe.ok().and_then(|probe| ranked.iter().position(|config| config == probe.config()));
        ranked[..=at.unwrap_or(0)].rotate_right(1);
    }
    ranked
}

/// The configuration in which a plan would run the problem.
pub fn chosen_config(device: &Device, problem: &Problem, bounds: &Bounds) -> Result<Config> {
    // Alone, a problem that the bounds' template does not serve is told why.
    device.configurations(problem, bounds)?;
    Ok(configs(device, &Schedule::of_problem(problem), bounds, None)?.swap_remove(0))
}

/// Enough candidates at a time to keep every thread compiling, and no more, since each holds the weights.
pub(super) fn batches(configs: &[Config]) -> impl Iterator<Item = &[Config]> {
    configs.chunks(2 * rayon::current_num_threads())
}
