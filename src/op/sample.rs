//! Slices a few images or rows out of a large problem, so that the slow reference can compute them.

use std::ops::Range;

use super::{Op, Operand, Problem, Sequence, Source, tensors_mut};
use crate::error::Result;
use crate::tensor::{Tensor, TensorDesc};

/// A range of positions along one axis of the results.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sample {
    pub axis: usize,
    pub range: Range<usize>,
}

/// The first axis along which every member's results can be computed independently, and its length.
pub(crate) fn independent_axis(sequence: &Sequence) -> Option<(usize, usize)> {
    let dims = sequence.last().dst().dims();
    let suits = |axis: usize, problem: &Problem| {
        let own = problem.dst().dims();
        own.len() == dims.len() && own[axis] == dims[axis] && is_independent(problem, axis)
    };
    let axis =
        (0..dims.len()).find(|&axis| dims[axis] > 1 && sequence.problems().all(|each| suits(axis, each)))?;
    Some((axis, dims[axis]))
}

/// Whether a slice of the result along `axis` needs only that slice of the operands.
pub(crate) fn is_independent(problem: &Problem, axis: usize) -> bool {
    let dims = problem.dst().dims();
    match problem.op() {
        Op::Conv(_) | Op::Pool { .. } => axis == 0,
        Op::MatMul(_) | Op::Gate(_) | Op::Norm { .. } => axis + 1 < dims.len(),
        Op::Gather { .. } | Op::Scatter { .. } | Op::CachedAttention(_) => false,
        Op::Attention(_) => axis + 2 < dims.len(),
        Op::Pointwise { .. } => true,
        Op::Reduce { src, .. } | Op::DynamicQuant { src, .. } => src.dims()[axis] == dims[axis],
        Op::Softmax { axis: along, .. }
        | Op::CumSum { axis: along, .. }
        | Op::TopK { axis: along, .. }
        | Op::Concat { axis: along, .. } => axis != *along,
        Op::Resample { axes, .. } => axes[axis].is_none(),
    }
}

impl Sample {
    /// The problem that computes only these positions. Its inputs are cut by [`Self::of_tensor`].
    pub(crate) fn of_problem(&self, problem: &Problem) -> Result<Problem> {
        let rank = problem.dst().desc.rank();
        let (mut op, mut post_ops, mut dst) =
            (problem.op().clone(), problem.post_ops().to_vec(), problem.dst().clone());
        // Only a batch of matrices has weights that vary along the axis.
        let varying = match op.ungated() {
            Op::MatMul(_) if self.axis + 2 < rank => 2,
            Op::MatMul(_) | Op::Conv(_) => 1,
            _ => usize::MAX,
        };
        let chain = tensors_mut(&mut post_ops);
        for operand in op.operands_mut().into_iter().take(varying).chain(chain).chain([&mut dst]) {
            self.cut_operand(operand, rank)?;
            operand.params_mut().try_for_each(|param| self.cut_operand(param, rank))?;
        }
        Problem::new(op, post_ops, dst)
    }

    /// Slices an operand, unless it is broadcast along the sampled axis. Shapes are aligned at their last axis.
    fn cut_operand(&self, operand: &mut Operand, rank: usize) -> Result<()> {
        let axis = (self.axis + operand.desc.rank()).checked_sub(rank);
        let Some(axis) = axis.filter(|&axis| operand.dims()[axis] > 1) else { return Ok(()) };
        operand.desc = self.cut(&operand.desc, axis)?;
        if let Source::Constant(tensor) = &mut operand.source {
            *tensor = self.of_tensor(tensor, operand.desc.dims())?;
        }
        Ok(())
    }

    fn cut(&self, desc: &TensorDesc, axis: usize) -> Result<TensorDesc> {
        let mut dims = desc.dims().to_vec();
        dims[axis] = self.range.len();
        TensorDesc::strided(desc.dtype(), &dims, desc.strides())
    }

    /// Slices a tensor along the axis on which its shape differs from `dims`.
    pub(crate) fn of_tensor(&self, tensor: &Tensor, dims: &[usize]) -> Result<Tensor> {
        let Some(axis) = tensor.dims().iter().zip(dims).position(|(whole, part)| whole != part) else {
            return Ok(tensor.clone());
        };
        let desc = self.cut(tensor.desc(), axis)?;
        let start = self.range.start * tensor.desc().strides()[axis] * desc.dtype().size();
        Tensor::from_bytes(desc, &tensor.bytes()[start..][..desc.span_bytes()])
    }
}
