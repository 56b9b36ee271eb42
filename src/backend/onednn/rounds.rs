//! A problem as many small ones, each on its own part of the tensors, which take turns with the scratch memory.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::api::Threads;
use super::program::{Program, Slot};
use crate::backend::host::HostQueue;
use crate::backend::{Bindings, Kernel, Queue};
use crate::error::Result;
use crate::op::Source;

/// Where each round finds its part of a tensor.
#[derive(Clone)]
pub(super) struct Track {
    pub source: Source,
    /// The bytes before the first round's part.
    pub start: usize,
    /// The bytes between neighbours along each axis of the grid.
    pub strides: Vec<usize>,
}

/// Rounds of one shape.
pub(super) struct Series {
    pub program: Program,
    /// The number of rounds along each axis.
    pub grid: Vec<usize>,
    /// For each input of the program.
    pub inputs: Vec<Track>,
    pub dst: Track,
}

impl Series {
    fn len(&self) -> usize {
        self.grid.iter().product()
    }

    fn offset(&self, track: &Track, mut round: usize) -> usize {
        let mut offset = track.start;
        for (length, stride) in self.grid.iter().zip(&track.strides).rev() {
            (offset, round) = (offset + round % length * stride, round / length);
        }
        offset
    }

    /// # Safety
    /// As for [`Kernel::launch`], and nothing else uses this round's part of the destination.
    unsafe fn run(&self, bindings: &Bindings<'_>, round: usize) -> Result<()> {
        let locate = |slot| match slot {
            Slot::Input { position, offset } => {
                let track: &Track = &self.inputs[position];
                let whole = match &track.source {
                    Source::Constant(tensor) => tensor.bytes().as_ptr() as usize,
                    Source::Input(position) => bindings.input(*position).address(),
                };
                whole + self.offset(track, round) + offset
            }
            Slot::Kept { .. } => unreachable!("no sequence runs in rounds"),
            Slot::Destination(offset) => bindings.dst.address() + self.offset(&self.dst, round) + offset,
            Slot::Workspace(offset) => bindings.workspace.address() + offset,
        };
        // SAFETY: the conditions are this function's own, and each track stays inside its tensor.
        unsafe { self.program.run_at(&HostQueue, &locate) }
    }
}

/// For the processor only, whose primitives return when their work is done.
pub(super) struct Rounds {
    /// The whole rounds, and then any shorter ones.
    pub series: Vec<Series>,
    /// Each takes the next round that is left, and has scratch memory of its own.
    pub workers: Threads,
}

impl Rounds {
    fn worker_count(&self) -> usize {
        self.workers.count().min(self.series.iter().map(Series::len).sum())
    }

    fn bytes_per_worker(&self) -> usize {
        self.series.iter().map(|series| series.program.workspace_bytes).max().unwrap_or(0)
    }

    /// The series of a round that is numbered among all, and its number there.
    fn find(&self, mut round: usize) -> Option<(&Series, usize)> {
        for series in &self.series {
            match round.checked_sub(series.len()) {
                Some(later) => round = later,
                None => return Some((series, round)),
            }
        }
        None
    }
}

impl Kernel for Rounds {
    fn implementation(&self) -> String {
        self.series[0].program.implementation()
    }

    fn workspace_bytes(&self) -> usize {
        self.worker_count() * self.bytes_per_worker()
    }

    unsafe fn launch(&self, _: &dyn Queue, bindings: &Bindings<'_>) -> Result<()> {
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        self.workers.share(self.worker_count(), 1, &|worker| {
            let workspace = bindings.workspace + worker.start * self.bytes_per_worker();
            while let Some((series, round)) = self.find(next.fetch_add(1, Ordering::Relaxed)) {
                // SAFETY: the conditions are this function's own, and the round and the scratch are one worker's.
                if let Err(error) = unsafe { series.run(&Bindings { workspace, ..*bindings }, round) } {
                    failure.get_or_init(|| error);
                }
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}
