//! The threads of oneDNN's primitives and of our own loops. They share OpenMP's pool, because its idle threads spin
//! and would take the cores from a second pool.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

use super::tbb::Tbb;

/// The OpenMP runtime that oneDNN is linked with. GNU's, Intel's and LLVM's all have these entry points.
#[derive(Clone, Copy)]
pub(super) struct OpenMp {
    parallel: unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint),
    max_threads: extern "C" fn() -> c_int,
    set_threads: extern "C" fn(c_int),
}

impl OpenMp {
    /// A lookup through a library's handle also searches the libraries that it depends on.
    fn used_by(library: &libloading::Library) -> Option<Self> {
        // SAFETY: OpenMP and GNU's ABI fix these signatures, and the library is never unloaded.
        unsafe {
            Some(Self {
                parallel: *library.get("GOMP_parallel").ok()?,
                max_threads: *library.get("omp_get_max_threads").ok()?,
                set_threads: *library.get("omp_set_num_threads").ok()?,
            })
        }
    }
}

/// The threading runtime that oneDNN was built for.
#[derive(Clone, Copy)]
pub(super) enum Runtime {
    OpenMp(OpenMp),
    Tbb(Tbb),
    /// None, or one whose thread count is not ours to set.
    Other,
}

impl Runtime {
    pub fn used_by(library: &libloading::Library) -> Self {
        let tbb = || Tbb::used_by(library).map(Self::Tbb);
        OpenMp::used_by(library).map(Self::OpenMp).or_else(tbb).unwrap_or(Self::Other)
    }
}

/// A number of threads. Our loops take them from OpenMP's pool if oneDNN has one, and otherwise from rayon's.
#[derive(Clone, Copy)]
pub(in super::super) struct Threads {
    runtime: Runtime,
    count: usize,
}

impl Threads {
    /// `count` threads, or as many as the calling thread would use.
    pub(super) fn new(runtime: Runtime, count: Option<usize>) -> Self {
        let default = || match runtime {
            Runtime::OpenMp(openmp) => (openmp.max_threads)() as usize,
            _ => rayon::current_num_threads(),
        };
        Self { runtime, count: count.unwrap_or_else(default) }
    }

    /// Only the calling thread, for work that already runs in parallel with other work, as the preparation of a
    /// plan's steps does. OpenMP would keep a separate pool for every thread that ever opened a parallel region.
    pub fn alone(self) -> Self {
        Self { count: 1, ..self }
    }

    pub fn count(self) -> usize {
        self.count
    }

    /// Makes oneDNN see this count during `work`. A primitive must be created and executed under the same count,
    /// because its scratchpad is sized for it.
    pub(super) fn limit<T>(self, work: impl FnOnce() -> T) -> T {
        match self.runtime {
            Runtime::OpenMp(openmp) if (openmp.max_threads)() as usize != self.count => {
                let callers_count = (openmp.max_threads)();
                (openmp.set_threads)(self.count as c_int);
                let outcome = work();
                (openmp.set_threads)(callers_count);
                outcome
            }
            Runtime::Tbb(tbb) => tbb.limit(self.count, work),
            _ => work(),
        }
    }

    /// Calls `work` on ranges that make up `0..items`, giving no thread fewer than `grain` items.
    pub fn share(self, items: usize, grain: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        let parts = self.count.min(items / grain.max(1));
        if parts <= 1 {
            return work(0..items);
        }
        let run_part = |part: usize| work(items * part / parts..items * (part + 1) / parts);
        let Runtime::OpenMp(openmp) = self.runtime else {
            return (0..parts).into_par_iter().for_each(run_part);
        };

        // OpenMP may start fewer threads than were asked for, so each takes parts until none is left.
        let next = AtomicUsize::new(0);
        let mut worker: &(dyn Fn() + Sync) = &|| {
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
                .take_while(|&part| part < parts)
                .for_each(run_part);
        };
        unsafe extern "C" fn run_worker(worker: *mut c_void) {
            // SAFETY: it is the pointer passed below.
            unsafe { (*worker.cast::<&(dyn Fn() + Sync)>())() }
        }
        // SAFETY: the call returns only when every thread has. It asks for all of them, since resizing the pool is slow.
        unsafe { (openmp.parallel)(run_worker, (&raw mut worker).cast(), self.count as c_uint, 0) }
    }
}
