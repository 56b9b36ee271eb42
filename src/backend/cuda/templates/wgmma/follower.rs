//! A product whose float result is stored, with a pointwise problem that reads it: a residual and its quantized copy.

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
use crate::op::{Problem, Sequence};

pub(in crate::backend::cuda::templates) struct WithFollower;

impl Template<KNOBS, Sequence> for WithFollower {
    const NAME: &'static str = <Wgmma as Template<KNOBS>>::NAME;
    type Job<'a> = (Job<'a>, Epilogue, &'a Sequence);

    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<Self::Job<'a>>> {
        let (Some(follower), product) = (sequence.follower(), &sequence.members[0].problem) else {
            return Ok(None);
        };
        let Some(job) = Job::of_problem(product, target)? else { return Ok(None) };
        let epilogue = Epilogue::along(Chain::after_op(follower)?, column_axis(product));
        // The two share their rows' coordinates, and no registers are set aside for the follower's loads.
        let fits = [&epilogue, &job.main.product.epilogue].iter().all(|each| each.row_axes() == 1)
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
