//! A dynamic quantization as one step with the kernel that computes its tensor.

use qfuse::graph::Value;
use qfuse::op::Unary;
use qfuse::{DType, DeviceKind, Result, Tensor};

use crate::net::Net;
use crate::transformers::kernels;

const QUANTIZATION: &str = "dynamic_quant > dynamic_quant > pointwise";

/// A dynamic quantization of `x`, and its dequantization.
pub fn dynamically_rounded(net: &mut Net, x: Value) -> Result<Value> {
    let [stored, scale, zero_point] = net.quantize_dynamically(x)?;
    let (scale, zero_point) = (net.reshape(scale, &[])?, net.reshape(zero_point, &[])?);
    let rank = net.dims(x).len();
    let quantization = net.quantization(rank, 0, scale, Some(zero_point))?;
    net.dequantize(stored, quantization)
}

#[test]
fn the_rounding_rises_above_views_with_its_range() -> Result<()> {
    let mut net = Net::new(1);
    let x = net.float_input(&[2, 3, 5, 4]);
    let x = net.transpose(x, &[0, 2, 1, 3])?;
    let x = net.reshape(x, &[10, 12])?;
    let y = dynamically_rounded(&mut net, x)?;
    let fused = net.fuse(&[y]);
    assert_eq!(fused.problem(2).dst().dtype(), DType::U8);
    assert_eq!(fused.problem(2).dst().dims(), [2, 3, 5, 4]);
    Ok(())
}

#[test]
fn the_rounding_keeps_a_long_run_of_views() -> Result<()> {
    let mut net = Net::new(1);
    let mut x = net.float_input(&[4, 6]);
    for dims in [[3, 8], [2, 12], [6, 4], [12, 2], [8, 3]] {
        let transposed = net.transpose(x, &[1, 0])?;
        x = net.reshape(transposed, &dims)?;
    }
    let y = dynamically_rounded(&mut net, x)?;
    assert_eq!(net.fuse(&[y]).problem(2).dst().dims(), [8, 3]);
    Ok(())
}

/// The lengths are around a vector's, and beyond one pass of the grid. The scales are those of zeros, of values too small
/// and too large for a reciprocal, and of halves, which are ties.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_scale_and_the_rounding_are_one_step_on_cuda() -> Result<()> {
    let halves = |at: usize| (at * 37 % 511) as f32 / 2.0;
    let waves = |size: f32| move |at: usize| (at as f32).sin() * size;
    let contents: [&dyn Fn(usize) -> f32; 5] = [&|_| 0.0, &waves(1e-30), &waves(1e30), &waves(3.0), &halves];
    let cases = [3, 4, 1021].into_iter().flat_map(|length| contents.map(|content| (length, content)));
    for (length, content) in cases.chain([(2_500_003, contents[3])]) {
        let mut net = Net::new(2);
        let x = net.given(Tensor::new(&[1, length], &Vec::from_iter((0..length).map(content)))?);
        let y = dynamically_rounded(&mut net, x)?;
        assert_eq!(kernels(DeviceKind::Cuda, &net, &net.graph(&[y]))?[0], QUANTIZATION, "{length}");
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU with `wgmma`"]
fn a_gated_layer_gathers_its_range_on_cuda() -> Result<()> {
    let mut net = Net::new(3);
    let x = net.integer_input(&[2, 75, 64]);
    let [gate, up] = [(); 2].map(|()| net.dense(x, 208));
    let gate = net.apply(Unary::Silu, gate);
    let y = net.mul(gate, up);
    let y = net.reshape(y, &[150, 208])?;
    let y = dynamically_rounded(&mut net, y)?;
    let steps = kernels(DeviceKind::Cuda, &net, &net.graph(&[y]))?;
    assert_eq!(steps[0], format!("linear > linear > {QUANTIZATION}"));
    Ok(())
}
