//! Operators that only give the elements another shape or order.

use crate::error::{Result, ensure, error};
use crate::graph::Value;
use crate::onnx::node::{self, Node};
use crate::onnx::tensors::lengths;
use crate::tensor::{MAX_RANK, broadcast_dims};

/// Reads operand 1, a list of at most one entry for each axis. Older opsets give it as the attribute `name`.
fn shape_operand(node: &Node, name: &str) -> Result<Vec<i64>> {
    let list = node.required_list(name, 1)?;
    ensure!(list.len() <= MAX_RANK, "its {name:?} has {} entries; the limit is {MAX_RANK} axes", list.len());
    Ok(list)
}

pub(super) fn reshape(node: &mut Node) -> Result<Value> {
    let (x, shape, zero_is_zero) = (node.operand(0)?, shape_operand(node, "shape")?, node.flag("allowzero")?);
    let from = node.desc(x);
    let misfit = || error!(Invalid, "the shape {:?} cannot be reshaped to {shape:?}", from.dims());
    let open = shape.iter().position(|&length| length == -1);
    let length = |(axis, &length): (usize, &i64)| match length {
        0 if !zero_is_zero => from.dims().get(axis).copied(),
        _ if open == Some(axis) => Some(1),
        _ => usize::try_from(length).ok(),
    };
    let mut dims = shape.iter().enumerate().map(length).collect::<Option<Vec<_>>>().ok_or_else(misfit)?;
    if let Some(open) = open {
        let rest = dims.iter().copied().fold(1, usize::saturating_mul);
        dims[open] =
            from.len().checked_div(rest).filter(|_| from.len().is_multiple_of(rest)).ok_or_else(misfit)?;
    }
    node.graph.reshape(x, &dims)
}

pub(super) fn flatten(node: &mut Node) -> Result<Value> {
    let (x, axis) = (node.operand(0)?, node.int("axis")?.unwrap_or(1));
    let rank = node.rank(x);
    as_matrix(node, x, if axis == rank as i64 { rank } else { node::axis(axis, rank)? })
}

/// Flattens the axes before `axis` into rows, and the rest into columns.
pub(super) fn as_matrix(node: &mut Node, x: Value, axis: usize) -> Result<Value> {
    let dims = node.dims(x);
    node.graph.reshape(x, &[dims[..axis].iter().product(), dims[axis..].iter().product()])
}

pub(super) fn squeeze(node: &mut Node) -> Result<Value> {
    let x = node.operand(0)?;
    let dims = node.dims(x);
    let axes = match node.list("axes", 1)?.filter(|axes| !axes.is_empty()) {
        Some(listed) => node::axes(Some(&listed), dims.len())?,
        None => (0..dims.len()).filter(|&axis| dims[axis] == 1).collect(),
    };
    ensure!(
        axes.iter().all(|&axis| dims[axis] == 1),
        "the axes {axes:?} of {dims:?} are not all of length 1"
    );
    without_axes(node, x, &axes)
}

/// Drops axes of length 1.
pub(super) fn without_axes(node: &mut Node, x: Value, axes: &[usize]) -> Result<Value> {
    let kept = node.dims(x).into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
    node.graph.reshape(x, &kept.map(|(_, dim)| dim).collect::<Vec<_>>())
}

pub(super) fn unsqueeze(node: &mut Node) -> Result<Value> {
    let (x, listed) = (node.operand(0)?, shape_operand(node, "axes")?);
    let mut axes = node::axes(Some(&listed), node.rank(x) + listed.len())?;
    axes.sort_unstable();
    with_axes(node, x, &axes)
}

/// Adds axes of length 1, at the given positions of the result, which must be ascending.
pub(super) fn with_axes(node: &mut Node, x: Value, axes: &[usize]) -> Result<Value> {
    let mut dims = node.dims(x);
    axes.iter().for_each(|&axis| dims.insert(axis, 1));
    node.graph.reshape(x, &dims)
}

pub(super) fn transpose(node: &mut Node) -> Result<Value> {
    let x = node.operand(0)?;
    let order = match node.ints("perm")? {
        Some(order) => node::axes(Some(order), node.rank(x))?,
        None => (0..node.rank(x)).rev().collect(),
    };
    node.graph.transpose(x, &order)
}

pub(super) fn expand(node: &mut Node) -> Result<Value> {
    let (x, shape) = (node.operand(0)?, lengths(&shape_operand(node, "shape")?)?);
    node.graph.expand(x, &broadcast_dims(&node.dims(x), &shape)?)
}

pub(super) fn depth_to_space(node: &mut Node) -> Result<Value> {
    let (x, [batch, channels, height, width], block, channel_first) = blocked_image(node)?;
    ensure!(channels % (block * block) == 0, "{channels} channels do not fill blocks of {block} by {block}");
    let depth = channels / (block * block);
    let (split, order) = match channel_first {
        true => ([batch, depth, block, block, height, width], [0, 1, 4, 2, 5, 3]),
        false => ([batch, block, block, depth, height, width], [0, 3, 4, 1, 5, 2]),
    };
    let joined = [batch, depth, height.saturating_mul(block), width.saturating_mul(block)];
    shuffle(node, x, split, order, joined)
}

pub(super) fn space_to_depth(node: &mut Node) -> Result<Value> {
    let (x, [batch, channels, height, width], block, channel_first) = blocked_image(node)?;
    ensure!(height % block == 0 && width % block == 0, "blocks of {block} do not tile {height} by {width}");
    let (rows, columns) = (height / block, width / block);
    let order = if channel_first { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    let joined = [batch, channels.saturating_mul(block * block), rows, columns];
    shuffle(node, x, [batch, channels, rows, block, columns, block], order, joined)
}

/// Returns the image, its shape, the block size, and whether the mode is `CRD` (channel first).
fn blocked_image(node: &Node) -> Result<(Value, [usize; 4], usize, bool)> {
    let (x, block) = (node.operand(0)?, node.required_int("blocksize")?);
    ensure!((1..1 << 31).contains(&block), "the block size is {block}");
    Ok((x, node.dims_of_rank(x)?, block as usize, node.choice("mode", &[("DCR", false), ("CRD", true)])?))
}

fn shuffle(
    node: &mut Node,
    x: Value,
    split: [usize; 6],
    order: [usize; 6],
    joined: [usize; 4],
) -> Result<Value> {
    let x = node.graph.reshape(x, &split)?;
    let x = node.graph.transpose(x, &order)?;
    node.graph.reshape(x, &joined)
}
