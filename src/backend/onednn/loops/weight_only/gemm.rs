//! Many rows with AVX2: a panel of weights at a time is dequantized into the L1 cache, for a microkernel.

use std::arch::x86_64::*;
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
    // Fewer rows leave room in the L2 cache for more of their terms, so the weights are read in longer runs.
    let cached_depth = PANEL_DEPTH * (BLOCK_ROWS / rows.len().max(1)).max(1);
    for cached in blocks(0..weights.depth, cached_depth) {
        for own in blocks(columns.clone(), VECTORS * LANES) {
            for terms in blocks(cached.clone(), PANEL_DEPTH) {
                match weights.bits {
                    4 => dequantize::<4, VECTORS>(simd, weights, &terms, &own, &mut panel),
                    _ => dequantize::<8, VECTORS>(simd, weights, &terms, &own, &mut panel),
                }
                let addend = if terms.start == 0 { bias } else { result }.starting_at(0, own.start);
                let output =
                    Output { addend, result: result.starting_at(0, own.start), scale: 1.0, width: own.len() };
                let left = left.starting_at(0, terms.start);
                // SAFETY: the conditions are this function's own.
                unsafe { microkernel(&left, &panel[..terms.len()], rows.clone(), &output) };
            }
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
        let mut words = [[_mm256_setzero_si256(); LANES]; PANEL_DEPTH / 4 / LANES];
        for (words, first) in words.iter_mut().zip(terms.clone().step_by(parts * LANES)) {
            for (line, n) in words.iter_mut().zip(own) {
                *line = simd.words(weights.words(n, first * BITS / 8));
                // The columns of the next panel are too far apart for the processor to foresee.
                let ahead = (n + VECTORS * LANES) * weights.pitch + first * BITS / 8;
                simd.prefetch(weights.bytes.as_ptr().wrapping_add(ahead));
            }
            *words = transposed(*words);
        }
        for run in blocks(terms.clone(), PANEL_DEPTH.min(1 << weights.block_shift)) {
            let (mut scales, mut zero_points) = ([0.0; LANES], [0.0; LANES]);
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
                let stored = words.as_flattened()[(first - terms.start) / parts];
                for (part, row) in panel[first - terms.start..][..parts].iter_mut().enumerate() {
                    let levels = simd.masked(simd.shift_right(stored, part * BITS), (1 << BITS) - 1);
                    row[vector] = simd.mul(_mm256_sub_ps(levels, zero_points), scales);
                }
            }
        }
    }
}

/// Transposes 8 x 8 words.
#[target_feature(enable = "avx2")]
fn transposed([a, b, c, d, e, f, g, h]: [__m256i; LANES]) -> [__m256i; LANES] {
    let halves = |[a, b, c, d]: [__m256i; 4]| {
        let (low, high) = (
            [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)],
            [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)],
        );
        [
            _mm256_unpacklo_epi64(low[0], low[1]),
            _mm256_unpackhi_epi64(low[0], low[1]),
            _mm256_unpacklo_epi64(high[0], high[1]),
            _mm256_unpackhi_epi64(high[0], high[1]),
        ]
    };
    let (upper, lower, mut rows) = (halves([a, b, c, d]), halves([e, f, g, h]), [a; LANES]);
    for row in 0..4 {
        rows[row] = _mm256_permute2x128_si256::<0x20>(upper[row], lower[row]);
        rows[row + 4] = _mm256_permute2x128_si256::<0x31>(upper[row], lower[row]);
    }
    rows
}
