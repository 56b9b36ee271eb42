//! The caller's memory: raw pointers and DLPack tensors.

use std::ptr;

use qfuse::plan::{Options, Plan};
use qfuse::{DType, Device, DeviceKind, DlTensor, ErrorKind, Tensor, TensorDesc, View, ViewMut, onnx};

use crate::driver::{driver, engine_stream};
use crate::support::{Memory, SMALL, assert_refused, gpu_turn, prepare};

fn bytes(count: usize) -> TensorDesc {
    TensorDesc::new(DType::U8, &[count]).unwrap()
}

on_devices!(an_operator_refuses_bad_pointers: reference, cpu, cuda);
fn an_operator_refuses_bad_pointers(kind: DeviceKind) {
    let device = Device::new(kind).unwrap();
    let (prepared, stream) = (prepare(&device, SMALL), device.stream().unwrap());
    let (mut memory, dst) = (Memory::new(&device, &prepared, 0), prepared.problem().dst().desc);
    let own = memory.result.view_mut().as_mut_ptr();
    let mut run_into = |start: *mut u8| {
        // SAFETY: each pointer below is null, or is into a buffer that is long enough.
        let dst = unsafe { ViewMut::from_raw(&device, start, dst)? };
        let inputs = [memory.inputs[0].view(), memory.inputs[1].view()];
        prepared.run(&stream, &inputs, dst, memory.workspace.view_mut())
    };
    assert_refused(run_into(ptr::null_mut()), "null");
    run_into(own).unwrap();
    let input = memory.inputs[0].view().as_ptr().cast_mut();
    memory.checked(prepared.problem(), &stream);

    // SAFETY: the input is 32 bytes long, and the run is refused.
    let inside = unsafe { ViewMut::from_raw(&device, input.wrapping_add(16), dst) }.unwrap();
    let inputs = [memory.inputs[0].view(), memory.inputs[1].view()];
    let outcome = prepared.run(&stream, &inputs, inside, memory.workspace.view_mut());
    assert_refused(outcome, "input 0 overlaps the destination");
}

#[test]
fn a_plan_refuses_memory_that_overlaps() {
    let device = Device::new(DeviceKind::Reference).unwrap();
    let graph = onnx::load("assets/digits.onnx", &onnx::Options::default()).unwrap();
    let (plan, stream) = (Plan::new(&device, &graph, &Options::default()).unwrap(), device.stream().unwrap());
    let descs = [plan.inputs()[0].desc, plan.outputs()[0].desc, bytes(plan.workspace_bytes())];
    let mut slab = Tensor::zeros(bytes(1024 + plan.workspace_bytes())).unwrap();
    let start = slab.view_mut().as_mut_ptr();
    let run_at = |offsets: [usize; 3]| {
        // SAFETY: each view is inside the slab, and those that overlap are refused before any use.
        let view = |at: usize| unsafe { ViewMut::from_raw(&device, start.add(offsets[at]), descs[at]) };
        plan.run(&stream, &[view(0)?.view()], &mut [view(1)?], view(2)?)
    };
    // The input is 256 bytes long, and the output 40.
    run_at([0, 256, 304]).unwrap();
    assert_refused(run_at([0, 240, 512]), "input 0 overlaps output 0");
    assert_refused(run_at([32, 0, 512]), "input 0 overlaps output 0");
    assert_refused(run_at([512, 0, 48]), "input 0 overlaps the workspace");
    assert_refused(run_at([0, 256, 288]), "output 0 overlaps the workspace");
}

fn matrix(data: *const f32, shape: &[i64; 2]) -> DlTensor {
    DlTensor {
        data: data.cast_mut().cast(),
        device_type: 1,
        device_id: 0,
        ndim: 2,
        type_code: 2,
        bits: 32,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: ptr::null(),
        byte_offset: 0,
    }
}

on_devices!(dlpack_tensors_keep_their_strides_and_offset: reference, cpu);
fn dlpack_tensors_keep_their_strides_and_offset(kind: DeviceKind) {
    let device = Device::new(kind).unwrap();
    let relu = prepare(&device, "relu 2x3 f32 src.layout=ba src.align=4 dst.align=4");
    let (source, mut result, strides) = ([9_f32, 1., -2., 3., 4., -5., 6.], [0_f32; 6], [1, 2]);
    let transposed =
        DlTensor { strides: strides.as_ptr(), byte_offset: 4, ..matrix(source.as_ptr(), &[2, 3]) };
    // SAFETY: the arrays hold these shapes.
    let (src, dst) = unsafe {
        let dst = ViewMut::from_dlpack(&device, &matrix(result.as_mut_ptr(), &[2, 3]));
        (View::from_dlpack(&device, &transposed).unwrap(), dst.unwrap())
    };
    relu.run(&device.stream().unwrap(), &[src], dst, relu.workspace().unwrap().view_mut()).unwrap();
    assert_eq!(result, [1., 3., 0., 0., 4., 6.]);
}

#[test]
fn unusable_dlpack_tensors_are_refused() {
    let (device, elements, backwards) = (Device::new(DeviceKind::Reference).unwrap(), [0_f32; 6], [3, -1]);
    let good = matrix(elements.as_ptr(), &[2, 3]);
    for (tensor, cause) in [
        (DlTensor { device_type: 2, device_id: 1, ..good }, "in cuda:1 memory, not in host memory"),
        (DlTensor { device_type: 14, ..good }, "device type 14"),
        (DlTensor { bits: 64, ..good }, "64 bits"),
        (DlTensor { lanes: 4, ..good }, "4 x 32 bits"),
        (DlTensor { ndim: -1, ..good }, "-1 axes"),
        (DlTensor { shape: ptr::null(), ..good }, "the shape is null"),
        (DlTensor { strides: backwards.as_ptr(), ..good }, "the stride -1 is negative"),
        (DlTensor { data: ptr::null_mut(), byte_offset: 16, ..good }, "null"),
    ] {
        // SAFETY: the shape and the strides are null or as long as they claim.
        assert_refused(unsafe { View::from_dlpack(&device, &tensor) }, cause);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_and_host_pointers_are_told_apart() {
    let (_turn, gpu, cpu) =
        (gpu_turn(), Device::cuda(0).unwrap(), Device::new(DeviceKind::Reference).unwrap());
    let (on_gpu, on_host) = (gpu.zeros(bytes(64)).unwrap(), [0_u8; 64]);
    // SAFETY: every pointer is to 64 bytes, and no view is used.
    let view = |device: &Device, start: *const u8| unsafe { View::from_raw(device, start, bytes(64)) };
    // This thread has no current context yet.
    assert_refused(gpu.stream().unwrap().download(view(&gpu, on_host.as_ptr()).unwrap()), "in host memory");
    assert_refused(view(&cpu, on_gpu.view().as_ptr()), "in cuda:0 memory, not in host memory");
    view(&gpu, on_gpu.view().as_ptr()).unwrap();
    view(&cpu, on_host.as_ptr()).unwrap();

    let (stream, [mut managed, mut pinned, mut pooled]) = (engine_stream(), [ptr::null(); 3]);
    // SAFETY: the signatures are those of cuda.h.
    unsafe {
        driver!(cuMemAllocManaged(&raw mut managed, 64_usize, 1_u32));
        driver!(cuMemAllocHost_v2(&raw mut pinned, 64_usize));
        driver!(cuMemAllocAsync(&raw mut pooled, 64_usize, stream));
    }
    let accepted = |start| [&gpu, &cpu].map(|device| view(device, start).is_ok());
    assert_eq!([managed, pinned, pooled].map(accepted), [[true, true], [false, true], [true, false]]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn each_cuda_ordinal_is_a_device_of_its_own() {
    let (_turn, first, mut count) = (gpu_turn(), Device::cuda(0).unwrap(), 0_i32);
    // SAFETY: the signature is that of cuda.h.
    unsafe { driver!(cuDeviceGetCount(&raw mut count)) };
    let on_first = first.zeros(bytes(64)).unwrap();
    for other in (1..count as usize).map(|ordinal| Device::cuda(ordinal).unwrap()) {
        crate::support::run_once(&other, SMALL);
        assert_refused(other.stream().unwrap().download(on_first.view()), "in cuda:0 memory");
    }
    for missing in [count as usize, 1 << 32] {
        assert_eq!(Device::cuda(missing).unwrap_err().kind(), ErrorKind::Unavailable);
    }
}
