//! Reductions.

use super::arithmetic::convert;
use super::shape::without_axes;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::onnx::node::{self, Node};
use crate::op::{Binary, Reduction, Unary};
use crate::tensor::{DType, Tensor, TensorDesc};

pub(super) fn plain(node: &mut Node, kind: Reduction, x: Value) -> Result<Value> {
    let (keeps_axes, empty_is_none) = (node.int("keepdims")? != Some(0), node.flag("noop_with_empty_axes")?);
    let listed = node.list("axes", 1)?.filter(|axes| !axes.is_empty());
    if listed.is_none() && empty_is_none {
        return Ok(x);
    }
    let axes = node::axes(listed.as_deref(), node.rank(x))?;
    let reduced = over(node, kind, x, &axes)?;
    if keeps_axes { Ok(reduced) } else { without_axes(node, reduced, &axes) }
}

/// The squares and their sum are `f32` whatever the input's type, since `f16` overflows at the square of 256.
pub(super) fn l2(node: &mut Node) -> Result<Value> {
    let x = node.floats(0)?;
    let wide = convert(node, x, DType::F32)?;
    let sum = sum_of_squares(node, wide)?;
    let root = node.graph.unary(Unary::Sqrt, sum)?;
    convert(node, root, node.dtype(x))
}

/// The squares are not folded here even if `x` is a constant, so that the fuser can still widen 16-bit ones.
pub(super) fn sum_of_squares(node: &mut Node, x: Value) -> Result<Value> {
    let squares = node.graph.binary(Binary::Mul, x, x)?;
    plain(node, Reduction::Sum, squares)
}

/// A global pooling: over every axis after the channels.
pub(super) fn over_image(node: &mut Node, kind: Reduction, x: Value) -> Result<Value> {
    over(node, kind, x, &image_axes(node, x)?)
}

pub(super) fn image_axes(node: &Node, x: Value) -> Result<Vec<usize>> {
    ensure!(node.rank(x) >= 2, "the shape {:?} has no channels", node.dims(x));
    Ok((2..node.rank(x)).collect())
}

/// The axes stay, with length 1.
pub(super) fn over(node: &mut Node, kind: Reduction, x: Value, axes: &[usize]) -> Result<Value> {
    let reduced = node.graph.reduce(kind, x, axes)?;
    // The least of no integers is the type's largest value, and the reverse. A kernel starts from 64-bit extremes.
    if let (Some(range), Reduction::Min | Reduction::Max) = (node.dtype(x).range(), kind)
        && node.desc(x).is_empty()
    {
        let extreme = if kind == Reduction::Min { *range.end() } else { *range.start() };
        let extreme = Tensor::from_values(TensorDesc::new(node.dtype(x), &[])?, [extreme as f64])?;
        let extreme = node.graph.constant(extreme)?;
        return node.graph.expand(extreme, &node.dims(reduced));
    }
    node.fold(reduced)
}
