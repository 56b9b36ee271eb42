//! Convolutions and matrix products.

use super::arithmetic::{chain, combine};
use super::shape::{with_axes, without_axes};
use super::window::{as_image, window, with_rank_of};
use crate::error::{Result, ensure, error};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::op::{Binary, Conv, MatMul, Op, Operand, Window, step};
use crate::tensor::{DType, Tensor, TensorDesc};

pub(super) fn conv(node: &mut Node) -> Result<Value> {
    convolve(node, node.floats(0)?, node.floats(1)?, node.optional(2))
}

pub(super) fn convolve(node: &mut Node, x: Value, weights: Value, bias: Option<Value>) -> Result<Value> {
    node.check_same_type([x, weights].into_iter().chain(bias))?;
    in_two_dimensions(node, x, weights, |node, [x, weights], window, groups| {
        node.graph.conv(x, weights, bias, window, groups)
    })
}

/// Imported directly as an integer product, since `f32` cannot hold every `s32` sum exactly.
pub(super) fn conv_integer(node: &mut Node) -> Result<Value> {
    in_two_dimensions(node, node.operand(0)?, node.operand(1)?, |node, [x, weights], window, groups| {
        let (src, weights) = (
            with_zero_point(node, x, node.optional(2), 1)?,
            with_zero_point(node, weights, node.optional(3), 0)?,
        );
        let conv = Conv { src, weights, bias: None, window, groups };
        sums(node, &conv.result_dims()?, Op::Conv(conv))
    })
}

/// Calls `convolve` with 4-D operands, the window and the group count. A 1-D convolution gets a height of 1.
fn in_two_dimensions(
    node: &mut Node,
    x: Value,
    weights: Value,
    convolve: impl FnOnce(&mut Node, [Value; 2], Window, usize) -> Result<Value>,
) -> Result<Value> {
    let dims = node.dims(weights);
    ensure!(dims.len() == node.rank(x), "the weights {dims:?} do not have the rank of {:?}", node.dims(x));
    let images = [as_image(node, x)?, as_image(node, weights)?];
    let groups = node.int("group")?.unwrap_or(1);
    let groups = usize::try_from(groups).map_err(|_| error!(Invalid, "there are {groups} groups"))?;
    let window = window(node, x, Some(&dims[2..]))?;
    let result = convolve(node, images, window, groups)?;
    with_rank_of(node, result, x)
}

pub(super) fn matmul(node: &mut Node, a: Value, b: Value) -> Result<Value> {
    node.check_same_type([a, b])?;
    on_matrices(node, a, b, |node, a, b| node.graph.matmul(a, b, None))
}

pub(super) fn matmul_integer(node: &mut Node) -> Result<Value> {
    integer_sums(node, [node.operand(0)?, node.operand(1)?], [node.optional(2), node.optional(3)])
}

/// The exact `s32` product of two 8-bit tensors, less their zero points.
pub(super) fn integer_sums(
    node: &mut Node,
    [a, b]: [Value; 2],
    zero_points: [Option<Value>; 2],
) -> Result<Value> {
    on_matrices(node, a, b, |node, a, b| {
        let (rows, columns) = (node.rank(a) - 2, node.rank(b) - 1);
        let matmul = MatMul {
            src: with_zero_point(node, a, zero_points[0], rows)?,
            weights: with_zero_point(node, b, zero_points[1], columns)?,
            bias: None,
        };
        sums(node, &matmul.result_dims()?, Op::MatMul(matmul))
    })
}

/// Applies NumPy's rule for vectors: one on the left is a row, one on the right is a column, and the result drops
/// the added axis.
fn on_matrices(
    node: &mut Node,
    a: Value,
    b: Value,
    multiply: impl FnOnce(&mut Node, Value, Value) -> Result<Value>,
) -> Result<Value> {
    ensure!(node.rank(a) > 0 && node.rank(b) > 0, "a scalar is not a matrix");
    let (is_row, is_column) = (node.rank(a) == 1, node.rank(b) == 1);
    let a = if is_row { with_axes(node, a, &[0])? } else { a };
    let b = if is_column { with_axes(node, b, &[1])? } else { b };
    let product = multiply(node, a, b)?;
    let rank = node.rank(product);
    let added: Vec<_> = is_row.then_some(rank - 2).into_iter().chain(is_column.then_some(rank - 1)).collect();
    without_axes(node, product, &added)
}

/// `x` as an 8-bit operand with a scale of 1. Its zero points may vary along `axis`.
fn with_zero_point(node: &mut Node, x: Value, zero_point: Option<Value>, axis: usize) -> Result<Operand> {
    ensure!(node.dtype(x).is_int8(), "it multiplies 8-bit integers, not {}", node.dtype(x));
    node.check_same_type(zero_point.into_iter().chain([x]))?;
    let one = node.graph.constant(Tensor::new(&[], &[1.0_f32])?)?;
    let quantization = node.graph.quantization(node.rank(x), axis, one, zero_point)?;
    Ok(node.graph.operand(x)?.quantized(quantization))
}

fn sums(node: &mut Node, dims: &[usize], op: Op) -> Result<Value> {
    node.graph.compute(op, Vec::new(), TensorDesc::new(DType::S32, dims)?.into())
}

pub(super) fn gemm(node: &mut Node) -> Result<Value> {
    let factors = [node.float("alpha", 1.0)?, node.float("beta", 1.0)?];
    general_product(node, [node.floats(0)?, node.floats(1)?], node.optional(2), factors)
}

/// `alpha * a * b + beta * c`, with the node's transposes.
pub(super) fn general_product(
    node: &mut Node,
    [a, b]: [Value; 2],
    c: Option<Value>,
    factors: [f32; 2],
) -> Result<Value> {
    node.check_same_type([a, b].into_iter().chain(c))?;
    let (a, b) = (oriented(node, a, "transA")?, oriented(node, b, "transB")?);
    let dims = [node.dims(a)[0], node.dims(b)[1]];
    scaled_and_added(node, dims, c, factors, |node, bias| node.graph.matmul(a, b, bias))
}

/// `alpha * product + beta * c`. `multiply` adds the product, which has the shape `dims`, with an optional bias.
pub(super) fn scaled_and_added(
    node: &mut Node,
    dims: [usize; 2],
    c: Option<Value>,
    [alpha, beta]: [f32; 2],
    multiply: impl FnOnce(&mut Node, Option<Value>) -> Result<Value>,
) -> Result<Value> {
    let c = c.filter(|_| beta != 0.0).map(|c| times(node, c, beta)).transpose()?;
    if let Some(c) = c {
        node.desc(c).broadcast_to(&dims).map_err(|error| error.context("C"))?;
    }
    // `C` can be the product's bias only if `alpha` is 1, since `alpha` would scale a bias too.
    let is_bias =
        |&c: &Value| alpha == 1.0 && [&[dims[1]][..], &[1, dims[1]]].contains(&node.dims(c).as_slice());
    if let Some(c) = c.filter(is_bias) {
        let bias = node.graph.reshape(c, &dims[1..])?;
        return multiply(node, Some(bias));
    }
    let product = multiply(node, None)?;
    let product = times(node, product, alpha)?;
    c.map_or(Ok(product), |c| combine(node, Binary::Add, product, c))
}

pub(super) fn oriented(node: &mut Node, matrix: Value, attribute: &str) -> Result<Value> {
    ensure!(node.rank(matrix) == 2, "the shape {:?} is not a matrix's", node.dims(matrix));
    if node.flag(attribute)? { node.graph.transpose(matrix, &[1, 0]) } else { Ok(matrix) }
}

pub(super) fn times(node: &mut Node, x: Value, factor: f32) -> Result<Value> {
    if factor == 1.0 { Ok(x) } else { chain(node, x, [step(Binary::Mul, factor)]) }
}
