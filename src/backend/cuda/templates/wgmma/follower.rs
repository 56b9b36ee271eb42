//! A product whose result is stored, with a pointwise problem that reads it: a residual and its quantized copy, or a
//! skip connection and its copy in a concat.

use super::Wgmma;
use super::job::Job;
use super::shape::{KNOBS, Setting};
use crate::backend::Space;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{Epilogue, Varying};
use crate::backend::cuda::program::Program;
use crate::backend::cuda::templates::Template;
use crate::backend::cuda::templates::product::column_axis;
use crate::codegen::Chain;
use crate::error::Result;
use crate::op::{Op, Problem, Sequence};

/// A longer chain on bytes is faster in a kernel of its own, which can look it up in a table.
const MAX_BYTE_INSTRUCTIONS: usize = 12;

pub(in crate::backend::cuda::templates) struct WithFollower;

impl Template<KNOBS, Sequence> for WithFollower {
    const NAME: &'static str = <Wgmma as Template<KNOBS>>::NAME;
    type Job<'a> = (Job<'a>, Epilogue, &'a Sequence);

    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<Self::Job<'a>>> {
        let Some(follower) = sequence.reader_of_kept() else { return Ok(None) };
        let (Op::Pointwise { src }, product) = (follower.op(), &sequence.members[0].problem) else {
            return Ok(None);
        };
        let Some(job) = Job::of_first(product, target)? else { return Ok(None) };
        let mut epilogue = Epilogue::along(Chain::from_source(follower, src)?, column_axis(product));
        let requantizes = src.dtype().is_int8()
            && follower.dst().dtype().is_int8()
            && epilogue.instructions() <= MAX_BYTE_INSTRUCTIONS;
        // The two share their rows' coordinates, and no registers are set aside for the follower's loads.
        let fits = (src.dtype().is_float() || requantizes)
            && src.dims() == follower.dst().dims()
            && [&epilogue, &job.main.product.epilogue].iter().all(|each| each.row_axes() == 1)
            && epilogue.forward(0, true)
            && epilogue.fetched_words(1) == 0;
        Ok(fits.then_some((job, epilogue, sequence)))
    }

    fn space<'a>((job, ..): &'a Self::Job<'_>) -> Space<'a, KNOBS> {
        <Wgmma as Template<KNOBS, Problem>>::space(job)
    }

    fn cost((job, ..): &Self::Job<'_>, setting: Setting) -> f64 {
        <Wgmma as Template<KNOBS, Problem>>::cost(job, setting)
    }

    fn generalize((job, epilogue, _): &mut Self::Job<'_>, _: &mut Setting) {
        job.generalize();
        epilogue.generalize(Varying::RowAlignment);
    }

    fn build((job, epilogue, sequence): &Self::Job<'_>, setting: Setting) -> Result<Program> {
        let mut program = <Wgmma as Template<KNOBS, Problem>>::build(job, setting)?;
        program.link(sequence);
        let Program { definitions, arguments, .. } = &mut program;
        arguments
            .of_member(sequence, 1, |arguments| epilogue.emit_as("Follower", false, definitions, arguments));
        definitions.line("#define HAS_FOLLOWER");
        Ok(program)
    }
}
