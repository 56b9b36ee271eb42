//! The CUDA driver, called as an engine would call it: without qfuse.

use std::sync::LazyLock;

pub static LIBRARY: LazyLock<libloading::Library> = LazyLock::new(|| {
    // SAFETY: NVIDIA's driver has no initialiser with conditions.
    unsafe { libloading::Library::new("libcuda.so.1") }.expect("the driver is installed")
});

/// Calls a driver function, which must succeed. The arguments' types make its signature, so the caller writes the
/// `unsafe`.
macro_rules! driver {
    (@type $argument:expr) => { _ };
    ($function:ident($($argument:expr),*)) => {{
        let function = $crate::driver::LIBRARY
            .get::<unsafe extern "C" fn($(driver!(@type $argument)),*) -> i32>(stringify!($function));
        assert_eq!(function.unwrap()($($argument),*), 0, stringify!($function));
    }};
}

pub(crate) use driver;

/// Makes the first GPU's primary context current on this thread, as the CUDA runtime does, and makes a stream in it.
pub fn engine_stream() -> *mut std::ffi::c_void {
    let (mut context, mut stream) = (0_usize, std::ptr::null_mut());
    // SAFETY: the signatures are those of cuda.h.
    unsafe {
        driver!(cuInit(0_u32));
        driver!(cuDevicePrimaryCtxRetain(&raw mut context, 0_i32));
        driver!(cuCtxSetCurrent(context));
        driver!(cuStreamCreate(&raw mut stream, 0_u32));
    }
    stream
}
