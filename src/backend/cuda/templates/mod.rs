//! The kernel templates, and the choice among them.

mod attention;
mod concat;
mod depthwise;
mod float_product;
mod gather;
mod integer_product;
mod mma;
mod norm;
mod output_indexer;
mod pointwise;
mod pool;
mod range;
mod reduce;
mod reducer;
mod resample;
mod softmax;
mod stem;
mod wgmma;

use self::range::Ranged;
use super::Target;
use super::program::Program;
use crate::backend::{Bounds, Config, Fit, Space};
use crate::error::{ErrorKind, Result, error};
use crate::op::{Problem, Sequence};

/// Every template. Where several take a problem, an earlier one is the likely faster.
const TEMPLATES: &[Entry] = &[
    Entry::of::<_, Problem, depthwise::Depthwise>(),
    Entry::of::<_, Problem, stem::Stem>(),
    Entry::of::<_, Problem, wgmma::Wgmma>(),
    Entry::of::<_, Problem, mma::Mma>(),
    Entry::of::<_, Problem, attention::Attention>(),
    Entry::of::<_, Problem, pointwise::Pointwise>(),
    Entry::of::<_, Problem, pool::Pool>(),
    Entry::of::<_, Problem, reduce::Reduce>(),
    Entry::of::<_, Problem, softmax::Softmax>(),
    Entry::of::<_, Problem, norm::Norm>(),
    Entry::of::<_, Problem, gather::Gather>(),
    Entry::of::<_, Problem, concat::Concat>(),
    Entry::of::<_, Problem, resample::Resample>(),
    Entry::of::<_, Problem, float_product::FloatProduct>(),
    // These offer only the sequences that they run faster as one kernel than apart.
    Entry::of::<_, Sequence, stem::StemWgmma>(),
    Entry::of::<_, Sequence, stem::Stem>(),
    Entry::of::<_, Sequence, wgmma::Wgmma>(),
    Entry::of::<_, Sequence, norm::Norm>(),
    Entry::of::<_, Sequence, range::Range>(),
    Entry::of::<_, Sequence, Ranged<wgmma::Wgmma>>(),
    Entry::of::<_, Sequence, Ranged<attention::Attention>>(),
    Entry::of::<_, Sequence, Ranged<norm::Norm>>(),
];

/// The most problems that any of them takes.
pub(super) const LONGEST_SEQUENCE: usize = 4;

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
        sequence.only().is_none().then_some(sequence)
    }
}

/// A kernel in csrc/cuda, with its knobs.
trait Template<const KNOBS: usize, W: Work = Problem> {
    const NAME: &'static str;

    /// What it has learnt of a problem that it takes.
    type Job<'a>;

    /// `None` for another kind of operation, and an `Unsupported` error for one of its kind that it cannot run.
    fn accept<'a>(work: &'a W, target: &Target) -> Result<Option<Self::Job<'a>>>;

    fn job<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<Self::Job<'a>>> {
        W::of(sequence)
            .map_or(Ok(None), |work| Self::accept(work, target))
            .map_err(|error| error.context(Self::NAME))
    }

    fn space<'a>(job: &'a Self::Job<'_>) -> Space<'a, KNOBS>;

    /// Lower for a setting that is likely faster.
    fn cost(job: &Self::Job<'_>, setting: [u32; KNOBS]) -> f64;

    /// Takes out of the code whatever depends on the batch size and the sequence length. See [`Fit::General`].
    fn generalize(_job: &mut Self::Job<'_>, _setting: &mut [u32; KNOBS]) {}

    fn build(job: &Self::Job<'_>, setting: [u32; KNOBS]) -> Result<Program>;
}

/// A [`Template`] without its types.
struct Entry {
    name: &'static str,
    configurations: fn(&Sequence, &Target, &Bounds) -> Result<Vec<Config>>,
    build: fn(&Sequence, &Target, &Config) -> Result<Option<Program>>,
}

impl Entry {
    const fn of<const KNOBS: usize, W: Work, T: Template<KNOBS, W>>() -> Self {
        Self {
            name: T::NAME,
            configurations: |sequence, target, bounds| {
                let Some(job) = T::job(sequence, target)? else {
                    return Ok(Vec::new());
                };
                let space = T::space(&job);
                let settings = space.enumerate(bounds)?.into_iter();
                let mut ranked: Vec<_> = settings.map(|setting| (T::cost(&job, setting), setting)).collect();
                ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
                Ok(ranked.into_iter().map(|(_, setting)| space.config(setting)).collect())
            },
            build: |sequence, target, config| {
                let Some(mut job) = T::job(sequence, target)? else {
                    return Ok(None);
                };
                let mut setting = T::space(&job).named_setting(config)?;
                if config.fit() != Fit::Exact {
                    T::generalize(&mut job, &mut setting);
                }
                T::space(&job).check(setting)?;
                T::build(&job, setting).map(Some)
            },
        }
    }
}

pub(super) fn configurations(sequence: &Sequence, target: &Target, bounds: &Bounds) -> Result<Vec<Config>> {
    let (mut configs, mut reasons) = (Vec::new(), Vec::new());
    for template in TEMPLATES.iter().filter(|template| bounds.allows_template(template.name)) {
        match (template.configurations)(sequence, target, bounds) {
            Ok(found) => configs.extend(found),
            Err(reason) if reason.kind() == ErrorKind::Unsupported => reasons.push(format!("; {reason}")),
            Err(fault) => return Err(fault),
        }
    }
    if configs.is_empty() {
        return Err(error!(
            Unsupported,
            "no allowed CUDA template takes this {}{}",
            kind_of(sequence),
            reasons.concat()
        ));
    }
    Ok(configs)
}

/// The program in the form that the configuration's [`Fit`] asks for.
pub(super) fn build_fitting(
    sequence: &Sequence,
    target: &Target,
    config: &Config,
    is_compiled: impl Fn(&Program) -> bool,
) -> Result<Program> {
    let exact =
        (config.fit() == Fit::Compiled).then(|| build(sequence, target, &config.with_fit(Fit::Exact)));
    exact.and_then(Result::ok).filter(is_compiled).map_or_else(|| build(sequence, target, config), Ok)
}

pub(super) fn build(sequence: &Sequence, target: &Target, config: &Config) -> Result<Program> {
    let name = config.template();
    let mut named = TEMPLATES.iter().filter(|template| template.name == name);
    let built = named.find_map(|template| (template.build)(sequence, target, config).transpose());
    built.unwrap_or_else(|| Err(error!(Invalid, "no CUDA template {name:?} runs this {}", kind_of(sequence))))
}

fn kind_of(sequence: &Sequence) -> &'static str {
    sequence.only().map_or("sequence", |problem| problem.op().name())
}
