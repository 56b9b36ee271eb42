//! Choosing among oneDNN's implementations of a request, compiling one, and executing it.

use std::ffi::{CStr, c_char, c_int};
use std::sync::Arc;
use std::{fmt, ptr};

use super::engine::{Engine, Stream};
use super::handle::{Handle, call, create};
use super::memory::{Layout, Memory};
use super::onednn_sys as sys;
use super::request::{DnnlPostOp, Operation, Request, plain_attributes};
use super::threads::Threads;
use crate::error::{ErrorKind, Result, error};

/// The source, weights, bias, destination and scratchpad, a scale and a zero point for three of them, and post-ops.
const MAX_ARGUMENTS: usize = 5 + 2 * 3 + DnnlPostOp::MAX;

/// In oneDNN 3.2 this convolution writes past its result when the pixels do not fill its last tile.
const OVERRUNNING: &str = "jit_1x1:avx512_core_amx";

fn name_of(engine: &Engine, descriptor: &Handle<sys::dnnl_primitive_desc>) -> Result<String> {
    let (query, mut name) = (sys::dnnl_query_impl_info_str, ptr::null::<c_char>());
    // SAFETY: this query writes a pointer to a string that lives as long as the descriptor.
    unsafe {
        call!(engine.library, dnnl_primitive_desc_query(descriptor.raw, query, 0, (&raw mut name).cast()))?;
        Ok(CStr::from_ptr(name).to_string_lossy().into_owned())
    }
}

/// A primitive descriptor: the kernel that oneDNN chose for a request, before its code is generated.
pub(in super::super) struct Implementation {
    descriptor: Handle<sys::dnnl_primitive_desc>,
    operation: Operation,
    threads: Threads,
    pub engine: Arc<Engine>,
    pub name: String,
}

impl Implementation {
    /// The first implementation whose name `suits`, if oneDNN has one. `packed` fixes the layout of the weights.
    pub fn first(
        engine: &Arc<Engine>,
        threads: Threads,
        request: &Request,
        packed: Option<&Layout>,
        suits: &dyn Fn(&str) -> bool,
    ) -> Result<Option<Self>> {
        let search = || {
            let descriptor = request.describe(engine, packed)?;
            let is_usable = |name: String| name != OVERRUNNING && suits(&name);
            while !is_usable(name_of(engine, &descriptor)?) {
                // SAFETY: the descriptor is alive, and no other thread uses it.
                if unsafe { engine.library.functions.dnnl_primitive_desc_next_impl(descriptor.raw) }
                    != sys::dnnl_success
                {
                    return Err(error!(Unsupported, "no implementation suits"));
                }
            }
            Self::new(engine, threads, request.operation, descriptor)
        };
        match threads.limit(search) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
            found => found.map(Some),
        }
    }

    /// A reorder into a layout that oneDNN chose. If it `is_scaled`, it takes one scale for its source.
    pub fn packing(
        engine: &Arc<Engine>,
        threads: Threads,
        from: &Layout,
        to: &Layout,
        is_scaled: bool,
    ) -> Result<Self> {
        let (library, attributes) = (engine.library, plain_attributes(engine)?);
        if is_scaled {
            // SAFETY: the attributes are alive.
            unsafe {
                call!(library, dnnl_primitive_attr_set_scales_mask(attributes.raw, sys::DNNL_ARG_SRC_0, 0))?
            };
        }
        let (from, to, on) = (from.handle.raw, to.handle.raw, engine.handle.raw);
        // SAFETY: every object is alive.
        let descriptor = threads.limit(|| unsafe {
            create!(
                library,
                dnnl_reorder_primitive_desc_create(from, on, to, on, attributes.raw),
                dnnl_primitive_desc_destroy
            )
        })?;
        Self::new(engine, threads, Operation::Reorder, descriptor)
    }

    fn new(
        engine: &Arc<Engine>,
        threads: Threads,
        operation: Operation,
        descriptor: Handle<sys::dnnl_primitive_desc>,
    ) -> Result<Self> {
        Ok(Self {
            name: name_of(engine, &descriptor)?,
            descriptor,
            operation,
            threads,
            engine: Arc::clone(engine),
        })
    }

    pub fn compile(self) -> Result<Primitive> {
        let library = self.engine.library;
        // SAFETY: the descriptor is alive, and the primitive keeps its engine alive.
        let handle = self.threads.limit(|| unsafe {
            create!(library, dnnl_primitive_create(self.descriptor.raw), dnnl_primitive_destroy)
        })?;
        Ok(Primitive { handle, implementation: self })
    }

    /// The layout that it expects of its weights or its scratchpad.
    pub fn layout(&self, argument: c_int) -> Result<Layout> {
        let (library, query) = (self.engine.library, sys::dnnl_query_exec_arg_md);
        // SAFETY: the answer lives as long as the descriptor, and a null one is refused by the copy.
        unsafe {
            Layout::copy_of(
                library,
                library.functions.dnnl_primitive_desc_query_md(self.descriptor.raw, query, argument),
            )
        }
    }
}

/// Prints the primitive's kind and the implementation's name, as oneDNN's log has them.
impl fmt::Display for Implementation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.operation.name(), self.name)
    }
}

/// A compiled kernel of oneDNN's.
pub(in super::super) struct Primitive {
    handle: Handle<sys::dnnl_primitive>,
    pub implementation: Implementation,
}

impl Primitive {
    /// Queues one execution.
    ///
    /// # Safety
    /// `arguments` are the request's and the scratchpad. They, the memory that they point to and the primitive stay
    /// alive and unchanged until the work is done.
    pub unsafe fn execute(&self, stream: &mut Stream, arguments: &[(c_int, Memory)]) -> Result<()> {
        let mut raw = [sys::dnnl_exec_arg_t { arg: 0, memory: ptr::null_mut() }; MAX_ARGUMENTS];
        for (raw, (argument, memory)) in raw.iter_mut().zip(arguments) {
            *raw = sys::dnnl_exec_arg_t { arg: *argument, memory: memory.handle.raw };
        }
        let Implementation { threads, engine, .. } = &self.implementation;
        let raw = &raw[..arguments.len()];
        // SAFETY: the caller vouches for the arguments.
        threads.limit(|| unsafe {
            call!(
                engine.library,
                dnnl_primitive_execute(self.handle.raw, stream.handle.raw, raw.len() as c_int, raw.as_ptr())
            )
        })
    }
}
