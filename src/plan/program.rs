//! A schedule with its kernels prepared and its temporaries placed, and the loop that queues it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

use super::arena::Arena;
use super::cost;
use super::schedule::{Place, Purpose, Schedule, Storage, Task};
use crate::backend::{Buffer, Config, Device, Prepared, Stream, View, ViewMut};
use crate::error::Result;
use crate::op::Problem;
use crate::tensor::{DType, TensorDesc};

/// A callback that is given the number of parts of some long work that are done, and their total. Any thread may call it.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// One kernel of a plan.
#[derive(Clone)]
pub struct Step {
    pub(crate) task: Task,
    pub(crate) prepared: Arc<Prepared>,
}

impl Step {
    /// The model's name for the step's main node.
    pub fn node(&self) -> &str {
        self.task.node.as_ref().map_or("", |(name, _)| name)
    }

    /// The name of its operation, which is `reorder` if it only changes a layout.
    pub fn op(&self) -> &'static str {
        match self.task.node {
            Some((_, Purpose::Reorders(_))) => "reorder",
            _ => self.problem().op().name(),
        }
    }

    /// What it computes, in the layouts that the plan chose. Of several [`problems`](Self::problems), it is the
    /// last product, or else the first.
    pub fn problem(&self) -> &Problem {
        self.task.problem()
    }

    /// Every problem that the kernel runs, in order: more than one where the device fuses across layers.
    pub fn problems(&self) -> Vec<&Problem> {
        self.task.sequence.problems().collect()
    }

    /// The type, shape and layout of its last result.
    pub fn destination(&self) -> &TensorDesc {
        &self.task.write.desc
    }

    /// As [`cost::bytes`], without the results that stay inside the kernel.
    pub fn bytes(&self) -> usize {
        cost::sequence_bytes(&self.task.sequence)
    }

    /// The configuration that was chosen.
    pub fn config(&self) -> &Config {
        self.prepared.config()
    }

    /// The name of the code that runs.
    pub fn implementation(&self) -> String {
        self.prepared.implementation()
    }

    /// If it runs on a slow general path, what kept it from the fast one.
    pub fn slow_path(&self) -> Option<String> {
        self.prepared.slow_path()
    }
}

/// Clones share their kernels and constants.
#[derive(Clone)]
pub(crate) struct Program {
    pub device: Device,
    pub steps: Vec<Step>,
    constants: Arc<[Buffer]>,
    arena: Arena,
    /// The most that any one step needs for itself. It follows the arena in the workspace.
    scratch_bytes: usize,
}

impl Program {
    /// Prepares the tasks in parallel, each with its configuration.
    pub(crate) fn prepare(device: &Device, schedule: &Schedule, configs: &[Config]) -> Result<Self> {
        Self::prepare_by(device, schedule, &|_, _| {}, |step, task| task.prepare(device, &configs[step]))
    }

    /// As [`prepare`](Self::prepare), with progress reports and a function that prepares the task at each position.
    pub(crate) fn prepare_by(
        device: &Device,
        schedule: &Schedule,
        progress: Progress<'_>,
        prepare: impl Fn(usize, &Task) -> Result<Prepared> + Sync,
    ) -> Result<Self> {
        let (done, total) = (AtomicUsize::new(0), schedule.tasks.len());
        let prepare = |(step, task): (usize, &Task)| {
            let prepared = Arc::new(prepare(step, task)?);
            progress(done.fetch_add(1, Ordering::Relaxed) + 1, total);
            Ok(Step { task: task.clone(), prepared })
        };
        let steps = earliest_error(schedule.tasks.par_iter().enumerate().with_max_len(1).map(prepare))?;
        Ok(Self {
            device: device.clone(),
            constants: schedule
                .constants
                .iter()
                .map(|tensor| device.upload(tensor))
                .collect::<Result<_>>()?,
            arena: Arena::new(&schedule.lifetimes),
            scratch_bytes: steps.iter().map(|step| step.prepared.workspace_bytes()).max().unwrap_or(0),
            steps,
        })
    }

    /// A copy in which `steps` are prepared in another configuration.
    pub(crate) fn with_config(&self, steps: &[usize], config: &Config) -> Result<Self> {
        let prepared = earliest_error(
            steps.par_iter().map(|&step| self.steps[step].task.prepare(&self.device, config)),
        )?;
        let mut changed = self.clone();
        for (&step, prepared) in steps.iter().zip(prepared) {
            changed.scratch_bytes = changed.scratch_bytes.max(prepared.workspace_bytes());
            changed.steps[step].prepared = Arc::new(prepared);
        }
        Ok(changed)
    }

    /// Views of the intermediate results that the last step keeps in the workspace.
    pub(crate) fn last_kept<'a>(&self, workspace: &'a Buffer) -> Result<Vec<View<'a>>> {
        let kept =
            self.steps.last().into_iter().flat_map(|step| &step.task.kept).filter_map(|place| {
                Some((self.arena.offsets[place.temporary()?] + place.offset, place.desc))
            });
        kept.map(|(offset, desc)| workspace.view().part(offset, desc)).collect()
    }

    pub(crate) fn all_steps(&self) -> Range<usize> {
        0..self.steps.len()
    }

    pub(crate) fn constant_bytes(&self) -> usize {
        let held = self.steps.iter().flat_map(Step::problems).map(cost::constant_bytes);
        held.chain(self.constants.iter().map(|buffer| buffer.desc().span_bytes())).sum()
    }

    pub(crate) fn workspace_bytes(&self) -> usize {
        self.arena.bytes.saturating_add(self.scratch_bytes)
    }

    pub(crate) fn workspace(&self) -> Result<Buffer> {
        self.device.zeros(TensorDesc::new(DType::U8, &[self.workspace_bytes()])?)
    }

    /// Queues some of the steps. The views match the schedule's ports.
    pub(crate) fn run(
        &self,
        steps: Range<usize>,
        stream: &Stream,
        inputs: &[View<'_>],
        outputs: &mut [ViewMut<'_>],
        workspace: ViewMut<'_>,
    ) -> Result<()> {
        let (mut arena, mut scratch) = workspace.split_at(self.arena.bytes)?;
        self.steps[steps].iter().try_for_each(|step| {
            let queued = self.queue(step, stream, inputs, outputs, arena.reborrow(), scratch.reborrow());
            queued.map_err(|error| step.task.blame(error))
        })
    }

    fn queue(
        &self,
        Step { task, prepared }: &Step,
        stream: &Stream,
        inputs: &[View<'_>],
        outputs: &mut [ViewMut<'_>],
        arena: ViewMut<'_>,
        scratch: ViewMut<'_>,
    ) -> Result<()> {
        // The destination is split off first, so that the inputs cannot alias it.
        let mut arena = arena.divide();
        let (dst, before, after): (_, &[ViewMut<'_>], &[ViewMut<'_>]) = match task.write.storage {
            Storage::Temporary(index) => {
                (arena.take(self.arena.offsets[index] + task.write.offset, task.write.desc)?, outputs, &[])
            }
            Storage::Output(index) => {
                let (before, rest) = outputs.split_at_mut(index);
                let (output, after) = rest.split_at_mut(1);
                let (whole, desc) = (output[0].reborrow(), task.write.desc);
                let dst = if whole.desc().same_layout(&desc) { whole } else { whole.part(0, desc)? };
                (dst, before, after)
            }
            Storage::Input(_) | Storage::Constant(_) => unreachable!("no task writes an input or a constant"),
        };
        let keep = |place: &Place| {
            let index = place.temporary().expect("only a last result can be an output");
            arena.take(self.arena.offsets[index] + place.offset, place.desc)
        };
        let mut kept: Vec<_> = task.kept.iter().map(keep).collect::<Result<_>>()?;
        let view = |place: &Place| match place.storage {
            Storage::Temporary(index) => arena.part(self.arena.offsets[index] + place.offset, place.desc),
            Storage::Input(index) => place.within(inputs[index]),
            Storage::Constant(index) => place.within(self.constants[index].view()),
            Storage::Output(index) => {
                place.within(before.get(index).unwrap_or_else(|| &after[index - before.len() - 1]).view())
            }
        };
        let inputs: Vec<_> = task.reads.iter().map(view).collect::<Result<_>>()?;
        prepared.run_keeping(stream, &inputs, &mut kept, dst, scratch)
    }
}

/// Collects the results. Of several errors it gives the first in their order, not in time, so that every run reports the same.
pub(crate) fn earliest_error<T: Send>(results: impl ParallelIterator<Item = Result<T>>) -> Result<Vec<T>> {
    results.collect::<Vec<_>>().into_iter().collect()
}
