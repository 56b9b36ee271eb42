//! Memory and a queue for the devices that run on the calling thread.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};

use super::{Allocation, DevicePtr, Queue};
use crate::error::{Result, error};
use crate::tensor::Tensor;

const CACHE_LINE: usize = 64;

pub(super) struct HostMemory {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its bytes, and views of them carry the borrows.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    pub(super) fn zeroed(bytes: usize) -> Result<Self> {
        let refusal = || error!(OutOfMemory, "no host memory for {bytes} bytes");
        // An aligned `alloc_zeroed` writes the zeros itself, which commits pages that no run may touch. So we allocate
        // a spare cache line, and `start` rounds up into it.
        let layout = Layout::array::<u8>(bytes.saturating_add(CACHE_LINE)).map_err(|_| refusal())?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(refusal)?;
        Ok(Self { start, layout })
    }
}

impl Allocation for HostMemory {
    fn start(&self) -> DevicePtr {
        DevicePtr::flat((self.start.as_ptr() as usize).next_multiple_of(CACHE_LINE))
    }
}

/// A constant that is read where it lies. Nothing may write through its address, which is aligned to only 16 bytes.
impl Allocation for Tensor {
    fn start(&self) -> DevicePtr {
        DevicePtr::flat(self.bytes().as_ptr() as usize)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: `zeroed` allocated it with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
    }
}

/// Work is done as it is queued, so there is nothing to wait for.
pub(super) struct HostQueue;

impl Queue for HostQueue {
    unsafe fn upload(&self, to: DevicePtr, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for `to`.
        unsafe { ptr::copy(from.as_ptr(), to.address() as *mut u8, from.len()) };
        Ok(())
    }

    unsafe fn download(&self, to: &mut [u8], from: DevicePtr) -> Result<()> {
        // SAFETY: the caller vouches for `from`.
        unsafe { ptr::copy(from.address() as *const u8, to.as_mut_ptr(), to.len()) };
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}
