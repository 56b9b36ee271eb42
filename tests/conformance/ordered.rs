//! Prefix sums, the top k and scatters. Their shapes reach each path of the kernels: rows shorter and longer than a tile,
//! rows that are interleaved, many ties, more results than threads keep candidates, and repeated indices.

use qfuse::DeviceKind;

use crate::suite::Suite;
use crate::{naive, open};

const SMALL: [&str; 24] = [
    "cumsum 1 f32",
    "cumsum 3x131 f32",
    "cumsum 5x7x3 bf16:f32 axis=1",
    "cumsum 2x3x9x5 u8:s8 mul:0.1+relu axis=2 layout=nhwc",
    "cumsum 33x6 s32:s64 add:1 axis=0 src.strides=9x1",
    "cumsum 4x0 f32",
    "topk 1:1 f32:s64",
    "topk 4x100:4x5 f32:s64",
    "topk 2x21x5x7:2x1x5x7 f16:s64 axis=1",
    "topk 2x21x5x7:2x3x5x7 s8:s32 axis=1 kind=smallest layout=nhwc",
    "topk 3x150:3x150 u8:s64 src.scale=none",
    "topk 40x3:17x3 s32:f32 mul:0.5 axis=0 kind=smallest",
    "topk 2x70:2x70 bool:s64",
    "topk 3x9:3x0 f32:s64",
    "scatter 1:1 f32",
    "scatter 9x20:4x20 f32",
    "scatter 9x20:30x20 f32 kind=add idx.strides=1x0",
    "scatter 3x5x4:3x11x4 s32 axis=1 kind=add idx.type=s32",
    "scatter 2x6:2x9 f32 axis=1 kind=mul dst.layout=ba",
    "scatter 50:200 bf16 kind=max src.data=const",
    "scatter 7x3:20x3 s8:f32 kind=min",
    "scatter 6x2:9x2 bool",
    "scatter 5x3:0x3 f32",
    "scatter 0x3:0x3 f32",
];

/// These are too large for the naive definitions, or need all 64 bits of an integer.
const LARGE: [&str; 11] = [
    "cumsum 2x20011 f32",
    "cumsum 3x4100 s64 axis=0",
    "cumsum 70x300 s64",
    "topk 2x30011:2x300 f32:s64",
    "topk 2x5003:2x5003 bf16:s64 kind=smallest",
    "topk 300x64:300x9 s64",
    "topk 1x19x64x65:1x1x64x65 s8:s64 axis=1",
    "scatter 70001:9000 f32 kind=add",
    "scatter 40x1030:300x1030 f16 kind=add idx.strides=1x0",
    "scatter 3x100:3x1000 s64 axis=1 kind=mul",
    "scatter 3x100:3x1000 s64 axis=1",
];

fn conforms(kind: DeviceKind) {
    let problems = Vec::from_iter(SMALL.into_iter().chain(LARGE).map(String::from));
    Suite { explores: true, ..Suite::new(open(kind)) }.run(&problems);
}

#[test]
fn reference() {
    Suite { check: naive::check, ..Suite::new(open(DeviceKind::Reference)) }.run(&SMALL.map(String::from));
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
