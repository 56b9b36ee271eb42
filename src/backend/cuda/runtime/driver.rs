//! The part of cuda.h that qfuse calls.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::OnceLock;

use crate::error::{Error, ErrorKind, Result, error};

/// A context, module, function, stream, event or graph. The driver lets any thread use one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Handle(pub usize);

/// `CU_STREAM_PER_THREAD`, which does not wait for other threads' streams.
pub(super) const PER_THREAD_STREAM: Handle = Handle(2);

/// The mode of stream capture in which a thread may go on allocating and waiting, whoever is capturing.
pub(super) const RELAXED_CAPTURE: u32 = 2;

#[repr(C)]
pub(super) struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

#[repr(C)]
pub(super) struct LaunchAttribute {
    pub id: u32,
    pub value: [u64; 8],
}

super::function_table!(Driver {
    cuInit(u32);
    cuDriverGetVersion(*mut i32);
    cuGetErrorString(i32, *mut *const c_char);
    cuDeviceGetCount(*mut i32);
    cuDeviceGet(*mut i32, i32);
    cuDeviceGetName(*mut c_char, i32, i32);
    cuDeviceGetAttribute(*mut i32, u32, i32);
    cuDevicePrimaryCtxRetain(*mut Handle, i32);
    cuCtxGetCurrent(*mut Handle);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxSynchronize();
    cuMemAlloc_v2(*mut usize, usize);
    cuMemFree_v2(usize);
    cuPointerGetAttributes(u32, *const u32, *const *mut u32, usize);
    cuMemAllocHost_v2(*mut usize, usize);
    cuMemFreeHost(usize);
    cuMemcpyAsync(usize, usize, usize, Handle);
    cuMemsetD8Async(usize, u8, usize, Handle);
    cuMemcpyHtoDAsync_v2(usize, *const u8, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut u8, usize, usize, Handle);
    cuModuleLoadData(*mut Handle, *const u8);
    cuModuleUnload(Handle);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuFuncGetAttribute(*mut i32, u32, Handle);
    cuFuncSetAttribute(Handle, u32, i32);
    cuLaunchKernelEx(*const LaunchConfig, Handle, *const *const c_void, *const *const c_void);
    cuStreamCreate(*mut Handle, u32);
    cuStreamDestroy_v2(Handle);
    cuStreamGetCtx(Handle, *mut Handle);
    cuStreamIsCapturing(Handle, *mut u32);
    cuStreamWaitEvent(Handle, Handle, u32);
    cuThreadExchangeStreamCaptureMode(*mut u32);
    cuStreamSynchronize(Handle);
    cuStreamBeginCapture_v2(Handle, u32);
    cuStreamEndCapture(Handle, *mut Handle);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphLaunch(Handle, Handle);
    cuGraphDestroy(Handle);
    cuGraphExecDestroy(Handle);
    cuEventCreate(*mut Handle, u32);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);
    cuEventDestroy_v2(Handle);
    cuTensorMapEncodeTiled(
        *mut u64, u32, u32, usize, *const u64, *const u64, *const u32, *const u32, u32, u32, u32, u32
    );
    cuTensorMapEncodeIm2col(
        *mut u64, u32, u32, usize, *const u64, *const u64, *const i32, *const i32, u32, u32, *const u32,
        u32, u32, u32, u32
    );
});

static STARTED: OnceLock<Driver> = OnceLock::new();

impl Driver {
    /// Loads and initialises the driver, unless that has been done.
    pub(super) fn start() -> Result<&'static Self> {
        if let Some(driver) = Self::started() {
            return Ok(driver);
        }
        let driver = Self::load()?;
        // SAFETY: it takes no pointer.
        unsafe { call!(driver, cuInit(0))? };
        Ok(STARTED.get_or_init(|| driver))
    }

    pub(super) fn started() -> Option<&'static Self> {
        STARTED.get()
    }

    fn load() -> Result<Self> {
        const LIBRARY: &str = "libcuda.so.1";
        // SAFETY: NVIDIA's driver has no initialiser with conditions.
        let library = unsafe { libloading::Library::new(LIBRARY) }
            .map_err(|_| error!(Unavailable, "the NVIDIA driver ({LIBRARY}) is not installed"))?;
        Self::look_up(library)
            .map_err(|why| error!(Unavailable, "the NVIDIA driver must support CUDA 12 or later: {why}"))
    }

    pub(super) fn check(&self, function: &str, status: i32) -> Result<()> {
        const OUT_OF_MEMORY: i32 = 2;
        if status == 0 {
            return Ok(());
        }
        let mut text = ptr::null();
        // SAFETY: the driver leaves a static string, or null for a status that it does not know.
        let cause = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let kind = if status == OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        Err(Error::new(kind, format_args!("{function}: {} (status {status})", cause.to_string_lossy())))
    }
}

/// The number of GPUs that the driver has, which is 0 without a driver. None of them is opened.
#[cfg(feature = "provider")]
pub(crate) fn gpu_count() -> usize {
    let mut count = 0;
    if let Ok(driver) = Driver::start() {
        // SAFETY: the pointer is to a local, which a failure leaves at 0.
        unsafe { (driver.cuDeviceGetCount)(&mut count) };
    }
    count as usize
}

/// Calls a driver function and turns its status into a `Result`. The caller writes the `unsafe`.
macro_rules! call {
    ($driver:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($function), ($driver.$function)($($argument),*))
    };
}

pub(super) use call;
