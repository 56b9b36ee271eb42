//! A product with a float factor, in f32.

use super::candidate::{Candidate, distance};
use super::product::Product;
use super::weight_only;
use crate::backend::vulkan::matrix::power_of_two_dividing;
use crate::backend::vulkan::shader::{Shader, glsl};
use crate::backend::vulkan::target::Target;
use crate::backend::{Knob, Space};
use crate::codegen::{Arithmetic, Axis};
use crate::error::Result;

const THREADS: usize = 128;
const TILE_N: usize = 64;

pub(super) fn candidate<'a>(product: &Product<'a>, target: &'a Target) -> Candidate<'a> {
    let (product, space) =
        (product.clone(), Space::new("float_gemm", [Knob::new("tile_m", &[8, 16, 32, 64])]));
    let best = product.m.min(product.workgroups([1, TILE_N]) / target.busy_workgroups);
    Candidate::new(
        space,
        move |[rows]| distance(rows, best),
        move |[rows]| build(&product, target, rows as usize),
    )
}

fn build(product: &Product<'_>, target: &Target, tile_m: usize) -> Result<Shader> {
    let Product { src, weights, split, weights_split, .. } = product;
    let mut shader = Shader::new(format_args!("float_gemm {tile_m}x{TILE_N}"), THREADS, target);
    shader.reader("source", (src, src.dims()), split, Arithmetic::Real, 1)?;
    match product.problem.op().quantized_weights() {
        Some(quantized) => _ = weight_only::define_weights(&mut shader, product, &quantized, 1)?,
        None => shader.reader("weights", (weights, weights.dims()), weights_split, Arithmetic::Real, 1)?,
    }
    shader
        .define("WEIGHTS_RUN_ALONG_N", weights_split.rows.contains(&Axis::innermost(&weights.desc).fastest));
    product.define_epilogue(&mut shader, power_of_two_dividing(product.n, 4))?;
    product.define_tiles(&mut shader, [tile_m, TILE_N]);
    shader.append(glsl!("float_gemm"));
    Ok(shader)
}
