//! Float products on the 16-bit tensor cores.
//!
//! A factor that one 16-bit float does not hold is split into a sum of terms that each do. The product is then a sum of
//! products of terms, which lie one after another along K. Constant weights are split here. Any other operand
//! is read in place if it can be, and is otherwise split by a kernel that runs first.

use rayon::prelude::*;

use super::factor::by_column;
use super::terms::Terms;
use crate::backend::cuda::program::Program;
use crate::error::Result;
use crate::op::{Op, Operand, Problem};
use crate::tensor::{DType, Tensor, TensorDesc};

/// f16 has little range, so each column of weights is scaled until its largest has this exponent.
const LARGEST_EXPONENT: i32 = 14;

pub(super) struct Split {
    /// The type that the tensor cores multiply.
    pub half: DType,
    /// The source's and the weights' term in each product of terms. The smallest come first, since tensor cores
    /// truncate what they add to a large sum.
    pairs: Vec<[usize; 2]>,
    pub source: Terms,
    /// `None` if the weights are split in advance.
    pub weights: Option<Terms>,
}

impl Split {
    /// For weights that are split in advance. `can_repeat` says that the kernel can go over the source once for each
    /// of their terms.
    pub(super) fn new(problem: &Problem, src: &Operand, weights: &Operand, can_repeat: bool) -> Result<Self> {
        let half = if src.dtype() == DType::F16 { DType::F16 } else { DType::BF16 };
        // Integers are held exactly, and so is bf16 in f16 once it is scaled into range.
        let is_whole = !matches!(weights.dtype(), DType::F32 | DType::F16);
        let pairs = pairs([terms(src, half), if is_whole { 1 } else { terms(weights, half) }]);
        let source = Terms::of_source(problem, src, half, pairs.len(), can_repeat)?;
        Ok(Self { half, pairs, source, weights: None })
    }

    /// For a matrix product whose weights come with the run.
    pub(super) fn at_run_time(problem: &Problem, src: &Operand, weights: &Operand) -> Result<Self> {
        let half = if [src.dtype(), weights.dtype()] == [DType::F16; 2] { DType::F16 } else { DType::BF16 };
        let pairs = pairs([src, weights].map(|operand| terms(operand, half)));
        let source = Terms::of_source(problem, src, half, pairs.len(), false)?;
        let weights = Terms::of_weights(problem, weights, half, pairs.len(), &source)?;
        Ok(Self { half, pairs, source, weights: Some(weights) })
    }

    /// The kernels that split the operands which are not read in place.
    pub(super) fn prepass(&self, problem: &Problem) -> Option<Box<Program>> {
        let (src, weights, _) = problem.op().product()?;
        let operands = [(Some(&self.source), src), (self.weights.as_ref(), weights)];
        let programs = operands.into_iter().enumerate().filter_map(|(side, (terms, operand))| {
            terms?.program(operand, self.half, &Vec::from_iter(self.pairs.iter().map(|pair| pair[side])))
        });
        programs.fold(None, |prepass, program| Some(Box::new(Program { prepass, ..program })))
    }

    /// The weights' terms as row-major bytes `[columns, repeats x taps, channels]`, with the columns of a batch's matrices
    /// one after another, and the factor by which each column's accumulators must then be multiplied.
    pub(super) fn packed_weights(
        &self,
        problem: &Problem,
        weights: &Tensor,
        zero_points: &[f64],
    ) -> Result<(Tensor, Vec<f32>)> {
        let (weights, factor) = (by_column(problem, weights)?, self.source.factor);
        let (dtype, columns, taps) = (weights.dtype(), zero_points.len(), factor.taps());
        let depth = match problem.op() {
            Op::Conv(_) => weights.desc().len() / columns,
            _ => weights.dims()[weights.desc().rank() - 1],
        };
        let lines = weights.desc().len() / depth;
        let values = |line: usize| {
            let stored = weights.bytes()[line * depth * dtype.size()..].chunks(dtype.size()).take(depth);
            stored.map(move |bytes| dtype.load(bytes) - zero_points[line % columns])
        };
        let scale_of = |column: usize| match self.half == DType::F16 && dtype != DType::F16 {
            true => scale_into_range((column..lines).step_by(columns).flat_map(values)),
            false => 1.0,
        };
        let scales: Vec<_> = (0..columns).into_par_iter().map(scale_of).collect();

        let shape = [lines, factor.repeats * taps, factor.channels()];
        let (mut terms, side_by_side) =
            (Tensor::zeros(TensorDesc::new(DType::U8, &shape)?)?, self.pairs.len() / factor.repeats);
        terms.bytes_mut().par_chunks_mut(factor.depth()).enumerate().for_each(|(line, packed)| {
            let values = Vec::from_iter(values(line).map(|value| value * scales[line % columns]));
            for (index, run) in packed.chunks_mut(factor.channels() / side_by_side).enumerate() {
                let (tap, pair) =
                    (index / side_by_side % taps, index / side_by_side / taps + index % side_by_side);
                for (bytes, &value) in run.chunks_mut(2).zip(&values[tap * depth / taps..][..depth / taps]) {
                    store_term(self.half, value, self.pairs[pair][1], bytes);
                }
            }
        });
        Ok((terms, scales.iter().map(|scale| scale.recip() as f32).collect()))
    }

    /// All that the layout of the [weights](Self::packed_weights) depends on.
    pub(super) fn layout(&self) -> impl std::fmt::Debug {
        (self.half, &self.pairs, self.source.factor.repeats, self.source.factor.taps())
    }
}

/// How many terms of type `half` hold an operand's real values.
fn terms(operand: &Operand, half: DType) -> usize {
    match (operand.dtype(), half) {
        (dtype, _) if dtype == half => 1,
        (DType::F16, _) | (_, DType::F16) => 2,
        _ => 3,
    }
}

/// The products of terms, but for those beyond the third order, which lie below the last bit of an f32.
fn pairs([source_terms, weight_terms]: [usize; 2]) -> Vec<[usize; 2]> {
    let all = (0..3).rev().flat_map(|order| (0..=order).map(move |term| [term, order - term]));
    all.filter(|&[a, b]| a < source_terms && b < weight_terms).collect()
}

/// A power of two that puts the largest finite value near the top of f16's range.
fn scale_into_range(values: impl Iterator<Item = f64>) -> f64 {
    let largest = values.map(f64::abs).filter(|value| value.is_finite()).fold(0.0, f64::max);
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
