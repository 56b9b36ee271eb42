//! A GPU: its properties, its context, its compiler and its loaded kernels. It lives as long as the process.

use std::env;
use std::ffi::CStr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Version;
use super::compiler::Compiler;
use super::context::{Context, Current};
use super::driver::{Driver, call};
use super::fault::FaultFlags;
use super::modules::{Module, ModuleCache};
use crate::backend::cuda::Target;
use crate::error::{Result, ensure, error};

const OLDEST_ARCHITECTURE: u32 = 80;

/// The architectures that `QFUSE_CUDA_ARCH` can name, each with the most shared memory that a block can have there.
const EMULATED_ARCHITECTURES: [(u32, usize); 3] = [(80, 163 << 10), (86, 99 << 10), (89, 99 << 10)];

pub(in crate::backend::cuda) struct Gpu {
    pub target: Target,
    pub compiler: Compiler,
    pub description: String,
    pub(super) driver: &'static Driver,
    pub(super) driver_version: Version,
    pub(super) context: Context,
    modules: ModuleCache,
    fault_flags: Mutex<FaultFlags>,
}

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
        gpu.fault_flags().reserve(&gpu.context)?;
        open.push(gpu);
        Ok(gpu)
    }

    fn open(ordinal: usize) -> Result<Self> {
        const MULTIPROCESSORS: u32 = 16;
        const CAPABILITY_MAJOR: u32 = 75;
        const CAPABILITY_MINOR: u32 = 76;
        const SHARED_BYTES_OPT_IN: u32 = 97;

        let driver = Driver::start()?;
        let (mut count, mut device, mut driver_version, mut name) = (0, 0, 0, [0_u8; 256]);
        // SAFETY: each pointer is to a local of the size that the call writes.
        unsafe {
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
        let driver_version = Version(driver_version / 1000, driver_version % 1000 / 10);
        let (compiler, multiprocessors) =
            (Compiler::find(architecture, driver_version), attribute(MULTIPROCESSORS)?);
        let mut description =
            format!("{name} (sm_{architecture}, {multiprocessors} multiprocessors), CUDA {driver_version}");
        let (has_wgmma, shared_bytes) = (compiler.builds_wgmma(), attribute(SHARED_BYTES_OPT_IN)?);
        let mut target = Target { ordinal, architecture, multiprocessors, shared_bytes, has_wgmma };
        if let Some(emulated) = emulated(&target)? {
            target = emulated;
            description += &format!(", limited to sm_{}", target.architecture);
        } else if architecture == 90 && !has_wgmma {
            description += ", without wgmma, which needs NVRTC 12.4";
        }
        Ok(Self {
            target,
            compiler,
            description,
            driver,
            driver_version,
            context: Context::primary(driver, device)?,
            modules: ModuleCache::default(),
            fault_flags: Mutex::default(),
        })
    }

    pub(super) fn fault_flags(&self) -> MutexGuard<'_, FaultFlags> {
        self.fault_flags.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(in crate::backend::cuda) fn enter(&self) -> Result<Current> {
        self.context.enter()
    }

    pub(in crate::backend::cuda) fn has_loaded(&self, source: &str) -> bool {
        self.modules.contains(source)
    }

    /// The module of the kernel `name`, which is compiled and loaded unless it already is.
    pub(in crate::backend::cuda) fn module(&'static self, source: &str, name: &str) -> Result<Arc<Module>> {
        self.modules.get_or_load(source, || {
            Module::load(&self.context, &self.compiler.cubin(source)?, name, self.target.shared_bytes)
        })
    }
}

/// The GPU with only the features and the shared memory of the architecture that `QFUSE_CUDA_ARCH` names, if it is set.
fn emulated(real: &Target) -> Result<Option<Target>> {
    let Some(name) = env::var_os("QFUSE_CUDA_ARCH").filter(|name| !name.is_empty()) else { return Ok(None) };
    let number = name.to_string_lossy().trim_start_matches("sm_").parse();
    let known = EMULATED_ARCHITECTURES.into_iter().find(|&(architecture, _)| number == Ok(architecture));
    let (architecture, shared_bytes) =
        known.ok_or_else(|| error!(Invalid, "QFUSE_CUDA_ARCH is {name:?}, and must be 80, 86 or 89"))?;
    ensure!(
        architecture <= real.architecture && shared_bytes <= real.shared_bytes,
        "QFUSE_CUDA_ARCH={architecture} asks for more than this sm_{} GPU has",
        real.architecture
    );
    Ok(Some(Target { architecture, shared_bytes, has_wgmma: false, ..*real }))
}
