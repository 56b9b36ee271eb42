//! The device's one queue. The commands of every stream join one batch, which is submitted as a whole.

use std::collections::VecDeque;

use ash::vk;

use super::encoder::Encoder;
use super::loader::check;
use crate::error::Result;

/// Its methods must be given the device that it was made for.
pub(super) struct Commands {
    queue: vk::Queue,
    pool: vk::CommandPool,
    /// It counts the batches that have run.
    pub timeline: vk::Semaphore,
    submitted: u64,
    batch: Encoder,
    /// The commands in the batch. It is open if there are any.
    pub pending: usize,
    /// The command buffers of earlier batches, each with its number.
    used: VecDeque<(u64, vk::CommandBuffer)>,
}

impl Commands {
    pub fn new(device: &ash::Device, family: u32) -> Result<Self> {
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        Ok(Self {
            // SAFETY: the device was opened with one queue of this family.
            queue: unsafe { device.get_device_queue(family, 0) },
            pool: create_pool(device, family)?,
            // SAFETY: the device was opened with timeline semaphores.
            timeline: check("vkCreateSemaphore", unsafe { device.create_semaphore(&info, None) })?,
            submitted: 0,
            batch: Encoder::new(vk::CommandBuffer::null()),
            pending: 0,
            used: VecDeque::new(),
        })
    }

    /// The open batch, for one more command.
    pub fn batch(&mut self, device: &ash::Device) -> Result<&mut Encoder> {
        if self.pending == 0 {
            // SAFETY: a command buffer is begun anew only once its batch has run.
            unsafe {
                let done =
                    check("vkGetSemaphoreCounterValue", device.get_semaphore_counter_value(self.timeline))?;
                let is_free = self.used.front().is_some_and(|&(number, _)| number <= done);
                self.batch.buffer = match is_free.then(|| self.used.pop_front()).flatten() {
                    Some((_, buffer)) => buffer,
                    None => allocate(device, self.pool, vk::CommandBufferLevel::PRIMARY)?,
                };
                let info =
                    vk::CommandBufferBeginInfo::default().flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
                check("vkBeginCommandBuffer", device.begin_command_buffer(self.batch.buffer, &info))?;
            }
        }
        self.pending += 1;
        Ok(&mut self.batch)
    }

    /// Submits the open batch, if there is one, and gives the value of the timeline at which everything has run.
    pub fn submit(&mut self, device: &ash::Device) -> Result<u64> {
        if std::mem::take(&mut self.pending) > 0 {
            let (buffers, timelines, numbers) = ([self.batch.buffer], [self.timeline], [self.submitted + 1]);
            let mut values = vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&numbers);
            let info = vk::SubmitInfo::default()
                .command_buffers(&buffers)
                .signal_semaphores(&timelines)
                .push_next(&mut values);
            // SAFETY: the batch is being recorded, and `&mut self` excludes other users of the queue.
            unsafe {
                self.batch.drain(device);
                check("vkEndCommandBuffer", device.end_command_buffer(self.batch.buffer))?;
                check("vkQueueSubmit", device.queue_submit(self.queue, &[info], vk::Fence::null()))?;
            }
            self.submitted += 1;
            self.used.push_back((self.submitted, self.batch.buffer));
        }
        Ok(self.submitted)
    }
}

pub(super) fn create_pool(device: &ash::Device, family: u32) -> Result<vk::CommandPool> {
    let flags = vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER;
    let info = vk::CommandPoolCreateInfo::default().flags(flags).queue_family_index(family);
    // SAFETY: the structure is complete.
    check("vkCreateCommandPool", unsafe { device.create_command_pool(&info, None) })
}

/// # Safety
/// The pool is the device's, and no other thread uses it.
pub(super) unsafe fn allocate(
    device: &ash::Device,
    pool: vk::CommandPool,
    level: vk::CommandBufferLevel,
) -> Result<vk::CommandBuffer> {
    let info =
        vk::CommandBufferAllocateInfo::default().command_pool(pool).level(level).command_buffer_count(1);
    // SAFETY: the conditions are this function's own.
    Ok(check("vkAllocateCommandBuffers", unsafe { device.allocate_command_buffers(&info) })?[0])
}
