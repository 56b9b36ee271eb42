//! What a plan will run, before any kernel is chosen: problems in order, and where each reads and writes.

use std::collections::HashMap;

use super::arena::Lifetime;
use crate::backend::{Bounds, Config, Device, Prepared, View};
use crate::error::{Error, Result};
use crate::graph::{Value, ViewOp};
use crate::op::{Problem, Sequence};
use crate::tensor::{Tensor, TensorDesc};

/// An input or an output of a plan.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The graph's name for it.
    pub name: String,
    /// Its type and shape. It is row-major.
    pub desc: TensorDesc,
}

/// A block of memory, by its number among those of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    Input(usize),
    Output(usize),
    Constant(usize),
    /// A part of the arena.
    Temporary(usize),
}

/// Where a tensor lies: `offset` bytes into its storage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Place {
    pub storage: Storage,
    pub offset: usize,
    pub desc: TensorDesc,
}

/// Why a task is there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Its members compute these values of the fused graph. A [shuffle](Sequence::shuffle) at the end has no value.
    Computes(Vec<Value>),
    /// It moves a value of the fused graph to another layout or place.
    Reorders(Value),
}

/// One kernel's work.
#[derive(Clone, Debug)]
pub(crate) struct Task {
    /// The name of the main member's node, and the task's purpose. A schedule that has no graph has neither.
    pub node: Option<(String, Purpose)>,
    pub sequence: Sequence,
    /// One for each input of the sequence.
    pub reads: Vec<Place>,
    /// A temporary for each earlier result that the sequence keeps.
    pub kept: Vec<Place>,
    pub write: Place,
}

#[derive(Clone, Default)]
pub(crate) struct Schedule {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub constants: Vec<Tensor>,
    pub tasks: Vec<Task>,
    /// One for each temporary.
    pub lifetimes: Vec<Lifetime>,
}

impl Schedule {
    /// An empty schedule whose ports are the problem's inputs and result.
    pub(crate) fn with_ports_of(problem: &Problem) -> Self {
        Self::with_ports(problem.inputs(), problem.dst().desc)
    }

    fn with_ports(inputs: &[TensorDesc], result: TensorDesc) -> Self {
        let input = |(position, &desc): (usize, _)| Port { name: position.to_string(), desc };
        Self {
            inputs: inputs.iter().enumerate().map(input).collect(),
            outputs: vec![Port { name: "result".into(), desc: result }],
            ..Self::default()
        }
    }

    /// The sequence as its only task.
    pub(crate) fn of_sequence(sequence: Sequence) -> Self {
        let mut schedule = Self::with_ports(&sequence.inputs, sequence.last().dst().desc);
        let kept = sequence.kept_results().map(|desc| schedule.temporary(desc)).collect();
        let write = Place::whole(Storage::Output(0), sequence.last().dst().desc);
        schedule.push(Task { node: None, sequence, reads: schedule.input_places(), kept, write });
        schedule
    }

    pub(crate) fn of_problem(problem: &Problem) -> Self {
        Self::of_sequence(Sequence::of(problem))
    }

    pub(crate) fn input_places(&self) -> Vec<Place> {
        let place = |(index, port): (_, &Port)| Place::whole(Storage::Input(index), port.desc);
        self.inputs.iter().enumerate().map(place).collect()
    }

    /// Adds a temporary, which the next task to be pushed will write.
    pub(crate) fn temporary(&mut self, desc: TensorDesc) -> Place {
        Place::whole(self.reserve(desc.span_bytes()), desc)
    }

    fn reserve(&mut self, bytes: usize) -> Storage {
        let now = self.tasks.len();
        self.lifetimes.push(Lifetime { bytes, first: now, last: now });
        Storage::Temporary(self.lifetimes.len() - 1)
    }

    pub(crate) fn push(&mut self, task: Task) {
        for index in task.reads.iter().chain(&task.kept).chain([&task.write]).filter_map(Place::temporary) {
            self.lifetimes[index].last = self.tasks.len();
        }
        self.tasks.push(task);
    }

    /// Replaces the tasks with others that compute the same outputs. Temporaries are renumbered, their lifetimes are
    /// computed again, and those that no task writes are dropped.
    pub(crate) fn with_tasks(mut self, tasks: Vec<Task>) -> Self {
        let (old, mut renamed) = (std::mem::take(&mut self.lifetimes), HashMap::new());
        self.tasks.clear();
        for mut task in tasks {
            for place in task.reads.iter_mut().chain(&mut task.kept).chain([&mut task.write]) {
                if let Some(index) = place.temporary() {
                    place.storage = *renamed.entry(index).or_insert_with(|| self.reserve(old[index].bytes));
                }
            }
            self.push(task);
        }
        self
    }
}

impl Place {
    pub(crate) fn whole(storage: Storage, desc: TensorDesc) -> Self {
        Self { storage, offset: 0, desc }
    }

    /// Where a view of it lies, if strides can express the view.
    pub(crate) fn viewed(&self, view: &ViewOp) -> Option<Self> {
        let (desc, offset) = view.layout(&self.desc)?;
        Some(Self { storage: self.storage, offset: self.offset + offset, desc })
    }

    /// Its number among the temporaries, if it lies in one.
    pub(crate) fn temporary(&self) -> Option<usize> {
        if let Storage::Temporary(index) = self.storage { Some(index) } else { None }
    }

    /// The view of this place, given the view of its storage. A storage with gaps can only be used whole.
    pub(crate) fn within<'a>(&self, whole: View<'a>) -> Result<View<'a>> {
        if self.desc.same_layout(whole.desc()) { Ok(whole) } else { whole.part(self.offset, self.desc) }
    }
}

impl Task {
    pub(crate) fn new(
        node: Option<(String, Purpose)>,
        problem: Problem,
        reads: Vec<Place>,
        write: Place,
    ) -> Self {
        Self { node, sequence: Sequence::of(&problem), reads, kept: Vec::new(), write }
    }

    /// The problem that stands for the task in reports.
    pub(crate) fn problem(&self) -> &Problem {
        &self.sequence.members[self.sequence.main_member()].problem
    }

    /// The value of the fused graph that each member computes. A reorder has none.
    pub(crate) fn values(&self) -> &[Value] {
        if let Some((_, Purpose::Computes(values))) = &self.node { values } else { &[] }
    }

    pub(crate) fn signature(&self) -> String {
        self.sequence.signature()
    }

    /// The ways in which the device can run it, the likely fastest first.
    pub(crate) fn configurations(&self, device: &Device, bounds: &Bounds) -> Result<Vec<Config>> {
        device.sequence_configurations(&self.sequence, bounds).map_err(|error| self.blame(error))
    }

    pub(crate) fn prepare(&self, device: &Device, config: &Config) -> Result<Prepared> {
        device.prepare_sequence(self.sequence.clone(), config).map_err(|error| self.blame(error))
    }

    /// Names the node in an error.
    pub(crate) fn blame(&self, error: Error) -> Error {
        match &self.node {
            Some((name, _)) => error.context(format_args!("node {name:?}")),
            None => error,
        }
    }
}
