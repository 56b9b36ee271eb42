//! The few words through which a stream's kernels signal the host, and their blocks each other.

use std::sync::atomic::{AtomicU32, Ordering};

use super::driver::call;
use super::{DeviceMemory, Gpu};
use crate::backend::Allocation;
use crate::error::{Result, ensure};

const TALLIES_BYTES: usize = 16;

pub(super) struct Signals {
    gpu: &'static Gpu,
    /// Of pinned host memory, which has the same address on the device.
    index_fault: usize,
    tallies: DeviceMemory,
}

impl Signals {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let (_context, tallies, mut index_fault) =
            (gpu.enter()?, DeviceMemory::zeroed(gpu, TALLIES_BYTES)?, 0);
        // SAFETY: the pointer is to a local, and what it is given is that long.
        unsafe {
            call!(gpu.driver, cuMemAllocHost_v2(&mut index_fault, size_of::<u32>()))?;
            (index_fault as *mut u32).write(0);
        }
        Ok(Self { gpu, index_fault, tallies })
    }

    pub fn index_fault(&self) -> usize {
        self.index_fault
    }

    pub fn tallies(&self) -> usize {
        self.tallies.address()
    }

    /// Reports, once, what the finished kernels have raised.
    pub fn report(&self) -> Result<()> {
        // SAFETY: the word is ours and aligned.
        let raised = unsafe { AtomicU32::from_ptr(self.index_fault as *mut u32) }.swap(0, Ordering::Relaxed);
        ensure!(raised == 0, "gather: an index is outside the length of its axis");
        Ok(())
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and the driver waits for queued work before it frees any.
        self.gpu.release(|driver| unsafe { (driver.cuMemFreeHost)(self.index_fault) });
    }
}
