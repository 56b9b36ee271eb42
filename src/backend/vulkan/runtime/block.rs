//! A buffer with memory of its own.

use std::ptr;

use ash::vk;

use super::adapter::Adapter;
use super::loader::check;
use crate::backend::DevicePtr;
use crate::error::{Result, error};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Heap {
    Device,
    /// Memory that the host maps, and that needs no flushing.
    Host,
}

/// Its owner frees it, once no queued work uses it.
pub(super) struct Block {
    pub buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    /// The buffer is named by its address on the device.
    pub start: DevicePtr,
    /// A multiple of 4, as fills need.
    pub bytes: usize,
    /// It is null on [`Heap::Device`].
    pub mapped: *mut u8,
}

// SAFETY: the mapping is valid on any thread, and the block's owner orders the accesses through it.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    pub fn new(device: &ash::Device, adapter: &Adapter, bytes: usize, heap: Heap) -> Result<Self> {
        let (bytes, limit) = (bytes.max(1).next_multiple_of(4), adapter.max_allocation);
        if bytes as u64 > limit {
            return Err(error!(
                OutOfMemory,
                "{bytes} bytes were asked for, but a buffer holds at most {limit}"
            ));
        }
        let usage = vk::BufferUsageFlags::STORAGE_BUFFER
            | vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS
            | vk::BufferUsageFlags::TRANSFER_SRC
            | vk::BufferUsageFlags::TRANSFER_DST;
        let info = vk::BufferCreateInfo::default().size(bytes as u64).usage(usage);
        // SAFETY: the size is within the limit, and a block that fails is freed before anything has used it.
        unsafe {
            let buffer = check("vkCreateBuffer", device.create_buffer(&info, None))?;
            let (memory, start) = (vk::DeviceMemory::null(), DevicePtr::flat(0));
            let mut block = Self { buffer, memory, start, bytes, mapped: ptr::null_mut() };
            block.bind(device, adapter, heap).inspect_err(|_| block.free(device))?;
            Ok(block)
        }
    }

    /// # Safety
    /// The buffer is this device's, and has no memory yet.
    unsafe fn bind(&mut self, device: &ash::Device, adapter: &Adapter, heap: Heap) -> Result<()> {
        use vk::MemoryPropertyFlags as Flags;
        let mapped = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        let wishes = match heap {
            Heap::Device => [Flags::DEVICE_LOCAL, Flags::empty()],
            Heap::Host => [mapped | Flags::HOST_CACHED, mapped],
        };
        // SAFETY: the caller vouches for the buffer, and the memory has the size and a type that it asks for.
        unsafe {
            let needs = device.get_buffer_memory_requirements(self.buffer);
            let find = |wish| {
                let mut types = (0..).zip(adapter.memory.memory_types_as_slice());
                types.find(|(at, each)| {
                    needs.memory_type_bits >> at & 1 == 1 && each.property_flags.contains(wish)
                })
            };
            let (index, _): (u32, _) = wishes
                .into_iter()
                .find_map(find)
                .ok_or_else(|| error!(Device, "no memory type suits a buffer"))?;
            let mut flags =
                vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
            let info = vk::MemoryAllocateInfo::default()
                .allocation_size(needs.size)
                .memory_type_index(index)
                .push_next(&mut flags);
            self.memory = check("vkAllocateMemory", device.allocate_memory(&info, None))?;
            check("vkBindBufferMemory", device.bind_buffer_memory(self.buffer, self.memory, 0))?;
            self.start.buffer =
                device.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(self.buffer));
            if heap == Heap::Host {
                let mapping = device.map_memory(self.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty());
                self.mapped = check("vkMapMemory", mapping)?.cast();
            }
        }
        let is_aligned = self.start.buffer.is_multiple_of(16);
        is_aligned
            .then_some(())
            .ok_or_else(|| error!(Device, "the driver aligns a buffer to less than 16 bytes"))
    }

    /// # Safety
    /// It is this device's, no queued work uses it, and it is not used again.
    pub unsafe fn free(&self, device: &ash::Device) {
        // SAFETY: the conditions are this function's own.
        unsafe {
            device.destroy_buffer(self.buffer, None);
            device.free_memory(self.memory, None);
        }
    }
}
