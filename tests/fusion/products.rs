//! What a convolution or a matrix product takes into its operands.

use qfuse::DType::{F32, S8, S32};
use qfuse::op::{Binary, Unary};
use qfuse::{Quant, Tensor};

use crate::net::{Net, STEP, window};

#[test]
fn float_weights_behind_a_rounding_become_integers() {
    let mut net = Net::new(1);
    let x = net.integer_input(&[1, 3, 5, 5]);
    let (weights, scales) = (net.random(F32, &[4, 3, 3, 3], -0.2, 0.2), net.scales(&[4, 3, 3, 3], 0));
    let weights = net.quantize(weights, S8, scales.clone()).unwrap();
    let weights = net.dequantize(weights, scales).unwrap();
    let y = net.conv(x, weights, None, window(3, 1), 1).unwrap();
    let fused = net.fuse(&[y]);
    assert_eq!(fused.steps(), ["conv > f32"]);
    assert_eq!(fused.reads(0), [S8, S8]);
}

#[test]
fn weights_keep_their_scales_through_views() {
    let mut net = Net::new(2);
    let x = net.integer_input(&[2, 12]);
    let weights = net.weights(&[6, 3, 2, 2], 0);
    let weights = net.reshape(weights, &[6, 12]).unwrap();
    let weights = net.slice(weights, 0, 1, 3, 2).unwrap();
    let weights = net.transpose(weights, &[1, 0]).unwrap();
    let y = net.matmul(x, weights, None).unwrap();
    assert_eq!(net.fuse(&[y]).reads(0), [S8, S8]);
}

#[test]
fn a_batch_norm_becomes_scales_and_a_bias() {
    let mut net = Net::new(3);
    let x = net.integer_input(&[2, 3, 4, 4]);
    let y = net.layer(x, 4, 3, 1);
    let statistics = [-2.0, -2.0, -2.0, 0.1].map(|low| net.uniform(F32, &[4], low, 2.0));
    let y = net.batch_norm(y, statistics.each_ref(), 1e-5).unwrap();
    let y = net.apply(Unary::Relu, y);
    assert_eq!(net.fuse(&[y]).steps(), ["conv + relu > f32"]);
}

#[test]
fn only_constants_along_the_channels_are_a_bias() {
    for (dims, step) in [([4, 1, 1], "conv > f32"), ([1, 1, 4], "conv + add > f32")] {
        let mut net = Net::new(4);
        let x = net.integer_input(&[1, 4, 4, 4]);
        let (y, addend) = (net.layer(x, 4, 1, 1), net.random(F32, &dims, -1.0, 1.0));
        let y = net.add(addend, y);
        assert_eq!(net.fuse(&[y]).steps(), [step]);
    }
}

#[test]
fn a_step_is_not_folded_while_the_bare_product_is_read() {
    let mut net = Net::new(5);
    let x = net.integer_input(&[2, 4]);
    let y = net.dense(x, 3);
    let shifted = net.with_number(Binary::Add, y, 1.5);
    let y = net.mul(shifted, y);
    assert_eq!(net.fuse(&[y]).steps(), ["linear + add + mul > f32"]);
}

#[test]
fn integer_sums_with_a_bias_a_cast_and_a_multiply_are_one_product() {
    let mut net = Net::new(6);
    let x = net.given(Tensor::new(&[1, 2], &[3_i8, -5]).unwrap());
    let weights = net.known(&[2, 2], &[1_i8, 2, 3, 4]);
    let sums = net.matmul(x, weights, None).unwrap();
    let bias = net.known(&[2], &[100_i32, 200]);
    let sums = net.add(sums, bias);
    let (y, scales) = (net.cast(sums, F32).unwrap(), net.known(&[2], &[0.5_f32, 0.25]));
    let y = net.mul(y, scales);
    let fused = net.fuse(&[y]);
    assert_eq!(fused.steps(), ["linear > f32"]);
    assert_eq!(fused.reads(0), [S8, S8, S32]);
    assert_eq!(fused.values(0), [(100.0 - 12.0) * 0.5, (200.0 - 14.0) * 0.25]);

    let dequantized = net.dequantize(sums, Quant::new(0.5, 0)).unwrap();
    assert_eq!(net.fuse(&[dequantized]).steps(), ["linear > f32"]);
}

#[test]
fn two_activations_multiply_as_integers() {
    let mut net = Net::new(7);
    let (queries, keys) = (net.integer_input(&[2, 3, 4]), net.integer_input(&[2, 5, 4]));
    let keys = net.transpose(keys, &[0, 2, 1]).unwrap();
    let scores = net.matmul(queries, keys, None).unwrap();
    let scores = net.with_number(Binary::Div, scores, 2.0);
    let fused = net.fuse(&[scores]);
    assert_eq!(fused.steps(), ["linear > f32"]);
    assert_eq!(fused.reads(0), [S8, S8]);
}

#[test]
fn scales_may_come_with_each_run() {
    let mut net = Net::new(8);
    let x = net.float_input(&[3, 4]);
    let scales = net.given(Tensor::new(&[3], &[0.03_f32, 0.05, 0.04]).unwrap());
    let by_row = net.quantization(2, 0, scales, None).unwrap();
    let x = net.quantize(x, S8, by_row.clone()).unwrap();
    let x = net.dequantize(x, by_row.clone()).unwrap();
    let y = net.dense(x, 2);
    let y = net.quantize(y, S8, by_row).unwrap();
    let fused = net.fuse(&[y]);
    assert_eq!(fused.steps(), ["quantize > s8", "linear > s8"]);
    assert_eq!(fused.reads(1), [S8, S8]);
}

#[test]
fn a_half_quantized_product_says_which_half() {
    let mut net = Net::new(9);
    let x = net.float_input(&[1, 2, 3, 3]);
    net.name("conv");
    let y = net.layer(x, 2, 1, 1);
    let reason = r#""conv": it multiplies floats, because only its weights are quantized, and not its input"#;
    assert_eq!(net.fuse(&[y]).declined(), [reason]);
}

#[test]
fn a_linear_layer_of_floats_keeps_its_8_bit_weights() {
    let mut net = Net::new(9);
    let x = net.float_input(&[2, 4]);
    let y = net.dense(x, 3);
    let fused = net.fuse(&[y]);
    assert_eq!(fused.steps(), ["linear > f32"]);
    assert_eq!(fused.reads(0)[..2], [F32, S8]);
    assert!(fused.declined().is_empty());
}

#[test]
fn every_reader_takes_the_dequantize_and_equal_quantizes_merge() {
    let mut net = Net::new(10);
    let x = net.integer_input(&[1, 2, 3, 3]);
    let y = net.layer(x, 2, 1, 1);
    let (for_conv, for_add) = (net.rounded(y), net.rounded(y));
    let branch = net.layer(for_conv, 2, 3, 1);
    let sum = net.add(branch, for_add);
    let sum = net.add(sum, x);
    assert_eq!(net.fuse(&[sum]).steps(), ["conv > s8", "conv + add + add > f32"]);

    let coarser = net.quantize(y, S8, Quant { scale: 0.1, ..STEP }).unwrap();
    let kept_apart = ["conv > f32", "quantize > s8", "conv + add + add > f32", "quantize > s8"];
    assert_eq!(net.fuse(&[sum, coarser]).steps(), kept_apart);
}

#[test]
fn a_float_residual_is_not_taken_from_its_rounded_copy() {
    let mut net = Net::new(11);
    let x = net.integer_input(&[1, 2, 3, 3]);
    let y = net.layer(x, 2, 1, 1);
    let y = net.apply(Unary::Relu, y);
    let rounded = net.rounded(y);
    let branch = net.layer(rounded, 2, 3, 1);
    let sum = net.add(branch, y);
    assert_eq!(net.fuse(&[sum]).steps(), ["conv + relu > f32", "quantize > s8", "conv + add > f32"]);
}
