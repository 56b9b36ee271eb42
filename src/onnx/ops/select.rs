//! Operators that choose elements by their position or by a condition.

use super::arithmetic::{chain, combine, convert, select_between};
use super::constant::{number, positions};
use super::index::{lookup, pick};
use super::shape::with_axes;
use crate::error::{Result, ensure, error};
use crate::graph::Value;
use crate::onnx::node::{self, Node};
use crate::onnx::tensors::{self, lengths};
use crate::op::Term::{Earlier, Previous, Scalar};
use crate::op::{Binary, PostOp, Ternary};
use crate::tensor::{DType, Tensor};

pub(super) fn trilu(node: &mut Node) -> Result<Value> {
    let x = node.operand(0)?;
    let shift = node.optional(1).map_or_else(|| number(node, DType::S64, 0.0), Ok)?;
    let shift = node.graph.reshape(shift, &[])?;
    let keeps = if node.int("upper")? == Some(0) { Binary::Le } else { Binary::Ge };
    let [columns, diagonal] = diagonal(node, x, shift)?;
    let is_kept =
        PostOp::Binary(keeps, [node.graph.operand(columns)?.into(), node.graph.operand(diagonal)?.into()]);
    chain(node, x, [is_kept, PostOp::Ternary(Ternary::Where, [Previous, Earlier(0), Scalar(0.0)])])
}

pub(super) fn eye_like(node: &mut Node) -> Result<Value> {
    let x = node.operand(0)?;
    let ([rows, columns], shift) = (node.dims_of_rank(x)?, node.int("k")?.unwrap_or(0));
    let dtype = node.int("dtype")?.map_or(Ok(node.dtype(x)), tensors::dtype)?;
    node.context.budget.spend(rows * columns)?;
    let is_one =
        (0..rows * columns).map(|at| u8::from((at % columns) as i64 - (at / columns) as i64 == shift));
    let eye = node.graph.constant(Tensor::new(&[rows, columns], &Vec::from_iter(is_one))?)?;
    convert(node, eye, dtype)
}

/// For the matrices of `x`, each column's position, and the column where each row meets the diagonal `shift`.
fn diagonal(node: &mut Node, x: Value, shift: Value) -> Result<[Value; 2]> {
    let [.., rows, columns] = node.dims(x)[..] else {
        return Err(error!(Invalid, "the shape {:?} is not a matrix's", node.dims(x)));
    };
    let rows = positions(node, 0..rows, 1)?;
    Ok([positions(node, 0..columns, 0)?, combine(node, Binary::Add, rows, shift)?])
}

pub(super) fn one_hot(node: &mut Node) -> Result<Value> {
    let (indices, depth, values) = (node.operand(0)?, node.required_known(1)?, node.operand(2)?);
    let depth = depth.values().next().filter(|&only| depth.desc().len() == 1 && only >= 1.0);
    let depth = depth.ok_or_else(|| error!(Invalid, "the depth must be one positive number"))? as usize;
    ensure!(node.dims(values) == [2], "the values are {}, not two", node.desc(values));
    let (rank, indices) = (node.rank(indices), convert(node, indices, DType::S64)?);
    let axis = node::axis(node.int("axis")?.unwrap_or(-1), rank + 1)?;
    let indices = with_axes(node, indices, &[axis])?;

    let (own, length) = (positions(node, 0..depth, rank - axis)?, number(node, DType::S64, depth as f64)?);
    let own_from_end = combine(node, Binary::Sub, own, length)?;
    let matches =
        [combine(node, Binary::Eq, indices, own)?, combine(node, Binary::Eq, indices, own_from_end)?];
    let is_hot = combine(node, Binary::Or, matches[0], matches[1])?;
    let (cold, hot) = (node.graph.slice(values, 0, 0, 1, 1)?, node.graph.slice(values, 0, 1, 1, 1)?);
    select_between(node, is_hot, hot, cold)
}

/// The result's shape depends on the elements, so they must be known at import.
pub(super) fn non_zero(node: &mut Node) -> Result<Value> {
    let x = node.required_known(0)?;
    let (found, dims) = (true_positions(&x), x.dims());
    node.context.budget.spend(found.len() * dims.len())?;
    let along = |axis: usize| {
        let stride: usize = dims[axis + 1..].iter().product();
        found.iter().map(move |&at| at / stride as i64 % dims[axis] as i64)
    };
    node.graph
        .constant(Tensor::new(&[dims.len(), found.len()], &Vec::from_iter((0..dims.len()).flat_map(along)))?)
}

pub(super) fn compress(node: &mut Node) -> Result<Value> {
    let (mut x, kept) = (node.operand(0)?, true_positions(&node.required_known(1)?));
    if node.int("axis")?.is_none() {
        x = node.graph.reshape(x, &[node.desc(x).len()])?;
    }
    pick(node, x, node.axis(x, 0)?, &kept)
}

fn true_positions(tensor: &Tensor) -> Vec<i64> {
    tensor.values().zip(0..).filter(|&(value, _)| value != 0.0).map(|(_, at)| at).collect()
}

pub(super) fn center_crop_pad(node: &mut Node) -> Result<Value> {
    let (mut x, shape) = (node.operand(0)?, lengths(&node.required_list("shape", 1)?)?);
    let axes = node::axes(node.ints("axes")?, node.rank(x))?;
    ensure!(shape.len() == axes.len(), "there are {} lengths for {} axes", shape.len(), axes.len());
    for (axis, length) in axes.into_iter().zip(shape) {
        // Positions outside the source read a zero.
        let start = (node.dims(x)[axis] as i64 - length as i64) / 2;
        x = lookup(node, x, axis, length, |at| start + at as i64)?;
    }
    Ok(x)
}
