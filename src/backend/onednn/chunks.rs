//! Runs a problem as many small ones that reuse the same workspace, each on its own chunk of the tensors.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use super::api::Threads;
use super::loops::Frame;
use super::program::{Buffer, Program};
use crate::backend::host::HostQueue;
use crate::backend::{Bindings, Kernel, Queue};
use crate::error::Result;
use crate::op::{Problem, Source};

/// A chunk's problem, and the program that runs it.
pub(super) struct Lowered {
    pub problem: Problem,
    pub program: Program,
}

pub(super) struct Chunk {
    /// Chunks of the same shape share it.
    pub lowered: Arc<Lowered>,
    /// For each input of the program, the whole problem's tensor and the byte offset of this chunk in it.
    pub inputs: Vec<(Source, usize)>,
    pub dst_offset: usize,
}

/// Only the synchronous engine runs these, because a worker reuses its workspace as soon as a chunk returns.
pub(super) struct Chunks {
    pub chunks: Vec<Chunk>,
    /// Each worker takes the next chunk that is left, and has its own part of the workspace.
    pub workers: Threads,
    pub bytes_per_worker: usize,
}

impl Kernel for Chunks {
    fn implementation(&self) -> String {
        self.chunks[0].lowered.program.implementation()
    }

    fn slow_path(&self) -> Option<&'static str> {
        self.chunks[0].lowered.program.slow_path()
    }

    fn workspace_bytes(&self) -> usize {
        self.workers.count().min(self.chunks.len()) * self.bytes_per_worker
    }

    unsafe fn launch(&self, _: &dyn Queue, bindings: &Bindings<'_>) -> Result<()> {
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        let whole = Frame { threads: self.workers, address_of: &|input| bindings.input(input).address() };
        self.workers.share(self.workers.count().min(self.chunks.len()), 1, &|worker| {
            let workspace = bindings.workspace.address() + worker.start * self.bytes_per_worker;
            while let Some(chunk) = self.chunks.get(next.fetch_add(1, Ordering::Relaxed)) {
                let locate = |buffer| match buffer {
                    Buffer::Input(at) => whole.address(&chunk.inputs[at].0) + chunk.inputs[at].1,
                    Buffer::Kept(_) => unreachable!("no sequence runs in chunks"),
                    Buffer::Destination => bindings.dst.address() + chunk.dst_offset,
                    Buffer::Workspace => workspace,
                };
                // SAFETY: the chunk lies inside the caller's tensors, and no other worker uses it or this workspace.
                if let Err(error) = unsafe { chunk.lowered.program.run_at(&HostQueue, &locate) } {
                    failure.get_or_init(|| error);
                }
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}
