//! Writes commands into a command buffer, with a barrier wherever one depends on an earlier one.

use ash::vk;

use super::hazards::{Access, Hazards};
use crate::backend::DevicePtr;
use crate::op::MAX_OPERANDS;

/// The addresses that fit in the 128 bytes of push constants that every device has.
pub(in crate::backend::vulkan) const PUSHED_POINTERS: usize = 16;

/// Each operand and the destination may bring scales and zero points, and a template adds a few tables.
const MOST_POINTERS: usize = 8 * MAX_OPERANDS;

/// One run of a pipeline.
pub(in crate::backend::vulkan) struct Dispatch<'a> {
    pub pipeline: vk::Pipeline,
    pub grid: [u32; 2],
    /// What each of the shader's pointers points at.
    pub accesses: &'a mut dyn Iterator<Item = Access>,
    /// Room for the pointers, if there are too many to push.
    pub table: DevicePtr,
}

/// A command buffer that is being recorded. Its methods are safe only while that lasts, on the device that it is from,
/// and with handles and ranges that stay valid until it has run.
pub(super) struct Encoder {
    pub buffer: vk::CommandBuffer,
    hazards: Hazards,
    accesses: Vec<Access>,
}

impl Encoder {
    pub fn new(buffer: vk::CommandBuffer) -> Self {
        Self { buffer, hazards: Hazards::default(), accesses: Vec::with_capacity(MOST_POINTERS) }
    }

    /// Orders all earlier commands before all later ones, and before the host's reads once they have run.
    pub unsafe fn drain(&mut self, device: &ash::Device) {
        if self.hazards.clear() {
            // SAFETY: the conditions are the type's.
            unsafe { self.barrier(device, vk::PipelineStageFlags::HOST, vk::AccessFlags::HOST_READ) }
        }
    }

    unsafe fn barrier(&self, device: &ash::Device, stage: vk::PipelineStageFlags, access: vk::AccessFlags) {
        let stages = vk::PipelineStageFlags::COMPUTE_SHADER | vk::PipelineStageFlags::TRANSFER;
        let writes = vk::AccessFlags::SHADER_WRITE | vk::AccessFlags::TRANSFER_WRITE;
        let reads = vk::AccessFlags::SHADER_READ | vk::AccessFlags::TRANSFER_READ;
        let memory =
            [vk::MemoryBarrier::default().src_access_mask(writes).dst_access_mask(writes | reads | access)];
        let flags = vk::DependencyFlags::empty();
        // SAFETY: the conditions are the type's.
        unsafe { device.cmd_pipeline_barrier(self.buffer, stages, stages | stage, flags, &memory, &[], &[]) }
    }

    /// Prepares for a command with these accesses.
    pub unsafe fn order(&mut self, device: &ash::Device, accesses: &[Access]) {
        if self.hazards.needs_barrier(accesses) {
            // SAFETY: the conditions are the type's.
            unsafe { self.barrier(device, vk::PipelineStageFlags::empty(), vk::AccessFlags::empty()) }
        }
    }

    /// `buffer_of` finds the buffer that the table of pointers lies in.
    pub unsafe fn dispatch(
        &mut self,
        device: &ash::Device,
        layout: vk::PipelineLayout,
        Dispatch { pipeline, grid: [x, y], accesses, table }: Dispatch<'_>,
        buffer_of: impl FnOnce(DevicePtr) -> vk::Buffer,
    ) {
        let (mut pointers, mut all) = ([0_u64; MOST_POINTERS], std::mem::take(&mut self.accesses));
        all.clear();
        all.extend(accesses);
        pointers.iter_mut().zip(&all).for_each(|(pointer, access)| *pointer = access.start.address() as u64);
        // SAFETY: the conditions are the type's.
        unsafe {
            if all.len() > PUSHED_POINTERS {
                let bytes = bytemuck::cast_slice(&pointers[..all.len()]);
                let written = Access { start: table, bytes: bytes.len(), is_written: true };
                self.order(device, &[written]);
                device.cmd_update_buffer(self.buffer, buffer_of(table), table.offset as u64, bytes);
                all.push(Access { is_written: false, ..written });
                pointers[0] = table.address() as u64;
            }
            self.order(device, &all);
            let pushed = bytemuck::cast_slice(&pointers[..PUSHED_POINTERS]);
            device.cmd_bind_pipeline(self.buffer, vk::PipelineBindPoint::COMPUTE, pipeline);
            device.cmd_push_constants(self.buffer, layout, vk::ShaderStageFlags::COMPUTE, 0, pushed);
            device.cmd_dispatch(self.buffer, x, y, 1);
        }
        self.accesses = all;
    }
}
