//! Operators whose result is always known at import.

use std::ops::Range;

use crate::error::{Result, ensure, error, supported};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::onnx::proto::AttributeKind;
use crate::onnx::tensors;
use crate::op::{Binary, Op, step};
use crate::tensor::{DType, Tensor, TensorDesc, broadcast_dims};

pub(super) fn constant(node: &mut Node) -> Result<Value> {
    let tensor = if let Some(tensor) = value_attribute(node)? {
        tensor
    } else if let Some(int) = node.int("value_int")? {
        Tensor::new(&[], &[int])?
    } else if let Some(ints) = node.ints("value_ints")? {
        Tensor::new(&[ints.len()], ints)?
    } else if let Some(attribute) = node.attribute("value_float", AttributeKind::Float)? {
        Tensor::new(&[], &[attribute.float])?
    } else if let Some(attribute) = node.attribute("value_floats", AttributeKind::Floats)? {
        Tensor::new(&[attribute.floats.len()], &attribute.floats)?
    } else {
        return Err(error!(Unsupported, "a constant that is text, sparse or absent is not supported"));
    };
    node.graph.constant(tensor)
}

fn value_attribute(node: &Node) -> Result<Option<Tensor>> {
    let stored = node.attribute("value", AttributeKind::Tensor)?.and_then(|value| value.tensor.as_deref());
    stored.map(|stored| node.context.decode(stored)).transpose()
}

pub(super) fn of_shape(node: &mut Node) -> Result<Value> {
    let element = value_attribute(node)?.map_or_else(|| Tensor::new(&[], &[0.0_f32]), Ok)?;
    let element = node.graph.constant(element)?;
    let element = node.graph.reshape(element, &[])?;
    node.graph.expand(element, &tensors::lengths(&node.required_list("shape", 0)?)?)
}

pub(super) fn shape(node: &mut Node) -> Result<Value> {
    let dims: Vec<i64> = node.dims(node.operand(0)?).into_iter().map(|dim| dim as i64).collect();
    let rank = dims.len() as i64;
    let clamp = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let (start, end) = (node.int("start")?.unwrap_or(0), node.int("end")?.unwrap_or(rank));
    let part = dims.get(clamp(start)..clamp(end)).unwrap_or_default();
    node.graph.constant(Tensor::new(&[part.len()], part)?)
}

pub(super) fn size(node: &mut Node) -> Result<Value> {
    node.graph.constant(Tensor::new(&[], &[node.desc(node.operand(0)?).len() as i64])?)
}

pub(super) fn range(node: &mut Node) -> Result<Value> {
    node.ignore(&["stash_type"]);
    node.check_same_type(node.all_operands()?)?;
    let operands = [node.required_known(0)?, node.required_known(1)?, node.required_known(2)?];
    ensure!(operands.iter().all(|each| each.desc().len() == 1), "its inputs must each be one value");
    let dtype = operands[0].dtype();
    let [start, limit, delta] = operands.each_ref().map(|each| each.values().sum::<f64>());
    ensure!(delta != 0.0, "its step is 0");
    let is_exact = dtype.is_float() || [start, limit, delta].iter().all(|x| x.abs() <= 2_f64.powi(51));
    supported!(is_exact, "a range of integers beyond 2^51 is not supported");
    let count = ((limit - start) / delta).ceil() as usize;
    node.context.budget.spend(count)?;
    let values = (0..count).map(|at| start + at as f64 * delta);
    node.graph.constant(Tensor::from_values(TensorDesc::new(dtype, &[count])?, values)?)
}

/// An `s64` constant that counts through `range` along an axis that `later_axes` of length 1 follow.
pub(super) fn positions(node: &mut Node, range: Range<usize>, later_axes: usize) -> Result<Value> {
    node.context.budget.spend(range.len())?;
    let desc = TensorDesc::new(DType::S64, &[vec![range.len()], vec![1; later_axes]].concat())?;
    node.shape_constant(Tensor::from_values(desc, range.map(|at| at as f64))?)
}

/// `function(x, position)` as `dtype`, for each position in an axis of `length` that `later_axes` follow.
///
/// `x` is the source whichever of the two is larger, so that the node is the same for every shape.
pub(super) fn with_positions(
    node: &mut Node,
    function: Binary,
    x: Value,
    [length, later_axes]: [usize; 2],
    dtype: DType,
) -> Result<Value> {
    let own = positions(node, 0..length, later_axes)?;
    let dst = TensorDesc::new(dtype, &broadcast_dims(&node.dims(x), &node.dims(own))?)?;
    let (src, own) = (node.graph.operand(x)?, node.graph.operand(own)?);
    node.graph.compute(Op::Pointwise { src }, vec![step(function, own)], dst.into())
}

/// A constant without axes.
pub(super) fn number(node: &mut Node, dtype: DType, value: f64) -> Result<Value> {
    node.graph.constant(Tensor::from_values(TensorDesc::new(dtype, &[])?, [value])?)
}
