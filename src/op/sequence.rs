//! The work of one kernel: one problem, or several consecutive ones whose intermediate results can stay on the chip.

use std::fmt;

use super::{Op, Problem, Source};
use crate::error::Result;
use crate::tensor::{Tensor, TensorDesc};

/// Problems, in the order in which they would run. It means exactly what they mean one by one.
///
/// The last member's result is the destination. A back end is given only members whose results have elements, and only a
/// lone member may read its own destination.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sequence {
    pub members: Vec<Member>,
    /// The tensors that each run is given, each once.
    pub inputs: Vec<TensorDesc>,
    /// The earlier members whose results must be stored too, in rising order.
    pub kept: Vec<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub problem: Problem,
    /// One for each of the problem's inputs.
    pub reads: Vec<Link>,
}

/// Where a member's input comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    /// The sequence's input at this position.
    Input(usize),
    /// The whole result of this earlier member, in the type, shape and layout of its destination. Only a
    /// [shuffle](Sequence::shuffle) reads those bytes in another shape.
    Result(usize),
}

impl Sequence {
    /// A problem alone.
    pub(crate) fn of(problem: &Problem) -> Self {
        let member = Member {
            problem: problem.clone(),
            reads: (0..problem.inputs().len()).map(Link::Input).collect(),
        };
        Self { members: vec![member], inputs: problem.inputs().to_vec(), kept: Vec::new() }
    }

    /// The problem, if there is just one.
    pub(crate) fn only(&self) -> Option<&Problem> {
        (self.members.len() == 1).then(|| self.last())
    }

    /// The position of the member that stands for them all in reports: the last product, or else the first member.
    pub(crate) fn main_member(&self) -> usize {
        self.members.iter().rposition(|member| member.problem.op().product().is_some()).unwrap_or(0)
    }

    /// The key of its tuning results: the [`Problem::signature`] of each member. If there are several, each is followed
    /// by what it reads and whether it is kept.
    pub(crate) fn signature(&self) -> String {
        if let Some(problem) = self.only() {
            return problem.signature();
        }
        let link = |link: &Link| match link {
            Link::Input(position) => format!("in{position}"),
            Link::Result(member) => format!("r{member}"),
        };
        let member = |(index, Member { problem, reads }): (usize, &Member)| {
            let reads: Vec<_> = reads.iter().map(link).collect();
            let kept = if self.kept.contains(&index) { ", kept" } else { "" };
            format!("{} ({}{kept})", problem.signature(), reads.join(" "))
        };
        self.members.iter().enumerate().map(member).collect::<Vec<_>>().join(" > ")
    }

    /// Whether a member has packed weights, which a template that cannot read them must decline.
    pub(crate) fn has_packed_weights(&self) -> bool {
        self.problems().any(|problem| problem.op().has_packed_weights())
    }

    pub(crate) fn problems(&self) -> impl DoubleEndedIterator<Item = &Problem> + Clone {
        self.members.iter().map(|member| &member.problem)
    }

    /// The problem whose result is the destination.
    pub(crate) fn last(&self) -> &Problem {
        &self.members[self.members.len() - 1].problem
    }

    /// The layout of each [kept](Self::kept) result.
    pub(crate) fn kept_results(&self) -> impl ExactSizeIterator<Item = TensorDesc> {
        self.kept.iter().map(|&member| self.members[member].problem.dst().desc)
    }

    /// The second of two problems, if the first's result is its source and none of its other operands, and is kept too.
    pub(crate) fn reader_of_kept(&self) -> Option<&Problem> {
        let [_, Member { problem, reads }] = &self.members[..] else { return None };
        let follows = self.kept == [0]
            && problem.op().operands()[0].as_constant().is_none()
            && reads[0] == Link::Result(0)
            && !reads[1..].contains(&Link::Result(0));
        follows.then_some(problem)
    }

    /// The [reader of a kept result](Self::reader_of_kept), if it is a pointwise chain on floats.
    /// A norm followed by the next layer's quantization is such a pair.
    pub(crate) fn aux_output(&self) -> Option<&Problem> {
        self.reader_of_kept().filter(|problem| {
            matches!(problem.op(), Op::Pointwise { src } if src.dtype().is_float() && src.dims() == problem.dst().dims())
        })
    }

    /// The second of two problems, if it copies a convolution's dense result with its axes split and permuted, as a
    /// pixel shuffle does. Its source describes that view of the result's bytes.
    pub(crate) fn shuffle(&self) -> Option<&Problem> {
        let [conv, Member { problem: copy, reads }] = &self.members[..] else { return None };
        let (Op::Conv(_), Op::Pointwise { src }) = (conv.problem.op(), copy.op()) else { return None };
        let result = &conv.problem.dst().desc;
        let is_view = src.desc.rank() > result.rank()
            && src.desc.len() == result.len()
            && src.desc.is_dense()
            && result.is_dense();
        (is_view && self.kept.is_empty() && reads[..] == [Link::Result(0)]).then_some(copy)
    }

    /// Undoes the [shuffle](Self::shuffle) of a stored result, if there is one, to give the convolution's own.
    pub(crate) fn unshuffled(&self, stored: Tensor) -> Result<Tensor> {
        let Some(copy) = self.shuffle() else { return Ok(stored) };
        stored.to_layout(copy.inputs()[0])?.viewed_as(self.members[0].problem.dst().desc)
    }

    /// If these are a nearest upsampling and a convolution whose post-ops read it once, in its own shape, the position of
    /// that read among the convolution's inputs.
    pub(crate) fn upsampled_addend(&self) -> Option<usize> {
        let [upsampling, Member { problem: conv, reads }] = &self.members[..] else { return None };
        let input = reads.iter().position(|&read| read == Link::Result(0))?;
        let fits = matches!(conv.op(), Op::Conv(_))
            && self.kept.is_empty()
            && upsampling.problem.repeats_pixels()
            && upsampling.problem.dst().dims() == conv.dst().dims()
            && conv.chain_operands().any(|operand| operand.source == Source::Input(input))
            && !reads[input + 1..].contains(&Link::Result(0));
        fits.then_some(input)
    }

    /// Whether each result but the last is the next member's source, and nothing else.
    pub(crate) fn is_pipeline(&self) -> bool {
        let follows = |(previous, Member { problem, reads }): (usize, &Member)| {
            problem.op().operands()[0].as_constant().is_none()
                && reads[0] == Link::Result(previous)
                && reads[1..].iter().all(|read| matches!(read, Link::Input(_)))
        };
        self.kept.is_empty() && self.members[1..].iter().enumerate().all(follows)
    }
}

impl fmt::Display for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.problems().map(Problem::to_string).collect::<Vec<_>>().join(" > "))
    }
}
