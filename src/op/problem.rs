//! A problem: an operation, its post-ops and its result. Its constructors are in `check`.

use std::slice;
use std::sync::Arc;

use super::{Op, Operand, Pooling, PostOp, Reduction, Source, Term, tensors, tensors_mut};
use crate::tensor::{DType, TensorDesc};

/// One fused computation, checked and ready to be prepared on any device.
///
/// Its inputs are the tensors that are not constants, in this order: the operation's operands, then the
/// post-ops', each followed by its scales and its zero points, and last the destination's scales and zero points.
/// Clones share their parts.
#[derive(Clone, Debug)]
pub struct Problem(Arc<Parts>);

#[derive(Clone, Debug)]
struct Parts {
    op: Op,
    post_ops: Vec<PostOp>,
    dst: Operand,
    inputs: Vec<TensorDesc>,
}

/// Rewrites `Earlier(i)` to `Previous` where they mean the same step, so that equal chains compare equal.
fn normalize(chain: &mut [PostOp]) {
    for (step, post_op) in chain.iter_mut().enumerate() {
        let previous = post_op.terms_mut().iter_mut().filter(|term| **term == Term::Earlier(step));
        previous.for_each(|term| *term = Term::Previous);
    }
}

impl Problem {
    /// Numbers the inputs, and returns for each the number that its [`Source::Input`] held before. Nothing is checked.
    pub(super) fn unchecked(mut op: Op, mut post_ops: Vec<PostOp>, mut dst: Operand) -> (Self, Vec<usize>) {
        let (mut inputs, mut labels) = (Vec::new(), Vec::new());
        let mut number = |operand: &mut Operand| {
            if let Source::Input(position) = &mut operand.source {
                labels.push(std::mem::replace(position, inputs.len()));
                inputs.push(operand.desc);
            }
        };
        if let Op::Attention(attention) = &mut op {
            normalize(&mut attention.scores);
            normalize(&mut attention.probabilities);
        }
        normalize(&mut post_ops);
        for operand in op.operands_mut().into_iter().chain(tensors_mut(&mut post_ops)) {
            number(operand);
            operand.params_mut().for_each(&mut number);
        }
        dst.params_mut().for_each(&mut number);
        dst.source = Source::Input(0);
        (Self(Arc::new(Parts { op, post_ops, dst, inputs })), labels)
    }

    /// The main operation, whose result the post-ops work on.
    pub fn op(&self) -> &Op {
        &self.0.op
    }

    /// The chain, in the order that it is applied.
    pub fn post_ops(&self) -> &[PostOp] {
        &self.0.post_ops
    }

    /// The result. Integers are rounded to nearest even and saturate; a `Bool` is whether the value is not 0.
    pub fn dst(&self) -> &Operand {
        &self.0.dst
    }

    /// The tensors that each run is given.
    pub fn inputs(&self) -> &[TensorDesc] {
        &self.0.inputs
    }

    /// Whether the two compute the same from the same constants. This is much faster than comparing their texts.
    pub(crate) fn has_same_parts(&self, other: &Self) -> bool {
        (self.op(), self.post_ops(), self.dst()) == (other.op(), other.post_ops(), other.dst())
    }

    /// Makes a device pack its own copy of each constant, and not share one with another problem.
    pub(crate) fn unshare_constants(&mut self) {
        let Parts { op, post_ops, .. } = Arc::make_mut(&mut self.0);
        for operand in op.operands_mut().into_iter().chain(tensors_mut(post_ops)) {
            if let Source::Constant(tensor) = &mut operand.source {
                tensor.renew_identity();
            }
        }
    }

    /// Every term of the chain, in order.
    pub(crate) fn terms(&self) -> impl Iterator<Item = &Term> {
        self.post_ops().iter().flat_map(PostOp::terms)
    }

    /// The tensors that the chain reads.
    pub(crate) fn chain_operands(&self) -> impl Iterator<Item = &Operand> {
        tensors(self.post_ops())
    }

    /// Whether it adds up floats, so that the last bits of its result depend on how a kernel tiles the sum.
    pub(crate) fn sums_floats(&self) -> bool {
        match self.op().ungated() {
            op @ (Op::Conv(_) | Op::MatMul(_)) => !op.is_integer_product(),
            Op::Reduce { kind, .. } => matches!(kind, Reduction::Mean | Reduction::Sum),
            Op::Pool { src, kind, .. } => {
                let is_uniform = src.dtype().is_int8() && src.fixed_quant().is_some();
                *kind != Pooling::Max && !is_uniform
            }
            Op::Resample { axes, .. } => axes.iter().flatten().any(|taps| taps.weights.is_some()),
            op => matches!(
                op,
                Op::Attention(_)
                    | Op::CachedAttention(_)
                    | Op::Norm { .. }
                    | Op::Softmax { .. }
                    | Op::CumSum { .. }
            ),
        }
    }

    /// Whether a concat, a gather or a resampling without weights stores its sources' elements unchanged.
    pub(crate) fn only_copies(&self) -> bool {
        let sources = match self.op() {
            Op::Concat { sources, .. } => &sources[..],
            Op::Gather { src, .. } => slice::from_ref(src),
            Op::Resample { src, axes, .. } if axes.iter().flatten().all(|taps| taps.weights.is_none()) => {
                slice::from_ref(src)
            }
            _ => return false,
        };
        let dst = self.dst();
        self.post_ops().is_empty()
            && sources.iter().all(|src| src.dtype() == dst.dtype() && src.quantization == dst.quantization)
    }

    /// Whether it is a nearest upsampling of its one input, an image, by a whole number along each side.
    pub(crate) fn repeats_pixels(&self) -> bool {
        let Op::Resample { src, axes, .. } = self.op() else { return false };
        let repeats =
            |axis: usize| axes[axis].as_ref().is_none_or(|taps| taps.repeats(src.dims()[axis]).is_some());
        matches!(axes[..], [None, None, _, _])
            && self.only_copies()
            && src.params().next().is_none()
            && self.inputs().len() == 1
            && repeats(2)
            && repeats(3)
    }

    /// Whether the result depends on what the destination held.
    pub fn reads_destination(&self) -> bool {
        self.terms().any(|term| matches!(term, Term::Destination(_)))
    }

    /// Whether the result is a product's exact integer sums, plus its integer bias.
    pub(crate) fn yields_sums(&self) -> bool {
        self.op().is_integer_product() && self.dst().dtype() == DType::S32
    }

    /// Whether values are 64-bit integers that wrap, also when they are stored, rather than `f32`.
    ///
    /// That is so when nothing in the problem is quantized, a float, or a function that only floats have.
    pub(crate) fn computes_in_integers(&self) -> bool {
        let op_does = match self.op() {
            Op::Pointwise { .. } | Op::Gather { .. } | Op::Concat { .. } => true,
            Op::Scatter { .. } | Op::CumSum { .. } | Op::TopK { .. } => true,
            Op::Reduce { kind, .. } => !matches!(kind, Reduction::Mean | Reduction::AbsMax),
            Op::Resample { axes, fill, .. } => {
                fill.fract() == 0.0 && axes.iter().flatten().all(|taps| taps.weights.is_none())
            }
            _ => false,
        };
        // Positions are integers, whatever they were found in.
        let read = if matches!(self.op(), Op::TopK { .. }) { Vec::new() } else { self.op().operands() };
        op_does
            && read.into_iter().chain([self.dst()]).all(Operand::is_plain_integer)
            && self.post_ops().iter().all(PostOp::works_on_integers)
    }
}
