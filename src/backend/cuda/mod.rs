//! NVIDIA GPUs, through our own kernels.
//!
//! A [template](templates) turns a problem and a configuration into [`Program`](program::Program)s, which need no
//! GPU to build or compile. The [`runtime`] compiles, loads and launches them.

mod epilogue;
mod program;
#[cfg(test)]
mod resize_tests;
mod runtime;
mod source;
mod templates;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(super) use self::runtime::found_elsewhere;
use self::runtime::{CudaKernel, CudaQueue, DeviceMemory, Gpu};
use super::{Allocation, Backend, Bounds, Config, Kernel, Location, Queue, Suitability};
use crate::error::Result;
use crate::op::Sequence;
use crate::tensor::DType;

/// What a template needs to know of a GPU.
#[derive(Clone, Copy, Debug)]
struct Target {
    /// Which of the machine's GPUs it is. Each has its own copy of the constants.
    ordinal: usize,
    /// 90 for compute capability 9.0.
    architecture: u32,
    multiprocessors: usize,
    /// The most shared memory that one block can have.
    shared_bytes: usize,
    /// Whether the Hopper kernels, which use wgmma and TMA, can be compiled and run.
    has_wgmma: bool,
}

impl Target {
    /// About how many such blocks share a multiprocessor. `registers` are each thread's.
    fn resident_blocks(&self, threads: usize, registers: usize, shared_bytes: usize) -> usize {
        const RESERVED_BYTES: usize = 1024;
        let by_registers = 65_536 / (threads * registers.next_multiple_of(8));
        let by_memory = (self.shared_bytes + RESERVED_BYTES) / (shared_bytes + RESERVED_BYTES);
        by_registers.min(by_memory).clamp(1, 16)
    }
}

struct Cuda(&'static Gpu);

pub(super) fn open(ordinal: usize) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Cuda(Gpu::get(ordinal)?)))
}

impl Backend for Cuda {
    fn description(&self) -> String {
        self.0.description.clone()
    }

    fn kernel_source(&self) -> Option<String> {
        Some(self.0.compiler.key(""))
    }

    fn compiler(&self) -> Option<String> {
        self.0.compiler.name()
    }

    fn suitability(&self) -> Suitability {
        self.0.compiler.suitability()
    }

    fn location(&self) -> Location {
        Location::Cuda(self.0.target.ordinal)
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(DeviceMemory::zeroed(self.0, bytes)?))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CudaQueue::new(self.0)?))
    }

    unsafe fn borrow_queue(&self, stream: usize) -> Result<Box<dyn Queue>> {
        // SAFETY: the conditions are this function's own.
        Ok(Box::new(unsafe { CudaQueue::borrowed(self.0, stream)? }))
    }

    fn configurations(&self, sequence: &Sequence, bounds: &Bounds) -> Result<Vec<Config>> {
        templates::configurations(sequence, &self.0.target, bounds)
    }

    fn prepare(&self, sequence: &Sequence, config: &Config) -> Result<Box<dyn Kernel>> {
        let program =
            templates::build_fitting(sequence, &self.0.target, config, |exact| self.0.has_loaded(exact))?;
        Ok(Box::new(CudaKernel::load(self.0, program)?))
    }

    fn longest_sequence(&self) -> usize {
        templates::LONGEST_SEQUENCE
    }

    fn activation_type(&self, dtype: DType, zero_point: i32) -> DType {
        activation_type(dtype, zero_point)
    }
}

/// A zero point of 0 needs no correction, and zero bytes are then the right padding.
fn activation_type(dtype: DType, zero_point: i32) -> DType {
    match (dtype, zero_point) {
        (DType::S8, -128) => DType::U8,
        (DType::U8, 128) => DType::S8,
        _ => dtype,
    }
}
