//! The sequences of [`Op::DynamicQuant`] that share one pass over a tensor.
//!
//! A graph's node has one result, so the scale and the zero point are a problem each. Both follow from the tensor's
//! range, which a kernel gathers once: by reading the tensor, or while it computes it.

use super::{Link, Op, Operand, Problem, QuantParameter, Sequence};
use crate::error::Result;
use crate::tensor::TensorDesc;

/// The work of a kernel that gathers the range of one tensor. It stores the result of every member.
pub(crate) struct RangeGroup<'a> {
    /// The first member, if it computes the tensor.
    pub producer: Option<&'a Problem>,
    pub src: &'a Operand,
    /// The position of the member that gives the scale, and of the one that gives the zero point.
    pub results: [Option<usize>; 2],
}

impl QuantParameter {
    /// The operation and the result of the problem that gives this parameter of `src`.
    pub(crate) fn of(self, src: &Operand) -> Result<(Op, Operand)> {
        let dst = TensorDesc::new(self.dtype(), &vec![1; src.desc.rank()])?;
        Ok((Op::DynamicQuant { src: src.clone(), kind: self }, dst.into()))
    }
}

impl Sequence {
    /// Matches the scale or the zero point of one tensor, or both, perhaps after the problem that computes it.
    pub(crate) fn range_group(&self) -> Option<RangeGroup<'_>> {
        let (Op::DynamicQuant { src, .. }, last) = (self.last().op(), self.members.last()?) else {
            return None;
        };
        let results = [QuantParameter::Scale, QuantParameter::ZeroPoint].map(|kind| {
            let op = Op::DynamicQuant { src: src.clone(), kind };
            self.members.iter().position(|member| *member.problem.op() == op && member.reads == last.reads)
        });
        let producer = (last.reads == [Link::Result(0)]).then(|| &self.members[0].problem);
        let count = results.iter().flatten().count() + usize::from(producer.is_some());
        (count == self.members.len() && self.kept.len() + 1 == count).then_some(RangeGroup {
            producer,
            src,
            results,
        })
    }
}
