//! Float products on the 16-bit tensor cores, and csrc/cuda/split.cu.
//!
//! A factor that one 16-bit float does not hold is split into a sum of terms that each do. The product is then a sum of
//! products of terms, which lie one after another along K. The weights are split here. The source is read in place if
//! it can be, and is otherwise split by a kernel that runs first.

use rayon::prelude::*;

use super::factor::{Factor, by_column};
use crate::backend::cuda::epilogue::{VECTOR_BYTES, type_name};
use crate::backend::cuda::program::{Address, Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::codegen::Axis;
use crate::error::{Result, supported};
use crate::op::{Op, Operand, Problem, Window};
use crate::tensor::{DType, Tensor, TensorDesc};

const THREADS: usize = 256;

/// The 16-bit elements in one access.
const VECTOR: usize = VECTOR_BYTES / 2;

/// With fewer channels than one MMA instruction sums, the taps are laid side by side (im2col).
const FEW_CHANNELS: usize = 16;

/// f16 has little range, so each column of weights is scaled until its largest has this exponent.
const LARGEST_EXPONENT: i32 = 14;

pub(super) struct Split {
    /// The type that the tensor cores multiply.
    pub half: DType,
    /// The source's and the weights' term in each product of terms. The smallest come first, since tensor cores
    /// truncate what they add to a large sum.
    pairs: Vec<[usize; 2]>,
    /// The window that split.cu unfolds, or `None` if the source is read in place.
    staging: Option<Window>,
    /// The source as the tensor cores read it.
    pub factor: Factor,
}

impl Split {
    /// `can_repeat` says that the kernel can go over the source once for each term of the weights.
    pub(super) fn new(problem: &Problem, src: &Operand, weights: &Operand, can_repeat: bool) -> Result<Self> {
        let half = if src.dtype() == DType::F16 { DType::F16 } else { DType::BF16 };
        let weight_terms = match (weights.dtype(), half) {
            (DType::F32, DType::BF16) => 3,
            (DType::F32, _) | (DType::F16, DType::BF16) => 2,
            _ => 1,
        };
        let source_terms = if src.dtype() == half { 1 } else { 3 };
        // Products of terms beyond the third order lie below the last bit of an f32.
        let pairs = (0..3).rev().flat_map(|order| (0..=order).map(move |term| [term, order - term]));
        let pairs = Vec::from_iter(pairs.filter(|&[a, b]| a < source_terms && b < weight_terms));

        let own = Factor::in_place(problem, src.desc);
        let (axis, channels) = (own.channel_axis(), own.channels());
        let window = own.window.unwrap_or(Window::new([1; 2]));
        let unfolds = channels < FEW_CHANNELS && window.taps() > 1;
        let is_aligned = |(each, (dim, stride)): (usize, (usize, usize))| {
            if each == axis { stride == 1 } else { dim == 1 || stride.is_multiple_of(VECTOR) }
        };
        let is_in_place = src.dtype() == half
            && (can_repeat || pairs.len() == 1)
            && !unfolds
            && channels.is_multiple_of(VECTOR)
            && src.desc.alignment() >= VECTOR_BYTES
            && src.desc.axes().enumerate().all(is_aligned);
        let mut dims = src.dims().to_vec();
        if is_in_place {
            let mut strides = Vec::from_iter(src.desc.strides().iter().map(|stride| 2 * stride));
            (dims[axis], strides[axis]) = (2 * dims[axis], 1);
            let desc = TensorDesc::strided(DType::U8, &dims, &strides)?.aligned_to(src.desc.alignment());
            return Ok(Self {
                half,
                staging: None,
                factor: Factor { desc, repeats: pairs.len(), ..own },
                pairs,
            });
        }

        let [staging, rest] =
            if unfolds { [window, Window::new([1; 2])] } else { [Window::new([1; 2]), window] };
        dims[axis] = own.groups * pairs.len() * 2 * (staging.taps() * channels).next_multiple_of(VECTOR);
        if unfolds {
            dims[2..].copy_from_slice(&problem.dst().dims()[2..]);
        }
        let desc =
            TensorDesc::dense(DType::U8, &dims, (0..dims.len()).filter(|&each| each != axis).chain([axis]))?;
        supported!(
            src.desc.len().max(desc.len() / pairs.len() / VECTOR_BYTES) < 1 << 30,
            "a source of 2^30 elements or more must be aligned {half}, with the channels last"
        );
        Ok(Self {
            half,
            pairs,
            staging: Some(staging),
            factor: Factor { desc, window: own.window.map(|_| rest), ..own },
        })
    }

    /// The weights' terms as row-major bytes `[columns, repeats x taps, channels]`, and the factor by which each column's
    /// accumulators must then be multiplied.
    pub(super) fn weights(
        &self,
        problem: &Problem,
        weights: &Tensor,
        zero_points: &[f64],
    ) -> Result<(Tensor, Vec<f32>)> {
        let (weights, Factor { repeats, .. }) = (by_column(problem, weights)?, self.factor);
        let (dtype, columns, taps) = (weights.dtype(), zero_points.len(), self.factor.taps());
        let mut terms =
            Tensor::zeros(TensorDesc::new(DType::U8, &[columns, repeats * taps, self.factor.channels()])?)?;
        let (depth, side_by_side) = (weights.desc().len() / columns, self.pairs.len() / repeats);
        let lines = terms.bytes_mut().par_chunks_mut(self.factor.depth());
        let factors = lines.zip(weights.bytes().par_chunks(depth * dtype.size())).zip(zero_points).map(
            |((line, own), zero)| {
                let values = Vec::from_iter(own.chunks(dtype.size()).map(|bytes| dtype.load(bytes) - zero));
                let scale = if self.half == DType::F16 && dtype != DType::F16 {
                    scale_into_range(&values)
                } else {
                    1.0
                };
                for (index, run) in line.chunks_mut(self.factor.channels() / side_by_side).enumerate() {
                    let (tap, pair) =
                        (index / side_by_side % taps, index / side_by_side / taps + index % side_by_side);
                    for (bytes, value) in run.chunks_mut(2).zip(&values[tap * depth / taps..][..depth / taps])
                    {
                        store_term(self.half, value * scale, self.pairs[pair][1], bytes);
                    }
                }
                scale.recip() as f32
            },
        );
        let factors = factors.collect();
        Ok((terms, factors))
    }

    /// All that the layout of the [weights](Self::weights) depends on.
    pub(super) fn layout(&self) -> impl std::fmt::Debug {
        (self.half, &self.pairs, self.factor.repeats, self.factor.taps())
    }

    /// Where the tensor cores read the source.
    pub(super) fn address(&self, src: &Operand) -> Address {
        if self.staging.is_none() { Address::of(src) } else { Address::Workspace(0..self.factor.desc.len()) }
    }

    /// The kernel that splits the source into the workspace, unless it is read in place.
    pub(super) fn prepass(&self, problem: &Problem, src: &Operand) -> Option<Box<Program>> {
        let (window, Factor { desc, groups, .. }) = (self.staging?, self.factor);
        let is_conv = matches!(problem.op(), Op::Conv(_));
        let source = if is_conv { Source::image(src) } else { Source::along(src, src.desc.rank() - 1) };
        let rows = if is_conv {
            [0, 2, 3].map(|axis| Axis::of(&desc, axis)).into()
        } else {
            source.indexer.rows.clone()
        };
        let row_count = desc.len() / desc.dims()[self.factor.channel_axis()];
        let (channels, vectors) =
            (source.columns() / groups, self.factor.channels() / self.pairs.len() / VECTOR_BYTES);
        // Where the source's rows are neighbours, as the pixels of planar images are, so are those of a warp.
        let is_planar = source.indexer.columns.stride(&src.desc) != 1 && window.taps() == 1;
        let row_run = if is_planar { 16 } else { 1 };
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions
            .int("THREADS", THREADS)
            .int("AXES", rows.len())
            .int("ROW_RUN", row_run)
            .int("PAIRS", self.pairs.len())
            .int("SOURCE_TERMS", self.pairs.iter().rfold(0, |packed, [term, _]| packed << 2 | term))
            .flag("UNFOLDS", window.taps() > 1)
            .flag("READS_VECTORS", window.taps() == 1 && (groups == 1 || channels.is_multiple_of(VECTOR)))
            .alias("Half", type_name(self.half))
            .window(&window);
        source.emit("Source", &mut definitions, &mut arguments);
        arguments
            .pointer(Address::Workspace(0..desc.len()))
            .extents(&rows)
            .divisor(vectors)
            .divisor(groups)
            .divisor(channels);
        arguments.value(row_count as u32).value([2, 3].map(|axis| Axis::of(&src.desc, axis).extent as u32));
        let program = Program {
            file: "split",
            implementation: if window.taps() > 1 { "im2col" } else { "split" }.into(),
            definitions,
            arguments,
            blocks: (row_count.next_multiple_of(row_run) * groups * vectors).div_ceil(THREADS),
            threads: THREADS,
            shared_bytes: 0,
            prepass: None,
        };
        Some(Box::new(program))
    }
}

/// A power of two that puts the largest finite value near the top of f16's range.
fn scale_into_range(values: &[f64]) -> f64 {
    let largest =
        values.iter().map(|value| value.abs()).filter(|value| value.is_finite()).fold(0.0, f64::max);
    if largest == 0.0 { 1.0 } else { 2_f64.powi((LARGEST_EXPONENT - largest.log2().floor() as i32).min(100)) }
}

/// Stores what is left of `value` after its earlier terms, rounded to `half`.
fn store_term(half: DType, mut value: f64, term: usize, bytes: &mut [u8]) {
    for _ in 0..term {
        half.store(value, bytes);
        value = if value.is_finite() { value - half.load(bytes) } else { 0.0 };
    }
    half.store(value, bytes);
}
