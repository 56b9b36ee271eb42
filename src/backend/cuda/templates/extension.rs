//! Templates for a sequence whose main problem runs on another template, and whose kernel does the rest on the way.

use std::marker::PhantomData;

use super::Template;
use crate::backend::Space;
use crate::backend::cuda::Target;
use crate::backend::cuda::program::Program;
use crate::error::Result;
use crate::op::Sequence;

/// What the kernel of `Base` does for the other members of a sequence.
pub(super) trait Extension<const KNOBS: usize, Base: Template<KNOBS>>: Sized + 'static {
    /// Whether the job of `Base` is for the first problem alone. Otherwise the job or the extension translates its addresses.
    const RUNS_FIRST_MEMBER: bool = true;

    /// The job of the main problem, and the extension, if the sequence is of its kind.
    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<(Base::Job<'a>, Self)>>;

    /// As [`Template::generalize`].
    fn generalize(&mut self) {}

    /// Completes the main problem's program.
    fn extend(&self, program: Program, sequence: &Sequence, range_reports: usize) -> Program;
}

/// `Base` with an extension. It has the same name, knobs and costs.
pub(super) struct Extended<Base, E>(PhantomData<(Base, E)>);

impl<const KNOBS: usize, Base: Template<KNOBS>, E: Extension<KNOBS, Base>> Template<KNOBS, Sequence>
    for Extended<Base, E>
{
    const NAME: &'static str = Base::NAME;
    type Job<'a> = (Base::Job<'a>, E, &'a Sequence);

    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<Self::Job<'a>>> {
        Ok(E::accept(sequence, target)?.map(|(job, extension)| (job, extension, sequence)))
    }

    fn space<'a>((job, ..): &'a Self::Job<'_>) -> Space<'a, KNOBS> {
        Base::space(job)
    }

    fn cost((job, ..): &Self::Job<'_>, setting: [u32; KNOBS]) -> f64 {
        Base::cost(job, setting)
    }

    fn generalize((job, extension, _): &mut Self::Job<'_>, setting: &mut [u32; KNOBS]) {
        Base::generalize(job, setting);
        extension.generalize();
    }

    fn build((job, extension, sequence): &Self::Job<'_>, setting: [u32; KNOBS]) -> Result<Program> {
        let mut program = Base::build(job, setting)?;
        if E::RUNS_FIRST_MEMBER {
            program.link(sequence);
        }
        Ok(extension.extend(program, sequence, Base::range_reports(job, setting)))
    }
}
