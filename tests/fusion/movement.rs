//! Values that are only moved or chosen from stay in 8 bits.

use qfuse::DType::{F32, S8};
use qfuse::graph::Value;
use qfuse::op::{Pooling, Taps, Unary, Window};
use qfuse::{Quant, Tensor};

use crate::net::{Net, STEP, window};

/// Pads the last axis by one element at each end.
pub fn pad(net: &mut Net, x: Value, fill: f32) -> Value {
    let dims = net.dims(x);
    let indices: Vec<i32> = (-1..=dims[dims.len() - 1] as i32).collect();
    let mut axes = vec![None; dims.len() - 1];
    axes.push(Some(Taps { indices: Tensor::new(&[indices.len(), 1], &indices).unwrap(), weights: None }));
    net.resample(x, axes, fill).unwrap()
}

/// The steps of two convolutions with `between` them, and a rounding before it, after it or both.
fn around(between: impl Fn(&mut Net, Value) -> Value, [before, after]: [bool; 2]) -> Vec<String> {
    let mut net = Net::new(1);
    let x = net.integer_input(&[1, 2, 6, 6]);
    let y = net.layer(x, 4, 3, 1);
    let y = if before { net.rounded(y) } else { y };
    let y = between(&mut net, y);
    let y = if after { net.rounded(y) } else { y };
    let y = net.layer(y, 2, 1, 1);
    net.fuse(&[y]).steps()
}

#[test]
fn the_side_that_the_rounding_is_on_does_not_matter() {
    let views = |net: &mut Net, x| {
        let x = net.transpose(x, &[0, 2, 1, 3]).unwrap();
        let x = net.slice(x, 3, 1, 2, 2).unwrap();
        net.reshape(x, &[1, 3, 4, 4]).unwrap()
    };
    for sides in [[true, false], [false, true], [true, true]] {
        let pool = around(|net, x| net.pool(Pooling::Max, x, window(3, 2), false).unwrap(), sides);
        assert_eq!(pool, ["conv > s8", "pool > s8", "conv > f32"]);
        let concat = around(|net, x| net.concat(&[x, x], 1).unwrap(), sides);
        assert_eq!(concat, ["conv > s8", "concat > s8", "conv > f32"]);
        assert_eq!(around(|net, x| pad(net, x, 0.0), sides), ["conv > s8", "conv > f32"]);
        assert_eq!(around(views, sides), ["conv > s8", "conv > f32"]);
    }
}

#[test]
fn what_does_not_commute_with_rounding_stays_in_floats() {
    let average = around(|net, x| net.pool(Pooling::Average, x, window(3, 2), false).unwrap(), [false, true]);
    assert_eq!(average, ["conv > f32", "pool > s8", "conv > f32"]);
    let odd_fill = around(|net, x| pad(net, x, 0.01), [true, false]);
    assert_eq!(odd_fill, ["conv > s8", "resample > f32", "conv > f32"]);
}

#[test]
fn each_branch_of_a_concat_writes_integers() {
    let mut net = Net::new(2);
    let x = net.integer_input(&[1, 2, 4, 4]);
    let branches = [1, 3].map(|kernel| net.layer(x, 2, kernel, 1));
    let joined = net.concat(&branches, 1).unwrap();
    let y = net.quantize(joined, S8, Quant::new(0.05, -7)).unwrap();
    assert_eq!(net.fuse(&[y]).steps(), ["conv > s8", "conv > s8", "concat > s8"]);
}

#[test]
fn nan_still_wins_a_max_pool() {
    let mut net = Net::new(3);
    let x = net.given(Tensor::new(&[1, 1, 1, 2], &[-1_f32, 4.0]).unwrap());
    let roots = net.apply(Unary::Sqrt, x);
    let y = net.pool(Pooling::Max, roots, Window::new([1, 2]), false).unwrap();
    let y = net.stored(y);
    let fused = net.fuse(&[y]);
    assert_eq!((fused.reads(1), fused.values(0)), (vec![F32], vec![f64::from(STEP.zero_point)]));
}

#[test]
fn a_negative_scale_reverses_a_max_pool() {
    let (mut net, reversed) = (Net::new(4), Quant::new(-0.5, 0));
    let x = net.given(Tensor::new(&[1, 1, 1, 2], &[-3_i8, 4]).unwrap());
    let x = net.dequantize(x, reversed).unwrap();
    let y = net.pool(Pooling::Max, x, Window::new([1, 2]), false).unwrap();
    let y = net.quantize(y, S8, reversed).unwrap();
    assert_eq!(net.fuse(&[y]).values(0), [-3.0]);
}

#[test]
fn pointwise_work_rises_above_reshapes_and_transposes() {
    let mut net = Net::new(5);
    let x = net.integer_input(&[6, 4]);
    net.name("dense");
    let y = net.dense(x, 5);
    let y = net.name("split").reshape(y, &[2, 3, 5]).unwrap();
    let y = net.name("swap").transpose(y, &[1, 2, 0]).unwrap();
    let bias = net.random(F32, &[5, 1], -1.0, 1.0);
    let y = net.add(y, bias);
    let y = net.apply(Unary::Gelu, y);
    let stored = net.stored(y);
    assert_eq!(net.fuse(&[stored]).steps(), ["linear + gelu > s8"]);

    let residual = net.float_input(&[3, 5, 2]);
    net.name("add");
    let sum = net.add(y, residual);
    let fused = net.fuse(&[sum]);
    assert_eq!(fused.steps(), ["linear + gelu > f32", "add > f32"]);
    assert_eq!(fused.declined(), [r#""add": not fused into "dense": the transpose "swap" lies between"#]);
}
