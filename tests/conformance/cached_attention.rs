//! One token's attention over a cache. The shapes reach each path of the kernels: an empty and a full cache, several
//! rounds of keys, heads that leave lanes idle, each kind of rotation, windows, and every mix of types.

use qfuse::plan::Verifier;
use qfuse::{Bounds, DType, DeviceKind, Problem, Tensor, TensorDesc};

use crate::suite::Suite;
use crate::trial::Trial;
use crate::{naive, open};

const IN_F32: [&str; 6] = [
    "cached_attention 1x1x8:1x1x1x8 f32",
    "cached_attention 3x6x16:3x2x40x16 f32 rotary=halves len.type=s32",
    "cached_attention 2x4x24:2x1x70x24 f32 rotary=interleaved softcap=5 scale=0.3 pos.shape=1 pos.type=s32",
    "cached_attention 4x2x40:4x2x33x40 f32 rotary=halves cos.shape=50x8 sin.shape=50x8 window=7",
    "cached_attention 2x3x32:2x1x9x32 f32 src.strides=200x32x1 key.layout=cba dst.layout=bac window=1",
    "cached_attention 2x2x16:2x1x20x16 f32 rotary=interleaved cos.shape=9x3 sin.shape=9x3 cos.data=const sin.data=const",
];

const OTHERS: [&str; 5] = [
    "cached_attention 1x9x64:1x3x513x64 f16 rotary=halves",
    "cached_attention 2x8x128:2x2x1100x128 bf16:f32 rotary=interleaved window=600",
    "cached_attention 1x7x80:1x1x300x80 f16 rotary=halves past_key.type=f32 past_value.type=f32",
    "cached_attention 2x2x256:2x1x130x256 f32:f16 softcap=30 past_key.type=f16 past_value.type=f16",
    "cached_attention 0x2x8:0x1x4x8 f32",
];

fn conforms(kind: DeviceKind) {
    let (device, texts) = (open(kind), Vec::from_iter(IN_F32.into_iter().chain(OTHERS).map(String::from)));
    Suite { explores: true, ..Suite::new(device.clone()) }.run(&texts);

    for text in &texts[..texts.len() - 2] {
        let appending: Problem = format!("{text} kind=append").parse().unwrap();
        assert_eq!(appending.to_string().parse::<Problem>().unwrap(), appending);
        let mismatch = Verifier::new(&device, &appending).unwrap().fused(&Bounds::default()).unwrap();
        assert_eq!(mismatch, None, "{appending}");
    }

    // A length or a position outside its tensor is an error, and a caller's inputs are never written.
    let failure =
        |trial: &Trial| trial.run(&device, &device.prepare(&trial.problem).unwrap()).unwrap_err().to_string();
    let text = "cached_attention 1x2x8:1x1x5x8 f32 rotary=halves";
    for (input, value) in [(5, 5.0), (5, -1.0), (8, 5.0), (8, -1.0)] {
        let mut trial = Trial::random(text).unwrap();
        trial.inputs[input] =
            Tensor::from_values(TensorDesc::new(DType::S64, &[1]).unwrap(), [value]).unwrap();
        assert!(failure(&trial).contains("index"), "{}", failure(&trial));
    }
    assert!(
        failure(&Trial::random(&format!("{text} kind=append")).unwrap()).contains("appends to its inputs")
    );
}

#[test]
fn reference() {
    Suite { check: naive::check, ..Suite::new(open(DeviceKind::Reference)) }.run(&IN_F32.map(String::from));
}

#[test]
fn cpu() {
    conforms(DeviceKind::Cpu);
}

#[test]
#[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
fn intel() {
    conforms(DeviceKind::Intel);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda() {
    conforms(DeviceKind::Cuda);
}

#[test]
#[ignore = "needs a Vulkan driver"]
fn vulkan() {
    conforms(DeviceKind::Vulkan);
}
