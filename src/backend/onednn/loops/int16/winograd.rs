//! Winograd's F(2x2, 3x3), which takes 16 multiplications for a tile of four pixels where the windows have 36.
//!
//! The filter transform is scaled by 4 so that it has no fractions. Everything is then an integer, and the sums are exact.

use std::arch::x86_64::*;
use std::array;
use std::ops::Range;

use bytemuck::cast;

use super::gemm::{Accumulators, COLUMNS, Pairs, Panel};
use super::image::{Image, LANES, Position};
use super::weights::Weights;
use crate::op::Window;

/// The 4x4 elements of a transformed tile. Each has a matrix product of its own.
pub(super) const POINTS: usize = 16;

/// With fewer input channels, the transforms cost as much as they save.
const FEWEST_INPUTS: usize = 16;

/// With more input channels, four times a sum could overflow.
const MOST_INPUTS: usize = i32::MAX as usize / (4 * 9 * 255 * 255);

/// With fewer tiles, reading the larger transformed weights costs as much as they save.
const FEWEST_TILES: usize = 32;

/// The transformed weights of each panel: for each point in turn, its pairs of input channels.
pub(in super::super::super) struct Winograd(pub(super) Vec<Vec<Pairs>>);

impl Winograd {
    /// Whether it is exact and pays for a dense 3x3 layer whose result is `[N, O, H, W]`.
    pub fn suits(weights: &Weights, dims: &[usize]) -> bool {
        (FEWEST_INPUTS..=MOST_INPUTS).contains(&weights.inputs)
            && dims[0] * (dims[2] / 2) * (dims[3] / 2) >= FEWEST_TILES
    }

    pub fn new(weights: &Weights) -> Self {
        Self(weights.panels.iter().map(|panel| transform_filters(panel, weights.inputs)).collect())
    }
}

/// Applies a transform of one axis to the rows of a square, and then to its columns.
#[inline(always)]
fn along_both_axes<T: Copy, const FROM: usize, const TO: usize>(
    square: [[T; FROM]; FROM],
    transform: impl Fn([T; FROM]) -> [T; TO],
) -> [[T; TO]; TO] {
    let (mut rows, mut result) = ([[square[0][0]; TO]; FROM], [[square[0][0]; TO]; TO]);
    for y in 0..FROM {
        rows[y] = transform(square[y]);
    }
    for x in 0..TO {
        let column = transform(array::from_fn(|y| rows[y][x]));
        (0..TO).for_each(|y| result[y][x] = column[y]);
    }
    result
}

fn transform_filters(panel: &Panel, inputs: usize) -> Vec<Pairs> {
    let pairs = inputs.div_ceil(2);
    let mut transformed: Vec<Pairs> = vec![cast([0_i16; 2 * COLUMNS]); POINTS * pairs];
    let values: &mut [[[i16; 2]; COLUMNS]] = bytemuck::cast_slice_mut(&mut transformed);
    for (input, column) in (0..inputs).flat_map(|input| (0..COLUMNS).map(move |column| (input, column))) {
        let filter = array::from_fn(|y| array::from_fn(|x| panel.get((3 * y + x) * inputs + input, column)));
        let points = along_both_axes(filter, |[a, b, c]| [2 * a, a + b + c, a - b + c, 2 * c]);
        for (point, &value) in points.as_flattened().iter().enumerate() {
            values[point * pairs + input / 2][column][input % 2] = value;
        }
    }
    transformed
}

/// Gives each tile a row, with these channels for each point in turn. Each point starts on a whole vector.
#[target_feature(enable = "avx2")]
pub(super) fn transform_source(
    source: &Image<'_>,
    window: &Window,
    channels: Range<usize>,
    tiles: impl Iterator<Item = Position>,
    rows: &mut [i16],
    pitch: usize,
) {
    let (add, sub) = (|a, b| _mm256_add_epi16(a, b), |a, b| _mm256_sub_epi16(a, b));
    let vectors = channels.len().div_ceil(LANES);
    for ([image, y, x], row) in tiles.zip(rows.chunks_exact_mut(pitch)) {
        let along =
            |axis: usize, tile: usize, at: usize| (2 * tile + at).wrapping_sub(window.pad_before[axis]);
        let offsets: [_; POINTS] =
            array::from_fn(|at| source.offset([image, along(0, y, at / 4), along(1, x, at % 4)]));
        let row = row.as_chunks_mut::<LANES>().0;
        for vector in 0..vectors {
            let mut pixels = [[_mm256_setzero_si256(); 4]; 4];
            for (pixel, offset) in pixels.as_flattened_mut().iter_mut().zip(&offsets) {
                if let Some(offset) = offset {
                    *pixel = source.vector(offset + channels.start + vector * LANES);
                }
            }
            let points = along_both_axes(pixels, |[a, b, c, d]| [sub(a, c), add(b, c), sub(c, b), sub(b, d)]);
            for (point, &values) in points.as_flattened().iter().enumerate() {
                row[point * vectors + vector] = cast(values);
            }
        }
    }
}

/// The sums of a tile's pixels, by row and column. The products of its points lie `pitch` apart.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn transform_products(products: &[Accumulators], pitch: usize) -> [[Accumulators; 2]; 2] {
    let (add, sub) = (|a, b| _mm256_add_epi32(a, b), |a, b| _mm256_sub_epi32(a, b));
    let mut sums = [[[_mm256_setzero_si256(); 2]; 2]; 2];
    for half in 0..2 {
        let mut points = [[_mm256_setzero_si256(); 4]; 4];
        for (point, values) in points.as_flattened_mut().iter_mut().enumerate() {
            *values = products[point * pitch][half];
        }
        let pixels = along_both_axes(points, |[a, b, c, d]| [add(add(a, b), c), sub(sub(b, c), d)]);
        for (sums, &fourfold) in sums.as_flattened_mut().iter_mut().zip(pixels.as_flattened()) {
            sums[half] = _mm256_srai_epi32::<2>(fourfold);
        }
    }
    sums
}
