//! Other ways in which exporters write a quantized layer. Each must fuse as the usual one does.

use qfuse::DType::{BF16, F16, F32, S8, U8};
use qfuse::graph::Value;
use qfuse::op::{Binary, Op, Pooling, Taps, Unary, Window};
use qfuse::{DType, Quant, Tensor};

use crate::net::{Net, STEP, window};

fn cast(net: &mut Net, x: Value, dtype: DType) -> Value {
    net.cast(x, dtype).unwrap()
}

#[test]
fn factors_that_are_cast_to_a_narrow_float_still_sum_integers() {
    for half in [F16, BF16] {
        let mut net = Net::new(1);
        let (x, weights) = (net.integer_input(&[2, 3, 4]), net.weights(&[5, 12], 0));
        let wide = {
            let (x, weights) = (net.reshape(x, &[2, 12]).unwrap(), net.transpose(weights, &[1, 0]).unwrap());
            let y = net.matmul(x, weights, None).unwrap();
            cast(&mut net, y, half)
        };
        let (x, weights) = (cast(&mut net, x, half), cast(&mut net, weights, half));
        let (x, weights) = (net.reshape(x, &[2, 12]).unwrap(), net.transpose(weights, &[1, 0]).unwrap());
        let y = net.matmul(x, weights, None).unwrap();
        let fused = net.fuse(&[y]);
        assert_eq!(fused.steps(), [format!("linear > {half}")]);
        assert_eq!(fused.reads(0), [S8, S8]);
        assert_eq!(fused.values(0), net.fuse(&[wide]).values(0));
    }
}

#[test]
fn a_narrow_float_keeps_its_rounding_for_all_but_integer_products() {
    let mut net = Net::new(2);
    let x = net.given(Tensor::new(&[1, 1], &[127_i8]).unwrap());
    let x = net.dequantize(x, Quant::new(17.0, 0)).unwrap();
    let (x, one) = (cast(&mut net, x, F16), net.known(&[1, 1], &[1.0_f32]));
    let (float_weights, x_again) = (cast(&mut net, one, F16), cast(&mut net, x, F32));
    let y = net.matmul(x, float_weights, None).unwrap();
    let z = net.with_number(Binary::Sub, x_again, 2000.0);
    let fused = net.fuse(&[y, z]);
    // The nearest `f16` to 2159 is 2160.
    assert_eq!([fused.values(0), fused.values(1)], [[2160.0], [160.0]]);
}

#[test]
fn a_max_pool_of_narrow_floats_compares_the_integers() {
    let mut net = Net::new(3);
    let x = net.integer_input(&[1, 2, 4, 4]);
    let x = cast(&mut net, x, F16);
    let y = net.pool(Pooling::Max, x, Window::new([2, 2]), false).unwrap();
    let y = net.stored(y);
    let fused = net.fuse(&[y]);
    assert_eq!((fused.steps(), fused.reads(0)), (vec!["pool > s8".to_owned()], vec![S8]));
}

fn clipped(net: &mut Net, x: Value, [low, high]: [i8; 2]) -> Value {
    let (stored, low, high) = (net.stored(x), net.known(&[], &[low]), net.known(&[], &[high]));
    let stored = net.binary(Binary::Max, stored, low).unwrap();
    net.binary(Binary::Min, stored, high).unwrap()
}

#[test]
fn a_clip_of_quantized_integers_joins_the_quantize() {
    let mut net = Net::new(4);
    let x = net.integer_input(&[1, 4, 5, 5]);
    let y = net.layer(x, 4, 3, 1);
    let y = clipped(&mut net, y, [-8, 7]);
    let fused = net.fuse(&[y]);
    assert_eq!(fused.steps(), ["conv + clip + clip > s8"]);
    assert!([-8.0, 7.0].iter().all(|end| fused.values(0).contains(end)));
}

#[test]
fn a_clip_that_excludes_the_zero_point_also_clips_nan() {
    let mut net = Net::new(5);
    let x = net.given(Tensor::new(&[2], &[f32::NAN, 9.0]).unwrap());
    let y = clipped(&mut net, x, [5, 7]);
    assert_eq!(net.fuse(&[y]).values(0), [5.0, 7.0]);
}

/// Pads the last axis with one position before and two after.
fn padded(net: &mut Net, x: Value, fill: f32) -> Value {
    let dims = net.dims(x);
    let indices: Vec<_> = (-1..dims[dims.len() - 1] as i32 + 2).collect();
    let mut axes = vec![None; dims.len() - 1];
    axes.push(Some(Taps { indices: Tensor::new(&[indices.len(), 1], &indices).unwrap(), weights: None }));
    net.resample(x, axes, fill).unwrap()
}

#[test]
fn a_pad_with_zeros_becomes_padding_on_any_side_of_a_rounding() {
    for (place, fill, kernels) in
        [(0, 0.0, 2), (1, 3.0, 2), (2, 0.0, 2), (0, 1.0, 3), (1, 0.0, 3), (2, 1.0, 3)]
    {
        let mut net = Net::new(6);
        let pad_at = |net: &mut Net, x, here| if here == place { padded(net, x, fill) } else { x };
        let x = net.integer_input(&[1, 2, 4, 4]);
        let x = net.layer(x, 2, 1, 1);
        let x = pad_at(&mut net, x, 0);
        let x = net.stored(x);
        let x = pad_at(&mut net, x, 1);
        let x = net.dequantize(x, STEP).unwrap();
        let x = pad_at(&mut net, x, 2);
        let y = net.layer(x, 2, 3, 1);
        let fused = net.fuse(&[y]);
        assert_eq!(fused.steps().len(), kernels, "{place} {fill}: {:?}", fused.steps());
        let Op::Conv(conv) = fused.problem(kernels - 1).op() else { panic!("the last kernel is the conv") };
        let wanted = Window { pad_before: [1, 2], pad_after: [1, 3], ..window(3, 1) };
        assert_eq!(conv.window == wanted, kernels == 2);
    }
}

#[test]
fn a_pad_of_a_signal_becomes_padding() {
    let mut net = Net::new(7);
    let x = net.float_input(&[1, 2, 5]);
    let x = padded(&mut net, x, 0.0);
    let x = net.rounded(x);
    let x = net.reshape(x, &[1, 2, 1, 8]).unwrap();
    let y = net.layer(x, 2, 1, 1);
    assert_eq!(net.fuse(&[y]).steps(), ["quantize > s8", "conv > f32"]);
}

#[test]
fn a_result_that_is_read_with_another_quantization_stays_in_its_kernel() {
    let mut net = Net::new(8);
    let x = net.integer_input(&[1, 4, 5, 5]);
    let y = net.layer(x, 4, 3, 1);
    let stored = net.stored(y);
    let y = net.dequantize(stored, Quant::new(0.25, -6)).unwrap();
    let y = net.quantize(y, U8, Quant::new(0.5, 101)).unwrap();
    let fused = net.fuse(&[y]);
    assert_eq!(fused.steps().len(), 1, "{:?}", fused.steps());
    // Every odd number of steps is a tie.
    let requantized = |stored: f64| ((stored + 6.0) / 2.0).round_ties_even() + 101.0;
    assert_eq!(fused.values(0), Vec::from_iter(net.fuse(&[stored]).values(0).into_iter().map(requantized)));
}

#[test]
fn multiply_adds_are_counted_by_their_factors() {
    let mut net = Net::new(9);
    let x = net.integer_input(&[1, 4, 5, 5]);
    let y = net.layer(x, 2, 3, 1);
    let y = net.apply(Unary::Relu, y);
    let y = net.dense(y, 7);
    let fused = net.fuse(&[y]).fused;
    let counts = fused.multiply_adds();
    assert_eq!((counts.integer, counts.float), (2 * 5 * 5 * 4 * 3 * 3, 2 * 5 * 7 * 5));
    assert!(fused.original().is_quantized());

    let x = net.float_input(&[3]);
    let fused = net.fuse(&[x]).fused;
    assert_eq!(fused.multiply_adds().integer_share(), None);
}
