//! The kernel templates, and the choice among them.

mod concat;
mod depthwise;
mod float_product;
mod fold;
mod mma;
mod pointwise;
mod pool;
mod reduce;
mod resample;
mod softmax;
mod sums;
mod walk;
mod wgmma;

use super::Target;
use super::program::Program;
use crate::backend::{Bounds, Config, Space};
use crate::error::{ErrorKind, Result, error};
use crate::op::Problem;

/// Every template. Where several take a problem, an earlier one is the likely faster.
const TEMPLATES: &[Entry] = &[
    Entry::of::<_, depthwise::Depthwise>(),
    Entry::of::<_, wgmma::Wgmma>(),
    Entry::of::<_, mma::Mma>(),
    Entry::of::<_, pointwise::Pointwise>(),
    Entry::of::<_, pool::Pool>(),
    Entry::of::<_, reduce::Reduce>(),
    Entry::of::<_, softmax::Softmax>(),
    Entry::of::<_, concat::Concat>(),
    Entry::of::<_, resample::Resample>(),
    Entry::of::<_, float_product::FloatProduct>(),
];

/// A kernel in csrc/cuda, with its knobs.
trait Template<const KNOBS: usize> {
    const NAME: &'static str;

    /// What it has learnt of a problem that it takes.
    type Job<'a>;

    /// `None` for another kind of operation, and an `Unsupported` error for one of its kind that it cannot run.
    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Self::Job<'a>>>;

    fn space<'a>(job: &'a Self::Job<'_>) -> Space<'a, KNOBS>;

    /// Lower for a setting that is likely faster.
    fn cost(job: &Self::Job<'_>, setting: [u32; KNOBS]) -> f64;

    fn build(job: &Self::Job<'_>, setting: [u32; KNOBS]) -> Result<Program>;
}

/// A [`Template`] without its types.
struct Entry {
    name: &'static str,
    configurations: fn(&Problem, &Target, &Bounds) -> Result<Vec<Config>>,
    build: fn(&Problem, &Target, &Config) -> Result<Program>,
}

impl Entry {
    const fn of<const KNOBS: usize, T: Template<KNOBS>>() -> Self {
        Self {
            name: T::NAME,
            configurations: |problem, target, bounds| {
                let Some(job) = T::accept(problem, target).map_err(|error| error.context(T::NAME))? else {
                    return Ok(Vec::new());
                };
                let space = T::space(&job);
                let settings = space.enumerate(bounds)?.into_iter();
                let mut ranked: Vec<_> = settings.map(|setting| (T::cost(&job, setting), setting)).collect();
                ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
                Ok(ranked.into_iter().map(|(_, setting)| space.config(setting)).collect())
            },
            build: |problem, target, config| {
                let job = T::accept(problem, target).map_err(|error| error.context(T::NAME))?;
                let job =
                    job.ok_or_else(|| error!(Invalid, "{} does not run a {}", T::NAME, problem.op().name()))?;
                T::build(&job, T::space(&job).setting(config)?)
            },
        }
    }
}

pub(super) fn configurations(problem: &Problem, target: &Target, bounds: &Bounds) -> Result<Vec<Config>> {
    let (mut configs, mut reasons) = (Vec::new(), Vec::new());
    for template in TEMPLATES.iter().filter(|template| bounds.allows_template(template.name)) {
        match (template.configurations)(problem, target, bounds) {
            Ok(found) => configs.extend(found),
            Err(reason) if reason.kind() == ErrorKind::Unsupported => reasons.push(format!("; {reason}")),
            Err(fault) => return Err(fault),
        }
    }
    if configs.is_empty() {
        return Err(error!(
            Unsupported,
            "no allowed CUDA template takes this {}{}",
            problem.op().name(),
            reasons.concat()
        ));
    }
    Ok(configs)
}

pub(super) fn build(problem: &Problem, target: &Target, config: &Config) -> Result<Program> {
    let template = TEMPLATES.iter().find(|template| template.name == config.template());
    let template =
        template.ok_or_else(|| error!(Invalid, "there is no CUDA template {:?}", config.template()))?;
    (template.build)(problem, target, config)
}
