//! A convolution whose chain reads a nearest upsampling, as a feature pyramid's lateral convolution does. The chain
//! reads the small image instead, with a stride of 0 over the repeats of each pixel.

use super::Template;
use super::extension::Extension;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::Program;
use crate::error::Result;
use crate::op::{Link, Member, Sequence};

/// A template for convolutions whose epilogue may have any row axes.
pub(super) trait Convolves<const KNOBS: usize>: Template<KNOBS> {
    fn epilogue_mut<'a>(job: &'a mut Self::Job<'_>) -> &'a mut Epilogue;
}

pub(super) struct UpsampledAddend;

impl<const KNOBS: usize, Base: Convolves<KNOBS>> Extension<KNOBS, Base> for UpsampledAddend {
    const RUNS_FIRST_MEMBER: bool = false;

    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<(Base::Job<'a>, Self)>> {
        let Some(input) = sequence.upsampled_addend() else { return Ok(None) };
        let Some(mut job) = Base::accept(sequence.last(), target)? else { return Ok(None) };
        let is_read =
            Base::epilogue_mut(&mut job).read_upsampled(input, &sequence.members[0].problem.inputs()[0])?;
        Ok(is_read.then_some((job, Self)))
    }

    fn extend(&self, mut program: Program, sequence: &Sequence, _: usize) -> Program {
        let [upsampling, conv] = [0, 1].map(|member| &sequence.members[member]);
        let direct = |&read: &Link| if read == Link::Result(0) { upsampling.reads[0] } else { read };
        let conv = Member { problem: conv.problem.clone(), reads: conv.reads.iter().map(direct).collect() };
        program.link(&Sequence { members: vec![conv], ..Sequence::default() });
        program.implementation += "+upsampled";
        program
    }
}
