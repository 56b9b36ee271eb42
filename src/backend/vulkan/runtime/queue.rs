//! A stream: its dispatches, its timings and its recordings.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use ash::vk;

use super::block::{Block, Heap};
use super::commands::{allocate, create_pool};
use super::encoder::{Dispatch, Encoder};
use super::gpu::Gpu;
use super::loader::{check, lock};
use crate::backend::{DevicePtr, Queue, Recording};
use crate::error::{Result, ensure, error};

/// A batch of this many commands is submitted without a wait, so that the device works while the host records.
const FULL_BATCH: usize = 64;

pub(in crate::backend::vulkan) struct VulkanQueue {
    gpu: &'static Gpu,
    /// A word of host memory, which a shader sets for an index out of range. It is `None` only while dropping.
    fault_flag: Option<Block>,
    /// Where dispatches go while they are being recorded, and the flag of the stream that will report their faults.
    recording: RefCell<Option<(Encoder, DevicePtr)>>,
    /// Whether work is being timed. It then stays in one batch with its timestamps.
    is_timing: Cell<bool>,
}

impl VulkanQueue {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let spare = lock(&gpu.spare_flags).pop();
        let fault_flag = Some(spare.map_or_else(|| gpu.allocate(size_of::<u32>(), Heap::Host), Ok)?);
        let queue = Self { gpu, fault_flag, recording: RefCell::default(), is_timing: Cell::new(false) };
        queue.take_fault();
        Ok(queue)
    }

    pub fn of(queue: &dyn Queue) -> Result<&Self> {
        (queue as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| error!(Invalid, "the stream is not a Vulkan device's"))
    }

    /// The flag that a shader queued now must set.
    pub fn fault_flag(&self) -> DevicePtr {
        self.recording.borrow().as_ref().map_or(self.own_flag(), |&(_, flag)| flag)
    }

    fn own_flag(&self) -> DevicePtr {
        self.fault_flag.as_ref().map_or(DevicePtr::flat(0), |flag| flag.start)
    }

    fn take_fault(&self) -> bool {
        // SAFETY: the block is a mapped, aligned word, and none of this stream's shaders is running.
        let word =
            |flag: &Block| unsafe { AtomicU32::from_ptr(flag.mapped.cast()) }.swap(0, Ordering::Relaxed);
        self.fault_flag.as_ref().is_some_and(|flag| word(flag) != 0)
    }

    /// # Safety
    /// The pipeline and the memory are this device's, and the shader stays within its accesses.
    pub unsafe fn dispatch(&self, dispatch: Dispatch<'_>) -> Result<()> {
        let gpu = self.gpu;
        // SAFETY: the caller vouches for the dispatch, and dropping any part of it waits for the queued work.
        self.encode(|encoder| unsafe {
            encoder.dispatch(&gpu.device, gpu.layout, dispatch, |table| gpu.buffer_of(table));
        })
    }

    /// Adds commands to the recording if there is one, and otherwise to the device's open batch.
    fn encode(&self, encode: impl FnOnce(&mut Encoder)) -> Result<()> {
        if let Some((encoder, _)) = &mut *self.recording.borrow_mut() {
            encode(encoder);
            return Ok(());
        }
        self.gpu.encode(encode)?;
        self.submit_from(FULL_BATCH)
    }

    /// Submits the open batch if it has this many commands.
    fn submit_from(&self, count: usize) -> Result<()> {
        let mut commands = lock(&self.gpu.commands);
        if commands.pending >= count && !self.is_timing.get() {
            commands.submit(&self.gpu.device)?;
        }
        Ok(())
    }

    /// The device's clock before and after `work`.
    ///
    /// # Safety
    /// `pool` has two timestamp queries, and outlives the queued work.
    unsafe fn timestamps(
        &self,
        pool: vk::QueryPool,
        work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<[u64; 2]> {
        let (device, mut ticks) = (&self.gpu.device, [0_u64; 2]);
        let stamp = |query| {
            // SAFETY: the caller vouches for the pool.
            self.gpu.encode(|batch| unsafe {
                batch.drain(device);
                device.cmd_reset_query_pool(batch.buffer, pool, query, 1);
                device.cmd_write_timestamp(batch.buffer, vk::PipelineStageFlags::BOTTOM_OF_PIPE, pool, query);
            })
        };
        stamp(0)?;
        let was_timing = self.is_timing.replace(true);
        let outcome = work();
        self.is_timing.set(was_timing);
        outcome?;
        stamp(1)?;
        self.wait()?;
        let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
        // SAFETY: both queries have been written.
        check("vkGetQueryPoolResults", unsafe { device.get_query_pool_results(pool, 0, &mut ticks, flags) })?;
        Ok(ticks)
    }
}

impl Queue for VulkanQueue {
    unsafe fn upload(&self, to: DevicePtr, from: &[u8]) -> Result<()> {
        // SAFETY: the conditions are this function's own.
        unsafe { self.gpu.upload(to, from) }
    }

    unsafe fn download(&self, to: &mut [u8], from: DevicePtr) -> Result<()> {
        // SAFETY: the conditions are this function's own.
        unsafe { self.gpu.download(to, from)? };
        self.wait()
    }

    fn wait(&self) -> Result<()> {
        self.gpu.wait()?;
        ensure!(!self.take_fault(), "gather or scatter: an index is outside the length of its axis");
        Ok(())
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let Gpu { device, adapter, .. } = self.gpu;
        self.wait()?;
        if adapter.timestamp_bits == 0 {
            let start = Instant::now();
            return work().and_then(|()| self.wait()).map(|()| start.elapsed());
        }
        let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(2);
        // SAFETY: the pool is destroyed after the work that uses it, even if that failed halfway.
        let [start, end] = unsafe {
            let pool = check("vkCreateQueryPool", device.create_query_pool(&info, None))?;
            let ticks = self.timestamps(pool, work);
            let _ = self.gpu.wait();
            device.destroy_query_pool(pool, None);
            ticks?
        };
        let ticks = end.wrapping_sub(start) & u64::MAX >> (64 - adapter.timestamp_bits);
        Ok(Duration::from_nanos((ticks as f64 * f64::from(adapter.limits.timestamp_period)) as u64))
    }

    fn barrier(&self) -> Result<()> {
        // SAFETY: the encoder is recording, on this device.
        self.encode(|encoder| unsafe { encoder.drain(&self.gpu.device) })
    }

    fn is_recording(&self) -> Result<bool> {
        Ok(self.recording.borrow().is_some())
    }

    fn id(&self) -> usize {
        self.own_flag().address()
    }

    fn record(
        &self,
        reporter: &dyn Queue,
        work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Option<Box<dyn Recording>>> {
        let (gpu, device, flag) = (self.gpu, &self.gpu.device, Self::of(reporter)?.own_flag());
        let pool = create_pool(device, gpu.adapter.queue_family)?;
        let mut recorded = Recorded { gpu, pool, buffer: vk::CommandBuffer::null() };
        let inheritance = vk::CommandBufferInheritanceInfo::default();
        let flags = vk::CommandBufferUsageFlags::SIMULTANEOUS_USE;
        let info = vk::CommandBufferBeginInfo::default().flags(flags).inheritance_info(&inheritance);
        // SAFETY: the pool is new, and only this stream writes to its one command buffer.
        unsafe {
            recorded.buffer = allocate(device, pool, vk::CommandBufferLevel::SECONDARY)?;
            check("vkBeginCommandBuffer", device.begin_command_buffer(recorded.buffer, &info))?;
            self.recording.replace(Some((Encoder::new(recorded.buffer), flag)));
            let outcome = work();
            self.recording.take().iter_mut().for_each(|(encoder, _)| encoder.drain(device));
            outcome?;
            check("vkEndCommandBuffer", device.end_command_buffer(recorded.buffer))?;
        }
        Ok(Some(Box::new(recorded)))
    }
}

impl Drop for VulkanQueue {
    fn drop(&mut self) {
        // A queued shader may still set the flag.
        let _ = self.gpu.wait();
        lock(&self.gpu.spare_flags).extend(self.fault_flag.take());
    }
}

/// A secondary command buffer that ends in a barrier.
struct Recorded {
    gpu: &'static Gpu,
    pool: vk::CommandPool,
    buffer: vk::CommandBuffer,
}

impl Recording for Recorded {
    fn replay(&self, queue: &dyn Queue) -> Result<()> {
        let (queue, device) = (VulkanQueue::of(queue)?, &self.gpu.device);
        ensure!(!queue.is_recording()?, "a recording cannot be replayed into another");
        // SAFETY: the recording's owner keeps its kernels and buffers alive, and dropping it waits.
        self.gpu.encode(|batch| unsafe {
            batch.drain(device);
            device.cmd_execute_commands(batch.buffer, &[self.buffer]);
        })?;
        queue.submit_from(1)
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        let _ = self.gpu.wait();
        // SAFETY: the queued work is done.
        unsafe { self.gpu.device.destroy_command_pool(self.pool, None) }
    }
}
