//! The GEMM's microkernel for AVX-512. It adds the terms in the order of [`sgemm`]'s, so both give the same bits.

use std::arch::x86_64::*;
use std::ops::Range;

use super::super::frame::blocks;
use super::super::sgemm::{self, Output};

/// The rows of the microkernel. Their accumulators fill half of the registers.
const ROWS: usize = 8;

/// One term's values for the 32 columns of a panel.
pub(super) type PanelRow = [__m256; 4];

/// As [`sgemm::multiply_panel`], for a scale of 1 and an addend whose columns are neighbours.
///
/// # Safety
/// The matrices have those elements.
#[target_feature(enable = "avx512f")]
pub(super) unsafe fn multiply_panel(
    left: &sgemm::Matrix,
    panel: &[PanelRow],
    rows: Range<usize>,
    output: &Output,
) {
    let present = u32::MAX >> (32 - output.width);
    for rows in blocks(rows, ROWS) {
        // Rows past the end repeat the last one, and are not stored.
        let mut starts = [left.start; ROWS];
        for (at, start) in starts.iter_mut().enumerate() {
            *start = left.at((rows.start + at).min(rows.end - 1), 0);
        }
        let mut sums = [[_mm512_setzero_ps(); 2]; ROWS];
        // SAFETY: the conditions are this function's own, and the masks leave out the columns past the last.
        unsafe {
            for (term, right) in panel.iter().enumerate() {
                let right =
                    [_mm512_loadu_ps(right.as_ptr().cast()), _mm512_loadu_ps(right[2..].as_ptr().cast())];
                for (sums, start) in sums.iter_mut().zip(starts) {
                    let value = _mm512_set1_ps(*start.add(term));
                    *sums = [
                        _mm512_fmadd_ps(value, right[0], sums[0]),
                        _mm512_fmadd_ps(value, right[1], sums[1]),
                    ];
                }
            }
            for at in 0..2 * ROWS {
                let (row, column) = (rows.start + at / 2, at % 2 * 16);
                let mask = if row < rows.end { (present >> column) as u16 } else { 0 };
                let addend = _mm512_maskz_loadu_ps(mask, output.addend.at(row, column));
                _mm512_mask_storeu_ps(
                    output.result.at(row, column),
                    mask,
                    _mm512_add_ps(sums[at / 2][at % 2], addend),
                );
            }
        }
    }
}
