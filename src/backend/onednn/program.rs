//! What a problem is lowered to: primitives and loops, over slots of memory.

use std::any::Any;
use std::sync::Arc;

use super::api::{Engine, Mapping, Threads};
use super::call::Call;
use super::loops::{Frame, Lookup, Loop, Scan};
use crate::backend::{Addresses, Kernel, Queue};
use crate::error::Result;
use crate::op::{Operand, Source};

/// Where a tensor starts. Inside a program, `Source::Input` counts these.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Slot {
    /// So many bytes into the input at this position.
    Input { position: usize, offset: usize },
    /// So many bytes into the result that a sequence keeps at this position.
    Kept { position: usize, offset: usize },
    /// So many bytes into the destination.
    Destination(usize),
    /// So many bytes into the workspace.
    Workspace(usize),
}

pub(super) enum Step {
    Call(Arc<Call>),
    Loop(Box<dyn Loop>),
    Lookup(Box<Lookup>),
    /// Steps that would lose a NaN, and those that run instead when the scan finds that one could arise.
    Guarded {
        scan: Scan,
        usual: Vec<Step>,
        careful: Vec<Step>,
    },
}

pub(super) type Derived = Box<dyn Any + Send + Sync>;

pub(super) struct Program {
    pub engine: Arc<Engine>,
    pub slots: Vec<Slot>,
    pub steps: Vec<Step>,
    pub workspace_bytes: usize,
    /// Those that share each step.
    pub threads: Threads,
    /// What lowering made of the constants, which other programs can use while this one holds it.
    pub derived: Vec<Arc<Derived>>,
}

impl Program {
    fn names(&self, steps: &[Step]) -> String {
        let host = if self.engine.is_asynchronous { "mapped-loop" } else { "loop" };
        let name = |step: &Step| match step {
            Step::Call(call) => call.name(),
            Step::Loop(body) => format!("{host}:{}", body.name()),
            Step::Lookup(_) => format!("{host}:lookup"),
            Step::Guarded { usual, .. } => format!("{host}:scan+{}", self.names(usual)),
        };
        steps.iter().map(name).collect::<Vec<_>>().join("+")
    }

    /// # Safety
    /// As for [`Kernel::launch`], with the addresses that `locate` gives.
    pub unsafe fn run_at(&self, queue: &dyn Queue, locate: &(dyn Fn(Slot) -> usize + Sync)) -> Result<()> {
        // SAFETY: the conditions are this function's own.
        unsafe { self.run(&self.steps, queue, &|slot| locate(self.slots[slot])) }
    }

    /// # Safety
    /// As for [`Kernel::launch`].
    unsafe fn run(
        &self,
        steps: &[Step],
        queue: &dyn Queue,
        address_of: &(dyn Fn(usize) -> usize + Sync),
    ) -> Result<()> {
        for step in steps {
            // SAFETY: lowering keeps each step inside the tensors that the caller vouches for, and the workspace.
            unsafe {
                match step {
                    Step::Call(call) => call.launch(queue, address_of)?,
                    Step::Loop(body) => {
                        self.on_host(queue, address_of, body.tensors(), |frame| body.run(frame))?
                    }
                    Step::Lookup(lookup) => {
                        self.on_host(queue, address_of, &lookup.tensors, |frame| lookup.run(frame))??
                    }
                    Step::Guarded { scan, usual, careful } => {
                        let is_tame =
                            self.on_host(queue, address_of, &scan.tensors, |frame| scan.is_tame(frame))?;
                        self.run(if is_tame { usual } else { careful }, queue, address_of)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Gives `work` host addresses for `tensors`. An asynchronous engine has to finish its work and map them.
    ///
    /// # Safety
    /// As for [`Kernel::launch`].
    unsafe fn on_host<T>(
        &self,
        queue: &dyn Queue,
        address_of: &(dyn Fn(usize) -> usize + Sync),
        tensors: &[Operand],
        work: impl FnOnce(&Frame<'_>) -> T,
    ) -> Result<T> {
        let threads = self.threads;
        if !self.engine.is_asynchronous {
            return Ok(work(&Frame { threads, address_of }));
        }
        queue.wait()?;
        let mut spans = vec![0; self.slots.len()];
        for tensor in tensors {
            if let Source::Input(slot) = tensor.source {
                spans[slot] = tensor.desc.span_bytes().max(spans[slot]);
            }
        }
        let map = |(slot, bytes)| {
            // SAFETY: the tensor is in that slot, and the queue is idle.
            (bytes > 0).then(|| unsafe { Mapping::new(&self.engine, address_of(slot), bytes) }).transpose()
        };
        let mappings = spans.into_iter().enumerate().map(map).collect::<Result<Vec<_>>>()?;
        let address_of = &|slot: usize| mappings[slot].as_ref().map_or(0, |mapping| mapping.host_address);
        let outcome = work(&Frame { threads, address_of });
        mappings.into_iter().flatten().try_for_each(Mapping::finish)?;
        Ok(outcome)
    }
}

impl Kernel for Program {
    fn implementation(&self) -> String {
        self.names(&self.steps)
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    unsafe fn launch(&self, queue: &dyn Queue, addresses: &Addresses<'_>) -> Result<()> {
        let locate = |slot| match slot {
            Slot::Input { position, offset } => addresses.inputs[position] + offset,
            Slot::Kept { position, offset } => addresses.kept[position] + offset,
            Slot::Destination(offset) => addresses.dst + offset,
            Slot::Workspace(offset) => addresses.workspace + offset,
        };
        // SAFETY: the conditions are this function's own.
        unsafe { self.run_at(queue, &locate) }
    }
}
