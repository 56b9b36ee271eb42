//! What each kernel template implements.

use crate::backend::cuda::Target;
use crate::backend::cuda::program::Program;
use crate::backend::{Bounds, Config, Space, Specialization};
use crate::error::Result;
use crate::op::{Problem, Sequence};

/// What a template takes: a lone [`Problem`], or a [`Sequence`] of several.
pub(super) trait Work: 'static {
    fn of(sequence: &Sequence) -> Option<&Self>;
}

impl Work for Problem {
    fn of(sequence: &Sequence) -> Option<&Self> {
        sequence.only()
    }
}

impl Work for Sequence {
    fn of(sequence: &Sequence) -> Option<&Self> {
        // A range group is a sequence even with one member, since its kernel is the same.
        (sequence.only().is_none() || sequence.range_group().is_some()).then_some(sequence)
    }
}

/// A kernel in csrc/cuda, with its knobs.
pub(super) trait Template<const KNOBS: usize, W: Work = Problem> {
    const NAME: &'static str;

    /// Whether it is offered products whose weights have 4 bits, or scales in blocks.
    const READS_PACKED_WEIGHTS: bool = false;

    /// Its analysis of the work that it has accepted, which the other calls share.
    type Job<'a>;

    /// `None` for another kind of operation, and an `Unsupported` error for one of its kind that it cannot run.
    fn accept<'a>(work: &'a W, target: &Target) -> Result<Option<Self::Job<'a>>>;

    fn space<'a>(job: &'a Self::Job<'_>) -> Space<'a, KNOBS>;

    /// Ranks the settings of the knobs: the lower, the likely faster.
    fn cost(job: &Self::Job<'_>, setting: [u32; KNOBS]) -> f64;

    /// Turns whatever depends on the batch size and the sequence length into launch arguments. See [`Specialization::General`].
    fn generalize(_job: &mut Self::Job<'_>, _setting: &mut [u32; KNOBS]) {}

    /// The ranges that each block reports, if the kernel can gather them. See range.cuh.
    fn range_reports(_job: &Self::Job<'_>, _setting: [u32; KNOBS]) -> usize {
        1
    }

    fn build(job: &Self::Job<'_>, setting: [u32; KNOBS]) -> Result<Program>;
}

/// A [`Template`] with its types erased, so that one list can hold them all.
pub(super) struct Entry {
    pub name: &'static str,
    pub configurations: fn(&Sequence, &Target, &Bounds) -> Result<Vec<Config>>,
    pub build: fn(&Sequence, &Target, &Config) -> Result<Option<Program>>,
}

impl Entry {
    pub(super) const fn of<const KNOBS: usize, W: Work, T: Template<KNOBS, W>>() -> Self {
        Self {
            name: T::NAME,
            configurations: |sequence, target, bounds| {
                let Some(job) = accept::<KNOBS, W, T>(sequence, target)? else {
                    return Ok(Vec::new());
                };
                let space = T::space(&job);
                let settings = space.enumerate(bounds)?.into_iter();
                let mut ranked: Vec<_> = settings.map(|setting| (T::cost(&job, setting), setting)).collect();
                ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
                Ok(ranked.into_iter().map(|(_, setting)| space.config(setting)).collect())
            },
            build: |sequence, target, config| {
                let Some(mut job) = accept::<KNOBS, W, T>(sequence, target)? else {
                    return Ok(None);
                };
                let mut setting = T::space(&job).named_setting(config)?;
                if config.specialization() != Specialization::Exact {
                    T::generalize(&mut job, &mut setting);
                }
                T::space(&job).check(setting)?;
                T::build(&job, setting).map(Some)
            },
        }
    }
}

fn accept<'a, const KNOBS: usize, W: Work, T: Template<KNOBS, W>>(
    sequence: &'a Sequence,
    target: &Target,
) -> Result<Option<T::Job<'a>>> {
    if !T::READS_PACKED_WEIGHTS && sequence.has_packed_weights() {
        return Ok(None);
    }
    W::of(sequence).map_or(Ok(None), |work| T::accept(work, target)).map_err(|error| error.context(T::NAME))
}
