//! The host time of one call to a prepared operator on CUDA, beside the driver's own launch of an empty kernel.

#[expect(dead_code, reason = "this benchmark captures nothing")]
#[path = "../tests/engine/driver.rs"]
mod driver;

use std::ffi::c_void;
use std::time::{Duration, Instant};

use criterion::Criterion;
use qfuse::{Buffer, Device, Problem, Result, Stream, View, ViewMut};

use crate::driver::{LIBRARY, driver, engine_stream};

const PROBLEMS: [&str; 3] = [
    "conv mb8ic128oc128ih28oh28kh3ph1 s8:s8 add+relu",
    "linear 1024x768:768x768 s8:bf16 gelu",
    "silu_and_mul 16x1024 bf16",
];

/// Few enough that the driver's queue has room for them all, so that no call waits for the GPU.
const CALLS_BETWEEN_WAITS: u64 = 128;

fn host_time(stream: &Stream, calls: u64, mut call: impl FnMut()) -> Duration {
    let batch = |first: u64| {
        stream.wait().unwrap();
        let start = Instant::now();
        (first..calls.min(first + CALLS_BETWEEN_WAITS)).for_each(|_| call());
        start.elapsed()
    };
    (0..calls).step_by(CALLS_BETWEEN_WAITS as usize).map(batch).sum()
}

fn empty_launch(stream: *mut c_void) -> impl Fn() {
    type Launch =
        unsafe extern "C" fn(usize, u32, u32, u32, u32, u32, u32, u32, *mut c_void, usize, usize) -> i32;
    let source = c".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry empty() { ret; }";
    let (mut module, mut kernel) = (0_usize, 0_usize);
    // SAFETY: the signatures are those of cuda.h.
    unsafe {
        driver!(cuModuleLoadData(&raw mut module, source.as_ptr()));
        driver!(cuModuleGetFunction(&raw mut kernel, module, c"empty".as_ptr()));
        let launch = *LIBRARY.get::<Launch>("cuLaunchKernel").unwrap();
        move || assert_eq!(launch(kernel, 1, 1, 1, 32, 1, 1, 0, stream, 0, 0), 0)
    }
}

fn operator(criterion: &mut Criterion, device: &Device, stream: &Stream, problem: &Problem) -> Result<()> {
    let prepared = device.prepare(problem)?;
    let inputs: Vec<_> = problem.inputs().iter().map(|&desc| device.zeros(desc)).collect::<Result<_>>()?;
    let (mut result, mut workspace) = (device.zeros(problem.dst().desc)?, prepared.workspace()?);
    let mut views: Vec<_> = inputs.iter().map(Buffer::view).collect();

    // Views of raw pointers ask the driver where each one is, as the C interface does in every call.
    for (name, asks_driver) in [("views", false), ("pointers", true)] {
        let mut call = || {
            let mut dst = result.view_mut();
            if asks_driver {
                // SAFETY: each is the view that it replaces.
                unsafe {
                    for view in &mut views {
                        *view = View::from_raw(device, view.as_ptr(), *view.desc())?;
                    }
                    dst = ViewMut::from_raw(device, dst.as_mut_ptr(), *dst.desc())?;
                }
            }
            prepared.run(stream, &views, dst, workspace.view_mut())
        };
        criterion.bench_function(&format!("{name}/{problem}"), |bencher| {
            bencher.iter_custom(|calls| host_time(stream, calls, || call().unwrap()));
        });
    }
    Ok(())
}

fn main() -> Result<()> {
    let Ok(device) = Device::cuda(0).inspect_err(|reason| eprintln!("skipped {reason}")) else {
        return Ok(());
    };
    let criterion =
        Criterion::default().warm_up_time(Duration::from_millis(100)).sample_size(20).nresamples(2000);
    let mut criterion = criterion.measurement_time(Duration::from_millis(400)).configure_from_args();
    let raw = engine_stream();
    // SAFETY: the stream is never destroyed.
    let (stream, launch) = (unsafe { device.borrow_cuda_stream(raw)? }, empty_launch(raw));
    criterion.bench_function("the driver's empty launch", |bencher| {
        bencher.iter_custom(|calls| host_time(&stream, calls, &launch));
    });
    for text in PROBLEMS {
        operator(&mut criterion, &device, &stream, &text.parse()?)?;
    }
    criterion.final_summary();
    Ok(())
}
