//! A lowered problem: a list of oneDNN primitives and of our own loops, which name their tensors by slot.

use std::any::Any;
use std::sync::Arc;

use super::api::{Engine, Mapping, Threads};
use super::call::Call;
use super::loops::{CachedAttention, Frame, Lookup, Loop, Scan, Scatter};
use super::staging::{self, Staging};
use crate::backend::{Bindings, Kernel, Queue};
use crate::error::Result;
use crate::op::{Operand, Source};

/// One of the buffers that a launch is given.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Buffer {
    Input(usize),
    /// The intermediate result that a sequence stores at this position.
    Kept(usize),
    Destination,
    Workspace,
}

/// A buffer, and the byte offset of a tensor in it. Inside a program, `Source::Input` indexes [`Program::slots`].
pub(super) type Slot = (Buffer, usize);

pub(super) enum Step {
    /// A primitive, and those of its tensors that may need an aligned copy.
    Call(Arc<Call>, Vec<Staging>),
    /// A loop, with its name in the log.
    Loop(&'static str, Box<dyn Loop>),
    Lookup(Box<Lookup>),
    Scatter(Box<Scatter>),
    CachedAttention(Box<CachedAttention>),
    /// A choice made at each run. The `fast` steps would turn NaN into a number, so the `fallback` steps run in their
    /// place if the scan finds a NaN, or a value large enough to cause one.
    Guarded {
        scan: Scan,
        fast: Vec<Step>,
        fallback: Vec<Step>,
    },
}

/// Whether an implementation is one of oneDNN's optimized kernels, and not its reference code.
pub(super) fn is_optimized(implementation: &str) -> bool {
    !implementation.contains("ref")
}

pub(super) type Derived = Box<dyn Any + Send + Sync>;

pub(super) struct Program {
    pub engine: Arc<Engine>,
    pub slots: Vec<Slot>,
    pub steps: Vec<Step>,
    pub workspace_bytes: usize,
    /// See [`Kernel::slow_path`].
    pub slow_path: Option<&'static str>,
    /// The threads that work on each step.
    pub threads: Threads,
    /// Packed weights and other values derived from constants. Other programs can share them while this one lives.
    pub derived: Vec<Arc<Derived>>,
}

impl Program {
    fn names(&self, steps: &[Step]) -> String {
        let host = if self.engine.is_asynchronous { "mapped-loop" } else { "loop" };
        let name = |step: &Step| match step {
            Step::Call(call, _) => call.name(),
            Step::Loop(name, _) => format!("{host}:{name}"),
            Step::Lookup(_) => format!("{host}:lookup"),
            Step::Scatter(_) => format!("{host}:scatter"),
            Step::CachedAttention(_) => format!("{host}:cached_attention"),
            Step::Guarded { fast, .. } => format!("{host}:scan+{}", self.names(fast)),
        };
        steps.iter().map(name).collect::<Vec<_>>().join("+")
    }

    /// # Safety
    /// As for [`Kernel::launch`], with the addresses that `locate` gives.
    pub unsafe fn run_at(&self, queue: &dyn Queue, locate: &(dyn Fn(Buffer) -> usize + Sync)) -> Result<()> {
        // SAFETY: the conditions are this function's own.
        unsafe { self.run(&self.steps, queue, &|slot| locate(self.slots[slot].0) + self.slots[slot].1) }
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
                    Step::Call(call, tensors) => staging::launch(call, tensors, queue, address_of)?,
                    Step::Loop(_, body) => {
                        self.on_host(queue, address_of, body.tensors(), |frame| body.run(frame))?
                    }
                    Step::Lookup(lookup) => {
                        self.on_host(queue, address_of, &lookup.tensors, |frame| lookup.run(frame))??
                    }
                    Step::Scatter(scatter) => {
                        self.on_host(queue, address_of, &scatter.tensors, |frame| scatter.run(frame))??
                    }
                    Step::CachedAttention(body) => {
                        self.on_host(queue, address_of, &body.tensors, |frame| body.run(frame))??
                    }
                    Step::Guarded { scan, fast, fallback } => {
                        let is_in_range =
                            self.on_host(queue, address_of, &scan.tensors, |frame| scan.is_in_range(frame))?;
                        self.run(if is_in_range { fast } else { fallback }, queue, address_of)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Calls `work` with host addresses for `tensors`. On an asynchronous engine it first waits for the queue and
    /// maps them.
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

    fn slow_path(&self) -> Option<&'static str> {
        let is_reference = |step: &Step| matches!(step, Step::Call(call, _) if !is_optimized(&call.name()));
        let on_reference = self.steps.iter().any(is_reference);
        self.slow_path
            .or(on_reference.then_some("oneDNN has only its reference kernel for these types and shapes"))
    }

    fn falls_back_to_host(&self) -> bool {
        self.engine.is_asynchronous && self.steps.iter().any(|step| !matches!(step, Step::Call(..)))
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    unsafe fn launch(&self, queue: &dyn Queue, bindings: &Bindings<'_>) -> Result<()> {
        let locate = |buffer| match buffer {
            Buffer::Input(position) => bindings.input(position).address(),
            Buffer::Kept(position) => bindings.kept(position).address(),
            Buffer::Destination => bindings.dst.address(),
            Buffer::Workspace => bindings.workspace.address(),
        };
        // SAFETY: the conditions are this function's own.
        unsafe { self.run_at(queue, &locate) }
    }
}
