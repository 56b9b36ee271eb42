//! The unfused baseline, narrow floats, the choice between s8 and u8, and the map back to the original.

use qfuse::DType::{self, BF16, F32, S8, U8};
use qfuse::Quant;
use qfuse::fuse::Fuser;
use qfuse::graph::Value;
use qfuse::op::{Pooling, Unary};

use crate::net::{Net, window};

const POSITIVE: Quant = Quant::new(0.021, -128);

pub fn without_zero_point(dtype: DType, zero_point: i32) -> DType {
    match (dtype, zero_point) {
        (S8, -128) => U8,
        (U8, 128) => S8,
        _ => dtype,
    }
}

#[test]
fn unfused_is_the_same_product_then_a_kernel_for_each_function() {
    let mut net = Net::new(1);
    let x = net.integer_input(&[4, 4]);
    let (y, bias) = (net.dense(x, 4), net.random(F32, &[4], -1.0, 1.0));
    let y = net.add(y, bias);
    let y = net.rounded(y);
    let y = net.add(y, x);
    let y = net.apply(Unary::Relu, y);
    let y = net.stored(y);
    let (fused, unfused) = (net.fuse(&[y]), net.fuse_with(Fuser::unfused(), &[y]));
    assert_eq!(
        unfused.steps(),
        ["linear > f32", "quantize > s8", "add > f32", "relu > f32", "quantize > s8"]
    );
    assert_eq!(unfused.problem(0).op(), fused.problem(0).op());
    assert_eq!(unfused.results, fused.results);
}

#[test]
fn narrow_floats_lie_only_between_kernels() {
    let mut net = Net::new(2);
    let x = net.integer_input(&[2, 8]);
    let y = net.dense(x, 8);
    let y = net.reshape(y, &[4, 4]).unwrap();
    let y = net.softmax(y, 1).unwrap();
    let fused = Fuser::new().float(BF16).fuse(&net.graph(&[y])).unwrap();
    let types: Vec<_> = fused.graph().nodes().map(|(_, node)| node.dtype()).collect();
    assert_eq!(types, [S8, BF16, BF16, F32]);
    let mixed = fused.check(&net.inputs).unwrap().remove(0);
    for (mixed, exact) in mixed.values().zip(net.fuse(&[y]).values(0)) {
        approx::assert_relative_eq!(mixed, exact, max_relative = 0.05);
    }
    assert!(Fuser::new().float(S8).fuse(&net.graph(&[y])).is_err());
}

/// A conv, a max pool, and a conv that adds the pooled value. Gives the stored value before the pool, and the last.
fn pooled_residual(net: &mut Net) -> [Value; 2] {
    let x = net.integer_input(&[1, 2, 6, 6]);
    let y = net.layer(x, 2, 3, 1);
    let stored = net.quantize(y, S8, POSITIVE).unwrap();
    let y = net.dequantize(stored, POSITIVE).unwrap();
    let y = net.pool(Pooling::Max, y, window(3, 2), false).unwrap();
    let y = net.rounded_to(y, S8, POSITIVE);
    let branch = net.layer(y, 2, 3, 1);
    let sum = net.add(branch, y);
    [stored, net.quantize(sum, S8, POSITIVE).unwrap()]
}

#[test]
fn a_writer_and_all_its_readers_change_sign_together() {
    let mut net = Net::new(3);
    let [stored, y] = pooled_residual(&mut net);
    let fuser = Fuser::new().activation_type(without_zero_point);
    let shifted = net.fuse_with(fuser.clone(), &[y]);
    assert_eq!(shifted.steps(), ["conv > u8", "pool > u8", "conv + add > s8"]);
    assert_eq!(shifted.problem(2).op().operands()[0].fixed_quant(), Some(Quant::new(POSITIVE.scale, 0)));
    assert_eq!(shifted.results, net.fuse(&[y]).results);

    let (first, _) = shifted.fused.graph().problems().next().unwrap();
    let origin = shifted.fused.origin(first);
    assert_eq!((origin.value, origin.quant), (stored, Some(Quant::new(1.0, 128))));

    assert_eq!(net.fuse_with(fuser, &[y, stored]).steps(), ["conv > s8", "pool > s8", "conv + add > s8"]);
}

#[test]
fn each_node_knows_the_original_nodes_that_it_replaced() {
    let mut net = Net::new(4);
    let [_, y] = pooled_residual(&mut net);
    let fused = net.fuse(&[y]).fused;
    let summaries = |value| fused.replaced(value).into_iter().map(|each| fused.original()[each].summary());
    let replaced: Vec<_> =
        fused.graph().problems().map(|(value, _)| summaries(value).collect::<Vec<_>>()).collect();
    assert_eq!(replaced[1], ["dequantize", "pool", "quantize"]);
    assert_eq!(replaced[2], ["dequantize", "dequantize", "conv", "add", "quantize"]);
}
