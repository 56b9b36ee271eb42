//! The main loop of a convolution or a matrix product, over any kind of number.
//!
//! Both operands are first laid out so that each sum is one dot product of two contiguous slices.

use std::iter::Sum;
use std::ops::{AddAssign, Mul};

use rayon::prelude::*;

use super::index::{Index, offset};
use crate::error::{Result, error};
use crate::op::{Conv, Op, Problem};
use crate::tensor::{DType, TensorDesc};

/// The rows that share one pass over the weights.
const TILE_ROWS: usize = 16;

/// An element type of the two operands, with the type that its products accumulate in.
pub(super) trait Factor: bytemuck::Pod + Send + Sync {
    type Sum: bytemuck::Pod + Send;

    fn dot(a: &[Self], b: &[Self]) -> Self::Sum;
}

impl Factor for i16 {
    type Sum = i32;

    fn dot(a: &[Self], b: &[Self]) -> i32 {
        // An index loop vectorizes as well as iterators do, and is several times faster in unoptimized tests.
        let (b, mut sum, mut at) = (&b[..a.len()], 0, 0);
        while at < a.len() {
            sum += a[at] as i32 * b[at] as i32;
            at += 1;
        }
        sum
    }
}

impl Factor for f32 {
    type Sum = Self;

    fn dot(a: &[Self], b: &[Self]) -> Self {
        dot_in_lanes::<_, 16>(a, b)
    }
}

impl Factor for f64 {
    type Sum = Self;

    fn dot(a: &[Self], b: &[Self]) -> Self {
        dot_in_lanes::<_, 8>(a, b)
    }
}

/// The compiler does not reorder a sum of floats, so the vector lanes are spelled out.
fn dot_in_lanes<T, const LANES: usize>(a: &[T], b: &[T]) -> T
where
    T: Copy + Default + Mul<Output = T> + AddAssign + Sum,
{
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [T::default(); LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] += a[lane] * b[lane];
        }
    }
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(&a, &b)| a * b)).sum()
}

/// The layouts of the packed operands and of the sums. Only their shapes and strides matter, not their types.
pub(super) struct Layouts {
    pub src: TensorDesc,
    pub weights: TensorDesc,
    pub sums: TensorDesc,
    /// The number of terms in each sum: a GEMM's K.
    pub depth: usize,
}

impl Layouts {
    pub(super) fn new(problem: &Problem, src: &[usize], weights: &[usize]) -> Result<Self> {
        let dst = problem.dst().dims();
        if let Op::Conv(_) = problem.op() {
            let [src, weights, sums] =
                [src, weights, dst].map(|dims| TensorDesc::channels_last(DType::U8, dims));
            let weights = weights?;
            return Ok(Self { src: src?, weights, sums: sums?, depth: weights.dims()[1..].iter().product() });
        }
        let rank = weights.len();
        Ok(Self {
            src: TensorDesc::new(DType::U8, src)?,
            weights: TensorDesc::dense(DType::U8, weights, (0..rank - 2).chain([rank - 1, rank - 2]))?,
            sums: TensorDesc::new(DType::U8, dst)?,
            depth: weights[rank - 2],
        })
    }

    /// The sums, given each operand's element at an index.
    pub(super) fn multiply<T: Factor>(
        &self,
        op: &Op,
        src: impl Fn(&[usize]) -> T + Sync,
        weights: impl Fn(&[usize]) -> T + Sync,
    ) -> Result<Vec<T::Sum>> {
        let (src, weights) = (pack(&self.src, src)?, pack(&self.weights, weights)?);
        let mut sums = zeros(self.sums.len())?;
        match op {
            _ if self.depth == 0 => {}
            Op::Conv(conv) => self.convolve(conv, &src, &weights, &mut sums),
            _ => self.multiply_matrices(&src, &weights, &mut sums),
        }
        Ok(sums)
    }

    fn convolve<T: Factor>(&self, conv: &Conv, src: &[T], weights: &[T], sums: &mut [T::Sum]) {
        let &[batch, outputs, height, width] = self.sums.dims() else { unreachable!("images have 4 axes") };
        let (depth, group_outputs) = (self.depth, outputs / conv.groups);
        sums.par_chunks_mut(TILE_ROWS * outputs).enumerate().for_each(|(tile, sums)| {
            let mut patches = vec![T::zeroed(); sums.len() / outputs * depth];
            for (group, weights) in weights.chunks(group_outputs * depth).enumerate() {
                for (row, patch) in patches.chunks_mut(depth).enumerate() {
                    let pixel = Index::nth(&[batch, height, width], tile * TILE_ROWS + row);
                    self.copy_patch(conv, src, group, &pixel, patch);
                }
                multiply_tile(&patches, weights, depth, &mut sums[group * group_outputs..], outputs);
            }
        });
    }

    /// One row of im2col: the group's channels under each tap of the window at `pixel`, `[image, row, column]`.
    fn copy_patch<T: Factor>(&self, conv: &Conv, src: &[T], group: usize, pixel: &[usize], patch: &mut [T]) {
        let (window, channels) = (&conv.window, self.weights.dims()[1]);
        let position = |axis: usize, tap: usize| {
            let padded = pixel[1 + axis] * window.stride[axis] + tap * window.dilation[axis];
            padded.checked_sub(window.pad_before[axis]).filter(|&at| at < self.src.dims()[2 + axis])
        };
        for (tap, values) in patch.chunks_mut(channels).enumerate() {
            match position(0, tap / window.kernel[1]).zip(position(1, tap % window.kernel[1])) {
                Some((y, x)) => {
                    let start = offset(&self.src, &[pixel[0], group * channels, y, x]);
                    values.copy_from_slice(&src[start..start + channels]);
                }
                None => values.fill(T::zeroed()),
            }
        }
    }

    fn multiply_matrices<T: Factor>(&self, src: &[T], weights: &[T], sums: &mut [T::Sum]) {
        let (dims, depth) = (self.sums.dims(), self.depth);
        let &[.., rows, columns] = dims else { unreachable!("matrices have 2 axes") };
        sums.par_chunks_mut(rows * columns).enumerate().for_each(|(matrix, sums)| {
            let corner = Index::nth(dims, matrix * rows * columns);
            let src = src[offset(&self.src, &corner)..][..rows * depth].par_chunks(TILE_ROWS * depth);
            let weights = &weights[offset(&self.weights, &corner)..][..columns * depth];
            sums.par_chunks_mut(TILE_ROWS * columns)
                .zip(src)
                .for_each(|(sums, src)| multiply_tile(src, weights, depth, sums, columns));
        });
    }
}

/// The dot product of each row with each column. Rows of `sums` are `pitch` apart.
fn multiply_tile<T: Factor>(rows: &[T], columns: &[T], depth: usize, sums: &mut [T::Sum], pitch: usize) {
    for (x, column) in columns.chunks(depth).enumerate() {
        for (y, row) in rows.chunks(depth).enumerate() {
            sums[y * pitch + x] = T::dot(row, column);
        }
    }
}

fn zeros<T: bytemuck::Pod>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| error!(OutOfMemory, "no host memory for {len} sums or factors"))
}

/// Packs the elements into a dense layout.
fn pack<T: Factor>(layout: &TensorDesc, element: impl Fn(&[usize]) -> T + Sync) -> Result<Vec<T>> {
    const CHUNK: usize = 4096;
    let order = layout.memory_order();
    let (in_memory, mut elements) = (layout.permuted(&order)?, zeros(layout.len())?);
    elements.par_chunks_mut(CHUNK).enumerate().for_each(|(chunk, elements)| {
        let mut position = Index::nth(in_memory.dims(), chunk * CHUNK);
        let mut index = position;
        for slot in elements {
            order.iter().zip(&*position).for_each(|(&axis, &at)| index[axis] = at);
            *slot = element(&index);
            position.advance(in_memory.dims());
        }
    });
    Ok(elements)
}
