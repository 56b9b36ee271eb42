//! The three problems that choose a dynamic quantization, which a back end can run in one pass over the tensor.
//!
//! They are `low`, the least of the elements and 0; `scale`, a 255th of the way from there to the greatest of the
//! elements and 0; and the `u8` zero point, which is `-low` in steps of `scale`.

use super::{
    Binary, Link, Member, Op, Operand, Param, PostOp, Problem, Reduction, Sequence, Term, Unary, step,
};
use crate::tensor::DType;

/// From the least element to `low`.
pub(crate) fn low_chain() -> Vec<PostOp> {
    vec![step(Binary::Min, 0.0)]
}

/// From the greatest element to `scale`. A tensor of zeros has the scale 1, as in ONNX Runtime.
pub(crate) fn scale_chain(low: Operand) -> Vec<PostOp> {
    let unless_zero = PostOp::Ternary(super::Ternary::Where, [Term::Earlier(2), Term::Previous, 1.0.into()]);
    vec![step(Binary::Max, 0.0), step(Binary::Sub, low), step(Binary::Div, 255.0), unless_zero]
}

impl Sequence {
    /// The tensor of floats whose dynamic scale it keeps and whose zero point it ends in, if that is all it does.
    pub(crate) fn dynamically_quantized(&self) -> Option<&Operand> {
        self.ends_in_range_of(Link::Input(0), 0).filter(|_| self.kept == [1])
    }

    /// Its first problem, if it keeps that one's result and otherwise only chooses the result's dynamic quantization.
    pub(crate) fn dynamically_quantized_result(&self) -> Option<&Problem> {
        self.ends_in_range_of(Link::Result(0), 1)
            .filter(|_| self.kept == [0, 2])
            .map(|_| &self.members[0].problem)
    }

    /// The operand that reads `tensor`, if the members from the `first` on choose its dynamic quantization.
    fn ends_in_range_of(&self, tensor: Link, first: usize) -> Option<&Operand> {
        let [low, scale, zero_point]: &[Member; 3] = self.members.get(first..)?.try_into().ok()?;
        let is_linked = low.reads == [tensor]
            && scale.reads == [tensor, Link::Result(first)]
            && zero_point.reads == [Link::Result(first), Link::Result(first + 1)];
        let (low, scale, zero_point) = (&low.problem, &scale.problem, &zero_point.problem);
        let Op::Reduce { src, kind: Reduction::Min } = low.op() else { return None };
        let is_spelled = low.post_ops() == low_chain()
            && *scale.op() == Op::Reduce { src: src.clone(), kind: Reduction::Max }
            && scale.post_ops() == scale_chain(scale.chain_operands().next()?.clone())
            && matches!(zero_point.op(), Op::Pointwise { src } if src.as_constant().is_none())
            && zero_point.post_ops() == [Unary::Neg.into()]
            && *zero_point.dst().zero_point() == Param::Fixed(0);
        let results =
            self.problems().skip(first).map(|problem| (problem.dst().dtype(), problem.dst().desc.len()));
        let is_typed =
            src.dtype().is_float() && results.eq([(DType::F32, 1), (DType::F32, 1), (DType::U8, 1)]);
        (is_linked && is_spelled && is_typed).then_some(src)
    }
}
