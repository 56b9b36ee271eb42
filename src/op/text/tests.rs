use std::collections::HashSet;

use crate::op::{Binary, Op, PostOp, Problem, Term, Window};
use crate::tensor::DType;

fn parse(text: &str) -> Problem {
    text.parse().unwrap_or_else(|error| panic!("{text}: {error}"))
}

#[test]
fn shortest_texts_print_as_they_are_written() {
    for text in [
        "conv mb64ic64oc64ih56oh56kh3ph1 s8:s8 add+relu",
        "conv g4mb1ic8oc8ih9oh4kh3sh2iw5ow3kw2dw1 u8:u8:f32 sum layout=nchw bias=none",
        "linear 16x64:64x40 s8:bf16 gelu src.scale=per:0 src.scale.data=input",
        "attention 2x3x5x8:2x3x8x7:2x3x7x4 f16:s8 scores=mul:0.125+add probabilities=narrow:f16 mask0.shape=2x1x1x7",
        "linear 1x256:256x64 f16:s4:f16 wei.block=128",
        "linear 2x3x33:33x8 bf16:u4:f32 silu_and_mul wei.block=16 wei.zp=per:0:1",
        "linear 3x40:40x5 f32:u8:f32 wei.block=32 wei.zp.type=f32 wei.zp=per:1",
        "linear 3x7:7x5 f32:s4:f32",
        "mul 1024x4096 bf16",
        "silu_and_mul+add 4x6 bf16:s8",
        "linear 4x8:8x6 s8:s8 narrow:bf16+gelu_and_mul",
        "lt:0.5 scalar f32",
        "linear:2:1+sub:arg:x+mul:x0 4x4 f32 arg0.shape=4",
        "pointwise 2x3x4x5 f32:u8 layout=nhwc src.layout=nchw",
        "pool mb1ic64ih112oh56kh3sh2ph1 s8",
        "reduce 2x8x7x7:2x8x1x1 s8 layout=nhwc",
        "dynamic_quant 2x3:1x1 f16:u8 kind=zero_point",
        "concat 2x3:2x4 f16 axis=1",
        "resample 2x3:2x6 f32 taps=none:2",
    ] {
        assert_eq!(parse(text).to_string(), text);
    }
}

#[test]
fn shapes_are_completed_as_onednn_completes_them() {
    let window = |shape: &str| match parse(&format!("conv {shape} s8")).op() {
        Op::Conv(conv) => conv.window,
        _ => unreachable!(),
    };
    let same = Window { pad_before: [1; 2], pad_after: [1; 2], ..Window::new([3; 2]) };
    assert_eq!(window("mb1_ic128oc128_ih6oh4kh3"), Window::new([3; 2]));
    assert_eq!(window("ic1oc1ih8oh8kh3"), same);
    assert_eq!(window("ic1oc1ih8kh3ph1"), same);
    assert_eq!(window("ic1oc1ih8oh4kh3sh2ph0"), Window { stride: [2; 2], pad_before: [0; 2], ..same });
    assert_eq!(window("ic1oc1iw8kw3dw1"), Window { dilation: [1, 2], ..Window::new([1, 3]) });
}

#[test]
fn the_short_form_is_a_quantized_layer_with_a_residual() {
    let problem = parse("linear 4x8:8x6 u8:s8 add");
    let (Op::MatMul(linear), [PostOp::Binary(Binary::Add, [Term::Previous, Term::Tensor(residual)])]) =
        (problem.op(), problem.post_ops())
    else {
        panic!("{problem:?}")
    };
    assert_eq!((linear.weights.dtype(), linear.weights.desc.strides()), (DType::S8, &[1, 8][..]));
    assert_eq!(linear.weights.scale().tensor().unwrap().as_constant().unwrap().dims(), [1, 6]);
    assert_eq!(linear.bias.as_ref().unwrap().dtype(), DType::F32);
    assert_eq!(problem.inputs(), [linear.src.desc, problem.dst().desc]);
    assert!([&linear.src, residual, problem.dst()].iter().all(|each| each.zero_point().fixed() != Some(0)));
}

#[test]
fn a_gate_reads_the_two_halves_of_each_row() {
    let gate = parse("silu_and_mul 4x6 bf16");
    assert_eq!(
        (gate.inputs().len(), gate.inputs()[0].dims(), gate.dst().dims()),
        (1, &[4, 12][..], &[4, 6][..])
    );
}

#[test]
fn random_results_spread_over_their_range() {
    for text in ["linear 32x16:16x32 u8:s8", "linear 32x600:600x32 s8:s8 add"] {
        let problem = parse(text);
        let result =
            crate::backend::reference::evaluate(&problem, &problem.random_inputs(1).unwrap()).unwrap();
        let distinct: HashSet<_> = result.bytes().iter().collect();
        let saturated = result.values().filter(|&value| value == -128.0 || value == 127.0).count();
        assert!(
            distinct.len() > 150 && saturated < 30,
            "{text}: {} values, {saturated} saturated",
            distinct.len()
        );
    }
}

#[test]
fn signatures_tell_structures_apart_but_not_values() {
    let signature = |rest: &str| parse(&format!("linear 4x8:8x6 s8 {rest}")).signature();
    assert_eq!(signature("clip:0:6+sum dst.scale=0.5 old0.zp=9"), signature("clip:-1:1+sum src.zp=100"));
    let different =
        ["", "src.zp=0", "dst.zp=0", "wei.zp=1", "wei.scale=1", "src.align=4", "relu", "bias=none"];
    assert_eq!(different.map(signature).iter().collect::<HashSet<_>>().len(), different.len());
    assert_ne!(parse("mul:2 4 s32").signature(), parse("mul:0.5 4 s32").signature());
}

#[test]
fn mistakes_are_named() {
    for (text, cause) in [
        ("conv", "an op, a shape and types"),
        ("cnov ic1oc1ih1 s8", "not one of conv, linear"),
        ("conv ic1oc1ih1zz3 s8", "unknown size \"zz\""),
        ("conv ic1oc1ih4kh9 s8", "a window of [9, 9] does not fit in the padded image of [4, 4]"),
        ("pool ic1ih4kh9iw6kw3 s8", "a window of [9, 3] does not fit in the padded image of [4, 6]"),
        ("dynamic_quant 2x3:1x1 f32 relu", "without post-ops"),
        ("dynamic_quant 2x3:2x1 f32", "the operands give [1, 1]"),
        ("conv ic1ih1 s8", "oc is missing"),
        ("linear 4x4 s8", "two shapes"),
        ("linear 4x64:64x4 f16:s4:f16 wei.block=48", "a power of two from 16 to 256"),
        ("linear 4x64:64x4 f16:s4:f16 wei.block=0", "a power of two from 16 to 256"),
        ("linear 4x64:63x4 f16:s4:f16", "does not have 63 features"),
        ("linear 4x64:64x4 s8:s4:f16", "packed weights multiply floats"),
        ("linear 4x64:64x4 f16 wei.block=16", "weights of f16 have no blocks"),
        ("linear 4x64:64x4 f16:u4:f16 wei.zp=16", "the zero point 16 does not suit"),
        ("linear 4x64:64x4 f16:u4:f16 wei.data=input", "must be constants"),
        ("conv ic1oc1ih1 f16:s4:f16", "only the weights of a linear layer"),
        ("linear 4x4:4x4 i8", "unknown type \"i8\""),
        ("linear 4x4:4x4 s8 add+rleu", "\"rleu\": unknown function"),
        ("linear 4x4:4x4 s8 clip:0", "a parameter is missing"),
        ("linear 4x4:4x4 s8 arg0.zp=1", "no attribute \"arg0.zp\""),
        ("linear 4x4:4x4 s8 src.layout=nhwc", "not an order of the 2 axes"),
        ("linear 1x60000:60000x9000000 s8", "the limit for random data is 2 GiB"),
        ("resample 1:9000000000 f32", "the limit for random data is 2 GiB"),
    ] {
        let error = text.parse::<Problem>().unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
    let error = parse("relu 1000000x1000000 f32").random_inputs(0).unwrap_err().to_string();
    assert!(error.contains("the limit for random data is 32 GiB"), "{error}");
}
