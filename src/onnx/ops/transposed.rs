//! A transposed convolution, as a sub-pixel convolution.
//!
//! The result's pixels fall into phases by their position modulo the stride. Each phase is an ordinary convolution of the
//! image with some of the filter's taps, so one convolution computes all phases as channels, and a view interleaves them.

use super::index::{resample, table};
use super::window::{as_image, window};
use crate::error::{Result, ensure, error};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::onnx::tensors::lengths;
use crate::op::{Taps, Window};

pub(super) fn conv(node: &mut Node) -> Result<Value> {
    let (x, weights, bias) = (node.floats(0)?, node.floats(1)?, node.optional(2));
    node.check_same_type([x, weights].into_iter().chain(bias))?;
    let dims = node.dims(weights);
    ensure!(dims.len() == node.rank(x), "the weights {dims:?} do not have the rank of {:?}", node.dims(x));
    let (image, weights) = (as_image(node, x)?, as_image(node, weights)?);
    let ([batch, _, height, width], inputs) = (node.dims_of_rank(image)?, dims[0]);
    let groups = node.int("group")?.unwrap_or(1);
    let groups = usize::try_from(groups).ok().filter(|&count| count > 0 && inputs.is_multiple_of(count));
    let groups = groups.ok_or_else(|| error!(Invalid, "{inputs} channels do not divide into its groups"))?;
    let window = window(node, x, Some(&dims[2..]))?;
    ensure!(dims[2..] == window.kernel[4 - dims.len()..], "kernel_shape is not that of the weights {dims:?}");
    let [rows, columns] = [Axis::new(node, &window, 0, height)?, Axis::new(node, &window, 1, width)?];

    let tables = vec![None, None, rows.filter_taps(node)?, columns.filter_taps(node)?];
    let filters = resample(node, weights, tables, 0.0)?;
    let split = [groups, inputs / groups, dims[1], rows.stride, rows.taps, columns.stride, columns.taps];
    let filters = node.graph.reshape(filters, &split)?;
    let filters = node.graph.transpose(filters, &[0, 3, 5, 2, 1, 4, 6])?;
    let channels = [groups, rows.stride, columns.stride, dims[1]];
    let count = channels.iter().product();
    let filters = node.graph.reshape(filters, &[count, inputs / groups, rows.taps, columns.taps])?;
    let repeat = |bias| {
        let bias = node.graph.reshape(bias, &[groups, 1, 1, dims[1]])?;
        let bias = node.graph.expand(bias, &channels)?;
        node.graph.reshape(bias, &[count])
    };
    let bias = bias.map(repeat).transpose()?;
    let dense = Window {
        dilation: [rows.spacing, columns.spacing],
        pad_before: [rows.padding[0], columns.padding[0]],
        pad_after: [rows.padding[1], columns.padding[1]],
        ..Window::new([rows.taps, columns.taps])
    };
    let phases = node.graph.conv(image, filters, bias, dense, groups)?;

    let [.., height, width] = node.dims_of_rank::<4>(phases)?;
    let mut result = phases;
    if window.stride != [1; 2] {
        result = node.graph.reshape(result, &[&[batch], &channels[..], &[height, width]].concat())?;
        result = node.graph.transpose(result, &[0, 1, 4, 5, 2, 6, 3])?;
    }
    let spatial = &[(height * rows.stride, rows.results), (width * columns.stride, columns.results)];
    let spatial = &spatial[4 - dims.len()..];
    let whole = [batch, groups * dims[1]].into_iter().chain(spatial.iter().map(|axis| axis.0));
    result = node.graph.reshape(result, &whole.collect::<Vec<_>>())?;
    for (axis, &(_, wanted)) in (2..).zip(spatial).filter(|(_, (computed, wanted))| computed != wanted) {
        result = node.graph.slice(result, axis, 0, wanted, 1)?;
    }
    Ok(result)
}

/// One spatial axis of the sub-pixel convolution.
///
/// Tap `k` of the model's filter takes pixel `i` to the result's position `i * stride + k * dilation - cropped`.
struct Axis {
    stride: usize,
    dilation: usize,
    kernel: usize,
    cropped: i64,
    /// The length of the result.
    results: usize,
    /// The kernel size, the dilation and the padding before and after, of the convolution that computes the phases.
    taps: usize,
    spacing: usize,
    padding: [usize; 2],
}

impl Axis {
    fn new(node: &Node, window: &Window, axis: usize, length: usize) -> Result<Self> {
        let (stride, dilation, kernel) = (window.stride[axis], window.dilation[axis], window.kernel[axis]);
        let [extra, shape] = ["output_padding", "output_shape"].map(|name| entry(node, name, axis));
        let (extra, shape) = (extra?.unwrap_or(0), shape?);
        let sizes =
            [length, stride, window.reach(axis), window.pad_before[axis], window.pad_after[axis], extra];
        let is_in_range = sizes.iter().chain(&shape).all(|&size| size <= 1 << 24);
        ensure!(is_in_range, "a size of the image or its window overflows the limit of 2^24");
        ensure!(![stride, dilation, kernel].contains(&0), "a stride, a dilation or a kernel size is 0");
        let [length, step, reach, before, after, extra] = sizes.map(|size| size as i64);

        let whole = (length - 1) * step + reach + extra;
        let modes =
            [("NOTSET", None), ("", None), ("VALID", None), ("SAME_UPPER", Some(0)), ("SAME_LOWER", Some(1))];
        let odd_first = node.choice("auto_pad", &modes)?;
        let (results, cropped) = match shape.map(|size| size as i64).or(odd_first.map(|_| length * step)) {
            Some(results) => (results, ((whole - results).max(0) + odd_first.unwrap_or(1)) / 2),
            None => (whole - before - after, before),
        };
        ensure!(results > 0, "the pads {before} and {after} leave no result");

        // Position `q` of a phase reads the pixels from `q + first` to `q + last`. Where that range would need a negative
        // padding, taps of zero extend it.
        let spacing = if stride == 1 { dilation as i64 } else { 1 };
        let whole_taps = |distance: i64| (distance.max(0) + spacing - 1) / spacing * spacing;
        let (first, last) = (-(reach - 1 - cropped).div_euclid(step), (step - 1 + cropped) / step);
        let (first, positions) = (first - whole_taps(first), (results + step - 1) / step);
        let last = last + whole_taps(length - positions - last);
        Ok(Self {
            stride,
            dilation,
            kernel,
            cropped,
            results: results as usize,
            taps: ((last - first) / spacing + 1) as usize,
            spacing: spacing as usize,
            padding: [-first as usize, (positions + last - length) as usize],
        })
    }

    /// The index table that lists the model's taps for each phase in turn. A phase has a zero where it has no tap.
    fn filter_taps(&self, node: &Node) -> Result<Option<Taps>> {
        let source = |at: usize| {
            let (phase, tap) = (at / self.taps, at % self.taps);
            let pixel = (tap * self.spacing) as i64 - self.padding[0] as i64;
            let distance = phase as i64 + self.cropped - pixel * self.stride as i64;
            let (k, is_tap) = (distance / self.dilation as i64, distance % self.dilation as i64 == 0);
            if is_tap && (0..self.kernel as i64).contains(&k) { k } else { -1 }
        };
        let count = self.stride * self.taps;
        let is_unchanged = count == self.kernel && (0..count).all(|at| source(at) == at as i64);
        (!is_unchanged).then(|| table(node, count, source)).transpose()
    }
}

/// The entry for one axis of an image, from a list that has one for each spatial axis of the model's tensor.
fn entry(node: &Node, name: &str, axis: usize) -> Result<Option<usize>> {
    let (list, rank) = (lengths(node.ints(name)?.unwrap_or_default())?, node.rank(node.operand(0)?));
    // `output_shape` may also list the batch and the channels.
    let fits = [0, rank - 2].contains(&list.len()) || (name == "output_shape" && list.len() == rank);
    ensure!(fits, "{name} does not have an entry for each spatial axis");
    Ok(list.iter().rev().take(rank - 2).nth(1 - axis).copied())
}
