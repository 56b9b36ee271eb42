//! What only the `intel` device has to get right: it stays off the host, and oneDNN takes only aligned pointers.

use qfuse::{Device, DeviceKind, Tensor};

use crate::open;
use crate::trial::Trial;

/// Checks a trial against the reference, and that no part of it is a loop on the host.
fn check_on_device(device: &Device, trial: &Trial) {
    let prepared = device.prepare(&trial.problem).unwrap();
    let (problem, implementation) = (&trial.problem, prepared.implementation());
    assert!(!implementation.contains("loop"), "{problem} runs as {implementation}");
    let outcome = trial.run(device, &prepared).and_then(|result| trial.check(&result));
    outcome.unwrap_or_else(|error| panic!("{problem} as {implementation}: {error}"));
}

#[test]
#[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
fn special_values_need_no_scan_on_the_host() {
    let device = open(DeviceKind::Intel);
    for text in [
        "pointwise 5x9 f32:u8",
        "pointwise 5x9 f32:s8 dst.scale=per:1 dst.zp=per:1",
        "relu+requantize+exp+max 5x9 f32 arg0.shape=9",
        "gelu+mul:x0 5x9 f32:bf16",
        "gt:0+where:x:x0:-inf 5x9 f32",
        "conv mb1ic4oc8ih5kh1 f32 relu6",
        "reduce 5x9:5x1 f32 kind=max",
        "reduce 5x9:1x9 f32 kind=min",
        "pool mb1ic3ih4kh2sh2 f32",
        "softmax 5x9 f32",
        "norm 5x9 f32 mul+add arg0.shape=9 arg1.shape=9",
        "attention 2x5x4:2x4x6:2x6x3 f32 scores=mul:0.1+add mask0.shape=2x1x6",
    ] {
        for special in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
            // The value fills some rows and windows wholly, and some in part.
            for period in [1, 11] {
                let mut trial = Trial::random(text).unwrap();
                let values = trial.inputs[0].values().enumerate();
                let values = values.map(|(at, value)| if at % period == 0 { special } else { value });
                trial.inputs[0] = Tensor::from_values(*trial.inputs[0].desc(), values).unwrap();
                check_on_device(&device, &trial);
            }
        }
    }
}

/// A trial places each tensor at the least alignment that it describes, and the device refuses to pass oneDNN a
/// pointer that is not a multiple of 64.
#[test]
#[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
fn tensors_at_any_offset_stay_on_the_device() {
    let device = open(DeviceKind::Intel);
    for text in [
        "concat 3x5:3x7:3x2 s8 axis=1",
        "concat 3x5:2x5 f32 axis=0",
        "silu_and_mul 3x14 f32",
        "add 3x7 f32 src.align=4 arg0.align=8 dst.align=4 dst.strides=9x1",
        "conv mb1ic3oc5ih4kh3ph3 s8 sum src.align=1 dst.align=1",
        "linear 3x7:7x5 u8:f32 wei.data=input wei.align=1 src.zp=per:tensor src.zp.data=input",
    ] {
        check_on_device(&device, &Trial::random(text).unwrap());
    }
}

/// The source is larger than an allocator keeps for reuse, so reading it after it is freed would fault.
#[test]
#[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
fn freeing_memory_waits_for_the_streams_of_another_device() {
    let (owner, user) = (open(DeviceKind::Intel), open(DeviceKind::Intel));
    let prepared = user.prepare(&"neg 4096x4096 f32".parse().unwrap()).unwrap();
    let desc = prepared.problem().dst().desc;
    let source = owner.upload(&Tensor::new(desc.dims(), &vec![1_f32; desc.len()]).unwrap()).unwrap();
    let (mut result, mut workspace) = (user.zeros(desc).unwrap(), prepared.workspace().unwrap());
    let stream = user.stream().unwrap();
    for _ in 0..8 {
        prepared.run(&stream, &[source.view()], result.view_mut(), workspace.view_mut()).unwrap();
    }
    drop(source);
    assert!(stream.download(result.view()).unwrap().to_vec::<f32>().unwrap() == vec![-1.0; desc.len()]);
}

/// The `brg_conv` kernels of oneDNN 3.13.2 get these wrong.
#[test]
#[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
fn strided_convolutions_with_one_column_conform() {
    let device = open(DeviceKind::Intel);
    for shape in ["ic8oc16iw4ow1kw3sw3", "ic8oc16iw2ow1kw3sw2pw1", "g11ic11oc22iw4ow1kw3sw3"] {
        for types in ["u8:f32", "bf16"] {
            check_on_device(&device, &Trial::random(&format!("conv {shape}mb2ih8oh6kh3 {types}")).unwrap());
        }
    }
}
