//! The sequences of a dynamic quantization that share one pass over a tensor.
//!
//! A graph's node has one result, so the scale and the zero point are a problem each. Both follow from the tensor's
//! range, which a kernel gathers once: by reading the tensor, or while it computes it.

use super::{Link, Member, Op, Operand, Problem, QuantParameter, Reduction, Sequence};
use crate::error::Result;
use crate::tensor::{DType, TensorDesc};

/// The work of a kernel that gathers the range of one tensor. It stores the result of every member that gives the
/// tensor or comes after it.
pub(crate) struct RangeGroup<'a> {
    /// The members before the range. The last of them computes the tensor.
    pub producers: &'a [Member],
    pub src: &'a Operand,
    /// The position of the member that gives the scale, and of the one that gives the zero point.
    pub results: [Option<usize>; 2],
    /// Whether the last member quantizes the tensor with those two, and does nothing else.
    pub quantizes: bool,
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

    /// Matches the scale or the zero point of one tensor, or both. The problems that compute the tensor may come before
    /// them, and its quantization after.
    pub(crate) fn range_group(&self) -> Option<RangeGroup<'_>> {
        let (first, src) = self.problems().enumerate().find_map(|(at, problem)| match problem.op() {
            Op::DynamicQuant { src, .. } => Some((at, src)),
            _ => None,
        })?;
        let (reads, last) = (&self.members[first].reads, self.members.len() - 1);
        let results = [QuantParameter::Scale, QuantParameter::ZeroPoint].map(|kind| {
            let op = Op::DynamicQuant { src: src.clone(), kind };
            self.members.iter().position(|member| *member.problem.op() == op && member.reads == *reads)
        });
        let Member { problem: rounding, reads: rounded } = &self.members[last];
        let quantizes = matches!((results, &reads[..]), ([Some(scale), Some(zero_point)], &[tensor])
            if rounded[..] == [tensor, Link::Result(scale), Link::Result(zero_point)])
            && rounding.quantized_floats() == Some(src);
        let count = first + results.iter().flatten().count() + usize::from(quantizes);
        let is_of_producer = first == 0 || reads[..] == [Link::Result(first - 1)];
        let keeps_all = (first.saturating_sub(1)..last).all(|member| self.kept.contains(&member));
        (count == self.members.len() && is_of_producer && keeps_all).then(|| RangeGroup {
            producers: &self.members[..first],
            src,
            results,
            quantizes,
        })
    }

    /// If it is a range group, what is left without its rounding, and then its producers alone.
    pub(crate) fn shorter_range_groups(&self) -> Vec<Self> {
        let Some(group) = self.range_group() else { return Vec::new() };
        let lengths = [(self.members.len() - 1) * usize::from(group.quantizes), group.producers.len()];
        let prefix = |length: usize| Self {
            members: self.members[..length].to_vec(),
            inputs: self.inputs.clone(),
            kept: self.kept.iter().copied().filter(|member| member + 1 < length).collect(),
        };
        lengths.into_iter().filter(|&length| length > 0).map(prefix).collect()
    }
}

impl Problem {
    /// The source, if the problem only quantizes floats to `u8`, with one scale and one zero point from the run.
    pub(crate) fn quantized_floats(&self) -> Option<&Operand> {
        let (Op::Pointwise { src }, [], dst) = (self.op(), self.post_ops(), self.dst()) else { return None };
        let is_single = |param: &&Operand| param.desc.len() == 1 && param.as_constant().is_none();
        let is_plain = src.dtype().is_float() && src.quantization.is_none() && src.dims() == dst.dims();
        (is_plain && dst.dtype() == DType::U8 && dst.params().filter(is_single).count() == 2).then_some(src)
    }
}
