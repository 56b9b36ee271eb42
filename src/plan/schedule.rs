//! What a plan will run, before any kernel is chosen: problems in order, and where each reads and writes.

use super::arena::Lifetime;
use super::{Port, cost};
use crate::backend::{Bounds, Config, Device, Prepared, View};
use crate::error::{Error, Result};
use crate::graph::Value;
use crate::op::{Problem, Sequence};
use crate::tensor::{Tensor, TensorDesc};

/// A block of memory, by its number among those of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Storage {
    Input(usize),
    Output(usize),
    Constant(usize),
    /// A part of the arena.
    Temporary(usize),
}

/// Where a tensor lies: `offset` bytes into its storage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Place {
    pub storage: Storage,
    pub offset: usize,
    pub desc: TensorDesc,
}

/// Why a task is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// It is a node of the fused graph.
    Computes(Value),
    /// It moves a value of the fused graph to another layout or place.
    Reorders(Value),
}

/// One kernel's work.
#[derive(Clone, Debug)]
pub(super) struct Task {
    /// The node's name and the task's purpose, unless the schedule is a lone problem's.
    pub node: Option<(String, Purpose)>,
    pub problem: Problem,
    /// One for each input of the problem, or of the sequence.
    pub reads: Vec<Place>,
    pub write: Place,
    /// The sequence that it runs, of which `node` and `problem` are then only the main member's.
    pub joined: Option<Joined>,
}

/// Several nodes in one task.
#[derive(Clone, Debug)]
pub(super) struct Joined {
    pub sequence: Sequence,
    /// What each member computes.
    pub values: Vec<Value>,
    /// A temporary for each earlier result that is stored.
    pub kept: Vec<Place>,
}

#[derive(Clone, Default)]
pub(super) struct Schedule {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub constants: Vec<Tensor>,
    pub tasks: Vec<Task>,
    /// One for each temporary.
    pub lifetimes: Vec<Lifetime>,
}

impl Schedule {
    /// No tasks yet, and the problem's inputs and result as its own.
    pub(super) fn with_ports_of(problem: &Problem) -> Self {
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

    /// One task of another schedule, alone.
    pub(super) fn of_task(task: &Task) -> Self {
        let Some(mut joined) = task.joined.clone() else { return Self::of_problem(&task.problem) };
        let mut schedule = Self::with_ports(&joined.sequence.inputs, task.write.desc);
        joined.kept.iter_mut().for_each(|place| *place = schedule.temporary(place.desc));
        let (reads, write) = (schedule.input_places(), Place::whole(Storage::Output(0), task.write.desc));
        schedule.push(Task { joined: Some(joined), ..Task::new(None, task.problem.clone(), reads, write) });
        schedule
    }

    /// The problem as one task.
    pub(super) fn of_problem(problem: &Problem) -> Self {
        let mut schedule = Self::with_ports_of(problem);
        let write = Place::whole(Storage::Output(0), problem.dst().desc);
        schedule.push(Task::new(None, problem.clone(), schedule.input_places(), write));
        schedule
    }

    pub(super) fn input_places(&self) -> Vec<Place> {
        let place = |(index, port): (_, &Port)| Place::whole(Storage::Input(index), port.desc);
        self.inputs.iter().enumerate().map(place).collect()
    }

    /// Room in the arena for the next task to write.
    pub(super) fn temporary(&mut self, desc: TensorDesc) -> Place {
        let now = self.tasks.len();
        self.lifetimes.push(Lifetime { bytes: desc.span_bytes(), first: now, last: now });
        Place::whole(Storage::Temporary(self.lifetimes.len() - 1), desc)
    }

    pub(super) fn push(&mut self, task: Task) {
        for read in &task.reads {
            if let Storage::Temporary(index) = read.storage {
                self.lifetimes[index].last = self.tasks.len();
            }
        }
        self.tasks.push(task);
    }

    /// The same values, computed by other tasks. Only the temporaries that those write are left.
    pub(super) fn with_tasks(mut self, tasks: Vec<Task>) -> Self {
        let mut renamed = vec![Storage::Temporary(usize::MAX); self.lifetimes.len()];
        (self.tasks, self.lifetimes) = (Vec::new(), Vec::new());
        for mut task in tasks {
            for read in &mut task.reads {
                read.storage = read.temporary().map_or(read.storage, |index| renamed[index]);
            }
            for write in task.joined.iter_mut().flat_map(|joined| &mut joined.kept).chain([&mut task.write]) {
                if let Some(index) = write.temporary() {
                    *write = self.temporary(write.desc);
                    renamed[index] = write.storage;
                }
            }
            self.push(task);
        }
        self
    }
}

impl Place {
    pub(super) fn whole(storage: Storage, desc: TensorDesc) -> Self {
        Self { storage, offset: 0, desc }
    }

    /// Its number among the temporaries, if it lies in one.
    pub(super) fn temporary(&self) -> Option<usize> {
        if let Storage::Temporary(index) = self.storage { Some(index) } else { None }
    }

    /// This place in the view of its whole storage, which may have gaps only if it is the place itself.
    pub(super) fn within<'a>(&self, whole: View<'a>) -> Result<View<'a>> {
        if self.desc.same_layout(whole.desc()) { Ok(whole) } else { whole.part(self.offset, self.desc) }
    }
}

impl Task {
    pub(super) fn new(
        node: Option<(String, Purpose)>,
        problem: Problem,
        reads: Vec<Place>,
        write: Place,
    ) -> Self {
        Self { node, problem, reads, write, joined: None }
    }

    /// All that it computes, in order.
    pub(super) fn problems(&self) -> Vec<&Problem> {
        self.joined.as_ref().map_or(vec![&self.problem], |joined| joined.sequence.problems().collect())
    }

    pub(super) fn sequence(&self) -> Sequence {
        self.joined.as_ref().map_or_else(|| Sequence::of(&self.problem), |joined| joined.sequence.clone())
    }

    pub(super) fn signature(&self) -> String {
        self.joined.as_ref().map_or_else(|| self.problem.signature(), |joined| joined.sequence.signature())
    }

    /// As [`cost::bytes`], without the results that stay inside the kernel.
    pub(super) fn bytes(&self) -> usize {
        self.joined
            .as_ref()
            .map_or_else(|| cost::bytes(&self.problem), |joined| cost::sequence_bytes(&joined.sequence))
    }

    /// Where it stores results other than the last.
    pub(super) fn kept(&self) -> &[Place] {
        self.joined.as_ref().map_or(&[], |joined| &joined.kept)
    }

    /// The ways in which the device can run it, the likely fastest first.
    pub(super) fn configurations(&self, device: &Device, bounds: &Bounds) -> Result<Vec<Config>> {
        let ranked = match &self.joined {
            Some(joined) => device.sequence_configurations(&joined.sequence, bounds),
            None => device.configurations(&self.problem, bounds),
        };
        ranked.map_err(|error| self.blame(error))
    }

    pub(super) fn prepare(&self, device: &Device, config: &Config) -> Result<Prepared> {
        let prepared = match &self.joined {
            Some(joined) => device.prepare_sequence(&joined.sequence, config),
            None => device.prepare_with(&self.problem, config),
        };
        prepared.map_err(|error| self.blame(error))
    }

    /// Names the node in an error.
    pub(super) fn blame(&self, error: Error) -> Error {
        match &self.node {
            Some((name, _)) => error.context(format_args!("node {name:?}")),
            None => error,
        }
    }
}
