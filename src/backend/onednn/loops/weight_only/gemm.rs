//! Many rows with AVX2: a panel of weights at a time is dequantized into the L1 cache, for a microkernel.

use std::arch::x86_64::{__m256, _mm256_sub_ps};
use std::ops::Range;

use super::super::frame::blocks;
use super::super::sgemm::{self, Output};
use super::matrix::{Matrix, ZeroPoints};
use super::vector::{Avx2, LANES, Simd};

/// The terms of a panel, which then fits in the L1 cache. No block of weights is longer, so none straddles two panels.
const PANEL_DEPTH: usize = 256;

/// The rows that share one dequantization of the weights. A panel's depth of them stays in the L2 cache.
pub(super) const BLOCK_ROWS: usize = 288;

/// Multiplies some rows by a panel whose terms are each `VECTORS` vectors wide.
type Microkernel<const VECTORS: usize> =
    unsafe fn(&sgemm::Matrix, &[[__m256; VECTORS]], Range<usize>, &Output);

/// Computes these `rows` and `columns` of `result = left * weights + bias`.
///
/// # Safety
/// The matrices have those elements, no other thread uses the result's, and the processor can run the microkernel.
#[target_feature(enable = "avx2,fma")]
pub(super) unsafe fn multiply<const VECTORS: usize>(
    simd: Avx2,
    microkernel: Microkernel<VECTORS>,
    weights: &Matrix<'_>,
    [left, bias, result]: [sgemm::Matrix; 3],
    [rows, columns]: [Range<usize>; 2],
) {
    let mut panel = [[simd.floats([0.0; LANES]); VECTORS]; PANEL_DEPTH];
    for terms in blocks(0..weights.depth, PANEL_DEPTH) {
        for own in blocks(columns.clone(), VECTORS * LANES) {
            match weights.bits {
                4 => dequantize::<4, VECTORS>(simd, weights, &terms, &own, &mut panel),
                _ => dequantize::<8, VECTORS>(simd, weights, &terms, &own, &mut panel),
            }
            let (addend, result) =
                (if terms.start == 0 { bias } else { result }, result.starting_at(0, own.start));
            let output =
                Output { addend: addend.starting_at(0, own.start), result, scale: 1.0, width: own.len() };
            // SAFETY: the conditions are this function's own.
            unsafe {
                microkernel(&left.starting_at(0, terms.start), &panel[..terms.len()], rows.clone(), &output)
            };
        }
    }
}

/// Fills a panel with real weights. Its columns past the last repeat that one, and its terms past the last are of no use.
#[target_feature(enable = "avx2,fma")]
fn dequantize<const BITS: usize, const VECTORS: usize>(
    simd: Avx2,
    weights: &Matrix<'_>,
    terms: &Range<usize>,
    columns: &Range<usize>,
    panel: &mut [[__m256; VECTORS]; PANEL_DEPTH],
) {
    let parts = 32 / BITS;
    for vector in 0..VECTORS {
        let mut own = [0; LANES];
        for (lane, n) in own.iter_mut().enumerate() {
            *n = (columns.start + vector * LANES + lane).min(columns.end - 1);
        }
        for run in blocks(terms.clone(), PANEL_DEPTH.min(1 << weights.block_shift)) {
            let (mut scales, mut zero_points, mut words) = ([0.0; LANES], [0.0; LANES], [0; LANES]);
            for (lane, n) in own.into_iter().enumerate() {
                let at = n * weights.blocks + (run.start >> weights.block_shift);
                scales[lane] = weights.scales[at];
                zero_points[lane] = match weights.zero_points {
                    ZeroPoints::Fixed(zero_point) => zero_point,
                    ZeroPoints::PerBlock(all) => all[at],
                };
            }
            let (scales, zero_points) = (simd.floats(scales), simd.floats(zero_points));
            for first in run.step_by(parts) {
                for (word, n) in words.iter_mut().zip(own) {
                    *word = weights.word(n, first * BITS / 8);
                }
                let stored = simd.words(words);
                for (part, row) in panel[first - terms.start..][..parts].iter_mut().enumerate() {
                    let levels = simd.masked(simd.shift_right(stored, part * BITS), (1 << BITS) - 1);
                    row[vector] = simd.mul(_mm256_sub_ps(levels, zero_points), scales);
                }
            }
        }
    }
}
