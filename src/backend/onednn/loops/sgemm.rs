//! Batches of small `f32` matrix products with AVX2, for attention.
//!
//! oneDNN's AVX2 kernel is built for large matrices, and copies both factors. This reads the left one where it lies,
//! and needs nothing made for each shape.

use std::arch::x86_64::*;
use std::array;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::frame::{Frame, Loop, blocks};
use super::simd::has_avx2;
use crate::error::Result;
use crate::op::Operand;
use crate::tensor::TensorDesc;

/// The columns of a panel of the right factor: two vectors.
pub(super) const COLUMNS: usize = 16;

/// The rows of the microkernel. Their accumulators fill twelve of the sixteen registers.
const ROWS: usize = 6;

/// The rows that share one copy of a panel.
const BLOCK_ROWS: usize = 32 * ROWS;

/// The fewest multiplications that are worth waking another thread for.
const MULTIPLICATIONS_PER_THREAD: usize = 1 << 18;

/// One term's values for the columns of a panel.
pub(super) type PanelRow = [__m256; 2];

/// A matrix in memory. Its strides are in elements.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub start: *mut f32,
    pub strides: [usize; 2],
}

impl Matrix {
    pub fn at(self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_add(row * self.strides[0] + column * self.strides[1])
    }

    pub fn starting_at(self, row: usize, column: usize) -> Self {
        Self { start: self.at(row, column), ..self }
    }
}

/// Computes `left * right * scale + addend`.
pub(in super::super) struct Sgemm {
    /// The left factor, the right one, the addend and the result.
    tensors: [Operand; 4],
    /// For each of them, the offset of every matrix of the batch.
    offsets: [Vec<usize>; 4],
    scale: f32,
}

impl Sgemm {
    /// The most terms of a sum. A panel of this depth fits in the L1 cache.
    pub const MAX_DEPTH: usize = 512;

    /// The tensors are `f32`, have the same leading axes and are not empty. The result's columns are neighbours,
    /// and the addend's are neighbours or all the same element.
    ///
    /// # Panics
    /// If the processor lacks AVX2, or the sums are deeper than [`MAX_DEPTH`](Self::MAX_DEPTH).
    pub fn new(tensors: [Operand; 4], scale: f32) -> Result<Self> {
        let leading = tensors[0].desc.rank() - 2;
        assert!(has_avx2() && tensors[0].dims()[leading + 1] <= Self::MAX_DEPTH);
        let [left, right, addend, result] = tensors.each_ref().map(|Operand { desc, .. }| {
            let batch =
                TensorDesc::strided(desc.dtype(), &desc.dims()[..leading], &desc.strides()[..leading]);
            batch.map(|batch| batch.offsets().collect())
        });
        Ok(Self { offsets: [left?, right?, addend?, result?], tensors, scale })
    }
}

impl Loop for Sgemm {
    fn tensors(&self) -> &[Operand] {
        &self.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let last_two = |axes: &[usize]| *axes.last_chunk::<2>().expect("they are matrices");
        let [[height, depth], [_, width], ..] = self.tensors.each_ref().map(|each| last_two(each.dims()));
        let (down, across) = (height.div_ceil(BLOCK_ROWS), (width / COLUMNS).max(1));
        let grain = MULTIPLICATIONS_PER_THREAD / (height.min(BLOCK_ROWS) * depth * COLUMNS);
        let addresses = self.tensors.each_ref().map(|each| frame.address(&each.source));
        frame.threads.share(self.offsets[0].len() * down * across, grain, &|own| {
            for block in own {
                let [left, right, addend, result] = array::from_fn(|at| Matrix {
                    start: (addresses[at] as *mut f32).wrapping_add(self.offsets[at][block / across / down]),
                    strides: last_two(self.tensors[at].desc.strides()),
                });
                let (row, panel) = (block / across % down * BLOCK_ROWS, block % across);
                // The last block also takes the columns that are left, as a panel that ends where the result does.
                let end = if panel + 1 == across { width } else { (panel + 1) * COLUMNS };
                for columns in blocks(panel * COLUMNS..end, COLUMNS) {
                    let first = columns.end.saturating_sub(COLUMNS);
                    let from = |matrix: Matrix| matrix.starting_at(0, first);
                    let output = Output {
                        addend: from(addend),
                        result: from(result),
                        scale: self.scale,
                        width: columns.end - first,
                    };
                    // SAFETY: `new` checked the depth and found AVX2, each block is one thread's, and the caller
                    // vouches for the tensors.
                    unsafe {
                        multiply([left, from(right)], row..height.min(row + BLOCK_ROWS), depth, &output)
                    };
                }
            }
        });
    }
}

/// The columns of the result that one panel gives, and what is applied to their sums.
pub(super) struct Output {
    pub addend: Matrix,
    pub result: Matrix,
    pub scale: f32,
    pub width: usize,
}

/// Computes some rows of `output`.
///
/// # Safety
/// The matrices have those elements, and `depth` is at most [`Sgemm::MAX_DEPTH`].
#[target_feature(enable = "avx2,fma")]
unsafe fn multiply([left, right]: [Matrix; 2], rows: Range<usize>, depth: usize, output: &Output) {
    let mut panel = [MaybeUninit::<PanelRow>::uninit(); Sgemm::MAX_DEPTH];
    let panel = panel.as_mut_ptr().cast::<PanelRow>();
    // SAFETY: the conditions are this function's own, and every term of the panel is written before it is read.
    unsafe {
        pack(right, depth, output.width, panel);
        multiply_panel(&left, std::slice::from_raw_parts(panel, depth), rows, output);
    }
}

/// Computes some rows of `output` from a panel of the right factor. The addend may be the result itself.
///
/// # Safety
/// The matrices have those elements.
#[target_feature(enable = "avx2,fma")]
pub(super) unsafe fn multiply_panel(left: &Matrix, panel: &[PanelRow], rows: Range<usize>, output: &Output) {
    // SAFETY: the conditions are this function's own.
    unsafe {
        for rows in blocks(rows, ROWS) {
            let kernel = match rows.len() {
                1 => microkernel::<1>,
                2 => microkernel::<2>,
                3 => microkernel::<3>,
                4 => microkernel::<4>,
                5 => microkernel::<5>,
                _ => microkernel::<ROWS>,
            };
            kernel(left, panel, output, rows.start);
        }
    }
}

/// Copies `depth` rows of a matrix into a panel. The columns from `width` on repeat the last one.
///
/// # Safety
/// The matrix has those elements, and the panel has room for them.
#[target_feature(enable = "avx2,fma")]
unsafe fn pack(right: Matrix, depth: usize, width: usize, panel: *mut PanelRow) {
    let columns: [_; COLUMNS] = array::from_fn(|column| right.at(0, column.min(width - 1)));
    // SAFETY: the conditions are this function's own.
    unsafe {
        if right.strides[1] == 1 && width == COLUMNS {
            for term in 0..depth {
                panel.add(term).write(right.at(term, 0).cast::<PanelRow>().read_unaligned());
            }
            return;
        }
        // Where terms are neighbours, four of them are transposed at a time.
        let transposed = if right.strides[0] == 1 { depth - depth % 4 } else { 0 };
        for term in (0..transposed).step_by(4) {
            for half in 0..2 {
                let load = |at: usize| {
                    _mm256_loadu2_m128(columns[8 * half + at + 4].add(term), columns[8 * half + at].add(term))
                };
                let (a, b, c, d) = (load(0), load(1), load(2), load(3));
                let (low, high) = (_mm256_unpacklo_ps(a, c), _mm256_unpacklo_ps(b, d));
                let (next_low, next_high) = (_mm256_unpackhi_ps(a, c), _mm256_unpackhi_ps(b, d));
                let store = |at: usize, values| panel.add(term + at).cast::<__m256>().add(half).write(values);
                store(0, _mm256_unpacklo_ps(low, high));
                store(1, _mm256_unpackhi_ps(low, high));
                store(2, _mm256_unpacklo_ps(next_low, next_high));
                store(3, _mm256_unpackhi_ps(next_low, next_high));
            }
        }
        for term in transposed..depth {
            let values = columns.map(|column| *column.add(term * right.strides[0]));
            panel.add(term).write(bytemuck::cast(values));
        }
    }
}

/// # Safety
/// `left` and `output` have `HEIGHT` rows from `first` on, and those of `left` are as deep as the panel.
#[target_feature(enable = "avx2,fma")]
unsafe fn microkernel<const HEIGHT: usize>(left: &Matrix, panel: &[PanelRow], output: &Output, first: usize) {
    let left = left.starting_at(first, 0);
    let mut sums = [[_mm256_setzero_ps(); 2]; HEIGHT];
    // SAFETY: the conditions are this function's own.
    unsafe {
        for (term, right) in panel.iter().enumerate() {
            for (row, sums) in sums.iter_mut().enumerate() {
                let value = _mm256_set1_ps(*left.at(row, term));
                *sums =
                    [_mm256_fmadd_ps(value, right[0], sums[0]), _mm256_fmadd_ps(value, right[1], sums[1])];
            }
        }
        let &Output { addend, result, scale, width } = output;
        let (addend, result) = (addend.starting_at(first, 0), result.starting_at(first, 0));
        if width == COLUMNS {
            for (row, &sums) in sums.iter().enumerate() {
                let terms = match addend.strides[1] {
                    0 => [_mm256_set1_ps(*addend.at(row, 0)); 2],
                    _ => addend.at(row, 0).cast::<PanelRow>().read_unaligned(),
                };
                let half =
                    |at: usize| _mm256_add_ps(_mm256_mul_ps(sums[at], _mm256_set1_ps(scale)), terms[at]);
                result.at(row, 0).cast::<PanelRow>().write_unaligned([half(0), half(1)]);
            }
            return;
        }
        // Indexing the accumulators themselves would keep them in memory during the loop.
        for (row, &sums) in std::hint::black_box(sums).iter().enumerate() {
            for (column, sum) in bytemuck::cast::<_, [f32; COLUMNS]>(sums)[..width].iter().enumerate() {
                *result.at(row, column) = sum * scale + *addend.at(row, column);
            }
        }
    }
}
