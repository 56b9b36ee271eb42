//! The caller's CUDA streams, and the caller's graph capture.

use std::ffi::c_void;
use std::ptr;

use qfuse::plan::{Options, Plan, Runner};
use qfuse::{Device, DeviceKind, Session, Stream, Tensor, ViewMut, onnx};

use crate::driver::{capture, driver, engine_stream};
use crate::support::{BLOCK, Memory, assert_refused, gpu_turn, in_own_process, prepare};

fn borrow(device: &Device, stream: *mut c_void) -> qfuse::Result<Stream> {
    // SAFETY: no stream here is destroyed while it is used.
    unsafe { device.borrow_cuda_stream(stream) }
}

#[test]
fn only_a_gpu_borrows_a_stream() {
    assert_refused(borrow(&Device::new(DeviceKind::Reference).unwrap(), ptr::null_mut()).map(drop), "cuda");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_streams_are_borrowed_and_left_alive() {
    let (_turn, device, own) = (gpu_turn(), Device::cuda(0).unwrap(), engine_stream());
    let prepared = prepare(&device, BLOCK);
    let (legacy, per_thread) = (ptr::null_mut(), ptr::without_provenance_mut(2));
    for (seed, raw) in (0..).zip([own, legacy, per_thread, own]) {
        let (stream, mut memory) = (borrow(&device, raw).unwrap(), Memory::new(&device, &prepared, seed));
        memory.run(&prepared, &stream);
        // SAFETY: the signature is that of cuda.h.
        unsafe { driver!(cuStreamSynchronize(raw)) };
        memory.checked(prepared.problem(), &device.stream().unwrap());
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn another_cuda_context_is_refused_and_stays_current() {
    let (_turn, device) = (gpu_turn(), Device::cuda(0).unwrap());
    let (mut context, mut current, mut foreign) = (0_usize, 0_usize, ptr::null_mut());
    // SAFETY: the signatures are those of cuda.h.
    unsafe {
        driver!(cuCtxCreate_v2(&raw mut context, 0_u32, 0_i32));
        driver!(cuStreamCreate(&raw mut foreign, 0_u32));
        assert_refused(borrow(&device, foreign).map(drop), "not in the primary context");
        crate::support::run_once(&device, BLOCK);
        driver!(cuCtxGetCurrent(&raw mut current));
        driver!(cuCtxDestroy_v2(context));
    }
    assert_eq!(current, context);
}

fn capture_an_operator() {
    let (device, raw) = (Device::cuda(0).unwrap(), engine_stream());
    let prepared = prepare(&device, BLOCK);
    let mut memory = Memory::new(&device, &prepared, 0);
    // The very first run is captured, on a stream that is borrowed meanwhile.
    let launch = capture(raw, &mut || memory.run(&prepared, &borrow(&device, raw).unwrap()));
    let stream = borrow(&device, raw).unwrap();
    assert!(
        stream.download(memory.result.view()).unwrap().values().all(|value| value == 0.0),
        "it ran at once"
    );
    for seed in 1..3 {
        memory.on_host = prepared.problem().random_inputs(seed).unwrap();
        for (from, to) in memory.on_host.iter().zip(&mut memory.inputs) {
            stream.upload(from, to.view_mut()).unwrap();
        }
        launch();
        memory.checked(prepared.problem(), &stream);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn an_operator_joins_a_cuda_graph() {
    let _turn = gpu_turn();
    capture_an_operator();
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_log_does_not_break_a_cuda_graph() {
    let _turn = gpu_turn();
    in_own_process(|command| _ = command.env("QFUSE_VERBOSE", "1"), capture_an_operator);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_plan_joins_a_cuda_graph_that_owns_its_workspace() {
    let (_turn, device, raw) = (gpu_turn(), Device::cuda(0).unwrap(), engine_stream());
    let graph = onnx::load("assets/digits.onnx", &onnx::Options::default()).unwrap();
    let mut runner = Runner::new(Plan::new(&device, &graph, &Options::default()).unwrap()).unwrap();
    let (plan, stream) = (runner.plan(), borrow(&device, raw).unwrap());
    let (images, scratch) = (plan.random_inputs(0).unwrap(), *plan.workspace().unwrap().desc());
    let (input, mut output) =
        (device.upload(&images[0]).unwrap(), device.zeros(plan.outputs()[0].desc).unwrap());
    let launch = capture(raw, &mut || {
        let mut start = ptr::null_mut();
        // SAFETY: the signatures are those of cuda.h, and the memory is freed after the run.
        unsafe {
            driver!(cuMemAllocAsync(&raw mut start, scratch.span_bytes(), raw));
            let workspace = ViewMut::from_raw(&device, start, scratch).unwrap();
            plan.run(&stream, &[input.view()], &mut [output.view_mut()], workspace).unwrap();
            driver!(cuMemFreeAsync(start, raw));
        }
    });
    launch();
    assert_eq!(stream.download(output.view()).unwrap(), runner.run(&images).unwrap()[0]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_captures_of_a_session_outlive_its_other_shapes() {
    let (_turn, device, raw) = (gpu_turn(), Device::cuda(0).unwrap(), engine_stream());
    let session =
        Session::builder().device(device.clone()).cached_shapes(1).open("assets/digits.onnx").unwrap();
    let images = |batch, seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        Tensor::new(&[batch, 1, 8, 8], &Vec::from_iter((0..64 * batch).map(|_| rng.f32()))).unwrap()
    };
    let (stream, mut input) = (borrow(&device, raw).unwrap(), device.upload(&images(4, 0)).unwrap());
    let shapes = [("image", *input.desc())];
    session.prepare(&shapes).unwrap();
    let mut output = device.zeros(session.output_descs(&shapes).unwrap()[0]).unwrap();
    let launch = capture(raw, &mut || {
        for _ in 0..4 {
            session.run_on(&stream, &[("image", input.view())], &mut [output.view_mut()]).unwrap();
        }
    });
    for seed in 1..4 {
        session.run(&[("image", &images(100 * seed as usize, 0))]).unwrap();
        stream.upload(&images(4, seed), input.view_mut()).unwrap();
        launch();
        assert_eq!(
            [stream.download(output.view()).unwrap()],
            *session.run(&[("image", &images(4, seed))]).unwrap()
        );
    }
}
