//! The kernel templates, and the choice among them.

mod attention;
mod concat;
mod depthwise;
mod float_product;
mod fold;
mod gather;
mod mma;
mod norm;
mod pointwise;
mod pool;
mod range;
mod reduce;
mod resample;
mod softmax;
mod stem;
mod sums;
mod walk;
mod wgmma;

use super::Target;
use super::program::Program;
use crate::backend::{Bounds, Config, Space};
use crate::error::{ErrorKind, Result, error};
use crate::op::{Problem, Sequence};

/// Every template. Where several take a problem, an earlier one is the likely faster.
const TEMPLATES: &[Entry<Problem>] = &[
    Entry::of::<_, depthwise::Depthwise>(),
    Entry::of::<_, stem::Stem>(),
    Entry::of::<_, wgmma::Wgmma>(),
    Entry::of::<_, mma::Mma>(),
    Entry::of::<_, attention::Attention>(),
    Entry::of::<_, pointwise::Pointwise>(),
    Entry::of::<_, pool::Pool>(),
    Entry::of::<_, reduce::Reduce>(),
    Entry::of::<_, softmax::Softmax>(),
    Entry::of::<_, norm::Norm>(),
    Entry::of::<_, gather::Gather>(),
    Entry::of::<_, concat::Concat>(),
    Entry::of::<_, resample::Resample>(),
    Entry::of::<_, float_product::FloatProduct>(),
];

/// Every template that runs several problems as one kernel. Each takes only what it runs faster than they run apart.
const SEQUENCE_TEMPLATES: &[Entry<Sequence>] = &[
    Entry::of::<_, stem::StemWgmma>(),
    Entry::of::<_, stem::Stem>(),
    Entry::of::<_, wgmma::Wgmma>(),
    Entry::of::<_, norm::Norm>(),
    Entry::of::<_, range::Range>(),
];

/// The most problems that any of them takes.
pub(super) const LONGEST_SEQUENCE: usize = 3;

/// What a kernel runs: a problem or a sequence.
pub(super) trait Work: Sized + 'static {
    const TEMPLATES: &'static [Entry<Self>];

    fn name(&self) -> &'static str;
}

impl Work for Problem {
    const TEMPLATES: &'static [Entry<Self>] = TEMPLATES;

    fn name(&self) -> &'static str {
        self.op().name()
    }
}

impl Work for Sequence {
    const TEMPLATES: &'static [Entry<Self>] = SEQUENCE_TEMPLATES;

    fn name(&self) -> &'static str {
        "sequence"
    }
}

/// A kernel in csrc/cuda, with its knobs.
trait Template<const KNOBS: usize, W = Problem> {
    const NAME: &'static str;

    /// What it has learnt of a problem that it takes.
    type Job<'a>;

    /// `None` for another kind of operation, and an `Unsupported` error for one of its kind that it cannot run.
    fn accept<'a>(work: &'a W, target: &Target) -> Result<Option<Self::Job<'a>>>;

    fn space<'a>(job: &'a Self::Job<'_>) -> Space<'a, KNOBS>;

    /// Lower for a setting that is likely faster.
    fn cost(job: &Self::Job<'_>, setting: [u32; KNOBS]) -> f64;

    fn build(job: &Self::Job<'_>, setting: [u32; KNOBS]) -> Result<Program>;
}

/// A [`Template`] without its types.
pub(super) struct Entry<W> {
    name: &'static str,
    configurations: fn(&W, &Target, &Bounds) -> Result<Vec<Config>>,
    build: fn(&W, &Target, &Config) -> Result<Program>,
}

impl<W: Work> Entry<W> {
    const fn of<const KNOBS: usize, T: Template<KNOBS, W>>() -> Self {
        Self {
            name: T::NAME,
            configurations: |work, target, bounds| {
                let Some(job) = T::accept(work, target).map_err(|error| error.context(T::NAME))? else {
                    return Ok(Vec::new());
                };
                let space = T::space(&job);
                let settings = space.enumerate(bounds)?.into_iter();
                let mut ranked: Vec<_> = settings.map(|setting| (T::cost(&job, setting), setting)).collect();
                ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
                Ok(ranked.into_iter().map(|(_, setting)| space.config(setting)).collect())
            },
            build: |work, target, config| {
                let job = T::accept(work, target).map_err(|error| error.context(T::NAME))?;
                let job = job.ok_or_else(|| error!(Invalid, "{} does not run a {}", T::NAME, work.name()))?;
                T::build(&job, T::space(&job).setting(config)?)
            },
        }
    }
}

pub(super) fn configurations<W: Work>(work: &W, target: &Target, bounds: &Bounds) -> Result<Vec<Config>> {
    let (mut configs, mut reasons) = (Vec::new(), Vec::new());
    for template in W::TEMPLATES.iter().filter(|template| bounds.allows_template(template.name)) {
        match (template.configurations)(work, target, bounds) {
            Ok(found) => configs.extend(found),
            Err(reason) if reason.kind() == ErrorKind::Unsupported => reasons.push(format!("; {reason}")),
            Err(fault) => return Err(fault),
        }
    }
    if configs.is_empty() {
        return Err(error!(
            Unsupported,
            "no allowed CUDA template takes this {}{}",
            work.name(),
            reasons.concat()
        ));
    }
    Ok(configs)
}

pub(super) fn build<W: Work>(work: &W, target: &Target, config: &Config) -> Result<Program> {
    let template = W::TEMPLATES.iter().find(|template| template.name == config.template());
    let template =
        template.ok_or_else(|| error!(Invalid, "there is no CUDA template {:?}", config.template()))?;
    (template.build)(work, target, config)
}
