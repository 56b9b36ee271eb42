//! `Resize`, and its predecessor `Upsample`.

use super::index;
use super::interpolation::{AxisResize, Coordinates, Filter, Interpolation, Rounding};
use crate::error::{Result, ensure, error, supported};
use crate::graph::Value;
use crate::onnx::node::{self, Node};
use crate::onnx::proto::AttributeKind;
use crate::onnx::tensors::{integers, lengths};
use crate::tensor::Tensor;

/// Positions are rounded as `f32`, which holds every integer up to here.
const MAX_LENGTH: usize = 1 << 24;

/// `keep_aspect_ratio_policy`: reduces the scales of the axes to one that they all use.
type AspectPolicy = Option<fn(f64, f64) -> f64>;

pub(super) fn resize(node: &mut Node) -> Result<Value> {
    let (x, how) = (node.operand(0)?, interpolation(node)?);
    let (dims, dtype) = (node.dims(x), node.dtype(x));
    let only_copies = matches!(how.filter, Filter::Nearest(_));
    supported!(dtype.is_float() || dtype.is_int8() || only_copies, "interpolating {dtype} is not supported");
    let axes = node::axes(node.ints("axes")?, dims.len())?;
    let from: Vec<usize> = axes.iter().map(|&axis| dims[axis]).collect();
    let mut tables = vec![None; dims.len()];
    for (axis, resize) in axes.into_iter().zip(axis_resizes(node, &from, &how)?) {
        let AxisResize { from, to, .. } = resize;
        ensure!(from > 0 || to == 0, "axis {axis} is empty, and cannot become {to} long");
        if from > 0 && (from != to || resize.exact_to != to as f64 || resize.region != [0.0, 1.0]) {
            ensure!(
                from.max(to) <= MAX_LENGTH,
                "axis {axis} goes from {from} to {to}; the limit is {MAX_LENGTH}"
            );
            node.context.budget.spend(to.saturating_mul(how.taps(&resize)))?;
            tables[axis] = how.table(&resize)?;
        }
    }
    index::resample(node, x, tables, node.float("extrapolation_value", 0.0)?)
}

fn interpolation(node: &Node) -> Result<Interpolation> {
    const COORDINATES: [(&str, Coordinates); 7] = [
        ("half_pixel", Coordinates::HalfPixel),
        ("half_pixel_symmetric", Coordinates::HalfPixelSymmetric),
        ("pytorch_half_pixel", Coordinates::PytorchHalfPixel),
        ("align_corners", Coordinates::AlignCorners),
        ("asymmetric", Coordinates::Asymmetric),
        ("tf_half_pixel_for_nn", Coordinates::TfHalfPixelForNearest),
        ("tf_crop_and_resize", Coordinates::TfCropAndResize),
    ];
    const ROUNDINGS: [(&str, Rounding); 4] = [
        ("round_prefer_floor", Rounding::PreferFloor),
        ("round_prefer_ceil", Rounding::PreferCeil),
        ("floor", Rounding::Floor),
        ("ceil", Rounding::Ceil),
    ];
    let (coordinates, rounding) = match node.context.opset {
        ..11 => (Coordinates::Asymmetric, Rounding::Legacy),
        _ => (
            node.choice("coordinate_transformation_mode", &COORDINATES)?,
            node.choice("nearest_mode", &ROUNDINGS)?,
        ),
    };
    let cubic = Filter::Cubic { a: node.float("cubic_coeff_a", -0.75)?.into() };
    let filters = [("nearest", Filter::Nearest(rounding)), ("linear", Filter::Linear), ("cubic", cubic)];
    Ok(Interpolation {
        coordinates,
        filter: node.choice("mode", &filters)?,
        antialias: node.flag("antialias")?,
        exclude_outside: node.flag("exclude_outside")?,
    })
}

/// How each of the resized axes, whose lengths are `from`, changes.
fn axis_resizes(node: &Node, from: &[usize], how: &Interpolation) -> Result<Vec<AxisResize>> {
    // Opset 11 has no optional operands here, and takes empty tensors in their place.
    let given = |position| Ok(node.known(position)?.filter(|tensor| !tensor.desc().is_empty()));
    let [region, scales, sizes]: [Result<Option<Tensor>>; 3] = match node.context.opset {
        ..11 => [Ok(None), legacy_scales(node).map(Some), Ok(None)],
        _ => [1, 2, 3].map(given),
    };
    let policies: [(&str, AspectPolicy); 3] =
        [("stretch", None), ("not_larger", Some(f64::min)), ("not_smaller", Some(f64::max))];
    let policy = node.choice("keep_aspect_ratio_policy", &policies)?;
    let to = match (scales?, sizes?) {
        (Some(scales), None) => scaled(from, &scales)?,
        (None, Some(sizes)) => sized(from, &lengths(&integers(&sizes)?)?, policy)?,
        _ => return Err(error!(Invalid, "it needs either scales or sizes")),
    };

    let count = from.len();
    let region: Vec<f64> = match region?.filter(|_| how.coordinates == Coordinates::TfCropAndResize) {
        Some(region) => region.values().collect(),
        None => [vec![0.0; count], vec![1.0; count]].concat(),
    };
    ensure!(region.len() == 2 * count, "the roi has {} values for {count} axes", region.len());
    let resize = |(at, (to, exact_to))| AxisResize {
        from: from[at],
        to,
        exact_to,
        region: [region[at], region[at + count]],
    };
    Ok(to.into_iter().enumerate().map(resize).collect())
}

fn legacy_scales(node: &Node) -> Result<Tensor> {
    match node.attribute("scales", AttributeKind::Floats)? {
        Some(scales) => Tensor::new(&[scales.floats.len()], &scales.floats),
        None => node.required_known(1),
    }
}

/// Each new length, and its value before rounding.
fn scaled(from: &[usize], scales: &Tensor) -> Result<Vec<(usize, f64)>> {
    ensure!(scales.dims() == [from.len()], "the scales are {} for {} axes", scales.desc(), from.len());
    let length = |(&from, scale): (&usize, f64)| {
        ensure!(scale > 0.0 && scale.is_finite(), "a scale is {scale}");
        let exact = from as f64 * scale;
        // The product is rounded to `f32` first, so that a scale of 0.7 turns 10 into 7 and not 6.
        Ok((if scale == 1.0 { from } else { exact as f32 as usize }, exact))
    };
    from.iter().zip(scales.values()).map(length).collect()
}

fn sized(from: &[usize], sizes: &[usize], policy: AspectPolicy) -> Result<Vec<(usize, f64)>> {
    ensure!(sizes.len() == from.len(), "there are {} sizes for {} axes", sizes.len(), from.len());
    let scales = sizes.iter().zip(from).map(|(&to, &from)| to as f64 / from as f64);
    Ok(match policy.and_then(|pick| scales.reduce(pick)) {
        Some(scale) => {
            from.iter().map(|&from| from as f64 * scale).map(|to| (to.round() as usize, to)).collect()
        }
        None => sizes.iter().map(|&to| (to, to as f64)).collect(),
    })
}
