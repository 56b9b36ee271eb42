//! Operators that depend on the order of the elements along an axis: extremes' positions and prefix sums.

use super::arithmetic::{combine, convert};
use super::constant::with_positions;
use super::index::lookup;
use super::shape::without_axes;
use crate::error::{Result, ensure, error};
use crate::graph::Value;
use crate::onnx::node::{self, Node};
use crate::op::Binary;
use crate::tensor::{DType, Tensor};

pub(super) fn top_k(node: &mut Node) -> Result<Vec<Value>> {
    // The results are always sorted.
    node.ignore(&["sorted"]);
    let x = node.operand(0)?;
    let count = if node.context.opset < 10 { node.required_int("k")? } else { node.known_integer(1)? };
    let count = usize::try_from(count).map_err(|_| error!(Invalid, "k is {count}"))?;
    let axis = node.axis(x, -1)?;
    let indices = node.graph.top_k(x, axis, count, node.int("largest")? != Some(0))?;
    let indices = node.fold(indices)?;
    Ok(vec![node.graph.gather_elements(x, indices, axis)?, indices])
}

/// `ArgMax` if `largest`, and otherwise `ArgMin`.
pub(super) fn arg_extreme(node: &mut Node, largest: bool) -> Result<Value> {
    let x = node.operand(0)?;
    let axis = node.axis(x, 0)?;
    let index = if node.flag("select_last_index")? {
        let backwards = reversed(node, x, axis)?;
        let from_end = node.graph.top_k(backwards, axis, 1, largest)?;
        let last = node.shape_constant(Tensor::new(&[], &[node.dims(x)[axis] as i64 - 1])?)?;
        combine(node, Binary::Sub, last, from_end)?
    } else {
        node.graph.top_k(x, axis, 1, largest)?
    };
    let index = node.fold(index)?;
    if node.int("keepdims")? == Some(0) { without_axes(node, index, &[axis]) } else { Ok(index) }
}

/// 1 at the first maximum along `axis`, and 0 elsewhere.
pub(super) fn hardmax_along(node: &mut Node, x: Value, axis: usize) -> Result<Value> {
    let index = node.graph.top_k(x, axis, 1, true)?;
    let is_maximum =
        with_positions(node, Binary::Eq, index, [node.dims(x)[axis], node.rank(x) - axis - 1], DType::Bool)?;
    convert(node, is_maximum, node.dtype(x))
}

pub(super) fn cumsum(node: &mut Node) -> Result<Value> {
    let mut x = node.operand(0)?;
    let (axis, is_reversed) = (node::axis(node.known_integer(1)?, node.rank(x))?, node.flag("reverse")?);
    ensure!(node.dtype(x).size() > 1, "it does not sum {}", node.dtype(x));
    if is_reversed {
        x = reversed(node, x, axis)?;
    }
    if node.flag("exclusive")? {
        // The position -1 reads a zero.
        x = lookup(node, x, axis, node.dims(x)[axis], |at| at as i64 - 1)?;
    }
    let sums = node.graph.cumsum(x, axis)?;
    if is_reversed { reversed(node, sums, axis) } else { Ok(sums) }
}

fn reversed(node: &mut Node, x: Value, axis: usize) -> Result<Value> {
    let length = node.dims(x)[axis];
    lookup(node, x, axis, length, |at| (length - 1 - at) as i64)
}
