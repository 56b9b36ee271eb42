//! The packed weights, and the microkernel that multiplies them by rows of 16-bit values.

use std::arch::x86_64::*;
use std::array;

use bytemuck::cast;

/// The output channels of a panel: two vectors of `i32`.
pub(super) const COLUMNS: usize = 16;

/// The rows of the microkernel. Their accumulators fill twelve of the sixteen registers.
pub(super) const ROWS: usize = 6;

/// For each column of a panel, the weights of two neighbouring terms.
pub(super) type Pairs = [__m256i; 2];

/// One row's accumulators for the columns of a panel.
pub(super) type Accumulators = [__m256i; 2];

/// The weights of [`COLUMNS`] output channels. They stay bytes until they are used, which halves their memory.
pub(super) struct Panel {
    pairs: Vec<[[i8; 2]; COLUMNS]>,
    zero_points: [[i16; 2]; COLUMNS],
}

impl Panel {
    /// A panel of `depth` terms whose real values are all 0.
    pub fn new(depth: usize, zero_points: [i8; COLUMNS]) -> Self {
        let zeros = zero_points.map(|zero_point| [zero_point; 2]);
        Self { pairs: vec![zeros; depth.div_ceil(2)], zero_points: zeros.map(|pair| pair.map(i16::from)) }
    }

    pub fn set(&mut self, term: usize, column: usize, stored: i8) {
        self.pairs[term / 2][column][term % 2] = stored;
    }

    /// A weight less its zero point.
    pub fn get(&self, term: usize, column: usize) -> i16 {
        i16::from(self.pairs[term / 2][column][term % 2]) - self.zero_points[column][0]
    }

    /// Writes the weights less their zero points.
    #[target_feature(enable = "avx2")]
    pub fn widen(&self, wide: &mut [Pairs]) {
        let zero_points: Pairs = cast(self.zero_points);
        for (wide, &narrow) in wide.iter_mut().zip(&self.pairs) {
            let narrow: [__m128i; 2] = cast(narrow);
            wide[0] = _mm256_sub_epi16(_mm256_cvtepi8_epi16(narrow[0]), zero_points[0]);
            wide[1] = _mm256_sub_epi16(_mm256_cvtepi8_epi16(narrow[1]), zero_points[1]);
        }
    }

    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.pairs)
    }
}

/// Multiplies a panel by rows that start `pitch` values apart, and gives one row's sums to each of `products`.
/// Meanwhile it fetches `next`, the weights that will be needed after these, into the cache.
#[target_feature(enable = "avx2")]
pub(super) fn multiply(
    rows: &[i16],
    pitch: usize,
    panel: &[Pairs],
    next: &[u8],
    products: &mut [Accumulators],
) {
    assert!((products.len() - 1) * pitch + 2 * panel.len() <= rows.len());
    let share = next.len().div_ceil(products.len().div_ceil(ROWS));
    for (index, products) in products.chunks_mut(ROWS).enumerate() {
        let kernel = match products.len() {
            1 => microkernel::<1>,
            2 => microkernel::<2>,
            3 => microkernel::<3>,
            4 => microkernel::<4>,
            5 => microkernel::<5>,
            _ => microkernel::<ROWS>,
        };
        let ahead = (next.as_ptr().wrapping_add(index * share), share.div_ceil(panel.len()));
        // SAFETY: the assertion covers every row.
        unsafe { kernel(rows[index * ROWS * pitch..].as_ptr(), pitch, panel, ahead, products) };
    }
}

/// `ahead` is an address to prefetch, and the bytes that it moves on by with each pair of terms.
///
/// # Safety
/// Each of the rows has two values for each of the panel's pairs.
#[target_feature(enable = "avx2")]
unsafe fn microkernel<const HEIGHT: usize>(
    rows: *const i16,
    pitch: usize,
    panel: &[Pairs],
    (mut ahead, step): (*const u8, usize),
    products: &mut [Accumulators],
) {
    let rows: [*const i32; HEIGHT] = array::from_fn(|row| rows.wrapping_add(row * pitch).cast());
    let mut sums = [[_mm256_setzero_si256(); 2]; HEIGHT];
    for (pair, weights) in panel.iter().enumerate() {
        #[allow(unused_unsafe, reason = "the oldest supported Rust still needs it")]
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe {
            _mm_prefetch::<_MM_HINT_T1>(ahead.cast());
        }
        ahead = ahead.wrapping_add(step);
        for (sums, row) in sums.iter_mut().zip(rows) {
            // SAFETY: the conditions are this function's own.
            let values = _mm256_set1_epi32(unsafe { row.add(pair).read_unaligned() });
            sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(values, weights[0]));
            sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(values, weights[1]));
        }
    }
    products.copy_from_slice(&sums);
}
