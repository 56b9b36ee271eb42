//! The sliding windows of convolutions and poolings, and the poolings themselves.

use super::arithmetic::{chain, combine, convert};
use super::reduce::{image_axes, lp_norm_by};
use super::shape::{with_axes, without_axes};
use crate::error::{Result, ensure, error};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::onnx::tensors::lengths;
use crate::op::{Binary, Pooling, Term, Unary, Window, step};
use crate::tensor::DType;

#[derive(Clone, Copy)]
enum AutoPad {
    NotSet,
    Valid,
    /// Pads so that the output length is `ceil(length / stride)`. Odd padding puts its extra pixel first or last.
    Same {
        odd_first: bool,
    },
}

/// Returns `x` as `[N, C, H, W]`. A tensor with one spatial axis gets a height of 1.
pub(super) fn as_image(node: &mut Node, x: Value) -> Result<Value> {
    match node.rank(x) {
        4 => Ok(x),
        3 => with_axes(node, x, &[2]),
        rank @ 5.. => Err(error!(Unsupported, "a window over {} axes is not supported", rank - 2)),
        _ => Err(error!(Invalid, "the shape {:?} has no axis to slide along", node.dims(x))),
    }
}

/// Undoes [`as_image`] for a result of `x`.
pub(super) fn with_rank_of(node: &mut Node, result: Value, x: Value) -> Result<Value> {
    if node.rank(x) == 3 { without_axes(node, result, &[2]) } else { Ok(result) }
}

/// Reads the window's attributes, for [`as_image`] of `x`. `kernel` is the default for `kernel_shape`.
pub(super) fn window(node: &Node, x: Value, kernel: Option<&[usize]>) -> Result<Window> {
    let image = &node.dims(x)[2..];
    let count = image.len();
    let list = |name: &str, entries: usize| {
        let Some(list) = node.ints(name)?.filter(|list| !list.is_empty()) else { return Ok(None) };
        ensure!(list.len() == entries, "{name} has {} entries, not {entries}", list.len());
        lengths(list).map(Some).map_err(|error| error.context(name))
    };
    let both =
        |sizes: &[usize], absent| if let [width] = *sizes { [absent, width] } else { [sizes[0], sizes[1]] };
    let sizes = |name| list(name, count).map(|sizes| sizes.map_or([1; 2], |sizes| both(&sizes, 1)));
    let declared = list("kernel_shape", count)?;
    let kernel = declared.as_deref().or(kernel).ok_or_else(|| error!(Invalid, "kernel_shape is missing"))?;
    let mut window =
        Window { stride: sizes("strides")?, dilation: sizes("dilations")?, ..Window::new(both(kernel, 1)) };

    let pads = list("pads", 2 * count)?.unwrap_or_else(|| vec![0; 2 * count]);
    let modes = [
        ("NOTSET", AutoPad::NotSet),
        ("", AutoPad::NotSet),
        ("VALID", AutoPad::Valid),
        ("SAME_UPPER", AutoPad::Same { odd_first: false }),
        ("SAME_LOWER", AutoPad::Same { odd_first: true }),
    ];
    match node.choice("auto_pad", &modes)? {
        AutoPad::NotSet => {
            [window.pad_before, window.pad_after] = [0, count].map(|at| both(&pads[at..at + count], 0))
        }
        AutoPad::Valid => {}
        AutoPad::Same { odd_first } => {
            for (axis, length) in both(image, 1).into_iter().enumerate() {
                let stride = window.stride[axis].max(1);
                let last_start = length.saturating_sub(1) / stride * stride;
                let total = last_start.saturating_add(window.reach(axis)).saturating_sub(length);
                window.pad_before[axis] = if odd_first { total.div_ceil(2) } else { total / 2 };
                window.pad_after[axis] = total - window.pad_before[axis];
            }
        }
    }
    Ok(window)
}

pub(super) fn max_pool(node: &mut Node, x: Value) -> Result<Value> {
    // This attribute applies only to the `Indices` output, which is not supported.
    node.ignore(&["storage_order"]);
    pool(node, Pooling::Max, if node.dtype(x).is_int8() { x } else { node.floats(0)? }, false)
}

/// With `ceil_mode`, the last window may hang over the end of the padding. `AveragePool` never counts those taps.
/// `QLinearAveragePool` counts them as more padding, which is what `overhang_is_padding` asks for.
pub(super) fn average_pool(node: &mut Node, x: Value, overhang_is_padding: bool) -> Result<Value> {
    let kind = if node.flag("count_include_pad")? { Pooling::AverageWithPadding } else { Pooling::Average };
    pool(node, kind, x, overhang_is_padding && kind == Pooling::AverageWithPadding)
}

pub(super) fn lp_pool(node: &mut Node) -> Result<Value> {
    let x = node.floats(0)?;
    let norms = lp_norm_by(node, x, node.int("p")?.unwrap_or(2), |node, powers| {
        let means = pool(node, Pooling::AverageWithPadding, powers, true)?;
        chain(node, means, [step(Binary::Mul, window(node, x, None)?.taps() as f32)])
    })?;
    convert(node, norms, node.dtype(x))
}

/// `LRN`. The mean square over neighbouring channels is a pooling of an image that has a row for each channel.
pub(super) fn local_response(node: &mut Node) -> Result<Value> {
    let (x, size) = (node.floats(0)?, node.required_int("size")?);
    ensure!(size > 0, "the size is {size}");
    let (dims, size) = (node.dims(x), size as usize);
    let pixels = image_axes(node, x)?.into_iter().map(|axis| dims[axis]).product();
    let wide = convert(node, x, DType::F32)?;
    let squares = chain(node, wide, [step(Binary::Mul, Term::Previous)])?;
    let squares = node.graph.reshape(squares, &[dims[0], 1, dims[1], pixels])?;
    let window =
        Window { pad_before: [(size - 1) / 2, 0], pad_after: [size / 2, 0], ..Window::new([size, 1]) };
    let means = node.graph.pool(Pooling::AverageWithPadding, squares, window, false)?;
    let means = node.graph.reshape(means, &dims)?;
    let linear = Unary::Linear { alpha: node.float("alpha", 1e-4)?, beta: node.float("bias", 1.0)? };
    let divisors = chain(node, means, [linear.into(), step(Binary::Pow, node.float("beta", 0.75)?)])?;
    let result = combine(node, Binary::Div, wide, divisors)?;
    convert(node, result, node.dtype(x))
}

fn pool(node: &mut Node, kind: Pooling, x: Value, overhang_is_padding: bool) -> Result<Value> {
    let (image, ceil) = (as_image(node, x)?, node.flag("ceil_mode")?);
    let mut window = window(node, x, None)?;
    for (axis, &length) in node.dims(image)[2..].iter().enumerate().filter(|_| ceil) {
        let (reach, stride) = (window.reach(axis), window.stride[axis].max(1));
        let image_end = length.saturating_add(window.pad_before[axis]);
        let padded = image_end.saturating_add(window.pad_after[axis]);
        let last_start = padded.saturating_sub(reach).div_ceil(stride).saturating_mul(stride);
        let overhang = last_start.saturating_add(reach).saturating_sub(padded);
        if last_start >= image_end || overhang >= stride {
            continue;
        }
        if overhang_is_padding || (reach > padded && kind != Pooling::AverageWithPadding) {
            window.pad_after[axis] = window.pad_after[axis].saturating_add(overhang);
        } else if reach > padded {
            // The only window is larger than the padded image, so it keeps just the taps that lie inside.
            window.kernel[axis] = padded.div_ceil(window.dilation[axis]);
            window.stride[axis] = padded;
            window.pad_after[axis] = window.reach(axis).saturating_sub(image_end);
        }
    }
    let kind =
        if kind == Pooling::AverageWithPadding && !window.is_padded() { Pooling::Average } else { kind };
    let result = node.graph.pool(kind, image, window, ceil)?;
    with_rank_of(node, result, x)
}
