//! The word of pinned host memory through which a stream's kernels report an index that is out of range.
//!
//! The words belong to the GPU and are never freed: a stream may be borrowed during a capture, which forbids
//! allocating, and the captured graph outlives the borrow.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{self, ThreadId};

use super::Gpu;
use super::driver::{Handle, PER_THREAD_STREAM, call};
use crate::error::{Result, ensure};

/// The streams that one allocation serves.
const BATCH: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Signals {
    /// Of pinned host memory, which has the same address on the device.
    pub index_fault: usize,
}

#[derive(Default)]
pub(super) struct SignalPool {
    /// The per-thread stream is another one on each thread.
    assigned: HashMap<(usize, Option<ThreadId>), Signals>,
    spare: Vec<Signals>,
}

impl SignalPool {
    /// Makes sure that the next stream needs no allocation.
    pub(super) fn stock(&mut self, gpu: &'static Gpu) -> Result<()> {
        if !self.spare.is_empty() {
            return Ok(());
        }
        let (_context, mut faults) = (gpu.enter()?, 0);
        // SAFETY: the pointer is to a local, and what it is given is that long.
        unsafe {
            call!(gpu.driver, cuMemAllocHost_v2(&mut faults, BATCH * size_of::<u32>()))?;
            (faults as *mut u32).write_bytes(0, BATCH);
        }
        self.spare.extend((0..BATCH).map(|slot| Signals { index_fault: faults + slot * size_of::<u32>() }));
        Ok(())
    }

    pub(super) fn of_stream(&mut self, gpu: &'static Gpu, stream: Handle) -> Result<Signals> {
        let key = (stream.0, (stream == PER_THREAD_STREAM).then(|| thread::current().id()));
        if !self.assigned.contains_key(&key) {
            self.stock(gpu)?;
            self.assigned.extend(self.spare.pop().map(|signals| (key, signals)));
        }
        Ok(self.assigned[&key])
    }
}

impl Signals {
    /// Whether a finished kernel has raised a fault since this was last asked.
    pub(super) fn take_fault(self) -> bool {
        // SAFETY: the word is aligned, and never freed.
        unsafe { AtomicU32::from_ptr(self.index_fault as *mut u32) }.swap(0, Ordering::Relaxed) != 0
    }

    pub(super) fn report(self) -> Result<()> {
        ensure!(!self.take_fault(), "gather: an index is outside the length of its axis");
        Ok(())
    }
}
