//! Normalizations and softmax.

use super::arithmetic::{chain, combine, convert};
use super::reduce::{image_axes, lp_norm, over};
use super::shape::{as_matrix, with_axes};
use crate::error::{Result, error, supported};
use crate::graph::Value;
use crate::onnx::node::{self, Node};
use crate::op::{Binary, Normalization, Op, PostOp, Reduction, Term, Unary, step};
use crate::tensor::DType;

const DEFAULT_EPSILON: f32 = 1e-5;

pub(super) fn batch(node: &mut Node) -> Result<Value> {
    node.ignore(&["momentum"]);
    // Before opset 14, a model asks for training mode by naming the outputs of the running statistics.
    let has_statistics_outputs = node.outputs().iter().skip(1).any(|name| !name.is_empty());
    supported!(!node.flag("training_mode")? && !has_statistics_outputs, "training mode is not supported");
    supported!(node.int("spatial")? != Some(0), "statistics for each pixel are not supported");
    let [scale, bias, mean, variance] = [1, 2, 3, 4].map(|position| node.required_known(position));
    let epsilon = node.float("epsilon", DEFAULT_EPSILON)?;
    // A vector is a batch of items with one channel each.
    let x = node.floats(0)?;
    let batch = if node.rank(x) == 1 { with_axes(node, x, &[1])? } else { x };
    let result = node.graph.batch_norm(batch, [&scale?, &bias?, &mean?, &variance?], epsilon)?;
    node.graph.reshape(result, &node.dims(x))
}

pub(super) fn instance(node: &mut Node) -> Result<Value> {
    let x = node.floats(0)?;
    let axes = image_axes(node, x)?;
    let per_channel = [vec![node.dims(x)[1]], vec![1; axes.len()]].concat();
    let scale = node.graph.reshape(node.operand(1)?, &per_channel)?;
    let bias = node.graph.reshape(node.operand(2)?, &per_channel)?;
    node.check_same_type([x, scale, bias])?;
    norm(node, Normalization::Layer, x, 2, scale, Some(bias))
}

/// Before opset 21 the scale and the bias have a value for each group, and from then on for each channel.
pub(super) fn group(node: &mut Node) -> Result<Value> {
    node.ignore(&["stash_type"]);
    let (x, groups) = (node.floats(0)?, node.required_int("num_groups")?);
    let dims = node.dims(x);
    let pixels = image_axes(node, x)?.into_iter().map(|axis| dims[axis]).product();
    let count = usize::try_from(groups).ok().filter(|&count| count > 0 && dims[1].is_multiple_of(count));
    let count = count.ok_or_else(|| error!(Invalid, "{} channels do not make {groups} groups", dims[1]))?;
    let grouped = node.graph.reshape(x, &[dims[0], count, dims[1] / count, pixels])?;
    let parameter_dims = [count, if node.context.opset < 21 { 1 } else { dims[1] / count }, 1];
    let scale = node.graph.reshape(node.operand(1)?, &parameter_dims)?;
    let bias = node.graph.reshape(node.operand(2)?, &parameter_dims)?;
    node.check_same_type([x, scale, bias])?;
    let result = norm(node, Normalization::Layer, grouped, 2, scale, Some(bias))?;
    node.graph.reshape(result, &dims)
}

pub(super) fn lp(node: &mut Node) -> Result<Value> {
    let x = node.floats(0)?;
    let norms = lp_norm(node, x, &[node.axis(x, -1)?], node.int("p")?.unwrap_or(2))?;
    node.graph.binary(Binary::Div, x, norms)
}

pub(super) fn mean_variance(node: &mut Node) -> Result<Value> {
    let x = node.floats(0)?;
    let axes = node::axes(Some(node.ints("axes")?.unwrap_or(&[0, 2, 3])), node.rank(x))?;
    let [_, centred, variance] = moments(node, x, &axes)?;
    let deviation = chain(node, variance, [Unary::Sqrt.into(), step(Binary::Add, 1e-9)])?;
    let result = combine(node, Binary::Div, centred, deviation)?;
    convert(node, result, node.dtype(x))
}

pub(super) fn layer(node: &mut Node) -> Result<Vec<Value>> {
    let (x, axes) = normalized_axes(node)?;
    let (scale, bias) = (node.operand(1)?, node.optional(2));
    node.check_same_type([x, scale].into_iter().chain(bias))?;
    let result = norm(node, Normalization::Layer, x, axes[0], scale, bias)?;
    let [mean, inverse] = statistics(node, x, &axes)?;
    Ok(vec![result, mean, inverse])
}

pub(super) fn rms(node: &mut Node) -> Result<Value> {
    let (x, axes) = normalized_axes(node)?;
    norm(node, Normalization::Rms, x, axes[0], node.floats(1)?, None)
}

fn normalized_axes(node: &Node) -> Result<(Value, Vec<usize>)> {
    supported!(node.int("stash_type")?.unwrap_or(1) == 1, "a stash_type other than float is not supported");
    let x = node.floats(0)?;
    Ok((x, (node.axis(x, -1)?..node.rank(x)).collect()))
}

/// Normalizes over the axes from `first` on, in `f32`. The result has the type of `scale`.
fn norm(
    node: &mut Node,
    kind: Normalization,
    x: Value,
    first: usize,
    scale: Value,
    bias: Option<Value>,
) -> Result<Value> {
    scaled_norm(node, kind, x, first, (scale, bias), node.float("epsilon", DEFAULT_EPSILON)?)
}

/// As [`norm`], with the given epsilon.
pub(super) fn scaled_norm(
    node: &mut Node,
    kind: Normalization,
    x: Value,
    first: usize,
    (scale, bias): (Value, Option<Value>),
    epsilon: f32,
) -> Result<Value> {
    let dims = node.dims(x);
    let rows = node.graph.reshape(x, &[&dims[..first], &[dims[first..].iter().product()]].concat())?;
    let (src, dst) = (node.graph.operand(rows)?, node.desc(rows).with_dtype(DType::F32));
    let normalized = node.graph.compute(Op::Norm { src, kind, epsilon }, Vec::new(), dst.into())?;
    let normalized = node.graph.reshape(normalized, &dims)?;
    let mut steps = vec![step(Binary::Mul, node.graph.operand(scale)?)];
    if let Some(bias) = bias {
        steps.push(step(Binary::Add, node.graph.operand(bias)?));
    }
    let result = chain(node, normalized, steps)?;
    convert(node, result, node.dtype(scale))
}

/// The mean, `x` less the mean, and the variance, as `f32`.
fn moments(node: &mut Node, x: Value, axes: &[usize]) -> Result<[Value; 3]> {
    let wide = convert(node, x, DType::F32)?;
    let mean = over(node, Reduction::Mean, wide, axes)?;
    let centred = combine(node, Binary::Sub, wide, mean)?;
    let squares = combine(node, Binary::Mul, centred, centred)?;
    Ok([mean, centred, over(node, Reduction::Mean, squares, axes)?])
}

/// The optional outputs `Mean` and `InvStdDev`, as `f32`. Their nodes are dropped unless the model reads them.
fn statistics(node: &mut Node, x: Value, axes: &[usize]) -> Result<[Value; 2]> {
    let [mean, _, variance] = moments(node, x, axes)?;
    let epsilon = step(Binary::Add, node.float("epsilon", DEFAULT_EPSILON)?);
    let invert = PostOp::Binary(Binary::Div, [1.0.into(), Term::Previous]);
    Ok([mean, chain(node, variance, [epsilon, Unary::Sqrt.into(), invert])?])
}

pub(super) fn softmax(node: &mut Node, x: Value, opset: i64, default_axis: Option<i64>) -> Result<Value> {
    along_axis(node, x, opset, default_axis, |node, x, axis| node.graph.softmax(x, axis))
}

/// Applies `function` to operand 0 along the axis that a `Softmax` with the node's attributes would take.
pub(super) fn like_softmax(
    node: &mut Node,
    function: fn(&mut Node, Value, usize) -> Result<Value>,
) -> Result<Value> {
    along_axis(node, node.floats(0)?, node.context.opset, None, function)
}

/// Computes `x - max - log(sum(exp(x - max)))`. The logarithm of a softmax would be infinite where that underflows.
pub(super) fn log_softmax_along(node: &mut Node, x: Value, axis: usize) -> Result<Value> {
    let wide = convert(node, x, DType::F32)?;
    let largest = over(node, Reduction::Max, wide, &[axis])?;
    let shifted = combine(node, Binary::Sub, wide, largest)?;
    let powers = node.graph.unary(Unary::Exp, shifted)?;
    let sum = over(node, Reduction::Sum, powers, &[axis])?;
    let log_sum = node.graph.unary(Unary::Log, sum)?;
    let result = combine(node, Binary::Sub, shifted, log_sum)?;
    convert(node, result, node.dtype(x))
}

/// Applies `normalize` along `axis`. Before opset 13, that axis and all later ones are flattened into one.
fn along_axis(
    node: &mut Node,
    x: Value,
    opset: i64,
    default_axis: Option<i64>,
    normalize: impl FnOnce(&mut Node, Value, usize) -> Result<Value>,
) -> Result<Value> {
    let default_axis = default_axis.unwrap_or(if opset < 13 { 1 } else { -1 });
    let (axis, dims) = (node.axis(x, default_axis)?, node.dims(x));
    if opset >= 13 || dims[axis + 1..].iter().all(|&dim| dim == 1) {
        return normalize(node, x, axis);
    }
    let rows = as_matrix(node, x, axis)?;
    let result = normalize(node, rows, 1)?;
    node.graph.reshape(result, &dims)
}
