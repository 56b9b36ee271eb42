//! A few rows of floats times constant weights of 4 or 8 bits, and the reader of such weights.

use super::candidate::{Candidate, distance};
use super::product::Product;
use crate::backend::vulkan::matrix::power_of_two_dividing;
use crate::backend::vulkan::printer::literal;
use crate::backend::vulkan::shader::{Shader, glsl};
use crate::backend::vulkan::target::Target;
use crate::backend::{Knob, Space};
use crate::codegen::Arithmetic;
use crate::error::Result;
use crate::op::{Operand, Param, QuantizedWeights};

const THREADS: usize = 128;

/// With more rows than this, sharing dequantized tiles among them is likely faster.
pub(super) const MOST_ROWS: usize = 16;

pub(super) fn candidate<'a>(
    product: &Product<'a>,
    weights: QuantizedWeights<'a>,
    target: &'a Target,
) -> Candidate<'a> {
    let knobs = [Knob::new("tile_m", &[1, 2, 4]), Knob::new("lanes", &[8, 16, 32, 64, 128])];
    let (product, best_rows) = (product.clone(), product.m.next_power_of_two());
    // Enough lanes to fill the device, while each still has a few loads to make.
    let filling = target.busy_workgroups * THREADS * 4 / product.n.max(1);
    let best_lanes = filling.max(32).min(weights.depth * weights.bits / 256);
    Candidate::new(
        Space::new("weight_only", knobs),
        move |[rows, lanes]| distance(rows, best_rows) + distance(lanes, best_lanes),
        move |setting| build(&product, &weights, target, setting.map(|value| value as usize)),
    )
}

fn build(
    product: &Product<'_>,
    weights: &QuantizedWeights<'_>,
    target: &Target,
    [tile_m, lanes]: [usize; 2],
) -> Result<Shader> {
    let (src, tile_n) = (&product.src, 4 * THREADS / lanes);
    let mut shader = Shader::new(format_args!("weight_only {tile_m}x{tile_n}"), THREADS, target);
    let unit_weights = define_weights(&mut shader, product, weights, 16)?;
    let width = power_of_two_dividing(product.k, unit_weights.min(16 / src.dtype().size()));
    shader.reader("source", (src, src.dims()), &product.split, Arithmetic::Real, width)?;
    product.define_epilogue(&mut shader, 1)?;
    product.define_tiles(&mut shader, [tile_m, tile_n]);
    shader.define("SOURCE_WIDTH", width).define("LANES", lanes).append(glsl!("weight_only"));
    Ok(shader)
}

/// Appends quantized_weights.glsl, with units of at most `most_bytes`, and returns the weights in a unit.
pub(super) fn define_weights(
    shader: &mut Shader,
    product: &Product<'_>,
    weights: &QuantizedWeights<'_>,
    most_bytes: usize,
) -> Result<usize> {
    let (stored, split) = (&product.weights, &product.weights_split);
    let matrix = split.matrix([&stored.desc].into_iter());
    let block_bytes = weights.block.map_or(most_bytes, |block| block * weights.bits / 8);
    let bytes = matrix.vector_length(&stored.desc).min(most_bytes).min(block_bytes);
    shader.byte_reader("stored_weights", stored, &matrix, bytes)?;
    let mut parameter = |name: &str, tensor: Option<&Operand>, fixed: f64| match tensor {
        Some(tensor) => shader.reader(name, (tensor, &stored.param_dims()), split, Arithmetic::Real, 1),
        None => {
            shader.append(format_args!(
                "float {name}(uint row, uint column) {{ return {}; }}",
                literal(Arithmetic::Real, fixed)
            ));
            Ok(())
        }
    };
    parameter("weight_scale", stored.scale().tensor(), fixed(stored.scale()))?;
    parameter("weight_zero_point", stored.zero_point().tensor(), fixed(stored.zero_point()))?;
    shader
        .define("WEIGHT_BITS", weights.bits)
        .define("ARE_WEIGHTS_SIGNED", weights.is_signed)
        .define("UNIT_BYTES", bytes);
    shader
        .define("WEIGHT_BLOCK", weights.block.unwrap_or(weights.depth.max(1)))
        .append(glsl!("quantized_weights"));
    Ok(bytes * 8 / weights.bits)
}

fn fixed<T: Copy + Into<f64>>(param: &Param<T>) -> f64 {
    param.fixed().map_or(0.0, T::into)
}
