//! NVIDIA GPUs, through our own kernels.
//!
//! A [template](templates) turns a problem and a configuration into [`Program`](program::Program)s, which need no
//! GPU to build or compile. The [`runtime`] compiles, loads and launches them.

mod chain;
mod epilogue;
mod kernel;
mod program;
#[cfg(test)]
mod release_tests;
#[cfg(test)]
mod resize_tests;
mod revisions;
mod runtime;
mod source;
mod table;
mod target;
mod templates;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use self::kernel::CudaKernel;
#[cfg(feature = "provider")]
pub(crate) use self::runtime::gpu_count;
pub(super) use self::runtime::locate;
use self::runtime::{CudaQueue, DeviceMemory, Gpu};
use self::target::Target;
use super::{Allocation, Backend, Bounds, Config, Kernel, LayoutPreference, Location, Queue, Suitability};
use crate::error::Result;
use crate::op::{Op, Sequence};
use crate::tensor::DType;

struct Cuda(&'static Gpu);

pub(super) fn open(ordinal: usize) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Cuda(Gpu::get(ordinal)?)))
}

impl Backend for Cuda {
    fn description(&self) -> String {
        self.0.description.clone()
    }

    fn compiles_kernels(&self) -> bool {
        true
    }

    fn revisions(&self) -> &'static [(&'static str, u32)] {
        revisions::REVISIONS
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
        let program = templates::build_specialized(sequence, &self.0.target, config, |exact| {
            exact.launches().all(|program| self.0.has_loaded(&program.source()))
        })?;
        Ok(Box::new(CudaKernel::load(self.0, program)?))
    }

    fn longest_sequence(&self) -> usize {
        templates::LONGEST_SEQUENCE
    }

    /// The stems and `wgmma` have a convolution's geometry compiled in.
    fn serves_any_image(&self, sequence: &Sequence, config: &Config) -> bool {
        let convolves = sequence.problems().any(|problem| matches!(problem.op(), Op::Conv(_)));
        !convolves || !matches!(config.template(), "wgmma" | "stem" | "stem_wgmma")
    }

    fn slow_path(&self, sequence: &Sequence, config: &Config) -> Option<String> {
        templates::slow_path(sequence, &self.0.target, config)
    }

    fn layout_preference(&self) -> LayoutPreference {
        LAYOUT_PREFERENCE
    }

    fn activation_type(&self, dtype: DType, zero_point: i32) -> DType {
        activation_type(dtype, zero_point)
    }
}

/// TMA and `cp.async` take any stride between rows, as long as each row starts at a multiple of 16 bytes.
const LAYOUT_PREFERENCE: LayoutPreference =
    LayoutPreference { row_alignment: 16, pads_rgb: false, reads_slices: true, transposes_sources: true };

/// Prefers the type in which the zero point is 0: the accumulators then need no correction, and padding is zero bytes.
fn activation_type(dtype: DType, zero_point: i32) -> DType {
    match (dtype, zero_point) {
        (DType::S8, -128) => DType::U8,
        (DType::U8, 128) => DType::S8,
        _ => dtype,
    }
}
