//! Linear layers of `f32` rows and constant weights of 4 or 8 bits, which stay that narrow in memory.

#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod gemm;
mod gemv;
mod matrix;
mod vector;

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use self::matrix::{Matrix, ZeroPoints};
#[cfg(target_arch = "x86_64")]
use self::vector::Avx2;
use self::vector::{Floats, LANES, Portable, Simd};
use super::frame::{Frame, GRAIN, Loop, blocks};
use crate::error::Result;
use crate::op::{Operand, QuantizedWeights};
use crate::tensor::{DType, Tensor, TensorDesc};

/// With more rows than this, dequantizing each weight once is faster than widening it for every few rows.
const MAX_GEMV_ROWS: usize = 8;

/// The columns that threads share out: a cache line of each row of the result.
const TILE_COLUMNS: usize = 16;

/// The fewest multiplications that are worth waking another thread for.
const MULTIPLICATIONS_PER_THREAD: usize = 1 << 16;

/// The tensors behind a [`Matrix`].
pub(in super::super) struct Weights {
    bits: usize,
    depth: usize,
    columns: usize,
    block: Option<usize>,
    is_signed: bool,
    stored: Tensor,
    pitch: usize,
    scales: Tensor,
    /// Those of the unsigned weights, if they vary, and otherwise the one that they have.
    zero_points: Option<Tensor>,
    zero_point: f32,
}

impl Weights {
    pub fn new(weights: &QuantizedWeights<'_>) -> Result<Self> {
        let &QuantizedWeights { bits, depth, columns, block, is_signed, .. } = weights;
        let ((stored, pitch), blocks) = (weights.stored_columns()?, weights.blocks());
        let by_columns = TensorDesc::dense(DType::F32, &[blocks, columns], [1, 0].into_iter())?;
        let table = |value: &dyn Fn(usize, usize) -> f32| {
            let mut table = Tensor::zeros(by_columns)?;
            for (at, slot) in bytemuck::cast_slice_mut(table.bytes_mut()).iter_mut().enumerate() {
                *slot = value(at % blocks, at / blocks);
            }
            Result::Ok(table)
        };
        let scales = match weights.scale_tensor().filter(|scales| scales.desc().same_layout(&by_columns)) {
            Some(scales) => scales.clone(),
            None => table(&|block, n| weights.scale(block, n))?,
        };
        let offset = if is_signed { (1 << (bits - 1)) as f32 } else { 0.0 };
        let (zero_point, zero_points) = match weights.fixed_zero_point() {
            Some(zero_point) => (zero_point as f32 + offset, None),
            None => (0.0, Some(table(&|block, n| weights.zero_point(block, n) + offset)?)),
        };
        Ok(Self { bits, depth, columns, block, is_signed, stored, pitch, scales, zero_points, zero_point })
    }

    fn matrix(&self) -> Matrix<'_> {
        Matrix {
            bits: self.bits,
            depth: self.depth,
            block_shift: self.block.map_or(usize::BITS - 1, usize::ilog2),
            bytes: self.stored.bytes(),
            pitch: self.pitch,
            sign_bits: u32::from(self.is_signed) * if self.bits == 4 { 0x8888_8888 } else { 0x8080_8080 },
            blocks: self.scales.dims()[0],
            scales: bytemuck::cast_slice(self.scales.bytes()),
            zero_points: match &self.zero_points {
                Some(table) => ZeroPoints::PerBlock(bytemuck::cast_slice(table.bytes())),
                None => ZeroPoints::Fixed(self.zero_point),
            },
        }
    }

    /// Whether this many rows run as a GEMM, and not as dot products.
    pub fn runs_as_gemm(rows: usize) -> bool {
        rows > MAX_GEMV_ROWS && super::has_avx2()
    }

    /// The `f32` elements of scratch memory for this many rows.
    pub fn scratch_len(&self, rows: usize) -> usize {
        if Self::runs_as_gemm(rows) { 0 } else { rows * gemv::spread_length(&self.matrix()) * LANES }
    }
}

/// Computes `source * weights + bias`.
pub(in super::super) struct WeightOnly {
    /// The source, the bias, the result and the scratch memory, all row-major `f32`. Only the last may be empty.
    pub tensors: [Operand; 4],
    pub weights: Arc<Weights>,
    /// Whether the processor has AVX-512, and oneDNN has not been told to leave it unused.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub has_avx512: bool,
}

impl Loop for WeightOnly {
    fn tensors(&self) -> &[Operand] {
        &self.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let (matrix, columns) = (self.weights.matrix(), self.weights.columns);
        let rows = self.tensors[0].desc.len() / matrix.depth;
        let addresses = self.tensors.each_ref().map(|tensor| frame.address(&tensor.source));
        let job = Job { matrix, rows, columns, addresses };
        // SAFETY: the conditions are this function's own.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if let Some(simd) = Avx2::detect() {
                return match Weights::runs_as_gemm(rows) {
                    true => job.gemm(simd, self.has_avx512, frame),
                    false => job.gemv(frame, &|rows| job.spread_with_avx2(rows), &|own| {
                        job.dots_with_avx2(simd, own)
                    }),
                };
            }
            job.gemv(frame, &|rows| job.spread(rows), &|own| job.dots(Portable, own));
        }
    }
}

/// One launch. Its unsafe methods have the conditions of [`Loop::run`], and write only their own rows or columns.
struct Job<'a> {
    matrix: Matrix<'a>,
    rows: usize,
    columns: usize,
    /// Those of [`WeightOnly::tensors`].
    addresses: [usize; 4],
}

type Work<'a> = &'a (dyn Fn(Range<usize>) + Sync);

impl Job<'_> {
    /// Shares out the rows to `spread`, and then the columns to `multiply`.
    fn gemv(&self, frame: &Frame<'_>, spread: Work<'_>, multiply: Work<'_>) {
        frame.threads.share(self.rows, GRAIN / self.matrix.depth, spread);
        let grain = MULTIPLICATIONS_PER_THREAD / (self.rows * self.matrix.depth * TILE_COLUMNS);
        frame.threads.share(self.columns.div_ceil(TILE_COLUMNS), grain, &|tiles| {
            multiply(tiles.start * TILE_COLUMNS..self.columns.min(tiles.end * TILE_COLUMNS));
        });
    }

    #[inline(always)]
    unsafe fn spread(&self, rows: Range<usize>) {
        let ([source, .., scratch], length) = (self.addresses, gemv::spread_length(&self.matrix));
        for row in rows {
            // SAFETY: the source and the scratch memory have this row.
            let (values, vectors) = unsafe {
                let values = slice::from_raw_parts(
                    (source as *const f32).add(row * self.matrix.depth),
                    self.matrix.depth,
                );
                (values, slice::from_raw_parts_mut((scratch as *mut Floats).add(row * length), length))
            };
            match self.matrix.bits {
                4 => gemv::spread::<4>(&self.matrix, values, vectors),
                _ => gemv::spread::<8>(&self.matrix, values, vectors),
            }
        }
    }

    #[inline(always)]
    unsafe fn dots<S: Simd>(&self, simd: S, columns: Range<usize>) {
        // SAFETY: the conditions are this function's own.
        unsafe {
            match (self.matrix.bits, self.matrix.block_shift) {
                (4, 4) => self.dots_of::<S, 4, 4>(simd, columns),
                (4, 5) => self.dots_of::<S, 4, 2>(simd, columns),
                (4, _) => self.dots_of::<S, 4, 1>(simd, columns),
                (_, 4) => self.dots_of::<S, 8, 2>(simd, columns),
                _ => self.dots_of::<S, 8, 1>(simd, columns),
            }
        }
    }

    #[inline(always)]
    unsafe fn dots_of<S: Simd, const BITS: usize, const BLOCKS: usize>(
        &self,
        simd: S,
        columns: Range<usize>,
    ) {
        for tile in blocks(columns, TILE_COLUMNS) {
            for rows in blocks(0..self.rows, 4) {
                // SAFETY: the conditions are this function's own.
                unsafe {
                    match rows.len() {
                        1 => self.tile::<S, BITS, BLOCKS, 1, 4>(simd, rows, tile.clone()),
                        2 => self.tile::<S, BITS, BLOCKS, 2, 2>(simd, rows, tile.clone()),
                        _ => self.tile::<S, BITS, BLOCKS, 4, 1>(simd, rows, tile.clone()),
                    }
                }
            }
        }
    }

    /// Where there are too few rows or columns for a step, the last is computed again.
    #[inline(always)]
    unsafe fn tile<
        S: Simd,
        const BITS: usize,
        const BLOCKS: usize,
        const ROWS: usize,
        const COLUMNS: usize,
    >(
        &self,
        simd: S,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        let ([_, bias, result, scratch], length) = (self.addresses, gemv::spread_length(&self.matrix));
        let (rows, mut spread) = (clamped::<ROWS>(rows.start, rows.end), [&[][..]; ROWS]);
        // SAFETY: the tensors have these rows and columns.
        unsafe {
            for (vectors, row) in spread.iter_mut().zip(rows) {
                *vectors = slice::from_raw_parts((scratch as *const Floats).add(row * length), length);
            }
            for first in columns.clone().step_by(COLUMNS) {
                let own = clamped::<COLUMNS>(first, columns.end);
                let dots = gemv::dots::<S, BITS, BLOCKS, ROWS, COLUMNS>(simd, &self.matrix, spread, own);
                for (n, dots) in own.into_iter().zip(dots) {
                    for (row, dot) in rows.into_iter().zip(dots) {
                        *(result as *mut f32).add(row * self.columns + n) =
                            dot + *(bias as *const f32).add(n);
                    }
                }
            }
        }
    }
}

/// The numbers from `first` on, of which none reaches `end`.
#[inline(always)]
fn clamped<const COUNT: usize>(first: usize, end: usize) -> [usize; COUNT] {
    let mut numbers = [0; COUNT];
    for (at, number) in numbers.iter_mut().enumerate() {
        *number = (first + at).min(end - 1);
    }
    numbers
}

#[cfg(target_arch = "x86_64")]
impl Job<'_> {
    #[target_feature(enable = "avx2,fma")]
    unsafe fn spread_with_avx2(&self, rows: Range<usize>) {
        // SAFETY: the conditions are this function's own.
        unsafe { self.spread(rows) }
    }

    #[target_feature(enable = "avx2,fma")]
    unsafe fn dots_with_avx2(&self, simd: Avx2, columns: Range<usize>) {
        // SAFETY: the conditions are this function's own.
        unsafe { self.dots(simd, columns) }
    }

    /// Each thread takes a run of tiles, which go across the columns and then down the blocks of rows.
    unsafe fn gemm(&self, simd: Avx2, has_avx512: bool, frame: &Frame<'_>) {
        let (down, across) = (self.rows.div_ceil(gemm::BLOCK_ROWS), self.columns.div_ceil(TILE_COLUMNS));
        let grain = MULTIPLICATIONS_PER_THREAD / (self.rows / down * self.matrix.depth * TILE_COLUMNS);
        frame.threads.share(down * across, grain, &|tiles| {
            let matrices = [(0, self.matrix.depth), (1, 0), (2, self.columns)].map(|(tensor, pitch)| {
                super::sgemm::Matrix { start: self.addresses[tensor] as *mut f32, strides: [pitch, 1] }
            });
            for block in tiles.start / across..tiles.end.div_ceil(across) {
                let rows = self.rows * block / down..self.rows * (block + 1) / down;
                let column =
                    |tile: usize| self.columns.min(tile.saturating_sub(block * across) * TILE_COLUMNS);
                let (weights, own) = (&self.matrix, [rows, column(tiles.start)..column(tiles.end)]);
                // SAFETY: each tile is one thread's, and the caller vouches for the rest.
                unsafe {
                    match has_avx512 {
                        true => gemm::multiply(simd, avx512::multiply_panel, weights, matrices, own),
                        false => gemm::multiply(simd, super::sgemm::multiply_panel, weights, matrices, own),
                    }
                }
            }
        });
    }
}
