//! An open device, with its queue, its buffers and the staging memory that copies go through.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::Mutex;

use ash::vk;

use super::adapter::Adapter;
use super::block::{Block, Heap};
use super::commands::Commands;
use super::encoder::{Encoder, PUSHED_POINTERS};
use super::hazards::Access;
use super::loader::{Loader, check, lock};
use crate::backend::DevicePtr;
use crate::error::{Result, error};

const STAGING_BYTES: usize = 8 << 20;

/// A process opens each device once, and never closes it.
pub(in crate::backend::vulkan) struct Gpu {
    pub ordinal: usize,
    pub adapter: Adapter,
    pub(super) device: ash::Device,
    /// Every pipeline has this layout: push constants, and no descriptors.
    pub(super) layout: vk::PipelineLayout,
    pub(super) commands: Mutex<Commands>,
    /// The fault flags of streams that are gone, for new ones to take.
    pub(super) spare_flags: Mutex<Vec<Block>>,
    /// Each live buffer, by its address.
    buffers: Mutex<BTreeMap<u64, vk::Buffer>>,
    staging: Mutex<Block>,
}

impl Gpu {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &Gpu>> = Mutex::new(BTreeMap::new());
        let mut open = lock(&OPEN);
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self::open(ordinal)?));
        Ok(open.entry(ordinal).or_insert(gpu))
    }

    fn open(ordinal: usize) -> Result<Self> {
        let loader = Loader::get()?;
        let adapter = Adapter::find(loader, ordinal)?;
        let device = adapter.open(loader)?;
        let size = size_of::<[u64; PUSHED_POINTERS]>() as u32;
        let pushed = [vk::PushConstantRange { stage_flags: vk::ShaderStageFlags::COMPUTE, offset: 0, size }];
        let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&pushed);
        let staging = Block::new(&device, &adapter, STAGING_BYTES, Heap::Host)?;
        Ok(Self {
            ordinal,
            // SAFETY: every device has that many bytes of push constants.
            layout: check("vkCreatePipelineLayout", unsafe { device.create_pipeline_layout(&info, None) })?,
            commands: Mutex::new(Commands::new(&device, adapter.queue_family)?),
            spare_flags: Mutex::default(),
            buffers: Mutex::new([(staging.start.buffer, staging.buffer)].into()),
            staging: Mutex::new(staging),
            adapter,
            device,
        })
    }

    pub(super) fn allocate(&self, bytes: usize, heap: Heap) -> Result<Block> {
        let (mut buffers, limit) = (lock(&self.buffers), self.adapter.limits.max_memory_allocation_count);
        if buffers.len() >= limit as usize {
            return Err(error!(OutOfMemory, "the device allows no more than {limit} allocations"));
        }
        let block = Block::new(&self.device, &self.adapter, bytes, heap)?;
        buffers.insert(block.start.buffer, block.buffer);
        Ok(block)
    }

    /// Waits for the queued work first.
    ///
    /// # Safety
    /// The block is from [`allocate`](Self::allocate), and is not used again.
    pub(super) unsafe fn free(&self, block: &Block) {
        // On a lost device nothing runs any more.
        let _ = self.wait();
        lock(&self.buffers).remove(&block.start.buffer);
        // SAFETY: the queued work is done.
        unsafe { block.free(&self.device) }
    }

    pub(super) fn buffer_of(&self, position: DevicePtr) -> vk::Buffer {
        *lock(&self.buffers).get(&position.buffer).expect("a view keeps its buffer alive")
    }

    /// Adds a command to the open batch.
    pub(super) fn encode(&self, command: impl FnOnce(&mut Encoder)) -> Result<()> {
        lock(&self.commands).batch(&self.device).map(command)
    }

    /// Submits the open batch, and waits for the work of every stream.
    pub(super) fn wait(&self) -> Result<()> {
        let (timelines, values) = {
            let mut commands = lock(&self.commands);
            ([commands.timeline], [commands.submit(&self.device)?])
        };
        let info = vk::SemaphoreWaitInfo::default().semaphores(&timelines).values(&values);
        // SAFETY: a submitted batch signals that value.
        check("vkWaitSemaphores", unsafe { self.device.wait_semaphores(&info, u64::MAX) })
    }

    /// Copies after the queued work, and waits for that.
    ///
    /// # Safety
    /// Both are the start of that many bytes of this device's buffers.
    unsafe fn copy(&self, to: DevicePtr, from: DevicePtr, bytes: usize) -> Result<()> {
        let (source, destination) = (self.buffer_of(from), self.buffer_of(to));
        let region = vk::BufferCopy {
            src_offset: from.offset as u64,
            dst_offset: to.offset as u64,
            size: bytes as u64,
        };
        let accesses =
            [(from, false), (to, true)].map(|(start, is_written)| Access { start, bytes, is_written });
        // SAFETY: the caller vouches for the ranges.
        self.encode(|batch| unsafe {
            batch.order(&self.device, &accesses);
            self.device.cmd_copy_buffer(batch.buffer, source, destination, &[region]);
        })?;
        self.wait()
    }

    /// # Safety
    /// `to` is the start of `from.len()` writable bytes on this device.
    pub(super) unsafe fn upload(&self, to: DevicePtr, from: &[u8]) -> Result<()> {
        let staging = lock(&self.staging);
        // SAFETY: the staging block holds a chunk, and each copy is done before the next chunk is written.
        from.chunks(STAGING_BYTES).enumerate().try_for_each(|(index, chunk)| unsafe {
            ptr::copy_nonoverlapping(chunk.as_ptr(), staging.mapped, chunk.len());
            self.copy(to + index * STAGING_BYTES, staging.start, chunk.len())
        })
    }

    /// # Safety
    /// `from` is the start of `to.len()` bytes on this device.
    pub(super) unsafe fn download(&self, to: &mut [u8], from: DevicePtr) -> Result<()> {
        let staging = lock(&self.staging);
        // SAFETY: the staging block holds a chunk, and each copy is done before it is read.
        to.chunks_mut(STAGING_BYTES).enumerate().try_for_each(|(index, chunk)| unsafe {
            self.copy(staging.start, from + index * STAGING_BYTES, chunk.len())?;
            ptr::copy_nonoverlapping(staging.mapped, chunk.as_mut_ptr(), chunk.len());
            Ok(())
        })
    }
}
