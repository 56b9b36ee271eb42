//! One pool of threads for oneDNN's primitives and our own loops. Two pools would spin against each other.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

/// The OpenMP runtime that oneDNN is linked with. GNU's, Intel's and LLVM's all have these entry points.
#[derive(Clone, Copy)]
pub(super) struct OpenMp {
    parallel: unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint),
    max_threads: extern "C" fn() -> c_int,
    set_threads: extern "C" fn(c_int),
}

impl OpenMp {
    /// A lookup through a library's handle also searches the libraries that it depends on.
    pub fn used_by(library: &libloading::Library) -> Option<Self> {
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

/// A number of threads, from OpenMP's pool if oneDNN has one and otherwise from rayon's.
#[derive(Clone, Copy)]
pub(in super::super) struct Threads {
    openmp: Option<OpenMp>,
    count: usize,
}

/// Gives the calling thread its own OpenMP thread count back when it is dropped.
pub(super) struct Pinned(Option<(OpenMp, c_int)>);

impl Threads {
    /// `count` threads, or as many as the calling thread would use.
    pub(super) fn new(openmp: Option<OpenMp>, count: Option<usize>) -> Self {
        let usual =
            || openmp.map_or_else(rayon::current_num_threads, |openmp| (openmp.max_threads)() as usize);
        Self { openmp, count: count.unwrap_or_else(usual) }
    }

    /// The calling thread alone, for work that runs side by side with other work. Steps are prepared so, and each
    /// thread that opened a parallel region would keep a team of its own for good.
    pub fn alone(self) -> Self {
        Self { count: 1, ..self }
    }

    pub fn count(self) -> usize {
        self.count
    }

    /// Makes oneDNN see this count. A primitive's scratchpad is sized for the count that it was created with.
    pub(super) fn pin(self) -> Pinned {
        let before = self.openmp.map(|openmp| (openmp, (openmp.max_threads)()));
        Pinned(before.filter(|&(_, count)| count as usize != self.count).inspect(|(openmp, _)| {
            (openmp.set_threads)(self.count as c_int);
        }))
    }

    /// Calls `work` on ranges that make up `0..items`, giving no thread fewer than `grain` items.
    pub fn share(self, items: usize, grain: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        let parts = self.count.min(items / grain.max(1));
        if parts <= 1 {
            return work(0..items);
        }
        let run_part = |part: usize| work(items * part / parts..items * (part + 1) / parts);
        let Some(openmp) = self.openmp else { return (0..parts).into_par_iter().for_each(run_part) };

        // A team may be smaller than was asked for, so its members take parts until none is left.
        let next = AtomicUsize::new(0);
        let mut member: &(dyn Fn() + Sync) = &|| {
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
                .take_while(|&part| part < parts)
                .for_each(run_part);
        };
        unsafe extern "C" fn run_member(member: *mut c_void) {
            // SAFETY: it is the pointer passed below.
            unsafe { (*member.cast::<&(dyn Fn() + Sync)>())() }
        }
        // SAFETY: the call returns when every member has. The team is always whole, since resizing it is slow.
        unsafe { (openmp.parallel)(run_member, (&raw mut member).cast(), self.count as c_uint, 0) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some((openmp, count)) = self.0 {
            (openmp.set_threads)(count);
        }
    }
}
