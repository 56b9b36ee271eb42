//! Chooses each step's configuration. Nothing else in a plan does.

use rayon::prelude::*;

use super::schedule::{Schedule, Task};
use crate::backend::{Bounds, Config, Device};
use crate::error::Result;

/// The configuration that the device ranks first for each task, within the bounds.
///
/// No template serves every kind of step, so one that the bounds name is used wherever it can be. It is an error if
/// that is nowhere.
pub(super) fn configs(device: &Device, schedule: &Schedule, bounds: &Bounds) -> Result<Vec<Config>> {
    let best = |task: &Task, bounds: &Bounds| {
        let ranked = device.configurations(&task.problem, bounds).map_err(|error| task.blame(error));
        Ok(ranked?.swap_remove(0))
    };
    let bounded: Vec<Result<Config>> = schedule.tasks.par_iter().map(|task| best(task, bounds)).collect();
    let fallback = if bounded.iter().any(Result::is_ok) { bounds.any_template() } else { bounds.clone() };
    let settle = |(config, task): (Result<Config>, _)| config.or_else(|_| best(task, &fallback));
    let configs: Vec<_> = bounded.into_iter().zip(&schedule.tasks).map(settle).collect::<Result<_>>()?;
    bounds.check_applied(&configs)?;
    Ok(configs)
}

/// Enough candidates at a time to keep every thread compiling, and no more, since each holds the weights.
pub(super) fn batches(configs: &[Config]) -> impl Iterator<Item = &[Config]> {
    configs.chunks(2 * rayon::current_num_threads())
}
