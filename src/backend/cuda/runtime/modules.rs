//! The kernels that are loaded into a GPU's context.
//!
//! A module stays loaded while a prepared kernel uses it. The most recently requested of the unused ones stay too, so that
//! planning a model again, or tuning it, does not reload them.

use std::ffi::CString;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::context::Context;
use super::driver::{Handle, call};
use crate::error::{Result, error};

/// Past this many unused modules, the older half is unloaded.
const MAX_UNUSED: usize = 256;

/// A loaded cubin and its one kernel.
pub(in crate::backend::cuda) struct Module {
    context: &'static Context,
    handle: Handle,
    pub(super) function: Handle,
    /// Whether the kernel keeps some of its variables in local memory, for lack of registers.
    pub spills: bool,
}

impl Module {
    /// `cubin` must be a whole image: NVRTC's output, or a cache entry whose checksum holds.
    pub(super) fn load(
        context: &'static Context,
        cubin: &[u8],
        name: &str,
        shared_bytes: usize,
    ) -> Result<Self> {
        const STATIC_SHARED_BYTES: u32 = 1;
        const LOCAL_BYTES: u32 = 3;
        const MAX_DYNAMIC_SHARED_BYTES: u32 = 8;
        let name = CString::new(name).map_err(|cause| error!(Invalid, "{cause}"))?;
        let (driver, _current) = (&context.driver, context.enter()?);
        let (mut handle, mut static_bytes, mut local_bytes) = (Handle::default(), 0, 0);
        // SAFETY: the image is whole, and the other pointers are to locals.
        unsafe {
            call!(driver, cuModuleLoadData(&mut handle, cubin.as_ptr()))?;
            let mut module = Self { context, handle, function: Handle::default(), spills: false };
            call!(driver, cuModuleGetFunction(&mut module.function, handle, name.as_ptr()))?;
            call!(driver, cuFuncGetAttribute(&mut static_bytes, STATIC_SHARED_BYTES, module.function))?;
            call!(
                driver,
                cuFuncSetAttribute(
                    module.function,
                    MAX_DYNAMIC_SHARED_BYTES,
                    shared_bytes as i32 - static_bytes
                )
            )?;
            call!(driver, cuFuncGetAttribute(&mut local_bytes, LOCAL_BYTES, module.function))?;
            module.spills = local_bytes > 0;
            Ok(module)
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and no launch of its kernel is still queued.
        self.context.release_when_idle(|driver| unsafe { (driver.cuModuleUnload)(self.handle) });
    }
}

/// Modules by their source text.
#[derive(Default)]
pub(super) struct ModuleCache(Mutex<FxHashMap<String, Entry>>);

struct Entry {
    /// Threads that want the same kernel wait here for one compilation.
    slot: Arc<OnceLock<Result<Arc<Module>>>>,
    requested: Instant,
}

impl Entry {
    fn is_unused(&self) -> bool {
        Arc::strong_count(&self.slot) == 1
            && matches!(self.slot.get(), Some(Ok(module)) if Arc::strong_count(module) == 1)
    }
}

impl ModuleCache {
    pub(super) fn contains(&self, source: &str) -> bool {
        self.entries().get(source).is_some_and(|entry| entry.slot.get().is_some())
    }

    pub(super) fn get_or_load(
        &self,
        source: &str,
        load: impl FnOnce() -> Result<Module>,
    ) -> Result<Arc<Module>> {
        let slot = {
            let (mut entries, requested) = (self.entries(), Instant::now());
            let entry = entries.entry(source.into()).or_insert(Entry { slot: Arc::default(), requested });
            entry.requested = requested;
            Arc::clone(&entry.slot)
        };
        let load = || {
            // The evicted modules are unloaded here, after the lock is released.
            drop(self.evict());
            load().map(Arc::new)
        };
        // A failure is not remembered, since its cause may pass, as a lack of memory does.
        slot.get_or_init(load).clone().inspect_err(|_| drop(self.entries().remove(source)))
    }

    fn evict(&self) -> Vec<(String, Entry)> {
        let mut entries = self.entries();
        let mut unused: Vec<_> =
            entries.values().filter(|entry| entry.is_unused()).map(|entry| entry.requested).collect();
        if unused.len() <= MAX_UNUSED {
            return Vec::new();
        }
        unused.sort_unstable();
        let oldest_kept = unused[unused.len() - MAX_UNUSED / 2];
        entries.extract_if(|_, entry| entry.is_unused() && entry.requested < oldest_kept).collect()
    }

    fn entries(&self) -> MutexGuard<'_, FxHashMap<String, Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
