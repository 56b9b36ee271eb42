//! The CUDA driver, called as an engine would call it: without qfuse.

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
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
pub fn engine_stream() -> *mut c_void {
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

/// Captures what `work` queues in CUDA's strictest mode, and gives a function that launches it.
pub fn capture(stream: *mut c_void, work: &mut dyn FnMut()) -> impl Fn() + use<> {
    const GLOBAL: u32 = 0;
    let (mut graph, mut executable) = (0_usize, 0_usize);
    // SAFETY: the signatures are those of cuda.h.
    unsafe {
        driver!(cuStreamBeginCapture_v2(stream, GLOBAL));
        // A capture that was left open would fail the other tests too.
        let outcome = panic::catch_unwind(AssertUnwindSafe(work));
        driver!(cuStreamEndCapture(stream, &raw mut graph));
        outcome.unwrap_or_else(|failure| panic::resume_unwind(failure));
        driver!(cuGraphInstantiateWithFlags(&raw mut executable, graph, 0_u64));
    }
    // SAFETY: as above.
    move || unsafe { driver!(cuGraphLaunch(executable, stream)) }
}
