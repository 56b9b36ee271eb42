//! The sequences of a dynamic quantization that share one pass over a tensor.
//!
//! A graph's node has one result, so the scale and the zero point are a problem each. Both follow from the tensor's
//! range, which a kernel gathers once: by reading the tensor, or while it computes it.

use super::{Link, Op, Operand, Problem, QuantParameter, Reduction, Sequence};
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
    /// Whether it finds the largest magnitude in each row, whose chain makes it a scale, and ends in a pointwise problem
    /// on the same rows whose chain reads those scales. A norm may come first. Any of the earlier results may be kept.
    pub(crate) fn quantizes_rows(&self) -> bool {
        let (scales, rounding) = match &self.members[..] {
            [scales, rounding] => (scales, rounding),
            [norm, scales, rounding]
                if matches!(norm.problem.op(), Op::Norm { .. })
                    && scales.reads.first() == Some(&Link::Result(0)) =>
            {
                (scales, rounding)
            }
            _ => return false,
        };
        let (Op::Reduce { src, kind: Reduction::AbsMax }, Op::Pointwise { src: rounded }) =
            (scales.problem.op(), rounding.problem.op())
        else {
            return false;
        };
        let is_of_rows = src.dims().split_last().is_some_and(|(&length, rows)| {
            length > 0 && scales.problem.dst().dims() == [rows, &[1]].concat()
        });
        let share_source =
            src == rounded && src.as_constant().is_none() && scales.reads[0] == rounding.reads[0];
        is_of_rows
            && share_source
            && src.dtype().is_float()
            && rounding.problem.dst().dims() == src.dims()
            && rounding.reads.contains(&Link::Result(self.members.len() - 2))
    }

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
