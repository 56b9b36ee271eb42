use std::time::Duration;

use super::{Location, Queue, Recording, View, ViewMut};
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
        self.check_location("the destination", &to.0)?;
        ensure!(to.desc().is_dense(), "cannot upload into {}, which has gaps", to.desc());
        let from = from.to_layout(*to.desc())?;
        // SAFETY: the view is exclusive, on this device, and as long as the tensor.
        unsafe { self.queue.upload(to.0.address, from.bytes()) }
    }

    /// Waits for the queued work, then copies a tensor to the host.
    pub fn download(&self, from: View<'_>) -> Result<Tensor> {
        self.check_location("the source", &from)?;
        let mut tensor = Tensor::zeros(from.desc)?;
        // SAFETY: the view is on this device, and as long as the tensor.
        unsafe { self.queue.download(tensor.bytes_mut(), from.address)? };
        Ok(tensor)
    }

    /// How long the device takes over what `work` queues on this stream.
    pub fn time(&self, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
        self.queue.time(&mut work)
    }

    /// Records what `work` queues, where the device can. Elsewhere `work` is not called.
    pub(crate) fn record(&self, mut work: impl FnMut() -> Result<()>) -> Result<Option<Box<dyn Recording>>> {
        self.queue.record(&mut work)
    }

    pub(crate) fn replay(&self, recording: &dyn Recording) -> Result<()> {
        recording.replay(&*self.queue)
    }

    pub(super) fn check_location(&self, name: impl std::fmt::Display, view: &View<'_>) -> Result<()> {
        ensure!(
            view.location == self.location,
            "{name} is in {:?} memory, but the device works on {:?} memory",
            view.location,
            self.location
        );
        Ok(())
    }
}
