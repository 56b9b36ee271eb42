//! Chooses each step's configuration. Nothing else in a plan does.

use rayon::prelude::*;

use super::earliest_error;
use super::schedule::{Schedule, Task};
use crate::backend::{Bounds, Config, Device};
use crate::error::Result;
use crate::op::Problem;

/// The configuration that the device ranks first for each task, within the bounds.
///
/// No template serves every kind of step, so one that the bounds name is used wherever it can be. It is an error if
/// that is nowhere.
pub(super) fn configs(device: &Device, schedule: &Schedule, bounds: &Bounds) -> Result<Vec<Config>> {
    let any_template = bounds.any_template();
    let best = |task: &Task| {
        let ranked =
            task.configurations(device, bounds).or_else(|_| task.configurations(device, &any_template));
        Ok(ranked?.swap_remove(0))
    };
    let configs = earliest_error(schedule.tasks.par_iter().map(best))?;
    bounds.check_applied(&configs)?;
    Ok(configs)
}

/// The configuration in which a plan would run the problem.
pub fn chosen_config(device: &Device, problem: &Problem, bounds: &Bounds) -> Result<Config> {
    // Alone, a problem that the bounds' template does not serve is told why.
    device.configurations(problem, bounds)?;
    Ok(configs(device, &Schedule::of_problem(problem), bounds)?.swap_remove(0))
}

/// Enough candidates at a time to keep every thread compiling, and no more, since each holds the weights.
pub(super) fn batches(configs: &[Config]) -> impl Iterator<Item = &[Config]> {
    configs.chunks(2 * rayon::current_num_threads())
}
