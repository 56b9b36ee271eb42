//! A program under construction: its slots, its workspace and its steps.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Arc;

use super::template::Template;
use crate::backend::onednn::api::{
    Engine, Implementation, POINTER_ALIGNMENT, Primitive, Request, Threads, onednn_sys as sys,
};
use crate::backend::onednn::call::{Argument, Binding, Call};
use crate::backend::onednn::context::{OneDnn, Recipe};
use crate::backend::onednn::loops::{Frame, Loop, Scan};
use crate::backend::onednn::program::{Buffer, Program, Slot, Step};
use crate::backend::onednn::staging::Staging;
use crate::backend::{Allocation, Backend, WORKSPACE_ALIGNMENT};
use crate::codegen::Arithmetic;
use crate::error::Result;
use crate::op::{Operand, PostOp, Source};
use crate::tensor::{Tensor, TensorDesc};

/// The padding after each constant, because oneDNN's kernels may read a whole vector of a shorter one.
const VECTOR_BYTES: usize = 64;

/// A smaller constant is copied, which aligns it to a cache line.
const FEWEST_BYTES_IN_PLACE: usize = 1 << 24;

/// What follows an operation: the chain that is applied to its value, and the tensor that stores the result.
#[derive(Clone, Copy)]
pub(super) struct Epilogue<'a> {
    pub chain: &'a [PostOp],
    pub dst: &'a Operand,
    pub arithmetic: Arithmetic,
}

impl<'a> Epilogue<'a> {
    pub fn real(chain: &'a [PostOp], dst: &'a Operand) -> Self {
        Self { chain, dst, arithmetic: Arithmetic::Real }
    }
}

/// The other files of this folder add a method for each operation. One that returns `Result<bool>` may decline with
/// `false`, and is called through [`Lowering::attempt`].
pub(super) struct Lowering<'a> {
    pub backend: &'a OneDnn,
    pub engine: &'a Arc<Engine>,
    pub template: Template,
    pub program: Program,
    /// The bytes of the workspace that hold values which are still needed.
    reserved: usize,
    /// Whether the steps being added run after a scan has found a NaN or a huge value.
    in_fallback: bool,
}

impl<'a> Lowering<'a> {
    pub fn new(backend: &'a OneDnn, template: Template, threads: Threads) -> Self {
        let engine = &backend.engine;
        let (slots, steps, derived, slow_path) = Default::default();
        let program = Program {
            engine: Arc::clone(engine),
            slots,
            steps,
            workspace_bytes: 0,
            slow_path,
            threads,
            derived,
        };
        Self { backend, engine, template, program, reserved: 0, in_fallback: false }
    }

    pub(super) fn push_loop(&mut self, name: &'static str, body: impl Loop + 'static) {
        self.program.steps.push(Step::Loop(name, Box::new(body)));
    }

    pub(super) fn slot(&mut self, slot: Slot) -> Source {
        self.program.slots.push(slot);
        Source::Input(self.program.slots.len() - 1)
    }

    /// Reserves bytes of the workspace, and gives their slot.
    pub(super) fn reserve(&mut self, bytes: usize) -> usize {
        self.program.slots.push((Buffer::Workspace, self.reserved));
        self.reserved += bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
        self.program.workspace_bytes = self.program.workspace_bytes.max(self.reserved);
        self.program.slots.len() - 1
    }

    /// A tensor in the workspace.
    pub(super) fn scratch(&mut self, desc: TensorDesc) -> Operand {
        Operand { source: Source::Input(self.reserve(desc.span_bytes())), ..Operand::new(desc) }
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
            Source::Input(slot) => {
                self.slot((self.program.slots[slot].0, self.program.slots[slot].1 + bytes))
            }
        };
        Ok(Operand { desc, source, ..whole.clone() })
    }

    /// The frame for a loop over constants, which runs on the calling thread while the problem is prepared.
    pub(super) fn frame<'f>(&self, address_of: &'f (dyn Fn(usize) -> usize + Sync)) -> Frame<'f> {
        Frame { threads: self.engine.threads.alone(), address_of }
    }

    /// Computes a value from `origin` with `make`. If `origin` is a constant, other programs share the value for as
    /// long as this one lives. The intermediate values that `make` derived are not retained.
    pub(super) fn derived<T: Any + Clone + Send + Sync>(
        &mut self,
        origin: &Operand,
        recipe: Recipe,
        make: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let Some(tensor) = origin.as_constant() else { return make(self) };
        let (key, backend) = ((tensor.identity(), origin.desc, recipe), self.backend);
        let entry = backend.derivations.get_or_make(key, || Ok(Box::new(self.without_retaining(make)?)))?;
        let value = entry.downcast_ref::<T>().expect("a recipe has one type of result").clone();
        self.program.derived.push(entry);
        Ok(value)
    }

    /// Runs `make` without keeping the values that it derives alive in the program.
    pub(super) fn without_retaining<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> T {
        let kept = self.program.derived.len();
        let outcome = make(self);
        self.program.derived.truncate(kept);
        outcome
    }

    /// Takes back whatever `lower` added, if it declines.
    pub(super) fn attempt(&mut self, lower: impl FnOnce(&mut Self) -> Result<bool>) -> Result<bool> {
        let (steps, bytes) = (self.program.steps.len(), (self.reserved, self.program.workspace_bytes));
        let slow_path = self.program.slow_path;
        let succeeded = lower(self)?;
        if !succeeded {
            self.program.slow_path = slow_path;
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

    /// Runs `fast` if `scan` finds no NaN or huge value, and `fallback` otherwise.
    pub(super) fn guarded(
        &mut self,
        scan: Scan,
        fast: impl FnOnce(&mut Self) -> Result<bool>,
        fallback: impl FnOnce(&mut Self) -> Result<bool>,
    ) -> Result<bool> {
        if scan.tensors.is_empty() {
            return fast(self);
        }
        let first = self.program.steps.len();
        // A scan would bring an Intel GPU's tensors to the host, so there the caller goes on to a series of primitives.
        let avoids_host = self.engine.is_asynchronous && self.template != Template::Single;
        if avoids_host || self.in_fallback || !self.scoped(fast)? {
            return Ok(false);
        }
        let fast = self.program.steps.split_off(first);
        self.in_fallback = true;
        let succeeded = self.scoped(fallback)?;
        self.in_fallback = false;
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

    /// Adds an implementation of `request`. `packed` replaces the request's argument of the same number.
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
        // A single-threaded program is a chunk's, which every thread may run at the same time.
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
            let is_aligned = matches!(self.program.slots[slot], (Buffer::Workspace, at) if at.is_multiple_of(POINTER_ALIGNMENT));
            if self.engine.is_asynchronous && !is_aligned {
                let (bytes, is_written) = tensors.entry(slot).or_insert((0, false));
                *bytes = layout.bytes().max(*bytes);
                *is_written |= *number == sys::DNNL_ARG_DST_0;
            }
        }
        let stage = |(slot, (bytes, is_written))| {
            let staging = Staging::new(self.engine, [slot, self.reserve(bytes)], bytes, is_written);
            staging.compile_for(self.program.slots[slot].1).map(|()| staging)
        };
        tensors.into_iter().map(stage).collect()
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<Arc<dyn Allocation>> {
        Ok(self.backend.allocate(bytes + VECTOR_BYTES)?.into())
    }

    /// A copy of a constant's bytes on the device.
    pub(super) fn upload(&self, tensor: &Tensor) -> Result<Arc<dyn Allocation>> {
        let memory = self.allocate(tensor.bytes().len())?;
        // SAFETY: the memory is new, and longer than the tensor.
        unsafe { self.backend.queue()?.upload(memory.start(), tensor.bytes())? };
        Ok(memory)
    }

    /// Whether primitives read a constant where it lies: it is on the processor, large, and a whole number of vectors.
    pub(super) fn reads_in_place(&self, tensor: &Tensor) -> bool {
        let bytes = tensor.bytes().len();
        !self.engine.is_asynchronous && bytes >= FEWEST_BYTES_IN_PLACE && bytes.is_multiple_of(VECTOR_BYTES)
    }

    fn bind(&self, operand: &Operand) -> Result<Binding> {
        match &operand.source {
            Source::Input(slot) => Ok(Binding::Slot(*slot)),
            Source::Constant(tensor) if self.reads_in_place(tensor) => {
                Ok(Binding::Owned(Arc::new(tensor.clone())))
            }
            Source::Constant(tensor) => self.upload(tensor).map(Binding::Owned),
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
