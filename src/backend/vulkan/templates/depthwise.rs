//! A convolution in which each channel has its own filter, of integers or of floats.

use super::candidate::{Candidate, distance};
use super::product::Product;
use crate::backend::vulkan::matrix::Split;
use crate::backend::vulkan::shader::{Shader, glsl};
use crate::backend::vulkan::target::Target;
use crate::backend::{Knob, Space};
use crate::codegen::Arithmetic;
use crate::error::Result;
use crate::op::{Operand, Param, Source, Window};
use crate::tensor::TensorDesc;

const THREADS: usize = 128;

/// The most products of up to 255 by 255 whose sum stays below 2^24.
const MOST_EXACT_TAPS: usize = 258;

/// The loop across a thread's windows is unrolled, so this bounds the code.
const WIDEST_SPAN: usize = 40;

pub(super) fn candidate<'a>(product: &Product<'a>, target: &'a Target) -> Option<Candidate<'a>> {
    let (window, channels) = (&product.conv?.window, product.gemms);
    let is_exact = !product.problem.op().is_integer_product() || window.taps() <= MOST_EXACT_TAPS;
    if (product.channels, product.n) != (1, 1) || !is_exact {
        return None;
    }
    let space =
        Space::new("depthwise", [Knob::new("width", &[1, 2, 4, 8]), Knob::new("pixels_x", &[1, 2, 4])])
            .require("a thread's channels divide their number", move |[width, _]| {
                channels % width as usize == 0
            })
            .require("a thread's windows span at most 40 pixels", |[_, pixels]| {
                (pixels as usize - 1) * window.stride[1] + window.reach(1) <= WIDEST_SPAN
            });
    let threads_to_fill = target.busy_workgroups * 4 * THREADS;
    let best_pixels = product.problem.dst().dims()[3].min(product.m * channels / 4 / threads_to_fill);
    let product = product.clone();
    Some(Candidate::new(
        space,
        move |[width, pixels]| distance(width, 4) + distance(pixels, best_pixels),
        move |setting| build(&product, window, target, setting.map(|value| value as usize)),
    ))
}

fn build(
    product: &Product<'_>,
    window: &Window,
    target: &Target,
    [width, pixels]: [usize; 2],
) -> Result<Shader> {
    let (dst, channels) = (product.problem.dst().dims(), product.gemms);
    let (mut src, mut weights) = (product.src.clone(), product.weights.clone());
    if product.problem.op().is_integer_product() {
        // The epilogue applies the scales, so the readers give whole numbers.
        let quantizations =
            [&mut src, &mut weights].into_iter().filter_map(|each| each.quantization.as_mut());
        quantizations.for_each(|quantization| quantization.scale = Param::Fixed(1.0));
    }
    if let Some(tensor) = weights.as_constant() {
        let desc = TensorDesc::dense(weights.dtype(), weights.dims(), [1, 2, 3, 0].into_iter())?;
        weights = Operand { desc, source: Source::Constant(tensor.to_layout(desc)?), ..weights.clone() };
    }
    let mut shader = Shader::new("depthwise", THREADS, target);
    shader.workgroups = (product.m / dst[3] * dst[3].div_ceil(pixels) * channels / width).div_ceil(THREADS);
    shader.define("ROWS", product.m).define("COLUMNS", channels).define("PIXELS", pixels);
    shader.reader("source", (&src, src.dims()), &product.split, Arithmetic::Real, width)?;
    shader.reader("weights", (&weights, weights.dims()), &Split::along(4, [0]), Arithmetic::Real, width)?;
    product.define_epilogue(&mut shader, width)?;
    shader.window(window, src.dims(), dst).append(glsl!("depthwise"));
    Ok(shader)
}
