use super::Gpu;
use super::driver::{PER_THREAD_STREAM, call};
use crate::backend::{Allocation, DevicePtr};
use crate::error::Result;

pub(in crate::backend::cuda) struct DeviceMemory {
    gpu: &'static Gpu,
    pub(super) address: usize,
}

impl DeviceMemory {
    pub(in crate::backend::cuda) fn zeroed(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        // SAFETY: the allocation is that long.
        Self::filled(gpu, bytes, |at| unsafe {
            call!(gpu.driver, cuMemsetD8Async(at, 0, bytes, PER_THREAD_STREAM))
        })
    }

    pub(super) fn copy_of(gpu: &'static Gpu, data: &[u8]) -> Result<Self> {
        // SAFETY: the allocation is that long, and `filled` waits for the copy.
        Self::filled(gpu, data.len(), |at| unsafe {
            call!(gpu.driver, cuMemcpyHtoDAsync_v2(at, data.as_ptr(), data.len(), PER_THREAD_STREAM))
        })
    }

    /// The contents are in place on return, so any stream can use them.
    fn filled(gpu: &'static Gpu, bytes: usize, fill: impl FnOnce(usize) -> Result<()>) -> Result<Self> {
        let (_context, mut address) = (gpu.enter()?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(gpu.driver, cuMemAlloc_v2(&mut address, bytes.max(1))) }
            .map_err(|error| error.context(format!("allocating {bytes} bytes on the GPU")))?;
        let memory = Self { gpu, address };
        fill(address)?;
        // SAFETY: that stream always exists.
        unsafe { call!(gpu.driver, cuStreamSynchronize(PER_THREAD_STREAM))? };
        Ok(memory)
    }
}

impl Allocation for DeviceMemory {
    fn start(&self) -> DevicePtr {
        DevicePtr::flat(self.address)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and no queued work still uses it.
        self.gpu.context.release_when_idle(|driver| unsafe { (driver.cuMemFree_v2)(self.address) });
    }
}

/// Page-locked host memory, which the GPU copies to and from without the host's help.
pub(super) struct PinnedMemory {
    gpu: &'static Gpu,
    address: usize,
}

impl PinnedMemory {
    pub(super) fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let (_context, mut address) = (gpu.enter()?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(gpu.driver, cuMemAllocHost_v2(&mut address, bytes))? };
        Ok(Self { gpu, address })
    }
}

impl Allocation for PinnedMemory {
    fn start(&self) -> DevicePtr {
        DevicePtr::flat(self.address)
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and no queued copy still uses it.
        self.gpu.context.release_when_idle(|driver| unsafe { (driver.cuMemFreeHost)(self.address) });
    }
}
