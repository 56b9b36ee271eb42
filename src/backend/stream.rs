//! A queue of work on a device, and copies to and from the host.

use std::time::Duration;

use super::{DevicePtr, Location, Queue, Recording, View, ViewMut, verbose};
use crate::error::{Result, ensure};
use crate::tensor::Tensor;

/// A device's queue of work, which runs in order. Each thread uses its own.
///
/// Work on different streams is not ordered: [`wait`](Self::wait) for one before another uses its results.
pub struct Stream {
    pub(super) queue: Box<dyn Queue>,
    pub(super) location: Location,
}

impl Stream {
    /// Waits for the queued work, and reports its faults.
    pub fn wait(&self) -> Result<()> {
        self.queue.wait()
    }

    /// Copies a tensor to the device after the queued work, into the layout of `to`.
    pub fn upload(&self, from: &Tensor, to: ViewMut<'_>) -> Result<()> {
        self.write(from.to_layout(*to.desc())?.bytes(), to)
    }

    /// Waits for the queued work, then copies a tensor to the host.
    pub fn download(&self, from: View<'_>) -> Result<Tensor> {
        self.check_location("the source", &from)?;
        let mut tensor = Tensor::zeros(from.desc)?;
        // SAFETY: the view is on this device, and as long as the tensor.
        unsafe { self.queue.download(tensor.bytes_mut(), from.start)? };
        Ok(tensor)
    }

    /// Copies the bytes of `to` from the host after the queued work, and returns when `from` has been read.
    pub fn write(&self, from: &[u8], to: ViewMut<'_>) -> Result<()> {
        self.check_bytes("the destination", &to.0, from.len())?;
        // SAFETY: the view is exclusive, on this device, and that long.
        unsafe { self.queue.upload(to.0.start, from) }
    }

    /// Waits for the queued work, then copies the bytes of `from` to the host.
    pub fn read(&self, from: View<'_>, to: &mut [u8]) -> Result<()> {
        self.check_bytes("the source", &from, to.len())?;
        // SAFETY: the view is on this device, and that long.
        unsafe { self.queue.download(to, from.start) }
    }

    /// Queues a copy within the memory of the processor or of a CUDA device.
    #[cfg(feature = "provider")]
    pub(crate) fn copy(&self, from: View<'_>, mut to: ViewMut<'_>) -> Result<()> {
        let bytes = to.desc().span_bytes();
        self.check_bytes("the source", &from, bytes)?;
        self.check_bytes("the destination", &to.0, bytes)?;
        // SAFETY: both views are on this device and that long, and the destination is exclusive.
        unsafe {
            match self.location {
                _ if bytes == 0 => {}
                Location::Host => std::ptr::copy(from.as_ptr(), to.as_mut_ptr(), bytes),
                _ => self.queue.copy(to.0.start, from.start, bytes)?,
            }
        }
        Ok(())
    }

    pub(super) fn check_bytes(&self, name: &str, view: &View<'_>, bytes: usize) -> Result<()> {
        self.check_location(name, view)?;
        ensure!(view.desc.is_dense(), "{name} is {}, which has gaps", view.desc);
        ensure!(view.desc.span_bytes() == bytes, "{name} is {}, which is not {bytes} bytes", view.desc);
        Ok(())
    }

    /// How long the device takes over what `work` queues on this stream.
    pub fn time(&self, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
        self.queue.time(&mut work)
    }

    /// Captures what `work` queues, for replay. It gives `None`, without calling `work`, on a device that has no such
    /// graphs, and under `QFUSE_VERBOSE`, whose log must wait for each kernel.
    pub(crate) fn record(&self, work: impl FnMut() -> Result<()>) -> Result<Option<Box<dyn Recording>>> {
        self.record_for(self, work)
    }

    /// As [`record`](Self::record), for replays on `target`, which then reports their faults.
    pub(crate) fn record_for(
        &self,
        target: &Self,
        mut work: impl FnMut() -> Result<()>,
    ) -> Result<Option<Box<dyn Recording>>> {
        if verbose::is_verbose() { Ok(None) } else { self.queue.record(&*target.queue, &mut work) }
    }

    /// Where a view starts, if this stream's kernels can use it.
    pub(crate) fn address_of(&self, view: View<'_>) -> Option<DevicePtr> {
        (view.location == self.location && !view.is_unregistered).then_some(view.start)
    }

    /// Whether work is being recorded rather than run, as in a caller's CUDA capture.
    pub(crate) fn is_recording(&self) -> Result<bool> {
        self.queue.is_recording()
    }

    pub(crate) fn id(&self) -> usize {
        self.queue.id()
    }

    pub(crate) fn barrier(&self) -> Result<()> {
        self.queue.barrier()
    }

    pub(crate) fn replay(&self, recording: &dyn Recording) -> Result<()> {
        recording.replay(&*self.queue)
    }

    pub(super) fn check_location(&self, name: impl std::fmt::Display, view: &View<'_>) -> Result<()> {
        let (own, is_pageable) = (self.location, view.is_unregistered && !self.queue.is_recording()?);
        let actual = if is_pageable { Location::Host } else { view.location };
        ensure!(actual == own, "{name} is in {actual} memory, but the device works on {own} memory");
        Ok(())
    }
}
