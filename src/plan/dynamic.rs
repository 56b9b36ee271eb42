//! Kernels that are chosen and compiled once, and then serve a model at any shape.

use std::collections::{HashMap, HashSet};

use super::choice::first_unspilled;
use super::executable::Executable;
use super::program::Program;
use super::schedule::{Schedule, Task};
use super::{Options, choice, join, lower};
use crate::backend::{Bounds, Config, Device, Pins, Prepared, Specialization};
use crate::error::{Result, ensure};
use crate::fuse::Fuser;
use crate::graph::Graph;
use crate::op::Problem;

/// What a task is in the model, whatever its shapes: its main node, and the names of its operations.
pub(super) type Role = (Option<String>, Vec<&'static str>);

pub(super) fn role(task: &Task) -> Role {
    let operations = task.sequence.problems().map(|problem| problem.op().name());
    (task.node.as_ref().map(|(name, _)| name.clone()), operations.collect())
}

/// Prepares a task in the configuration that its role had `before`. If there is none, or it no longer fits, the task
/// takes the first that suits of those that `rank` gives.
pub(super) fn prepare_as_before(
    device: &Device,
    task: &Task,
    before: &HashMap<Role, Config>,
    bounds: &Bounds,
    rank: impl Fn(&Bounds) -> Result<Vec<Config>>,
) -> Result<Prepared> {
    let prepare = |config: &Config| task.prepare(device, config);
    if let Some(Ok(prepared)) = before.get(&role(task)).map(prepare) {
        return Ok(prepared);
    }
    first_unspilled(&rank(bounds).or_else(|_| rank(&bounds.any_template()))?, prepare)
}

pub(crate) struct DynamicPlan {
    device: Device,
    fuser: Fuser,
    bounds: Bounds,
    /// Whether the code must also serve images of any size.
    images_vary: bool,
    /// The configuration of each step's general kernel.
    configs: HashMap<Role, Config>,
    /// The most problems in a step, by the name of its first node.
    lengths: HashMap<String, usize>,
    /// These keep the general kernels loaded, and the packed weights on the device.
    samples: Vec<Executable>,
}

impl DynamicPlan {
    /// Chooses kernels for the first of these fused graphs, which differ only in their shapes. The others are bound
    /// too, so that any variant of the code that they need, as a batch of 1 may, is compiled now.
    pub fn new(device: &Device, samples: &[Graph], images_vary: bool, options: &Options<'_>) -> Result<Self> {
        let (fuser, bounds) = (options.fuser.clone(), options.bounds.clone());
        let (configs, lengths, kept) = Default::default();
        let mut plan =
            Self { device: device.clone(), fuser, bounds, images_vary, configs, lengths, samples: kept };
        let schedule = plan.schedule(&samples[0], |task| plan.general_configs(task, &plan.bounds).is_ok())?;
        let program = Program::prepare_by(device, &schedule, options.progress, |_, task| plan.prepare(task))?;
        plan.configs = program.steps.iter().map(|step| (role(&step.task), step.config().clone())).collect();
        for values in schedule.tasks.iter().map(Task::values).filter(|values| !values.is_empty()) {
            let length = plan.lengths.entry(samples[0][values[0]].name().into()).or_default();
            *length = values.len().max(*length);
        }
        plan.samples.push(Executable::new(schedule, program));
        for sample in &samples[1..] {
            plan.samples.extend(plan.bind(sample).ok());
        }
        Ok(plan)
    }

    /// Runs a fused graph on the general kernels. This works out sizes, offsets and launch arguments, and nothing more
    /// unless a step has no general kernel for these shapes.
    pub fn bind(&self, graph: &Graph) -> Result<Executable> {
        let prepare = |schedule: Schedule| {
            let program =
                Program::prepare_by(&self.device, &schedule, &|_, _| {}, |_, task| self.prepare(task))?;
            Ok(Executable::new(schedule, program))
        };
        let was_joined = |task: &Task| self.configs.contains_key(&role(task));
        let longest = |first: &Task| {
            first.node.as_ref().and_then(|(name, _)| self.lengths.get(name).copied()).unwrap_or(1)
        };
        // Asking the device about each join is slow, so that waits until one of them has failed.
        prepare(self.schedule_within(graph, longest, was_joined)?).or_else(|_| {
            let still_joins =
                |task: &Task| was_joined(task) && self.general_configs(task, &self.bounds).is_ok();
            prepare(self.schedule(graph, still_joins)?)
        })
    }

    /// Compiles the fastest kernels for the shapes of `general`, which [`bind`](Self::bind) made of `graph`.
    ///
    /// The results stay the same bit for bit. Integer sums are exact in any order, and a step that sums floats keeps its
    /// general kernel, since another tiling would round otherwise. It gives up with an error once `is_wanted` is false.
    pub fn specialize(
        &self,
        graph: &Graph,
        general: &Executable,
        tuned: Option<&Pins>,
        is_wanted: &(dyn Fn() -> bool + Sync),
    ) -> Result<Executable> {
        let (device, bounds) = (&self.device, &self.bounds);
        let sums_floats = |task: &Task| task.sequence.problems().any(Problem::sums_floats);
        let kept: HashSet<_> = general.steps().iter().map(|step| role(&step.task)).collect();
        let schedule = self.schedule(graph, |task| match sums_floats(task) {
            true => kept.contains(&role(task)),
            false => {
                tuned.is_none_or(|pins| pins.contains_key(&task.signature()))
                    && task.configurations(device, bounds).is_ok()
            }
        })?;
        let shortlists = choice::shortlists(device, &schedule, bounds, tuned)?;
        let program = Program::prepare_by(device, &schedule, &|_, _| {}, |step, task| {
            ensure!(is_wanted(), "the kernels are no longer wanted");
            match sums_floats(task) {
                true => self.prepare(task),
                false => first_unspilled(&shortlists[step], |config| task.prepare(device, config)),
            }
        })?;
        Ok(Executable::new(schedule, program))
    }

    fn schedule(&self, graph: &Graph, takes: impl Fn(&Task) -> bool) -> Result<Schedule> {
        let longest = if self.fuser.fuses_chains() { self.device.backend.longest_sequence() } else { 1 };
        self.schedule_within(graph, |_| longest, takes)
    }

    fn schedule_within(
        &self,
        graph: &Graph,
        longest: impl Fn(&Task) -> usize,
        takes: impl Fn(&Task) -> bool,
    ) -> Result<Schedule> {
        Ok(join::join(lower::lower(graph, self.device.backend.layout_preference())?, graph, longest, takes))
    }

    fn prepare(&self, task: &Task) -> Result<Prepared> {
        let rank = |bounds: &Bounds| self.general_configs(task, bounds);
        prepare_as_before(&self.device, task, &self.configs, &self.bounds, rank)
    }

    /// The task's configurations in their general form, the likely fastest first.
    fn general_configs(&self, task: &Task, bounds: &Bounds) -> Result<Vec<Config>> {
        let mut ranked = task.configurations(&self.device, bounds)?;
        ranked.retain(|config| {
            !self.images_vary || self.device.backend.serves_any_image(&task.sequence, config)
        });
        ensure!(!ranked.is_empty(), "no kernel serves images of any size");
        Ok(ranked.iter().map(|config| config.with_specialization(Specialization::General)).collect())
    }
}
