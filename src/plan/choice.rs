//! Chooses each step's configuration. Nothing else in a plan does.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use super::earliest_error;
use super::schedule::{Schedule, Task};
use crate::backend::{Bounds, Config, Device, Pins};
use crate::error::{Result, error};
use crate::op::Problem;
use crate::tensor::DType;
use crate::tune::Cache;

/// The tasks that have one signature. They run alike, so one choice serves them all.
pub(super) struct Group {
    pub signature: String,
    pub steps: Vec<usize>,
}

impl Group {
    pub(super) fn task<'a>(&self, schedule: &'a Schedule) -> &'a Task {
        &schedule.tasks[self.steps[0]]
    }

    /// A ranking that starts with the [untuned choice](Device::untuned_choice).
    pub(super) fn untuned_first(
        &self,
        device: &Device,
        schedule: &Schedule,
        mut ranked: Vec<Config>,
    ) -> Vec<Config> {
        let choice = device.untuned_choice(&ranked, |config| self.task(schedule).prepare(device, config));
        ranked[..=choice].rotate_right(1);
        ranked
    }

    /// Those that serve every task. The device is asked about the first, and about any whose values may matter.
    fn configurations(&self, device: &Device, schedule: &Schedule, bounds: &Bounds) -> Result<Vec<Config>> {
        let mut ranked = self.task(schedule).configurations(device, bounds)?;
        for task in self.steps[1..].iter().map(|&step| &schedule.tasks[step]) {
            if task.problems().into_iter().any(has_offset_weights) {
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
        let Some(pins) = bounds.pins() else {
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

/// For each task: what was `tuned` for this very plan, or else for the task alone, or else the untuned choice.
pub(super) fn configs(
    device: &Device,
    schedule: &Schedule,
    bounds: &Bounds,
    tuned: Option<&Pins>,
) -> Result<Vec<Config>> {
    let (groups, cache) = (groups(schedule), Cache::of(device, bounds));
    let choose = |(group, ranked): (&Group, Vec<Config>)| {
        let config =
            cache.tuned(&group.signature, tuned.and_then(|pins| pins.get(&group.signature)), &ranked);
        let config = config.unwrap_or_else(|| group.untuned_first(device, schedule, ranked).swap_remove(0));
        Vec::from_iter(group.steps.iter().map(|&step| (step, config.clone())))
    };
    let rankings = rankings(device, schedule, &groups, bounds)?;
    let mut configs: Vec<_> = groups.par_iter().zip(rankings).with_max_len(1).flat_map(choose).collect();
    configs.sort_by_key(|&(step, _)| step);
    Ok(configs.into_iter().map(|(_, config)| config).collect())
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
