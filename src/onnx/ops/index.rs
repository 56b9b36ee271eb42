//! Operators that pick, repeat or join elements: as views where strides allow, and otherwise as lookups.

use crate::error::{Result, ensure, error, supported};
use crate::graph::Value;
use crate::onnx::node::{self, Node};
use crate::onnx::tensors::{integers, lengths};
use crate::op::{Taps, gather_position};
use crate::tensor::Tensor;

pub(super) fn concat(node: &mut Node, parts: &[Value]) -> Result<Value> {
    node.check_same_type(parts.iter().copied())?;
    let axis = node::axis(node.required_int("axis")?, node.rank(parts[0]))?;
    concat_along(node, parts, axis)
}

pub(super) fn concat_along(node: &mut Node, parts: &[Value], axis: usize) -> Result<Value> {
    let joined = if let [only] = *parts { only } else { node.graph.concat(parts, axis)? };
    node.fold(joined)
}

pub(super) fn split(node: &mut Node) -> Result<Vec<Value>> {
    let (x, count) = (node.operand(0)?, node.outputs().len());
    let axis = node.axis(x, 0)?;
    let length = node.dims(x)[axis];
    ensure!(node.int("num_outputs")?.is_none_or(|told| told == count as i64), "num_outputs is not {count}");
    let sizes = match node.list("split", 1)?.filter(|sizes| !sizes.is_empty()) {
        Some(sizes) => lengths(&sizes)?,
        None => {
            let size = length.div_ceil(count);
            (0..count).map(|part| size.min(length.saturating_sub(part * size))).collect()
        }
    };
    ensure!(
        sizes.len() == count && sizes.iter().copied().fold(0, usize::saturating_add) == length,
        "the sizes {sizes:?} do not split a length of {length} into {count}"
    );
    let mut end = 0;
    let part = |size| {
        end += size;
        strided_slice(node, x, axis, (end - size) as i64, size, 1)
    };
    sizes.into_iter().map(part).collect()
}

pub(super) fn slice(node: &mut Node) -> Result<Value> {
    let (mut x, starts, ends) =
        (node.operand(0)?, node.required_list("starts", 1)?, node.required_list("ends", 2)?);
    let axes = node.list("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = node.list("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    ensure!(
        [&ends, &axes, &steps].iter().all(|list| list.len() == starts.len()),
        "its lists differ in length"
    );
    for (at, axis) in node::axes(Some(&axes), node.rank(x))?.into_iter().enumerate() {
        let (length, step) = (node.dims(x)[axis] as i64, steps[at]);
        ensure!(step != 0, "a step is 0");
        let [start, end] = [starts[at], ends[at]].map(|index| if index < 0 { index + length } else { index });
        let (start, distance) = if step > 0 {
            let start = start.clamp(0, length);
            (start, end.clamp(0, length) - start)
        } else {
            let start = start.max(0).min(length - 1);
            (start, start - end.max(-1).min(length - 1))
        };
        let count = (distance.max(0) as u64).div_ceil(step.unsigned_abs());
        x = strided_slice(node, x, axis, start, count as usize, step)?;
    }
    Ok(x)
}

pub(super) fn gather(node: &mut Node) -> Result<Value> {
    let (x, indices) = (node.operand(0)?, node.operand(1)?);
    let (axis, dims) = (node.axis(x, 0)?, node.dims(x));
    let Some(indices) = node.if_known(indices)? else { return node.graph.gather(x, indices, axis) };
    let picked = pick(node, x, axis, &integers(&indices)?)?;
    node.graph.reshape(picked, &[&dims[..axis], indices.dims(), &dims[axis + 1..]].concat())
}

/// The slices of `x` at `indices` along an axis. They are a view if the indices rise evenly.
pub(super) fn pick(node: &mut Node, x: Value, axis: usize, indices: &[i64]) -> Result<Value> {
    let length = node.dims(x)[axis];
    let from_front = |&index: &i64| gather_position(index, length).map(|at| at as i64);
    let positions = indices.iter().map(from_front).collect::<Result<Vec<_>>>()?;
    let step = if let [first, second, ..] = *positions { second - first } else { 1 };
    if positions.windows(2).all(|pair| pair[1] - pair[0] == step) {
        strided_slice(node, x, axis, positions.first().copied().unwrap_or(0), positions.len(), step)
    } else {
        lookup(node, x, axis, positions.len(), |at| positions[at])
    }
}

/// Along the other axes the indices may be shorter than the data, which is then cut to their length.
pub(super) fn gather_elements(node: &mut Node) -> Result<Value> {
    let (mut x, indices) = (node.operand(0)?, node.operand(1)?);
    let (axis, dims, wanted) = (node.axis(x, 0)?, node.dims(x), node.dims(indices));
    ensure!(dims.len() == wanted.len(), "the indices {wanted:?} do not have the rank of {dims:?}");
    for other in (0..dims.len()).filter(|&other| other != axis && wanted[other] != dims[other]) {
        x = node.graph.slice(x, other, 0, wanted[other], 1)?;
    }
    node.graph.gather_elements(x, indices, axis)
}

pub(super) fn tile(node: &mut Node) -> Result<Value> {
    let (x, repeats) = (node.operand(0)?, lengths(&node.required_list("repeats", 1)?)?);
    let dims = node.dims(x);
    ensure!(repeats.len() == dims.len(), "there are {} repeats for the shape {dims:?}", repeats.len());
    let repeat = |(&length, times): (&usize, usize)| {
        (times != 1).then(|| table(node, length.saturating_mul(times), |at| (at % length) as i64)).transpose()
    };
    let tables = dims.iter().zip(repeats).map(repeat).collect::<Result<_>>()?;
    resample(node, x, tables, 0.0)
}

/// A padding mode: maps a position and an axis length of at least 1 to the position in `0..length` that is read.
type Border = fn(i64, i64) -> i64;

pub(super) fn pad(node: &mut Node) -> Result<Value> {
    let reflect: Border = |at, length| {
        let folded = at.rem_euclid((2 * length - 2).max(1));
        folded.min(2 * length - 2 - folded)
    };
    let edge: Border = |at, length| at.clamp(0, length - 1);
    let wrap: Border = i64::rem_euclid;
    let modes = [("constant", None), ("reflect", Some(reflect)), ("edge", Some(edge)), ("wrap", Some(wrap))];
    let (x, pads, border) = (node.operand(0)?, node.required_list("pads", 1)?, node.choice("mode", &modes)?);
    let (dims, fill) = (node.dims(x), pad_value(node, x)?);
    let axes = node::axes(node.list("axes", 3)?.as_deref(), dims.len())?;
    ensure!(pads.len() == 2 * axes.len(), "there are {} pads for {} axes", pads.len(), axes.len());

    let mut tables = vec![None; dims.len()];
    for (at, &axis) in axes.iter().enumerate() {
        let (before, after, length) = (pads[at], pads[at + axes.len()], dims[axis] as i64);
        let padded = usize::try_from(i128::from(before) + i128::from(length) + i128::from(after));
        let padded =
            padded.map_err(|_| error!(Invalid, "the pads {before} and {after} do not fit {length}"))?;
        // A negative pad crops the axis first, and the padding mode then applies to what is left.
        let (cropped, kept) =
            (before.min(0), length.saturating_add(before.min(0)).saturating_add(after.min(0)));
        ensure!(border.is_none() || kept > 0 || padded == 0, "axis {axis} has no elements to pad with");
        let source = |at: usize| {
            let at = at as i64 - before.max(0);
            let read = border.map_or((0..kept).contains(&at).then_some(at), |border| Some(border(at, kept)));
            read.map_or(-1, |at| at - cropped)
        };
        if before != 0 || after != 0 {
            tables[axis] = Some(table(node, padded, source)?);
        }
    }
    resample(node, x, tables, fill)
}

/// Extends an axis to `length` with `fill`.
pub(super) fn padded_at_end(
    node: &mut Node,
    x: Value,
    axis: usize,
    length: usize,
    fill: f32,
) -> Result<Value> {
    let mut tables = vec![None; node.rank(x)];
    tables[axis] = Some(table(node, length, |at| at as i64)?);
    resample(node, x, tables, fill)
}

fn pad_value(node: &Node, x: Value) -> Result<f32> {
    node.check_same_type(node.optional(2).into_iter().chain([x]))?;
    let value = node.known(2)?.and_then(|tensor| tensor.values().next());
    let value = value.unwrap_or(node.float("value", 0.0)?.into());
    let is_exact = node.dtype(x).is_float() || value.abs() <= f64::from(1 << 24);
    supported!(is_exact, "padding with an integer beyond 2^24 is not supported");
    Ok(value as f32)
}

/// Takes `count` positions along an axis, `step` apart, all of which must be in range. Strides cannot be negative, so
/// a backward slice is a lookup.
fn strided_slice(
    node: &mut Node,
    x: Value,
    axis: usize,
    start: i64,
    count: usize,
    step: i64,
) -> Result<Value> {
    let step = if count > 1 { step } else { 1 };
    if step < 1 {
        lookup(node, x, axis, count, |at| start + at as i64 * step)
    } else if count == node.dims(x)[axis] {
        Ok(x)
    } else {
        let part = node.graph.slice(x, axis, start.max(0) as usize, count, step as usize)?;
        node.fold(part)
    }
}

/// Gives an axis `count` positions, of which `i` copies `source(i)`, or is 0 if that lies outside.
pub(super) fn lookup(
    node: &mut Node,
    x: Value,
    axis: usize,
    count: usize,
    source: impl Fn(usize) -> i64,
) -> Result<Value> {
    let mut tables = vec![None; node.rank(x)];
    tables[axis] = Some(table(node, count, source)?);
    resample(node, x, tables, 0.0)
}

/// An index table for an axis of `count` positions, in which position `i` copies position `source(i)`.
pub(super) fn table(node: &Node, count: usize, source: impl Fn(usize) -> i64) -> Result<Taps> {
    node.context.budget.spend(count)?;
    let indices: Result<Vec<i32>, _> = (0..count).map(|at| source(at).try_into()).collect();
    let indices = indices.map_err(|_| error!(Unsupported, "an index beyond 2^31 is not supported"))?;
    Ok(Taps { indices: Tensor::new(&[count, 1], &indices)?, weights: None })
}

pub(super) fn resample(node: &mut Node, x: Value, tables: Vec<Option<Taps>>, fill: f32) -> Result<Value> {
    if tables.iter().all(Option::is_none) {
        return Ok(x);
    }
    let result = node.graph.resample(x, tables, fill)?;
    node.fold(result)
}
