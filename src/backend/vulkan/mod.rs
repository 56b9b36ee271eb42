//! GPUs of any maker, through Vulkan and our own compute shaders.
//!
//! A [template](templates) turns a problem and a configuration into [`Shader`](shader::Shader)s, which need no device
//! to build. The [`runtime`] compiles them, and records and submits their dispatches.

mod kernel;
mod matrix;
mod printer;
mod runtime;
mod shader;
mod target;
mod templates;

use std::sync::Arc;

use self::kernel::VulkanKernel;
use self::runtime::{Compiler, DeviceMemory, Gpu, VulkanQueue};
use super::{Allocation, Backend, Bounds, Config, Kernel, LayoutPreference, Location, Queue, Suitability};
use crate::error::{Result, error};
use crate::op::Sequence;
use crate::tensor::DType;

struct Vulkan(&'static Gpu);

pub(super) fn open(ordinal: usize) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Vulkan(Gpu::get(ordinal)?)))
}

impl Backend for Vulkan {
    fn description(&self) -> String {
        self.0.adapter.description.clone()
    }

    fn revisions(&self) -> &'static [(&'static str, u32)] {
        templates::REVISIONS
    }

    fn suitability(&self) -> Suitability {
        match Compiler::get() {
            _ if self.0.adapter.target.is_software => {
                Suitability::Never(error!(Unavailable, "it is a software driver: {}", self.description()))
            }
            Ok(_) => Suitability::Always,
            Err(missing) => Suitability::Never(missing),
        }
    }

    fn is_emulated(&self) -> bool {
        self.0.adapter.target.is_software
    }

    fn location(&self) -> Location {
        Location::Vulkan(self.0.ordinal)
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(DeviceMemory::zeroed(self.0, bytes)?))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(VulkanQueue::new(self.0)?))
    }

    fn configurations(&self, sequence: &Sequence, bounds: &Bounds) -> Result<Vec<Config>> {
        templates::configurations(sequence.last(), &self.0.adapter.target, bounds)
    }

    fn prepare(&self, sequence: &Sequence, config: &Config) -> Result<Box<dyn Kernel>> {
        let shaders = templates::build(sequence.last(), &self.0.adapter.target, config)?;
        Ok(Box::new(VulkanKernel::load(self.0, shaders)?))
    }

    fn layout_preference(&self) -> LayoutPreference {
        LayoutPreference { row_alignment: 16, pads_rgb: true, reads_slices: true, transposes_sources: false }
    }

    /// Products multiply s8, so one whose zero point is 0 needs no correction.
    fn activation_type(&self, dtype: DType, zero_point: i32) -> DType {
        if (dtype, zero_point) == (DType::U8, 128) { DType::S8 } else { dtype }
    }
}
