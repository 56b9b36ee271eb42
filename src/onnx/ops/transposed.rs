//! A transposed convolution, as an ordinary one over an image with zeros inserted between its pixels.

use super::index::{resample, table};
use super::product::in_two_dimensions;
use crate::error::{Result, ensure, error};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::onnx::tensors::lengths;
use crate::op::{Taps, Window};

/// The equivalent convolution needs flipped filters. This flips the image and the result instead, so that quantized
/// filters stay a plain dequantize, which fusion can turn into an integer product.
pub(super) fn conv(node: &mut Node) -> Result<Value> {
    let (x, weights, bias) = (node.floats(0)?, node.floats(1)?, node.optional(2));
    node.check_same_type([x, weights].into_iter().chain(bias))?;
    node.choice("auto_pad", &[("NOTSET", ()), ("", ()), ("VALID", ())])?;
    let extra = match lengths(node.ints("output_padding")?.unwrap_or_default())?[..] {
        [] => [0; 2],
        [columns] if node.rank(x) == 3 => [0, columns],
        [rows, columns] if node.rank(x) == 4 => [rows, columns],
        _ => return Err(error!(Invalid, "output_padding does not have an entry for each spatial axis")),
    };
    in_two_dimensions(node, x, weights, |node, [x, weights], window, groups| {
        let spread = |axis: usize| {
            flipped_and_dilated(node, node.dims(x)[2 + axis], &window, axis, extra[axis]).map(Some)
        };
        let tables = vec![None, None, spread(0)?, spread(1)?];
        let (image, filters) = (resample(node, x, tables, 0.0)?, outputs_first(node, weights, groups)?);
        let dense = Window { dilation: window.dilation, ..Window::new(window.kernel) };
        let result = node.graph.conv(image, filters, bias, dense, groups)?;

        let mirror = |length: usize| table(node, length, |at| (length - 1 - at) as i64).map(Some);
        let tables = vec![None, None, mirror(node.dims(result)[2])?, mirror(node.dims(result)[3])?];
        resample(node, result, tables, 0.0)
    })
}

/// The index table that flips one axis, spaces its pixels a stride apart, and pads it for the window.
fn flipped_and_dilated(
    node: &Node,
    length: usize,
    window: &Window,
    axis: usize,
    extra: usize,
) -> Result<Taps> {
    let (before, after) = (window.pad_before[axis], window.pad_after[axis]);
    let sizes = [length, window.stride[axis], window.reach(axis), before, after, extra];
    let [length, stride, reach, before, after, extra] = sizes.map(|size| size as i128);
    ensure!(stride > 0, "a stride is 0");
    let results = (length - 1) * stride + reach + extra - before - after;
    ensure!(results > 0, "the pads {before} and {after} leave no result");
    table(node, usize::try_from(results + reach - 1).unwrap_or(usize::MAX), |at| {
        let offset = results - 1 + before - at as i128;
        let is_pixel = offset % stride == 0 && (0..length).contains(&(offset / stride));
        if is_pixel { (offset / stride) as i64 } else { -1 }
    })
}

/// `[C, O / groups, KH, KW]` as `[O, C / groups, KH, KW]`.
fn outputs_first(node: &mut Node, weights: Value, groups: usize) -> Result<Value> {
    let &[inputs, outputs, rows, columns] = &node.dims(weights)[..] else {
        unreachable!("weights are an image")
    };
    ensure!(groups > 0 && inputs % groups == 0, "{inputs} channels do not divide into {groups} groups");
    let grouped = node.graph.reshape(weights, &[groups, inputs / groups, outputs, rows, columns])?;
    let swapped = node.graph.transpose(grouped, &[0, 2, 1, 3, 4])?;
    node.graph.reshape(swapped, &[groups.saturating_mul(outputs), inputs / groups, rows, columns])
}
