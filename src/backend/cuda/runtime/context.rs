//! A GPU's primary context, and when it is safe to free what its streams may be using.
//!
//! Neither `cuMemFree` nor `cuModuleUnload` promises to wait for queued work, so we synchronize the context first. That
//! invalidates every stream capture in progress, on any thread and in any mode. It is therefore done only if some work
//! has not been waited for, and never during a capture of ours.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::driver::{Driver, Handle, RELAXED_CAPTURE, call};
use crate::error::Result;

/// A GPU's primary context, which is never released.
pub(super) struct Context {
    pub driver: &'static Driver,
    pub handle: Handle,
    /// The number of live queues with work that has not been waited for.
    busy_queues: AtomicUsize,
    /// Whether a busy queue was dropped since the context was last synchronized.
    has_orphaned_work: AtomicBool,
    capture_lock: Mutex<()>,
}

/// Keeps a context current on this thread, in the relaxed capture mode. Dropping it restores the caller's context and mode.
///
/// In the default mode, allocating on any thread would invalidate a capture that the caller has begun on another.
pub(in crate::backend::cuda) struct Current {
    driver: &'static Driver,
    is_pushed: bool,
    capture_mode: u32,
}

/// Says that a queue has work in flight.
pub(super) struct Busy {
    context: &'static Context,
    is_finished: bool,
}

impl Context {
    pub(super) fn primary(driver: &'static Driver, device: i32) -> Result<Self> {
        let mut handle = Handle::default();
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device))? };
        let (busy_queues, has_orphaned_work, capture_lock) = Default::default();
        Ok(Self { driver, handle, busy_queues, has_orphaned_work, capture_lock })
    }

    pub(super) fn enter(&self) -> Result<Current> {
        let (driver, mut current, mut capture_mode) = (self.driver, Handle::default(), RELAXED_CAPTURE);
        // SAFETY: the context is never released.
        unsafe {
            call!(self.driver, cuCtxGetCurrent(&mut current))?;
            if current != self.handle {
                call!(driver, cuCtxPushCurrent_v2(self.handle))?;
            }
            (driver.cuThreadExchangeStreamCaptureMode)(&mut capture_mode);
        }
        Ok(Current { driver, is_pushed: current != self.handle, capture_mode })
    }

    pub(super) fn busy(&'static self) -> Busy {
        self.busy_queues.fetch_add(1, SeqCst);
        Busy { context: self, is_finished: false }
    }

    /// Holds back [`release_when_idle`](Self::release_when_idle) on other threads. This thread must not call it meanwhile.
    pub(super) fn lock_for_capture(&self) -> MutexGuard<'_, ()> {
        self.capture_lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls one of the driver's destructors. A failure is ignored, since `drop` cannot report it.
    pub(super) fn release(&self, destroy: impl FnOnce(&Driver) -> i32) {
        if let Ok(_current) = self.enter() {
            destroy(self.driver);
        }
    }

    /// As [`release`](Self::release), after all work that has been queued so far is done.
    pub(super) fn release_when_idle(&self, destroy: impl FnOnce(&Driver) -> i32) {
        self.release(|driver| {
            let _no_capture = self.lock_for_capture();
            if (self.busy_queues.load(SeqCst) > 0) | self.has_orphaned_work.swap(false, SeqCst) {
                // SAFETY: the context is current.
                unsafe { (driver.cuCtxSynchronize)() };
            }
            destroy(driver)
        });
    }
}

impl Busy {
    /// To be called once the queue has been waited for.
    pub(super) fn finish(mut self) {
        self.is_finished = true;
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.context.has_orphaned_work.fetch_or(!self.is_finished, SeqCst);
        self.context.busy_queues.fetch_sub(1, SeqCst);
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: the pointers are to a field and a local, and only a context that `enter` pushed is popped.
        unsafe {
            (self.driver.cuThreadExchangeStreamCaptureMode)(&mut self.capture_mode);
            if self.is_pushed {
                (self.driver.cuCtxPopCurrent_v2)(&mut Handle::default());
            }
        }
    }
}
