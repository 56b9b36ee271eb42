//! Adding steps and memory to a program.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Arc;

use super::derived::Recipe;
use super::{Lowering, Template};
use crate::backend::onednn::api::{Implementation, POINTER_ALIGNMENT, Primitive, Request, onednn_sys as sys};
use crate::backend::onednn::call::{Argument, Binding, Call};
use crate::backend::onednn::loops::{Frame, Scan};
use crate::backend::onednn::program::{Slot, Step};
use crate::backend::onednn::staging::Staging;
use crate::backend::{Allocation, Backend, WORKSPACE_ALIGNMENT};
use crate::error::Result;
use crate::op::{Operand, Source};
use crate::tensor::{Tensor, TensorDesc};

/// oneDNN's kernels may read a whole vector of a short constant.
const VECTOR_BYTES: usize = 64;

/// Whether an implementation is one of oneDNN's fast ones.
pub(super) fn is_tuned(implementation: &str) -> bool {
    !implementation.contains("ref")
}

impl Lowering<'_> {
    pub(super) fn slot(&mut self, slot: Slot) -> Source {
        self.program.slots.push(slot);
        Source::Input(self.program.slots.len() - 1)
    }

    /// Gives the slot of so many bytes of the workspace.
    pub(super) fn reserve(&mut self, bytes: usize) -> usize {
        self.program.slots.push(Slot::Workspace(self.reserved));
        self.reserved += bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
        self.program.workspace_bytes = self.program.workspace_bytes.max(self.reserved);
        self.program.slots.len() - 1
    }

    /// A tensor in the workspace.
    pub(super) fn scratch(&mut self, desc: TensorDesc) -> Operand {
        Operand { desc, source: Source::Input(self.reserve(desc.span_bytes())), quantization: None }
    }

    /// The part of a tensor that has the shape `dims` and begins at the index `start`.
    pub(super) fn part(&mut self, whole: &Operand, start: &[usize], dims: &[usize]) -> Result<Operand> {
        let elements: usize =
            start.iter().zip(whole.desc.strides()).map(|(index, stride)| index * stride).sum();
        let bytes = elements * whole.dtype().size();
        let desc = TensorDesc::strided(whole.dtype(), dims, whole.desc.strides())?;
        let source = match whole.source {
            Source::Constant(ref tensor) => {
                let copy =
                    |_: &mut Self| Tensor::from_bytes(desc, &tensor.bytes()[bytes..][..desc.span_bytes()]);
                Source::Constant(self.derived(whole, Recipe::new(("part", start, dims)), copy)?)
            }
            Source::Input(slot) => self.slot(match self.program.slots[slot] {
                Slot::Input { position, offset } => Slot::Input { position, offset: offset + bytes },
                Slot::Kept { position, offset } => Slot::Kept { position, offset: offset + bytes },
                Slot::Destination(offset) => Slot::Destination(offset + bytes),
                Slot::Workspace(offset) => Slot::Workspace(offset + bytes),
            }),
        };
        Ok(Operand { desc, source, quantization: whole.quantization.clone() })
    }

    /// For loops over constants, which run while the problem is prepared.
    pub(super) fn frame<'a>(&self, address_of: &'a (dyn Fn(usize) -> usize + Sync)) -> Frame<'a> {
        Frame { threads: self.engine.threads.alone(), address_of }
    }

    /// Takes back whatever `lower` added, if it declines.
    pub(super) fn attempt(&mut self, lower: impl FnOnce(&mut Self) -> Result<bool>) -> Result<bool> {
        let (steps, bytes) = (self.program.steps.len(), (self.reserved, self.program.workspace_bytes));
        let succeeded = lower(self)?;
        if !succeeded {
            self.program.steps.truncate(steps);
            (self.reserved, self.program.workspace_bytes) = bytes;
        }
        Ok(succeeded)
    }

    /// Lets later steps reuse the workspace that `lower` takes, so nothing that it makes there may outlive it.
    pub(super) fn scoped<T>(&mut self, lower: impl FnOnce(&mut Self) -> T) -> T {
        let reserved = self.reserved;
        let outcome = lower(self);
        self.reserved = reserved;
        outcome
    }

    /// Runs `fast` when every element of `watched` is tame, and `fallback` otherwise.
    pub(super) fn guarded(
        &mut self,
        watched: Vec<Operand>,
        fast: impl FnOnce(&mut Self) -> Result<bool>,
        fallback: impl FnOnce(&mut Self) -> Result<bool>,
    ) -> Result<bool> {
        if watched.is_empty() { fast(self) } else { self.guarded_by(Scan::new(watched), fast, fallback) }
    }

    pub(super) fn guarded_by(
        &mut self,
        scan: Scan,
        fast: impl FnOnce(&mut Self) -> Result<bool>,
        fallback: impl FnOnce(&mut Self) -> Result<bool>,
    ) -> Result<bool> {
        let first = self.program.steps.len();
        // A scan would bring an Intel GPU's tensors to the host, so there the caller goes on to a series of primitives.
        let avoids_host = self.engine.is_asynchronous && self.template != Template::Single;
        if avoids_host || self.is_careful || !self.scoped(fast)? {
            return Ok(false);
        }
        let fast = self.program.steps.split_off(first);
        self.is_careful = true;
        let succeeded = self.scoped(fallback)?;
        self.is_careful = false;
        let fallback = self.program.steps.split_off(first);
        self.program.steps.push(Step::Guarded { scan, fast, fallback });
        Ok(succeeded)
    }

    /// Adds the first implementation of `request` that `suits`.
    pub(super) fn primitive(&mut self, request: &Request, suits: &dyn Fn(&str) -> bool) -> Result<bool> {
        match Implementation::first(self.engine, self.program.threads, request, None, suits)? {
            Some(found) => self.push_request(found, request, None).map(|()| true),
            None => Ok(false),
        }
    }

    /// Adds an implementation of `request`, in which `packed` stands for the argument of its number.
    pub(super) fn push_request(
        &mut self,
        implementation: Implementation,
        request: &Request,
        packed: Option<Argument>,
    ) -> Result<()> {
        let replaced = packed.as_ref().map(|argument| argument.number);
        let others = request.arguments.iter().filter(|&&(number, _)| Some(number) != replaced);
        let others = others.map(|(number, operand)| self.argument(request, *number, operand));
        let arguments = others.chain(packed.map(Ok)).collect::<Result<_>>()?;
        self.push_call(implementation.compile()?, arguments)
    }

    pub(super) fn argument(&self, request: &Request, number: c_int, operand: &Operand) -> Result<Argument> {
        Ok(Argument { number, layout: request.layout(self.engine, operand)?, binding: self.bind(operand)? })
    }

    pub(super) fn push_call(&mut self, primitive: Primitive, arguments: Vec<Argument>) -> Result<()> {
        let arguments =
            with_scratchpad(&primitive, arguments, |bytes| Ok(Binding::Slot(self.reserve(bytes))))?;
        // A program that leaves threads idle runs on each of them.
        let launches = self.engine.threads.count() / self.program.threads.count();
        let staging = self.scoped(|this| this.staging(&arguments))?;
        self.program.steps.push(Step::Call(Call::new(primitive, arguments, launches)?, staging));
        Ok(())
    }

    /// Reserves an aligned copy of each argument that could be misaligned on an Intel GPU.
    fn staging(&mut self, arguments: &[Argument]) -> Result<Vec<Staging>> {
        let mut tensors = BTreeMap::new();
        for Argument { number, layout, binding } in arguments {
            let &Binding::Slot(slot) = binding else { continue };
            let is_aligned = matches!(self.program.slots[slot], Slot::Workspace(at) if at.is_multiple_of(POINTER_ALIGNMENT));
            if self.engine.is_asynchronous && !is_aligned {
                let (bytes, is_written) = tensors.entry(slot).or_insert((0, false));
                *bytes = layout.bytes().max(*bytes);
                *is_written |= *number == sys::DNNL_ARG_DST_0;
            }
        }
        let stage = |(slot, (bytes, is_written))| {
            let staging = Staging::new(self.engine, [slot, self.reserve(bytes)], bytes, is_written);
            staging.compile_for(self.program.slots[slot].offset()).map(|()| staging)
        };
        tensors.into_iter().map(stage).collect()
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<Arc<dyn Allocation>> {
        Ok(self.backend.allocate(bytes + VECTOR_BYTES)?.into())
    }

    fn bind(&self, operand: &Operand) -> Result<Binding> {
        match &operand.source {
            Source::Input(slot) => Ok(Binding::Slot(*slot)),
            Source::Constant(tensor) => {
                let memory = self.allocate(tensor.bytes().len())?;
                // SAFETY: the memory is new, and longer than the tensor.
                unsafe { self.backend.queue()?.upload(memory.start(), tensor.bytes())? };
                Ok(Binding::Owned(memory))
            }
        }
    }
}

pub(super) fn with_scratchpad(
    primitive: &Primitive,
    mut arguments: Vec<Argument>,
    find_memory: impl FnOnce(usize) -> Result<Binding>,
) -> Result<Vec<Argument>> {
    let layout = primitive.implementation.layout(sys::DNNL_ARG_SCRATCHPAD)?;
    if layout.bytes() > 0 {
        arguments.push(Argument {
            number: sys::DNNL_ARG_SCRATCHPAD,
            binding: find_memory(layout.bytes())?,
            layout,
        });
    }
    Ok(arguments)
}
