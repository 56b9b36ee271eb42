//! A GPU, its primary context and the kernels loaded into it. All live as long as the process.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::compiler;
use super::driver::{Driver, Handle, call};
use super::signals::SignalPool;
use crate::backend::cuda::Target;
use crate::backend::cuda::program::Program;
use crate::error::{Result, ensure, error};

const OLDEST_ARCHITECTURE: u32 = 80;

/// The driver, once any GPU has been opened.
pub(super) static STARTED_DRIVER: OnceLock<&Driver> = OnceLock::new();

pub(in crate::backend::cuda) struct Gpu {
    pub target: Target,
    pub(super) driver: Driver,
    /// 13000 for CUDA 13.0.
    pub(super) driver_version: i32,
    name: String,
    pub(super) context: Handle,
    /// By source. Threads that want the same kernel wait for one compilation.
    functions: Mutex<HashMap<String, Arc<OnceLock<Result<Handle>>>>>,
    signals: Mutex<SignalPool>,
}

/// The GPU's context is current on this thread while this lives; then the caller's is again.
pub(super) struct Entered<'a>(Option<&'a Driver>);

impl Gpu {
    /// The GPU with this ordinal, which is opened once.
    pub(in crate::backend::cuda) fn get(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&Gpu>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = open.iter().find(|gpu| gpu.target.ordinal == ordinal) {
            return Ok(gpu);
        }
        let gpu = Self::open(ordinal).map_err(|cause| error!(Unavailable, "{cause}"))?;
        let gpu: &'static Self = Box::leak(Box::new(gpu));
        gpu.signals().stock(gpu)?;
        open.push(gpu);
        STARTED_DRIVER.get_or_init(|| &gpu.driver);
        Ok(gpu)
    }

    fn open(ordinal: usize) -> Result<Self> {
        const MULTIPROCESSORS: u32 = 16;
        const CAPABILITY_MAJOR: u32 = 75;
        const CAPABILITY_MINOR: u32 = 76;
        const SHARED_BYTES_OPT_IN: u32 = 97;

        let driver = Driver::load()?;
        let (mut count, mut device, mut driver_version, mut name) = (0, 0, 0, [0_u8; 256]);
        // SAFETY: each pointer is to a local of the size that the call writes.
        unsafe {
            call!(driver, cuInit(0))?;
            call!(driver, cuDriverGetVersion(&mut driver_version))?;
            call!(driver, cuDeviceGetCount(&mut count))?;
            ensure!(ordinal < count as usize, "there is no GPU {ordinal}; the driver has {count}");
            call!(driver, cuDeviceGet(&mut device, ordinal as i32))?;
            call!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: as above.
            unsafe { call!(driver, cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as usize)
        };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let architecture = (10 * attribute(CAPABILITY_MAJOR)? + attribute(CAPABILITY_MINOR)?) as u32;
        if architecture < OLDEST_ARCHITECTURE {
            return Err(error!(
                Unavailable,
                "{name} is sm_{architecture}; sm_{OLDEST_ARCHITECTURE} or later is needed"
            ));
        }
        let target = Target {
            ordinal,
            architecture,
            multiprocessors: attribute(MULTIPROCESSORS)?,
            shared_bytes: attribute(SHARED_BYTES_OPT_IN)?,
        };
        let mut context = Handle::default();
        // SAFETY: as above.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut context, device))? };
        Ok(Self {
            target,
            driver,
            driver_version,
            name,
            context,
            functions: Mutex::default(),
            signals: Mutex::default(),
        })
    }

    pub(super) fn signals(&self) -> MutexGuard<'_, SignalPool> {
        self.signals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(in crate::backend::cuda) fn description(&self) -> String {
        let Target { architecture, multiprocessors, .. } = self.target;
        let (major, minor) = (self.driver_version / 1000, self.driver_version % 1000 / 10);
        format!("{} (sm_{architecture}, {multiprocessors} multiprocessors), CUDA {major}.{minor}", self.name)
    }

    pub(super) fn enter(&self) -> Result<Entered<'_>> {
        let mut current = Handle::default();
        // SAFETY: the context is never released.
        unsafe {
            call!(self.driver, cuCtxGetCurrent(&mut current))?;
            if current == self.context {
                return Ok(Entered(None));
            }
            call!(self.driver, cuCtxPushCurrent_v2(self.context))?;
        }
        Ok(Entered(Some(&self.driver)))
    }

    pub(in crate::backend::cuda) fn has_loaded(&self, program: &Program) -> bool {
        let source = program.source();
        let functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        functions.get(&source).is_some_and(|slot| slot.get().is_some())
    }

    /// A program's kernel, compiled and loaded unless it already is.
    pub(super) fn function(&self, program: &Program) -> Result<Handle> {
        let source = program.source();
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = Arc::clone(functions.entry(source.clone()).or_default());
        drop(functions);
        let function = slot.get_or_init(|| self.load(&source, program.kernel_name())).clone();
        if function.is_err() {
            // The cause may pass, as a lack of memory does.
            self.functions.lock().unwrap_or_else(PoisonError::into_inner).remove(&source);
        }
        function
    }

    fn load(&self, source: &str, name: &str) -> Result<Handle> {
        const MAX_DYNAMIC_SHARED_BYTES: u32 = 8;
        let cubin = compiler::cubin(source, &self.target)?;
        let name = CString::new(name).map_err(|cause| error!(Invalid, "{cause}"))?;
        let (mut module, mut function) = (Handle::default(), Handle::default());
        let _context = self.enter()?;
        // SAFETY: the image is a whole cubin: it comes from NVRTC, or from the cache with its checksum.
        unsafe {
            call!(self.driver, cuModuleLoadData(&mut module, cubin.as_ptr()))?;
            call!(self.driver, cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
            // No kernel has static shared memory, so all of it can be dynamic.
            let most = self.target.shared_bytes as i32;
            call!(self.driver, cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_BYTES, most))?;
        }
        Ok(function)
    }

    /// Whether a kernel keeps some of its variables in memory, for lack of registers.
    pub(super) fn spills(&self, function: Handle) -> Result<bool> {
        const LOCAL_BYTES: u32 = 3;
        let (_context, mut bytes) = (self.enter()?, 0);
        // SAFETY: functions are never unloaded, and the pointer is to a local.
        unsafe { call!(self.driver, cuFuncGetAttribute(&mut bytes, LOCAL_BYTES, function))? };
        Ok(bytes > 0)
    }

    /// Runs a destructor of the driver's. It has nobody to report a failure to.
    pub(super) fn release(&self, destroy: impl FnOnce(&Driver) -> i32) {
        if let Ok(_context) = self.enter() {
            destroy(&self.driver);
        }
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if let Some(driver) = self.0 {
            // SAFETY: `enter` pushed a context on this thread.
            unsafe { (driver.cuCtxPopCurrent_v2)(&mut Handle::default()) };
        }
    }
}
