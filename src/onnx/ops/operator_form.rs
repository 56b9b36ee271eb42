//! The operator form of quantized models (QOperator). Each node is imported in the QDQ form, as dequantizes, a
//! float operator and a quantize, so that one set of rules fuses both.

use super::arithmetic::{self, combine, convert};
use super::quantize::Parameters;
use super::shape::without_axes;
use super::{index, normalize, product, reduce, window};
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::onnx::node::{self, Node};
use crate::op::{Binary, Reduction};
use crate::tensor::{DType, Tensor, broadcast_dims};

/// Dequantizes the operand at `position`. The next two operands are its scale and its zero point.
fn dequantized(node: &mut Node, position: usize, axis: i64) -> Result<Value> {
    Parameters::at(node, position + 1, axis)?.dequantize(node, node.operand(position)?)
}

/// Quantizes with the scale at `position` and the zero point after it. Without a zero point, the result has the type
/// of operand `like`.
fn quantized(node: &mut Node, result: Value, position: usize, like: usize) -> Result<Value> {
    Parameters::at(node, position, 1)?.quantize(node, result, node.dtype(node.operand(like)?))
}

/// Dequantizes a product's optional `s32` bias, whose scale is the input's scale times the weights'.
fn bias(node: &mut Node, position: usize) -> Result<Option<Value>> {
    let Some(bias) = node.optional(position) else { return Ok(None) };
    ensure!(node.dtype(bias) == DType::S32, "the bias is {}, not s32", node.dtype(bias));
    let [left, right] = [1, 4].map(|position| convert(node, node.floats(position)?, DType::F32));
    let scale = combine(node, Binary::Mul, left?, right?)?;
    let bias = node.graph.expand(bias, &broadcast_dims(&node.dims(bias), &node.dims(scale))?)?;
    Parameters { scale, zero_point: None, axis: -1 }.dequantize(node, bias).map(Some)
}

/// Applies an operator for `[N, C, ..]` to `x`, whose channels come last if the node says so.
fn channels_first(
    node: &mut Node,
    x: Value,
    apply: impl FnOnce(&mut Node, Value) -> Result<Value>,
) -> Result<Value> {
    if node.flag("channels_last")? { transposed(node, x, apply) } else { apply(node, x) }
}

/// Applies an operator for `[N, C, ..]` to `[N, .., C]`.
fn transposed(
    node: &mut Node,
    x: Value,
    apply: impl FnOnce(&mut Node, Value) -> Result<Value>,
) -> Result<Value> {
    let rank = node.rank(x);
    if rank < 3 {
        return apply(node, x);
    }
    let x = node.graph.transpose(x, &[0, rank - 1].into_iter().chain(1..rank - 1).collect::<Vec<_>>())?;
    let result = apply(node, x)?;
    node.graph.transpose(result, &[0].into_iter().chain(2..rank).chain([1]).collect::<Vec<_>>())
}

pub(super) fn conv(node: &mut Node) -> Result<Value> {
    let (x, weights, bias) = (dequantized(node, 0, 1)?, dequantized(node, 3, 0)?, bias(node, 8)?);
    let result = channels_first(node, x, |node, x| product::convolve(node, x, weights, bias))?;
    quantized(node, result, 6, 0)
}

pub(super) fn matmul(node: &mut Node) -> Result<Value> {
    let (a, b) = (dequantized(node, 0, -2)?, dequantized(node, 3, -1)?);
    let result = product::matmul(node, a, b)?;
    quantized(node, result, 6, 0)
}

/// Unlike `Gemm`'s, its `alpha` scales the bias too. Without an output zero point it gives floats, which ONNX
/// Runtime still divides by the output scale if there is one.
pub(super) fn gemm(node: &mut Node) -> Result<Value> {
    let (rows, columns) = (node.flag("transA")?.into(), (!node.flag("transB")?).into());
    let (factors, bias) = ([dequantized(node, 0, rows)?, dequantized(node, 3, columns)?], bias(node, 6)?);
    let result = product::general_product(node, factors, bias, [node.float("alpha", 1.0)?; 2])?;
    match (node.optional(7), node.optional(8)) {
        (None, None) => Ok(result),
        (Some(scale), None) => combine(node, Binary::Div, result, scale),
        (scale, zero_point) => {
            let scale = scale.map_or_else(|| node.graph.constant(Tensor::new(&[], &[1.0_f32])?), Ok)?;
            Parameters { scale, zero_point, axis: 1 }.quantize(node, result, DType::U8)
        }
    }
}

pub(super) fn unary(node: &mut Node, apply: impl FnOnce(&mut Node, Value) -> Result<Value>) -> Result<Value> {
    let x = dequantized(node, 0, 1)?;
    let result = apply(node, x)?;
    quantized(node, result, 3, 0)
}

pub(super) fn binary(node: &mut Node, function: Binary) -> Result<Value> {
    let (a, b) = (dequantized(node, 0, 1)?, dequantized(node, 3, 1)?);
    let result = combine(node, function, a, b)?;
    quantized(node, result, 6, 0)
}

pub(super) fn average_pool(node: &mut Node) -> Result<Value> {
    unary(node, |node, x| channels_first(node, x, |node, x| window::average_pool(node, x, true)))
}

pub(super) fn nhwc_max_pool(node: &mut Node) -> Result<Value> {
    transposed(node, node.operand(0)?, window::max_pool)
}

pub(super) fn reduce_mean(node: &mut Node) -> Result<Value> {
    unary(node, |node, x| {
        let axes = node::axes(node.ints("axes")?.filter(|axes| !axes.is_empty()), node.rank(x))?;
        let mean = reduce::over(node, Reduction::Mean, x, &axes)?;
        if node.int("keepdims")? == Some(0) { without_axes(node, mean, &axes) } else { Ok(mean) }
    })
}

pub(super) fn global_average_pool(node: &mut Node) -> Result<Value> {
    unary(node, |node, x| channels_first(node, x, |node, x| reduce::over_image(node, Reduction::Mean, x)))
}

/// Its `opset` attribute says what the axis means, but the default axis is always the last.
pub(super) fn softmax(node: &mut Node) -> Result<Value> {
    unary(node, |node, x| normalize::softmax(node, x, node.required_int("opset")?, Some(-1)))
}

pub(super) fn concat(node: &mut Node) -> Result<Value> {
    let positions = (2..node.operand_count().max(3)).step_by(3);
    let parts = positions.map(|position| dequantized(node, position, 1)).collect::<Result<Vec<_>>>()?;
    let result = index::concat(node, &parts)?;
    quantized(node, result, 0, 2)
}

pub(super) fn select(node: &mut Node) -> Result<Value> {
    let (if_true, if_false) = (dequantized(node, 1, 1)?, dequantized(node, 4, 1)?);
    let result = arithmetic::select(node, if_true, if_false)?;
    quantized(node, result, 7, 1)
}
