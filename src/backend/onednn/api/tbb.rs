//! Limiting the threads of a TBB build of oneDNN, which uses as many as the caller's task arena has.
//!
//! oneTBB has no C interface. This is the binary interface that `tbb::task_arena` compiles to, which every
//! `libtbb.so.12` keeps.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

/// The oneTBB that oneDNN is linked with.
#[derive(Clone, Copy)]
pub(super) struct Tbb {
    initialize: unsafe extern "C" fn(*mut TaskArena),
    execute: unsafe extern "C" fn(*mut TaskArena, *const Delegate<'_>),
    terminate: unsafe extern "C" fn(*mut TaskArena),
}

/// `tbb::detail::d1::task_arena_base`.
#[repr(C)]
struct TaskArena {
    version_and_traits: isize,
    initialization_state: c_int,
    arena: *mut c_void,
    max_concurrency: c_int,
    reserved_slots: c_uint,
    priority: c_int,
    /// The NUMA node, the core type and the threads on each core.
    constraints: [c_int; 3],
}

/// A `tbb::detail::d1::delegate_base`. TBB calls only its first virtual function, `operator()`.
#[repr(C)]
struct Delegate<'a> {
    virtual_table: &'a extern "C" fn(&Delegate<'_>) -> bool,
    work: &'a dyn Fn(),
}

/// An initialised arena, which is terminated when it is dropped.
struct OwnedArena(Tbb, Box<TaskArena>);

thread_local! {
    /// By thread count. Each caller has its own arenas, since callers that shared one would wait for its slots.
    static ARENAS: RefCell<BTreeMap<usize, OwnedArena>> = RefCell::default();
}

impl Tbb {
    /// A lookup through a library's handle also searches the libraries that it depends on.
    pub fn used_by(library: &libloading::Library) -> Option<Self> {
        // SAFETY: the mangled names fix these signatures, and the library is never unloaded.
        unsafe {
            Some(Self {
                initialize: *library.get("_ZN3tbb6detail2r110initializeERNS0_2d115task_arena_baseE").ok()?,
                execute: *library
                    .get("_ZN3tbb6detail2r17executeERNS0_2d115task_arena_baseERNS2_13delegate_baseE")
                    .ok()?,
                terminate: *library.get("_ZN3tbb6detail2r19terminateERNS0_2d115task_arena_baseE").ok()?,
            })
        }
    }

    fn new_arena(self, threads: usize) -> OwnedArena {
        const NORMAL_PRIORITY: c_int = 2 * (c_int::MAX / 4);
        const AUTOMATIC: c_int = -1;
        let mut arena = Box::new(TaskArena {
            version_and_traits: 0,
            initialization_state: 0,
            arena: ptr::null_mut(),
            max_concurrency: threads as c_int,
            reserved_slots: 1,
            priority: NORMAL_PRIORITY,
            constraints: [AUTOMATIC; 3],
        });
        // SAFETY: these are the fields of a new `tbb::task_arena(threads)`.
        unsafe { (self.initialize)(&raw mut *arena) };
        OwnedArena(self, arena)
    }

    /// Runs `work` on the calling thread, inside an arena of so many threads.
    pub fn limit<T>(self, threads: usize, work: impl FnOnce() -> T) -> T {
        extern "C" fn call(delegate: &Delegate<'_>) -> bool {
            (delegate.work)();
            true
        }
        let arena = ARENAS.with_borrow_mut(|arenas| {
            &raw mut *arenas.entry(threads).or_insert_with(|| self.new_arena(threads)).1
        });
        let (work, outcome) = (Cell::new(Some(work)), Cell::new(None));
        let delegate =
            Delegate { virtual_table: &(call as _), work: &|| outcome.set(work.take().map(|work| work())) };
        // SAFETY: the arena lives as long as this thread. Its reserved slot is free, so this thread runs the delegate.
        unsafe { (self.execute)(arena, &raw const delegate) };
        outcome.into_inner().expect("TBB runs the delegate before it returns")
    }
}

impl Drop for OwnedArena {
    fn drop(&mut self) {
        // SAFETY: it was initialised, and nothing runs in it.
        unsafe { (self.0.terminate)(&raw mut *self.1) };
    }
}
