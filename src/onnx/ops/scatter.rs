//! Operators that read or write elements at indices over one or several axes.

use super::arithmetic::{combine, convert, select_between};
use super::constant::{number, positions, with_positions};
use super::index::{concat_along, pick};
use crate::error::{Result, ensure, error};
use crate::graph::Value;
use crate::onnx::node::{self, Node};
use crate::onnx::tensors::integers;
use crate::op::{Binary, gather_position};
use crate::tensor::{DType, Tensor};

pub(super) fn gather_nd(node: &mut Node) -> Result<Value> {
    let (x, indices) = (node.operand(0)?, node.operand(1)?);
    let (dims, index_dims) = (node.dims(x), node.dims(indices));
    let batch_axes = node::axis(node.int("batch_dims")?.unwrap_or(0), dims.len().min(index_dims.len()))?;
    let (batch_dims, item_dims) = dims.split_at(batch_axes);
    let (tuples, addressed, slice_dims) = split_axes(&index_dims, item_dims)?;
    ensure!(
        tuples.starts_with(batch_dims),
        "the indices {index_dims:?} do not have the batch axes {batch_dims:?}"
    );
    let [batch, length, count, slice] =
        [batch_dims, addressed, &tuples[batch_axes..], slice_dims].map(|dims| dims.iter().product::<usize>());

    let picked = if let Some(offsets) = known_offsets(node, indices, addressed)? {
        let rows: Vec<_> =
            offsets.iter().enumerate().map(|(at, offset)| (at / count * length + offset) as i64).collect();
        let table = node.graph.reshape(x, &[batch * length, slice])?;
        pick(node, table, 0, &rows)?
    } else {
        let (table, offsets) =
            (node.graph.reshape(x, &[batch, length, slice])?, offsets(node, indices, addressed)?);
        let offsets = node.graph.reshape(offsets, &[batch, count, 1])?;
        node.graph.gather_elements(table, offsets, 1)?
    };
    node.graph.reshape(picked, &[tuples, slice_dims].concat())
}

pub(super) fn scatter_nd(node: &mut Node) -> Result<Value> {
    let (x, indices, updates, function) =
        (node.operand(0)?, node.operand(1)?, node.operand(2)?, reduction(node)?);
    node.check_same_type([x, updates])?;
    let (dims, index_dims) = (node.dims(x), node.dims(indices));
    let (tuples, addressed, slice_dims) = split_axes(&index_dims, &dims)?;
    let expected = [tuples, slice_dims].concat();
    ensure!(node.dims(updates) == expected, "the updates are {:?}, not {expected:?}", node.dims(updates));
    let [length, count, slice] = [addressed, tuples, slice_dims].map(|dims| dims.iter().product::<usize>());
    let (table, updates) =
        (node.graph.reshape(x, &[length, slice])?, node.graph.reshape(updates, &[count, slice])?);

    let result = match known_offsets(node, indices, addressed)?.filter(|_| function.is_none()) {
        // This is how exporters write an assignment to a slice. As a gather, it runs in parallel.
        Some(offsets) => {
            node.context.budget.spend(length)?;
            let mut rows: Vec<_> = (0..length as i64).collect();
            offsets.into_iter().zip(length as i64..).for_each(|(offset, update)| rows[offset] = update);
            let rows = node.shape_constant(Tensor::new(&[length, 1], &rows)?)?;
            let both = concat_along(node, &[table, updates], 0)?;
            node.graph.gather_elements(both, rows, 0)?
        }
        None => {
            let offsets = offsets(node, indices, addressed)?;
            let offsets = node.graph.reshape(offsets, &[count, 1])?;
            let offsets = node.graph.expand(offsets, &[count, slice])?;
            node.graph.scatter(table, offsets, updates, 0, function)?
        }
    };
    let result = node.fold(result)?;
    node.graph.reshape(result, &dims)
}

/// The axes over which there are index tuples, the axes of `dims` that a tuple addresses, and those that it leaves whole.
fn split_axes<'a>(
    index_dims: &'a [usize],
    dims: &'a [usize],
) -> Result<(&'a [usize], &'a [usize], &'a [usize])> {
    let split = index_dims.split_last().filter(|&(width, _)| (1..=dims.len()).contains(width));
    let (&width, tuples) =
        split.ok_or_else(|| error!(Invalid, "the indices {index_dims:?} do not address {dims:?}"))?;
    Ok((tuples, &dims[..width], &dims[width..]))
}

/// The row-major offset of each index tuple in the shape `dims`, if the indices are known at import.
fn known_offsets(node: &Node, indices: Value, dims: &[usize]) -> Result<Option<Vec<usize>>> {
    let Some(indices) = node.if_known(indices)? else { return Ok(None) };
    let offset = |tuple: &[i64]| {
        let mut axes = tuple.iter().zip(dims);
        axes.try_fold(0, |offset, (&index, &length)| Ok(offset * length + gather_position(index, length)?))
    };
    integers(&indices)?.chunks(dims.len()).map(offset).collect::<Result<_>>().map(Some)
}

/// As [`known_offsets`], at run time. A tuple that leaves any axis gets an offset that the kernel will refuse.
fn offsets(node: &mut Node, indices: Value, dims: &[usize]) -> Result<Value> {
    ensure!(!node.dtype(indices).is_float(), "the indices are {}, not integers", node.dtype(indices));
    if dims.len() == 1 {
        return Ok(indices);
    }
    let (indices, last) = (convert(node, indices, DType::S64)?, node.rank(indices) - 1);
    let lengths: Vec<_> = dims.iter().map(|&length| length as i64).collect();
    let lengths = node.shape_constant(Tensor::new(&[dims.len()], &lengths)?)?;
    let (zero, outside) = (number(node, DType::S64, 0.0)?, number(node, DType::S64, 2_f64.powi(62))?);
    let (mut offset, mut is_inside) = (zero, number(node, DType::Bool, 1.0)?);
    for axis in 0..dims.len() {
        let (index, length) =
            (node.graph.slice(indices, last, axis, 1, 1)?, node.graph.slice(lengths, 0, axis, 1, 1)?);
        let (before, within) =
            (combine(node, Binary::Mul, offset, length)?, combine(node, Binary::Remainder, index, length)?);
        offset = combine(node, Binary::Add, before, within)?;
        let from_end = combine(node, Binary::Add, index, length)?;
        for bound in [combine(node, Binary::Lt, index, length)?, combine(node, Binary::Ge, from_end, zero)?] {
            is_inside = combine(node, Binary::And, is_inside, bound)?;
        }
    }
    select_between(node, is_inside, offset, outside)
}

fn reduction(node: &Node) -> Result<Option<Binary>> {
    let [add, mul, min, max] = [Binary::Add, Binary::Mul, Binary::Min, Binary::Max].map(Some);
    node.choice("reduction", &[("none", None), ("add", add), ("mul", mul), ("min", min), ("max", max)])
}

/// Along the other axes the indices may be shorter than the data, whose remainder is then left as it is.
pub(super) fn scatter_elements(node: &mut Node) -> Result<Value> {
    let (mut x, indices, updates) = (node.operand(0)?, node.operand(1)?, node.operand(2)?);
    node.check_same_type([x, updates])?;
    let (axis, dims, reached) = (node.axis(x, 0)?, node.dims(x), node.dims(indices));
    ensure!(dims.len() == reached.len(), "the indices {reached:?} do not have the rank of {dims:?}");
    let mut remainders = Vec::new();
    for other in (0..dims.len()).filter(|&other| other != axis && reached[other] < dims[other]) {
        remainders
            .push((other, node.graph.slice(x, other, reached[other], dims[other] - reached[other], 1)?));
        x = node.graph.slice(x, other, 0, reached[other], 1)?;
    }
    let result = node.graph.scatter(x, indices, updates, axis, reduction(node)?)?;
    remainders
        .into_iter()
        .try_rfold(result, |result, (other, rest)| concat_along(node, &[result, rest], other))
}

/// Writes each sequence's new tokens into its cache.
pub(super) fn tensor_scatter(node: &mut Node) -> Result<Value> {
    let (cache, update) = (node.operand(0)?, node.operand(1)?);
    node.check_same_type([cache, update])?;
    let (axis, dims) = (node.axis(cache, -2)?, node.dims(update));
    ensure!(dims.len() == node.rank(cache), "the update {dims:?} does not have the cache's rank");
    let starts = node.optional(2).map_or_else(|| number(node, DType::S64, 0.0), Ok)?;
    let starts = along_axis(node, starts, 0, dims.len())?;
    let mut indices =
        with_positions(node, Binary::Add, starts, [dims[axis], dims.len() - axis - 1], DType::S64)?;
    if node.choice("mode", &[("linear", false), ("circular", true)])? {
        let length = node.shape_constant(Tensor::new(&[], &[node.dims(cache)[axis] as i64])?)?;
        indices = combine(node, Binary::Remainder, indices, length)?;
    }
    let indices = node.graph.expand(indices, &dims)?;
    node.graph.scatter(cache, indices, update, axis, None)
}

pub(super) fn reverse_sequence(node: &mut Node) -> Result<Value> {
    let (x, rank) = (node.operand(0)?, node.rank(node.operand(0)?));
    let time_axis = node::axis(node.int("time_axis")?.unwrap_or(0), rank)?;
    let lengths =
        along_axis(node, node.operand(1)?, node::axis(node.int("batch_axis")?.unwrap_or(1), rank)?, rank)?;
    let times = positions(node, 0..node.dims(x)[time_axis], rank - time_axis - 1)?;
    let (one, left) = (number(node, DType::S64, 1.0)?, combine(node, Binary::Sub, lengths, times)?);
    let (is_reversed, mirrored) =
        (combine(node, Binary::Ge, left, one)?, combine(node, Binary::Sub, left, one)?);
    let indices = select_between(node, is_reversed, mirrored, times)?;
    node.graph.gather_elements(x, indices, time_axis)
}

/// Views a list as lying along one of `rank` axes.
fn along_axis(node: &mut Node, list: Value, axis: usize, rank: usize) -> Result<Value> {
    let mut dims = vec![1; rank];
    dims[axis] = node.desc(list).len();
    node.graph.reshape(list, &dims)
}
