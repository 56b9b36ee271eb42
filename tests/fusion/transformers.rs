//! What transformers do around their products leaves no step that only moves or rounds values.

use qfuse::DType::{F16, F32, S8, S32};
use qfuse::fuse::Fuser;
use qfuse::graph::{Graph, Value};
use qfuse::op::{Binary, MatMul, Normalization, Op, Reduction, Unary};
use qfuse::plan::{Options, Plan, Runner};
use qfuse::{Device, DeviceKind, Quant, Result, TensorDesc};

use crate::net::Net;

const HEADS: usize = 2;
const SIZE: usize = 4;
const WIDTH: usize = HEADS * SIZE;

/// Verifies the plan, and gives the operations of each of its kernels, copies included.
pub fn kernels(device: DeviceKind, net: &Net, graph: &Graph) -> Result<Vec<String>> {
    let mut runner = Runner::new(Plan::new(&Device::new(device)?, graph, &Options::default())?)?;
    let findings = runner.verify(&net.inputs, &|_, _| {})?;
    assert!(findings.is_empty(), "{findings:#?}");
    let steps = runner.plan().steps().iter();
    Ok(steps
        .map(|step| Vec::from_iter(step.problems().iter().map(|it| it.op().name())).join(" > "))
        .collect())
}

fn checked_kernels(net: &Net, y: Value) -> Result<Vec<String>> {
    net.fuse(&[y]);
    net.fuse_with(Fuser::new().float(F16), &[y]);
    kernels(DeviceKind::Cpu, net, &net.graph(&[y]))
}

fn roll(net: &mut Net, mut x: Value, by: usize) -> Result<Value> {
    for axis in [1, 2] {
        let rest = net.dims(x)[axis] - by;
        let parts = [net.slice(x, axis, by, rest, 1)?, net.slice(x, axis, 0, by, 1)?];
        x = net.concat(&parts, axis)?;
    }
    Ok(x)
}

fn rearranged(net: &mut Net, x: Value, split: &[usize], order: &[usize], merged: &[usize]) -> Result<Value> {
    let x = net.reshape(x, split)?;
    let x = net.transpose(x, order)?;
    net.reshape(x, merged)
}

/// One product for the query, the key and the value, each of which is then quantized in its own way.
fn packed_projections(net: &mut Net, x: Value) -> Result<[Value; 3]> {
    let [batch, length, _] = net.dims(x)[..] else { unreachable!() };
    let (packed, bias) = (net.dense(x, 3 * WIDTH), net.random(F32, &[3 * WIDTH], -0.5, 0.5));
    let packed = net.rounded(packed);
    let packed = net.add(packed, bias);
    let packed = net.reshape(packed, &[batch, length, 3, HEADS, SIZE])?;
    let packed = net.transpose(packed, &[2, 0, 3, 1, 4])?;
    Ok([0, 1, 2].map(|part| {
        let y = net.slice(packed, 0, part, 1, 1).unwrap();
        let y = net.reshape(y, &[batch, HEADS, length, SIZE]).unwrap();
        let y = if part == 1 { net.transpose(y, &[0, 1, 3, 2]).unwrap() } else { y };
        let y = if part < 2 { net.with_number(Binary::Mul, y, 0.7) } else { y };
        net.rounded_to(y, S8, Quant::new(0.02 + 0.003 * part as f32, part as i32 - 4))
    }))
}

/// Attention within the six 2x2 windows of two 4x6 images, and its residual.
fn window_block(is_shifted: bool) -> Result<(Net, Value)> {
    const PARTITION: &[usize] = &[0, 1, 3, 2, 4, 5];
    let mut net = Net::new(1);
    let x = net.float_input(&[2, 4, 6, WIDTH]);
    let y = net.norm(Normalization::Layer, x, 1e-5)?;
    let gains = net.random(F32, &[WIDTH], 0.5, 1.5);
    let y = net.mul(y, gains);
    let y = if is_shifted { roll(&mut net, y, 1)? } else { y };
    let y = rearranged(&mut net, y, &[2, 2, 2, 3, 2, WIDTH], PARTITION, &[12, 4, WIDTH])?;
    let y = net.rounded(y);
    let [query, key, value] = packed_projections(&mut net, y)?;
    let (y, bias) = (net.matmul(query, key, None)?, net.random(F32, &[1, HEADS, 4, 4], -1.0, 1.0));
    let mut y = net.add(y, bias);
    if is_shifted {
        let (split, mask) =
            (net.reshape(y, &[2, 6, HEADS, 4, 4])?, net.random(F32, &[6, 1, 4, 4], -9.0, 0.0));
        let masked = net.add(split, mask);
        y = net.reshape(masked, &[12, HEADS, 4, 4])?;
    }
    let y = net.softmax(y, 3)?;
    let y = net.rounded_to(y, S8, Quant::new(0.0039, -128));
    let y = net.matmul(y, value, None)?;
    let y = rearranged(&mut net, y, &[12, HEADS, 4, SIZE], &[0, 2, 1, 3], &[12, 4, WIDTH])?;
    let y = net.rounded(y);
    let y = net.dense(y, WIDTH);
    let y = rearranged(&mut net, y, &[2, 2, 3, 2, 2, WIDTH], PARTITION, &[2, 4, 6, WIDTH])?;
    let y = if is_shifted { roll(&mut net, y, 3)? } else { y };
    let y = net.add(x, y);
    let y = net.norm(Normalization::Layer, y, 1e-5)?;
    Ok((net, y))
}

#[test]
fn an_attention_that_masks_and_normalizes_between_two_reshapes_is_one_step() -> Result<()> {
    let mut net = Net::new(2);
    let [query, key, value] = [[6, 5, SIZE], [6, SIZE, 7], [6, 7, SIZE]].map(|dims| net.float_input(&dims));
    let (key, bias) = (net.with_number(Binary::Div, key, 3.0), net.float_input(&[6, 5, 7]));
    let y = net.matmul(query, key, None)?;
    let y = net.add(y, bias);
    let (y, mask) = (net.reshape(y, &[2, 3, 5, 7])?, net.float_input(&[2, 1, 5, 7]));
    let y = net.add(y, mask);
    let y = net.softmax(y, 3)?;
    let y = net.reshape(y, &[6, 5, 7])?;
    let y = net.matmul(y, value, None)?;
    assert_eq!(checked_kernels(&net, y)?, ["attention"]);
    Ok(())
}

#[test]
fn windows_take_one_copy_on_each_side_of_their_attention() -> Result<()> {
    for is_shifted in [false, true] {
        let (net, y) = window_block(is_shifted)?;
        assert_eq!(
            checked_kernels(&net, y)?,
            ["norm", "gather", "linear", "attention", "linear", "gather", "norm"]
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_norm_rolls_and_partitions_its_rows_on_cuda() -> Result<()> {
    for is_shifted in [false, true] {
        let (net, y) = window_block(is_shifted)?;
        let expected = ["norm > gather", "linear", "attention", "linear", "gather", "norm"];
        assert_eq!(kernels(DeviceKind::Cuda, &net, &net.graph(&[y]))?, expected);
    }
    // The rows are odd, held in registers, and too long for that. The addend differs from row to row.
    for width in [7, 96, 9000] {
        let mut net = Net::new(2);
        let x = net.float_input(&[3, 6, 10, width]);
        let (y, addend) = (net.norm(Normalization::Rms, x, 1e-5)?, net.float_input(&[3, 6, 10, 1]));
        let y = net.add(y, addend);
        let y = roll(&mut net, y, 2)?;
        let y = net.norm(Normalization::Layer, y, 1e-5)?;
        assert_eq!(kernels(DeviceKind::Cuda, &net, &net.graph(&[y]))?, ["norm > gather", "norm"], "{width}");
    }
    Ok(())
}

#[test]
fn grouped_heads_share_keys_and_values_without_a_copy() -> Result<()> {
    let mut net = Net::new(2);
    let query = net.float_input(&[2, 6, 5, SIZE]);
    let [key, value] = [(); 2].map(|()| {
        let shared = net.float_input(&[2, 2, 1, 7, SIZE]);
        let repeated = net.expand(shared, &[2, 2, 3, 7, SIZE]).unwrap();
        net.reshape(repeated, &[2, 6, 7, SIZE]).unwrap()
    });
    let key = net.transpose(key, &[0, 1, 3, 2])?;
    let mut y = net.matmul(query, key, None)?;
    for mask in [net.float_input(&[2, 1, 5, 7]), net.random(F32, &[6, 1, 7], -1.0, 1.0)] {
        y = net.add(y, mask);
    }
    let y = net.softmax(y, 3)?;
    let y = net.matmul(y, value, None)?;
    let y = rearranged(&mut net, y, &[2, 6, 5, SIZE], &[0, 2, 1, 3], &[2, 5, 6 * SIZE])?;
    let y = net.norm(Normalization::Rms, y, 1e-5)?;
    assert_eq!(checked_kernels(&net, y)?, ["attention", "norm"]);
    Ok(())
}

#[test]
fn a_residual_joins_a_product_across_a_reshape() -> Result<()> {
    let mut net = Net::new(3);
    let mut x = net.float_input(&[2, 3, WIDTH]);
    for _ in 0..2 {
        let y = net.norm(Normalization::Layer, x, 1e-5)?;
        let y = net.reshape(y, &[6, WIDTH])?;
        let y = net.rounded(y);
        let y = net.dense(y, WIDTH);
        let y = net.reshape(y, &[2, 3, WIDTH])?;
        x = net.add(x, y);
    }
    let y = net.norm(Normalization::Layer, x, 1e-5)?;
    assert_eq!(checked_kernels(&net, y)?, ["norm", "linear", "norm", "linear", "norm"]);
    Ok(())
}

/// torchao's symmetric quantization of each row, and a linear layer that reads it.
fn layer_with_row_scales(net: &mut Net, x: Value, columns: usize) -> Result<Value> {
    let [batch, length, depth] = net.dims(x)[..] else { unreachable!() };
    let zeros = net.random(F32, &[batch, length, 1], 0.0, 0.0);
    let (low, high) = (net.reduce(Reduction::Min, x, &[2])?, net.reduce(Reduction::Max, x, &[2])?);
    let (low, high) = (net.binary(Binary::Min, low, zeros)?, net.binary(Binary::Max, high, zeros)?);
    let low = net.apply(Unary::Neg, low);
    let scales = net.binary(Binary::Max, low, high)?;
    let scales = net.with_number(Binary::Div, scales, 127.5);
    let (scales, one) = (net.with_number(Binary::Max, scales, f32::EPSILON), net.known(&[], &[1_f32]));
    let reciprocals = net.binary(Binary::Div, one, scales)?;
    let y = net.mul(x, reciprocals);
    let y = net.quantize(y, S8, Quant::new(1.0, 0))?;

    let (y, scales) = (net.reshape(y, &[batch * length, depth])?, net.reshape(scales, &[batch * length, 1])?);
    let weights = net.uniform(S8, &[depth, columns], -128.0, 127.0).into();
    let product = Op::MatMul(MatMul { src: net.operand(y)?, weights, bias: None });
    let y = net.compute(product, Vec::new(), TensorDesc::new(S32, &[batch * length, columns])?.into())?;
    let (y, weight_scales) = (net.cast(y, F32)?, net.random(F32, &[columns], 0.001, 0.002));
    let y = net.mul(y, scales);
    let y = net.mul(y, weight_scales);
    let (y, bias) = (net.reshape(y, &[batch, length, columns])?, net.random(F32, &[columns], -0.5, 0.5));
    Ok(net.add(y, bias))
}

#[test]
fn rows_are_scaled_and_rounded_in_one_kernel() -> Result<()> {
    let mut net = Net::new(4);
    let x = net.float_input(&[2, 11, 24]);
    let y = net.norm(Normalization::Layer, x, 1e-5)?;
    let y = layer_with_row_scales(&mut net, y, 1030)?;
    let y = layer_with_row_scales(&mut net, y, 5)?;
    let y = net.norm(Normalization::Layer, y, 1e-5)?;
    let expected = ["norm > reduce > pointwise", "linear", "reduce > pointwise", "linear", "norm"];
    assert_eq!(checked_kernels(&net, y)?, expected);
    let checked = net.fuse(&[y]);
    assert_eq!(checked.reads(3), [S8, S8, F32]);
    assert!(checked.problem(3).post_ops().is_empty(), "{}", checked.problem(3));
    Ok(())
}

/// The widths are odd, held in registers, and too long for that.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn rows_are_scaled_and_rounded_in_one_kernel_on_cuda() -> Result<()> {
    for [first, second] in [[24, 1031], [768, 3072], [9000, 16]] {
        let mut net = Net::new(4);
        let x = net.float_input(&[2, 37, first]);
        let y = net.norm(Normalization::Layer, x, 1e-5)?;
        let y = layer_with_row_scales(&mut net, y, second)?;
        let y = layer_with_row_scales(&mut net, y, 16)?;
        let y = net.norm(Normalization::Layer, y, 1e-5)?;
        let expected = ["norm > reduce > pointwise", "linear", "reduce > pointwise", "linear", "norm"];
        assert_eq!(kernels(DeviceKind::Cuda, &net, &net.graph(&[y]))?, expected);
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU with `wgmma`"]
fn a_product_stores_a_float_residual_and_its_rounded_copy_on_cuda() -> Result<()> {
    let mut net = Net::new(5);
    let x = net.float_input(&[3, 50, 64]);
    let x = net.rounded(x);
    let y = net.dense(x, 80);
    let residual = net.apply(Unary::Relu, y);
    let y = net.rounded(residual);
    let y = net.dense(y, 80);
    let y = net.add(y, residual);
    assert_eq!(
        kernels(DeviceKind::Cuda, &net, &net.graph(&[y]))?,
        ["pointwise", "linear > pointwise", "linear"]
    );
    Ok(())
}

#[test]
fn a_rotary_embedding_is_one_kernel() -> Result<()> {
    let mut net = Net::new(4);
    let x = net.float_input(&[2, 3, 5, 8]);
    let [sines, cosines] = [(); 2].map(|()| net.random(F32, &[5, 8], -1.0, 1.0));
    let [first, second] = [net.slice(x, 3, 0, 4, 1)?, net.slice(x, 3, 4, 4, 1)?];
    let negated = net.unary(Unary::Neg, second)?;
    let rotated = net.concat(&[negated, first], 3)?;
    let terms = [net.binary(Binary::Mul, x, cosines)?, net.binary(Binary::Mul, rotated, sines)?];
    let y = net.binary(Binary::Add, terms[0], terms[1])?;
    assert_eq!(checked_kernels(&net, y)?, ["concat"]);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn merged_float_projections_feed_a_rotary_embedding_of_neighbours_on_cuda() -> Result<()> {
    let mut net = Net::new(4);
    let x = net.float_input(&[2, 37, 40]);
    let [x, other] = [(); 2].map(|()| {
        let weights = net.random(F32, &[40, 24], -1.0, 1.0);
        net.matmul(x, weights, None).unwrap()
    });
    let pairs = net.reshape(x, &[2, 37, 12, 2])?;
    let [even, odd] = [net.slice(pairs, 3, 0, 1, 1)?, net.slice(pairs, 3, 1, 1, 1)?];
    let negated = net.unary(Unary::Neg, odd)?;
    let turned = net.concat(&[negated, even], 3)?;
    let turned = net.reshape(turned, &[2, 37, 24])?;
    let [y, z] = [net.mul(turned, x), net.softmax(other, 2)?];
    assert_eq!(kernels(DeviceKind::Cuda, &net, &net.graph(&[y, z]))?, ["linear", "resample", "softmax"]);
    Ok(())
}

/// Two layers of attention that add one bias, whose fastest axis is the heads.
fn biased_layers(net: &mut Net, by_position: Value) -> Result<Value> {
    let length = net.dims(by_position)[0];
    let bias = net.transpose(by_position, &[2, 0, 1])?;
    let bias = net.reshape(bias, &[1, HEADS, length, length])?;
    let mut x = net.float_input(&[2, HEADS, length, SIZE]);
    for _ in 0..2 {
        let keys = net.transpose(x, &[0, 1, 3, 2])?;
        let scores = net.matmul(x, keys, None)?;
        let scores = net.add(scores, bias);
        let probabilities = net.softmax(scores, 3)?;
        x = net.matmul(probabilities, x, None)?;
    }
    Ok(x)
}

#[test]
fn layers_share_one_copy_of_a_constant_bias_that_lies_along_the_keys() -> Result<()> {
    let mut net = Net::new(5);
    let by_position = net.random(F32, &[5, 5, HEADS], -1.0, 1.0);
    let y = biased_layers(&mut net, by_position)?;
    let checked = net.fuse(&[y]);
    let [first, second] = [0, 1].map(|step| checked.problem(step).op().operands()[3].as_constant().unwrap());
    assert_eq!(first.desc().strides().last(), Some(&1));
    assert_eq!(first.bytes().as_ptr(), second.bytes().as_ptr());
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_bias_that_comes_with_the_run_is_transposed_once_on_cuda() -> Result<()> {
    let mut net = Net::new(5);
    let by_position = net.float_input(&[96, 96, HEADS]);
    let y = biased_layers(&mut net, by_position)?;
    assert_eq!(kernels(DeviceKind::Cuda, &net, &net.graph(&[y]))?, ["pointwise", "attention", "attention"]);
    Ok(())
}
