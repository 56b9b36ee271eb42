//! What a session needs to keep a GPU busy: fences between streams, and copies through pinned host memory.

use std::ptr;

use super::{Allocation, DevicePtr, Event, Stream, View, ViewMut};
use crate::error::Result;

/// Marks a point in a stream's work, so that other streams and the host can wait for it.
pub(crate) struct Fence(Option<Box<dyn Event>>);

impl Fence {
    /// A fence for any stream of the same device. It starts as passed.
    pub fn new(stream: &Stream) -> Result<Self> {
        stream.queue.event().map(Self)
    }

    /// Moves it to the end of the work that is queued now. A device without events waits for that work instead.
    pub fn signal(&self, stream: &Stream) -> Result<()> {
        self.0.as_ref().map_or_else(|| stream.wait(), |event| event.record(&*stream.queue))
    }

    pub fn has_passed(&self) -> bool {
        self.0.as_ref().is_none_or(|event| event.has_happened())
    }

    /// Holds back the work that is queued on `stream` from now on until the fence has passed.
    pub fn hold(&self, stream: &Stream) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |event| event.hold(&*stream.queue))
    }

    fn wait(&self) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |event| event.wait())
    }
}

/// The host fills one chunk while the GPU copies the one before it.
const CHUNK_BYTES: usize = 512 << 10;
const RING_BYTES: usize = 16 * CHUNK_BYTES;

/// A ring of pinned memory, through which uploads are queued without waiting for the stream.
///
/// The streams that use it must be ordered after one another. A device without pinned memory copies directly.
pub(crate) struct Staging {
    /// It is allocated by the first copy.
    ring: Option<Box<dyn Allocation>>,
    /// The bytes at the start of the ring that queued copies may still read.
    used: usize,
    last_copy: Fence,
}

impl Staging {
    pub fn new(stream: &Stream) -> Result<Self> {
        Ok(Self { ring: None, used: 0, last_copy: Fence::new(stream)? })
    }

    fn ring(&mut self, stream: &Stream) -> Result<Option<DevicePtr>> {
        if self.ring.is_none() {
            self.ring = stream.queue.allocate_pinned(RING_BYTES)?;
        }
        Ok(self.ring.as_ref().map(|ring| ring.start()))
    }

    /// As [`Stream::write`].
    pub fn write(&mut self, stream: &Stream, from: &[u8], to: ViewMut<'_>) -> Result<()> {
        let Some(ring) = self.ring(stream)? else { return stream.write(from, to) };
        stream.check_bytes("the destination", &to.0, from.len())?;
        for (index, chunk) in from.chunks(CHUNK_BYTES).enumerate() {
            if self.used + chunk.len() > RING_BYTES {
                self.last_copy.wait()?;
                self.used = 0;
            }
            let slot = ring + self.used;
            self.used += chunk.len().next_multiple_of(256);
            // SAFETY: no queued copy reads the slot, and both it and the view have room for the chunk.
            unsafe {
                ptr::copy_nonoverlapping(chunk.as_ptr(), slot.address() as *mut u8, chunk.len());
                stream.queue.copy(to.0.start + index * CHUNK_BYTES, slot, chunk.len())?;
            }
            self.last_copy.signal(stream)?;
        }
        Ok(())
    }

    /// As [`Stream::read`].
    pub fn read(&mut self, stream: &Stream, from: View<'_>, to: &mut [u8]) -> Result<()> {
        let Some(ring) = self.ring(stream)? else { return stream.read(from, to) };
        stream.check_bytes("the source", &from, to.len())?;
        for (index, part) in to.chunks_mut(RING_BYTES).enumerate() {
            // SAFETY: the stream finishes the uploads from the ring before it writes there, and the copy before the host reads.
            unsafe {
                stream.queue.copy(ring, from.start + index * RING_BYTES, part.len())?;
                stream.wait()?;
                ptr::copy_nonoverlapping(ring.address() as *const u8, part.as_mut_ptr(), part.len());
            }
            self.used = 0;
        }
        Ok(())
    }
}
