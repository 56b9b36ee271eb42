//! Fusions that are easy to get wrong. The expected values are worked out from the definitions.

use qfuse::DType::{F32, S8};
use qfuse::graph::Value;
use qfuse::op::{Binary, Unary, Window};
use qfuse::{Quant, Tensor};

use crate::net::Net;

const HALF: Quant = Quant::new(0.5, 0);

/// An input of these integers, at a scale of one half.
fn halves(net: &mut Net, dims: &[usize], stored: &[i8]) -> Value {
    let x = net.given(Tensor::new(dims, stored).unwrap());
    net.dequantize(x, HALF).unwrap()
}

/// A 1x1 convolution that multiplies each channel by `factor`.
fn times(net: &mut Net, x: Value, factor: i8, bias: Option<Value>) -> Value {
    let channels = net.dims(x)[1];
    let weights = net.known(&[channels, 1, 1, 1], &vec![2 * factor; channels]);
    let weights = net.dequantize(weights, HALF).unwrap();
    net.conv(x, weights, bias, Window::new([1, 1]), channels).unwrap()
}

#[test]
fn a_residual_that_is_an_output_or_read_later_stays_intact() {
    let mut net = Net::new(0);
    let x = halves(&mut net, &[1, 1, 1, 3], &[2, -4, 6]);
    net.name("residual");
    let residual = times(&mut net, x, 2, None);
    net.name("");
    let branch = times(&mut net, x, 3, None);
    let sum = net.add(branch, residual);
    let later = net.name("later").unary(Unary::Neg, residual).unwrap();

    let as_output = net.fuse(&[sum, residual]);
    assert_eq!(as_output.steps(), ["conv > f32", "conv + add > f32"]);
    assert_eq!([as_output.values(0), as_output.values(1)], [[5.0, -10.0, 15.0], [2.0, -4.0, 6.0]]);

    let read_later = net.fuse(&[sum, later]);
    assert_eq!(read_later.steps(), ["conv > f32", "conv + add > f32", "neg > f32"]);
    assert_eq!([read_later.values(0), read_later.values(1)], [[5.0, -10.0, 15.0], [-2.0, 4.0, -6.0]]);
    assert!(
        read_later.declined()[0]
            .starts_with(r#""later": not fused into "residual", whose result is also read"#)
    );
}

#[test]
fn a_residual_that_broadcasts_is_one_kernel() {
    let mut net = Net::new(0);
    let image: Vec<i8> = (-128..=127).collect();
    let x = halves(&mut net, &[2, 8, 4, 4], &image);
    let residual = halves(&mut net, &[2, 8, 1, 1], &(0..16).collect::<Vec<_>>());
    let y = times(&mut net, x, 2, None);
    let sum = net.add(residual, y);
    let fused = net.fuse(&[sum]);
    assert_eq!(fused.steps(), ["conv + add > f32"]);
    let expected: Vec<_> = (0..256).map(|at| f64::from(at - 128) + f64::from(at / 16) / 2.0).collect();
    assert_eq!(fused.values(0), expected);
}

#[test]
fn of_two_convs_the_later_takes_the_add() {
    for swapped in [false, true] {
        let mut net = Net::new(0);
        let x = halves(&mut net, &[1, 1, 1, 2], &[2, -4]);
        let [first, second] = [("first", 2), ("second", 5)].map(|(name, factor)| {
            net.name(name);
            times(&mut net, x, factor, None)
        });
        let sum = if swapped { net.add(second, first) } else { net.add(first, second) };
        let fused = net.fuse(&[sum]);
        assert_eq!(fused.steps(), ["conv > f32", "conv + add > f32"]);
        let graph = fused.fused.graph();
        assert_eq!(graph[graph.outputs()[0].value].name(), "second");
        assert_eq!(fused.values(0), [7.0, -14.0]);
        assert!(fused.declined().is_empty());
    }
}

#[test]
fn an_integer_bias_keeps_its_own_scale() {
    let mut net = Net::new(0);
    let x = halves(&mut net, &[1, 2, 1, 1], &[2, 4]);
    let bias = net.known(&[2], &[10_i32, -3]);
    let bias = net.dequantize(bias, HALF).unwrap();
    let y = times(&mut net, x, 3, Some(bias));
    let fused = net.fuse(&[y]);
    assert_eq!(fused.reads(0), [S8, S8, F32]);
    assert_eq!(fused.values(0), [3.0 + 5.0, 6.0 - 1.5]);
}

#[test]
fn gemm_scales_its_product_and_its_bias_apart() {
    let mut net = Net::new(0);
    let x = halves(&mut net, &[1, 2], &[2, 4]);
    let (weights, scales) = (net.known(&[2, 2], &[1_i8, 2, 3, 4]), net.known(&[2], &[1_f32, 10.0]));
    let by_row = net.quantization(2, 0, scales, None).unwrap();
    let weights = net.dequantize(weights, by_row).unwrap();
    let weights = net.transpose(weights, &[1, 0]).unwrap();
    let product = net.matmul(x, weights, None).unwrap();
    let product = net.with_number(Binary::Mul, product, 2.0);
    let bias = net.known(&[2], &[6_f32, 8.0]);
    let bias = net.with_number(Binary::Mul, bias, 0.5);
    let y = net.add(product, bias);
    let fused = net.fuse(&[y]);
    assert_eq!(fused.steps(), ["linear > f32"]);
    assert_eq!(fused.reads(0), [S8, S8, F32]);
    assert_eq!(fused.values(0), [2.0 * (1.0 + 4.0) + 3.0, 2.0 * (30.0 + 80.0) + 4.0]);
}

#[test]
fn scales_along_input_channels_keep_the_product_in_floats() {
    let mut net = Net::new(0);
    let x = halves(&mut net, &[1, 2, 1, 1], &[2, 4]);
    let (weights, scales) = (net.known(&[2, 2, 1, 1], &[1_i8, 2, 3, 4]), net.known(&[2], &[1_f32, 10.0]));
    let by_input = net.quantization(4, 1, scales, None).unwrap();
    let weights = net.dequantize(weights, by_input).unwrap();
    let y = net.name("conv").conv(x, weights, None, Window::new([1, 1]), 1).unwrap();
    let fused = net.fuse(&[y]);
    assert_eq!(fused.reads(1), [F32, F32]);
    assert_eq!(fused.values(0), [1.0 + 40.0, 3.0 + 80.0]);
    let [reason] = &fused.declined()[..] else { panic!("{:?}", fused.declined()) };
    assert!(reason.starts_with(r#""conv": it multiplies floats"#) && reason.contains("axis 1"), "{reason}");
}

#[test]
fn ties_round_to_even() {
    let mut net = Net::new(0);
    let x = net.given(Tensor::new(&[1, 1, 1, 4], &[1_i8, 3, 5, 7]).unwrap());
    let x = net.dequantize(x, Quant::new(0.25, 0)).unwrap();
    let y = times(&mut net, x, 1, None);
    let y = net.quantize(y, S8, HALF).unwrap();
    let fused = net.fuse(&[y]);
    assert_eq!(fused.steps(), ["conv > s8"]);
    assert_eq!(fused.values(0), [0.0, 2.0, 2.0, 4.0]);
}

#[test]
fn a_narrow_rounding_before_the_add_still_clips() {
    let mut net = Net::new(0);
    let x = halves(&mut net, &[1, 1, 1, 3], &[100, -100, 1]);
    let y = times(&mut net, x, 4, None);
    let y = net.rounded_to(y, S8, Quant::new(0.125, 0));
    let sum = net.add(y, x);
    let fused = net.fuse(&[sum]);
    assert_eq!(fused.steps(), ["conv + requantize + add > f32"]);
    assert_eq!(fused.values(0), [15.875 + 50.0, -16.0 - 50.0, 2.0 + 0.5]);
}
