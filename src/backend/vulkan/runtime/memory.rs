//! Device-local memory, and the constants that kernels share.

use std::sync::Arc;

use super::block::{Block, Heap};
use super::gpu::Gpu;
use super::hazards::Access;
use crate::backend::{Allocation, DevicePtr};
use crate::error::Result;
use crate::tensor::{Identity, Memo, Tensor};

pub(in crate::backend::vulkan) struct DeviceMemory {
    gpu: &'static Gpu,
    block: Block,
}

impl DeviceMemory {
    pub fn zeroed(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let memory = Self { gpu, block: gpu.allocate(bytes, Heap::Device)? };
        let Block { buffer, start, bytes, .. } = memory.block;
        // SAFETY: the range is the whole buffer, and dropping that waits for the fill.
        gpu.encode(|batch| unsafe {
            batch.order(&gpu.device, &[Access { start, bytes, is_written: true }]);
            gpu.device.cmd_fill_buffer(batch.buffer, buffer, 0, bytes as u64, 0);
        })?;
        Ok(memory)
    }

    /// The one copy that a tensor and its clones share on a device.
    pub fn shared(gpu: &'static Gpu, tensor: &Tensor) -> Result<Arc<Self>> {
        static SHARED: Memo<(usize, Identity), DeviceMemory> = Memo::new();
        SHARED.get_or_make((gpu.ordinal, tensor.identity()), || {
            let memory = Self { gpu, block: gpu.allocate(tensor.bytes().len(), Heap::Device)? };
            // SAFETY: the block is new, and that long.
            unsafe { gpu.upload(memory.block.start, tensor.bytes())? };
            Ok(memory)
        })
    }
}

impl Allocation for DeviceMemory {
    fn start(&self) -> DevicePtr {
        self.block.start
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the block is ours.
        unsafe { self.gpu.free(&self.block) }
    }
}
