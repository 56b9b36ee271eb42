//! Reductions.

use super::arithmetic::{chain, combine, convert};
use super::index::padded_at_end;
use super::shape::without_axes;
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::onnx::node::{self, Node};
use crate::op::{Binary, Reduction, Term, Unary, step};
use crate::tensor::{DType, Tensor, TensorDesc};

pub(super) fn plain(node: &mut Node, kind: Reduction, x: Value) -> Result<Value> {
    along_listed_axes(node, x, |node, x, axes| over(node, kind, x, axes))
}

/// Calls `reduce`, which must keep the reduced axes, with those that the node names.
pub(super) fn along_listed_axes(
    node: &mut Node,
    x: Value,
    reduce: impl FnOnce(&mut Node, Value, &[usize]) -> Result<Value>,
) -> Result<Value> {
    let (keeps_axes, empty_is_none) = (node.int("keepdims")? != Some(0), node.flag("noop_with_empty_axes")?);
    let listed = node.list("axes", 1)?.filter(|axes| !axes.is_empty()).or(empty_is_none.then(Vec::new));
    let axes = node::axes(listed.as_deref(), node.rank(x))?;
    let reduced = reduce(node, x, &axes)?;
    if keeps_axes { Ok(reduced) } else { without_axes(node, reduced, &axes) }
}

pub(super) fn l1(node: &mut Node, x: Value, axes: &[usize]) -> Result<Value> {
    let magnitudes = chain(node, x, [Unary::Abs.into()])?;
    over(node, Reduction::Sum, magnitudes, axes)
}

/// The `p`-norm, as `f32`.
pub(super) fn lp_norm(node: &mut Node, x: Value, axes: &[usize], p: i64) -> Result<Value> {
    lp_norm_by(node, x, p, |node, powers| over(node, Reduction::Sum, powers, axes))
}

/// As [`lp_norm`], with any way to `sum` the powers.
pub(super) fn lp_norm_by(
    node: &mut Node,
    x: Value,
    p: i64,
    sum: impl FnOnce(&mut Node, Value) -> Result<Value>,
) -> Result<Value> {
    ensure!(p > 0, "p is {p}");
    let wide = convert(node, x, DType::F32)?;
    let (power, root) = match p {
        1 => (vec![Unary::Abs.into()], None),
        2 => (vec![step(Binary::Mul, Term::Previous)], Some(Unary::Sqrt.into())),
        _ => (
            vec![Unary::Abs.into(), step(Binary::Pow, p as f32)],
            Some(step(Binary::Pow, (p as f32).recip())),
        ),
    };
    let powers = chain(node, wide, power)?;
    let total = sum(node, powers)?;
    chain(node, total, root)
}

pub(super) fn global_lp_pool(node: &mut Node) -> Result<Value> {
    let x = node.floats(0)?;
    let norm = lp_norm(node, x, &image_axes(node, x)?, node.int("p")?.unwrap_or(2))?;
    convert(node, norm, node.dtype(x))
}

pub(super) fn log_sum(node: &mut Node, x: Value, axes: &[usize]) -> Result<Value> {
    let wide = convert(node, x, DType::F32)?;
    let sum = over(node, Reduction::Sum, wide, axes)?;
    let result = chain(node, sum, [Unary::Log.into()])?;
    convert(node, result, node.dtype(x))
}

/// The maximum is taken out of the exponentials, so that they cannot overflow. It is kept finite, or it would make NaN.
pub(super) fn log_sum_exp(node: &mut Node, x: Value, axes: &[usize]) -> Result<Value> {
    let wide = convert(node, x, DType::F32)?;
    let largest = over(node, Reduction::Max, wide, axes)?;
    let shift = chain(node, largest, [Unary::Clip { low: f32::MIN, high: f32::MAX }.into()])?;
    let shifted = combine(node, Binary::Sub, wide, shift)?;
    let powers = chain(node, shifted, [Unary::Exp.into()])?;
    let logarithm = log_sum(node, powers, axes)?;
    let result = combine(node, Binary::Add, logarithm, shift)?;
    convert(node, result, node.dtype(x))
}

/// Multiplies the two halves of each axis until one element is left.
pub(super) fn product(node: &mut Node, x: Value, axes: &[usize]) -> Result<Value> {
    let mut factors = if node.dtype(x).is_float() { convert(node, x, DType::F32)? } else { x };
    for &axis in axes {
        while node.dims(factors)[axis] != 1 {
            let (length, half) = (node.dims(factors)[axis], node.dims(factors)[axis].div_ceil(2).max(1));
            let even =
                if length == 2 * half { factors } else { padded_at_end(node, factors, axis, 2 * half, 1.0)? };
            let [first, second] = [0, half].map(|start| node.graph.slice(even, axis, start, half, 1));
            factors = combine(node, Binary::Mul, first?, second?)?;
        }
    }
    convert(node, factors, node.dtype(x))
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
    if axes.is_empty() {
        return Ok(x);
    }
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
