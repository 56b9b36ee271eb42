//! Dot products of a few rows with each column, which read the weights once and widen them in registers.
//!
//! A *chunk* is one vector of stored weights, so each lane has 8 or 4 consecutive ones. A mask picks the same one out of every
//! lane, without a shift: the rows are [`spread`] beforehand so that their order and their size make up for both.

use std::array::from_fn;

use super::matrix::{Matrix, ZeroPoints, padded};
use super::vector::{Floats, LANES, Simd, Words};

const CHUNK_BYTES: usize = 4 * LANES;

/// How far prefetches run ahead, beyond the columns at hand.
const PREFETCH_BYTES: usize = 2048;

/// The vectors that [`spread`] makes of one row.
pub(super) fn spread_length(matrix: &Matrix<'_>) -> usize {
    let parts = 32 / matrix.bits;
    matrix.depth.div_ceil(LANES * parts) * (parts + 1)
}

/// The bits below weight `part` of a lane, once the lane's upper half has been moved down.
const fn shift(part: usize, bits: usize) -> usize {
    part * bits % 16
}

/// For each chunk, writes a vector for each weight of a lane, and then one of the negated sum of each lane's activations.
/// That is multiplied by the zero point, if there is only one.
#[inline(always)]
pub(super) fn spread<const BITS: usize>(matrix: &Matrix<'_>, row: &[f32], vectors: &mut [Floats]) {
    let parts = 32 / BITS;
    let factor = if let ZeroPoints::Fixed(zero_point) = matrix.zero_points { zero_point } else { 1.0 };
    for (values, vectors) in row.chunks(LANES * parts).zip(vectors.chunks_exact_mut(parts + 1)) {
        let (values, mut sums): ([f32; 8 * LANES], Floats) = (padded(values), [0.0; LANES]);
        for (part, vector) in vectors[..parts].iter_mut().enumerate() {
            let own: Floats = from_fn(|lane| values[lane * parts + part]);
            *vector = own.map(|value| value / (1 << shift(part, BITS)) as f32);
            sums = from_fn(|lane| sums[lane] - own[lane]);
        }
        vectors[parts] = sums.map(|sum| sum * factor);
    }
}

/// The dot products of `ROWS` spread rows with the `columns`. A chunk spans `BLOCKS` blocks, or lies within one.
///
/// Several rows or columns give the processor independent sums to work on. No closure is used where speed matters, since it
/// would not get the caller's instruction set.
#[inline(always)]
pub(super) fn dots<
    S: Simd,
    const BITS: usize,
    const BLOCKS: usize,
    const ROWS: usize,
    const COLUMNS: usize,
>(
    simd: S,
    matrix: &Matrix<'_>,
    rows: [&[Floats]; ROWS],
    columns: [usize; COLUMNS],
) -> [[f32; ROWS]; COLUMNS] {
    let (parts, mut totals) = (32 / BITS, [[simd.floats([0.0; LANES]); ROWS]; COLUMNS]);
    let (zero_points, has_zero_points) = match matrix.zero_points {
        ZeroPoints::Fixed(_) => (matrix.scales, false),
        ZeroPoints::PerBlock(zero_points) => (zero_points, true),
    };
    let whole = matrix.depth / (LANES * parts);
    assert!(whole == 0 || (((whole - 1) * LANES * parts) >> matrix.block_shift) + BLOCKS <= matrix.blocks);
    let (mut bytes, mut parameters) = ([matrix.bytes; COLUMNS], [[matrix.scales; 2]; COLUMNS]);
    for (at, n) in columns.into_iter().enumerate() {
        let blocks = n * matrix.blocks..(n + 1) * matrix.blocks;
        bytes[at] = &matrix.bytes[n * matrix.pitch..][..whole * CHUNK_BYTES];
        parameters[at] = [&matrix.scales[blocks.clone()], &zero_points[blocks]];
    }
    for row in rows {
        assert!(row.len() >= whole * (parts + 1));
    }

    for chunk in 0..whole {
        let (block, mut own) = ((chunk * LANES * parts) >> matrix.block_shift, rows);
        let (mut words, mut read) = ([simd.words([0; LANES]); COLUMNS], [[&[0.0; BLOCKS]; 2]; COLUMNS]);
        // SAFETY: the assertions and the slicing above cover the last chunk.
        unsafe {
            for row in &mut own {
                *row = row.get_unchecked(chunk * (parts + 1)..(chunk + 1) * (parts + 1));
            }
            for at in 0..COLUMNS {
                let first = bytes[at].as_ptr().add(chunk * CHUNK_BYTES);
                words[at] = simd.xor(simd.words(first.cast::<Words>().read_unaligned()), matrix.sign_bits);
                let [scales, zero_points] = parameters[at];
                read[at] = [&*scales.as_ptr().add(block).cast(), &*zero_points.as_ptr().add(block).cast()];
            }
        }
        // The columns after these are fetched in the order of memory, at the pace at which these are read.
        for line in 0..COLUMNS.div_ceil(2) {
            let ahead =
                COLUMNS * (matrix.pitch + chunk * CHUNK_BYTES) + PREFETCH_BYTES + line * 2 * CHUNK_BYTES;
            simd.prefetch(bytes[0].as_ptr().wrapping_add(ahead));
        }
        let ahead = COLUMNS * (matrix.blocks + block) + PREFETCH_BYTES / 16;
        simd.prefetch(parameters[0][0].as_ptr().wrapping_add(ahead).cast());
        add_chunk::<S, BITS, BLOCKS, ROWS, COLUMNS>(simd, &mut totals, own, words, read, has_zero_points);
    }
    if whole * LANES * parts < matrix.depth {
        let block = (whole * LANES * parts) >> matrix.block_shift;
        let words = columns.map(|n| simd.words(matrix.words(n, whole * CHUNK_BYTES)));
        let last = parameters.map(|both| both.map(|values| padded(&values[block..])));
        let own = rows.map(|row| &row[whole * (parts + 1)..][..parts + 1]);
        let read = last.each_ref().map(|both| both.each_ref());
        add_chunk::<S, BITS, BLOCKS, ROWS, COLUMNS>(simd, &mut totals, own, words, read, has_zero_points);
    }
    let mut dots = [[0.0; ROWS]; COLUMNS];
    for column in 0..COLUMNS {
        for row in 0..ROWS {
            dots[column][row] = simd.sum(totals[column][row]);
        }
    }
    dots
}

/// `parameters` are each column's scales and zero points.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "each index picks from several arrays")]
fn add_chunk<S: Simd, const BITS: usize, const BLOCKS: usize, const ROWS: usize, const COLUMNS: usize>(
    simd: S,
    totals: &mut [[S::Float; ROWS]; COLUMNS],
    rows: [&[Floats]; ROWS],
    mut words: [S::Word; COLUMNS],
    parameters: [[&[f32; BLOCKS]; 2]; COLUMNS],
    has_zero_points: bool,
) {
    let (parts, mut sums) = (32 / BITS, *totals);
    for column in 0..COLUMNS {
        for row in 0..ROWS {
            sums[column][row] = simd.floats(rows[row][parts]);
            if has_zero_points {
                sums[column][row] = simd.mul(sums[column][row], simd.repeat(parameters[column][1]));
            }
        }
    }
    for half in 0..2 {
        for part in half * parts / 2..(half + 1) * parts / 2 {
            for column in 0..COLUMNS {
                let weights = simd.masked(words[column], ((1 << BITS) - 1) << shift(part, BITS));
                for row in 0..ROWS {
                    sums[column][row] =
                        simd.mul_add(weights, simd.floats(rows[row][part]), sums[column][row]);
                }
            }
        }
        for word in &mut words {
            *word = simd.shift_right(*word, 16);
        }
    }
    for column in 0..COLUMNS {
        let scales = simd.repeat(parameters[column][0]);
        for row in 0..ROWS {
            totals[column][row] = simd.mul_add(sums[column][row], scales, totals[column][row]);
        }
    }
}
