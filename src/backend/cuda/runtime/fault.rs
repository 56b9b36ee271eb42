//! The flag through which a stream's kernels report an index that is out of range.
//!
//! Flags are allocated ahead and never freed: a stream may be borrowed during a capture, which forbids allocating, and
//! the captured graph outlives the borrow.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{self, ThreadId};

use super::context::Context;
use super::driver::{Handle, PER_THREAD_STREAM, call};
use crate::error::Result;

/// The streams that one allocation serves.
const BATCH: usize = 1024;

/// A word of pinned host memory, which has the same address on the device.
#[derive(Clone, Copy)]
pub(in crate::backend::cuda) struct FaultFlag(&'static AtomicU32);

impl FaultFlag {
    pub fn address(self) -> usize {
        self.0.as_ptr() as usize
    }

    /// Whether a finished kernel has set it. It is cleared.
    pub(super) fn take(self) -> bool {
        self.0.swap(0, Ordering::Relaxed) != 0
    }
}

#[derive(Default)]
pub(super) struct FaultFlags {
    /// The per-thread stream has one handle, but is another stream on each thread.
    assigned: HashMap<(usize, Option<ThreadId>), FaultFlag>,
    spare: &'static [AtomicU32],
}

impl FaultFlags {
    /// Makes sure that the next stream needs no allocation.
    pub(super) fn reserve(&mut self, context: &Context) -> Result<()> {
        if self.spare.is_empty() {
            let (_current, mut start) = (context.enter()?, 0);
            // SAFETY: the allocation is aligned, this long, zeroed here and never freed.
            unsafe {
                call!(context.driver, cuMemAllocHost_v2(&mut start, BATCH * size_of::<u32>()))?;
                (start as *mut u32).write_bytes(0, BATCH);
                self.spare = std::slice::from_raw_parts(start as *const AtomicU32, BATCH);
            }
        }
        Ok(())
    }

    pub(super) fn of_stream(&mut self, context: &Context, stream: Handle) -> Result<FaultFlag> {
        let key = (stream.0, (stream == PER_THREAD_STREAM).then(|| thread::current().id()));
        if !self.assigned.contains_key(&key) {
            self.reserve(context)?;
            self.assigned.extend(self.spare.split_off_first().map(|word| (key, FaultFlag(word))));
        }
        Ok(self.assigned[&key])
    }
}
