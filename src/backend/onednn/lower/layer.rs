//! Which products the `int16` template can run, and for which of them it beats oneDNN's 8-bit kernels without VNNI.

use std::sync::Arc;

use super::values::{param, permute, reshape, stored};
use crate::backend::onednn::context::{OneDnn, Recipe};
use crate::backend::onednn::loops::{Correction, pair_excess};
use crate::backend::onednn::program::Derived;
use crate::error::Result;
use crate::op::{Conv, Op, Operand, Problem, Window};

/// With fewer output channels, most of the 16-bit kernel's columns would be empty.
const FEWEST_OUTPUTS: usize = 12;

/// With shorter sums, a correction's own pass over the result costs more than 8-bit products save.
const FEWEST_TERMS_TO_CORRECT: usize = 256;

/// The same holds if more than this share of the pairs of weights need the correction.
const MOST_CORRECTED: f64 = 0.01;

/// The pairs of weights that this share is estimated from.
const SAMPLES: usize = 1024;

/// An integer product with constant weights and one zero point in its source, as a convolution that is not depthwise.
pub(super) struct Layer {
    /// The stored weights, as `[O, C, KH, KW]`.
    pub filters: Operand,
    /// A constant with one value, or one for each filter.
    pub zero_points: Operand,
    pub window: Window,
    pub groups: usize,
}

impl Layer {
    pub fn of(problem: &Problem) -> Option<Self> {
        Self::of_product(problem.op()).filter(|_| !problem.yields_sums())
    }

    pub fn of_product(op: &Op) -> Option<Self> {
        let (src, weights, _) = op.product().filter(|_| op.is_integer_product())?;
        let (filters, window, groups, outputs_from_end) = match (op, weights.dims()) {
            (&Op::Conv(Conv { window, groups, .. }), _) => (stored(weights), window, groups, 3),
            (Op::MatMul(_), &[.., depth, columns]) if weights.desc.len() == depth * columns && depth > 0 => {
                let filters = permute(&reshape(weights, &[depth, columns, 1, 1]), &[1, 0, 2, 3]).ok()?;
                (filters, Window::new([1, 1]), 1, 0)
            }
            _ => return None,
        };
        let zero_points = param(weights.zero_point());
        let along_outputs = zero_points.dims().iter().rev().nth(outputs_from_end).copied().unwrap_or(1);
        let suits = filters.as_constant().and(zero_points.as_constant()).is_some()
            && !filters.desc.is_empty()
            && zero_points.desc.len() == along_outputs
            && param(src.zero_point()).desc.len() == 1
            && (groups == 1 || filters.dims()[1] > 1);
        suits.then_some(Self { filters, zero_points, window, groups })
    }

    /// A `bool` that says whether `int16` is the default. While a program holds it, the same weights are not
    /// sampled again for another shape.
    pub fn preference(&self, backend: &OneDnn) -> Result<Arc<Derived>> {
        let identity = self.filters.as_constant().expect("the weights are constant").identity();
        let recipe =
            Recipe::new(("prefers int16", self.is_dense_3x3(), self.groups)).reading([&self.zero_points]);
        let decide =
            || Ok(Box::new(backend.engine.isa.is_avx2_at_most() && self.is_faster_in_int16()) as Derived);
        backend.derivations.get_or_make((identity, self.filters.desc, recipe), decide)
    }

    /// Whether the window is 3x3, with neither a stride nor a dilation.
    pub fn is_dense_3x3(&self) -> bool {
        (self.window.kernel, self.window.stride, self.window.dilation) == ([3; 2], [1; 2], [1; 2])
    }

    /// 8-bit products are about a quarter faster than 16-bit ones, but only where they need little correction, and
    /// Winograd's algorithm does not apply.
    fn is_faster_in_int16(&self) -> bool {
        let dims = self.filters.dims();
        let corrects_cheaply = || {
            self.groups == 1
                && Correction::applies_to(dims)
                && dims[1] * self.window.taps() >= FEWEST_TERMS_TO_CORRECT
                && self.corrected_share() <= MOST_CORRECTED
        };
        dims[0] >= FEWEST_OUTPUTS && (self.is_dense_3x3() || !corrects_cheaply())
    }

    /// The share of a seeded sample of neighbouring weights that would saturate in 8 bits.
    fn corrected_share(&self) -> f64 {
        let value = |operand: &Operand, offset: usize| {
            let (bytes, dtype) = (operand.as_constant().expect("it is constant").bytes(), operand.dtype());
            dtype.load(&bytes[offset * dtype.size()..][..dtype.size()]) as i16
        };
        let zero_point_stride =
            self.zero_points.desc.axes().find(|&(dim, _)| dim > 1).map_or(0, |axis| axis.1);
        let (dims, strides, mut random) =
            (self.filters.dims(), self.filters.desc.strides(), fastrand::Rng::with_seed(0));
        let saturates = |_: &usize| {
            let index = [0, 1, 2, 3].map(|axis| random.usize(..dims[axis]) & !usize::from(axis == 1));
            let first: usize = index.iter().zip(strides).map(|(at, stride)| at * stride).sum();
            let zero_point = value(&self.zero_points, index[0] * zero_point_stride);
            let pair = [first, first + strides[1]].map(|offset| value(&self.filters, offset) - zero_point);
            pair_excess(pair[0], pair[1]) != 0 || pair.iter().any(|&weight| i8::try_from(weight).is_err())
        };
        (0..SAMPLES).filter(saturates).count() as f64 / SAMPLES as f64
    }
}
