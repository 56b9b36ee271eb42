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

/// Every template that runs several problems as one kernel. Each offers only what it runs faster than they run apart.
const SEQUENCE_TEMPLATES: &[Entry<Sequence>] = &[
    Entry::of::<_, stem::StemWgmma>(),
    Entry::of::<_, stem::Stem>(),
    Entry::of::<_, wgmma::Wgmma>(),
    Entry::of::<_, norm::Norm>(),
    Entry::of::<_, range::Range>(),
    Entry::of::<_, Ranged<wgmma::Wgmma>>(),
    Entry::of::<_, Ranged<attention::Attention>>(),
    Entry::of::<_, Ranged<norm::Norm>>(),
];

/// The most problems that any of them takes.
pub(super) const LONGEST_SEQUENCE: usize = 4;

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

    /// Takes out of the code whatever depends on the batch size and the sequence length. See [`Fit::General`].
    fn generalize(_job: &mut Self::Job<'_>, _setting: &mut [u32; KNOBS]) {}

    fn build(job: &Self::Job<'_>, setting: [u32; KNOBS]) -> Result<Program>;
}

/// A [`Template`] without its types.
pub(super) struct Entry<W> {
    name: &'static str,
    configurations: fn(&W, &Target, &Bounds) -> Result<Vec<Config>>,
    build: fn(&W, &Target, &Config) -> Result<Option<Program>>,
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
                let Some(mut job) = T::accept(work, target).map_err(|error| error.context(T::NAME))? else {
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

/// The program in the form that the configuration's [`Fit`] asks for.
pub(super) fn build_fitting<W: Work>(
    work: &W,
    target: &Target,
    config: &Config,
    is_compiled: impl Fn(&Program) -> bool,
) -> Result<Program> {
    let exact = (config.fit() == Fit::Compiled).then(|| build(work, target, &config.with_fit(Fit::Exact)));
    exact.and_then(Result::ok).filter(is_compiled).map_or_else(|| build(work, target, config), Ok)
}

pub(super) fn build<W: Work>(work: &W, target: &Target, config: &Config) -> Result<Program> {
    let name = config.template();
    let mut named = W::TEMPLATES.iter().filter(|template| template.name == name);
    let built = named.find_map(|template| (template.build)(work, target, config).transpose());
    built.unwrap_or_else(|| Err(error!(Invalid, "no CUDA template {name:?} runs this {}", work.name())))
}
