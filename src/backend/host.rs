//! Memory and a queue for the devices that run on the calling thread.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};

use super::{Allocation, Queue};
use crate::error::{Result, error};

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
        // Asked for an alignment, the allocator would write the zeros itself, also to pages that no run touches.
        // So `address` rounds up instead, into a spare line.
        let layout = Layout::array::<u8>(bytes.saturating_add(CACHE_LINE)).map_err(|_| refusal())?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(refusal)?;
        Ok(Self { start, layout })
    }
}

impl Allocation for HostMemory {
    fn address(&self) -> usize {
        (self.start.as_ptr() as usize).next_multiple_of(CACHE_LINE)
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
    unsafe fn upload(&self, to: usize, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for `to`.
        unsafe { ptr::copy(from.as_ptr(), to as *mut u8, from.len()) };
        Ok(())
    }

    unsafe fn download(&self, to: &mut [u8], from: usize) -> Result<()> {
        // SAFETY: the caller vouches for `from`.
        unsafe { ptr::copy(from as *const u8, to.as_mut_ptr(), to.len()) };
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}
