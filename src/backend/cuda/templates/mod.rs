//! The kernel templates, and the choice among them.

mod attention;
mod bilinear;
mod concat;
mod cumsum;
mod depthwise;
mod depthwise_mean;
mod extension;
mod factor;
mod float_depthwise;
mod float_product;
mod gather;
mod gathered_norm;
mod instruction;
mod mma;
mod norm;
mod output_indexer;
mod pointwise;
mod pool;
mod product;
mod range;
mod reduce;
mod reducer;
mod resample;
mod scatter;
mod shuffle;
mod softmax;
mod split;
mod stem;
mod strided_norm;
mod template;
mod terms;
mod thin_product;
mod topk;
mod transpose;
mod upsampled_addend;
mod warpgroups;
mod weight_only;
mod wgmma;

use self::extension::Extended;
use self::gathered_norm::GatheredRows;
use self::range::{DualGathering, Gathering};
use self::shuffle::Shuffle;
use self::template::{Entry, Template, Work};
use self::upsampled_addend::UpsampledAddend;
use super::Target;
use super::program::Program;
use crate::backend::{Bounds, Config, Specialization};
use crate::error::{ErrorKind, Result, error};
use crate::op::{Problem, Sequence};

/// Every template. Where several take a problem, an earlier one is the likely faster.
const TEMPLATES: &[Entry] = &[
    Entry::of::<_, Problem, depthwise::Depthwise>(),
    Entry::of::<_, Problem, float_depthwise::FloatDepthwise>(),
    Entry::of::<_, Problem, stem::Stem>(),
    Entry::of::<_, Problem, weight_only::WeightOnlyWgmma>(),
    Entry::of::<_, Problem, weight_only::WeightOnly>(),
    Entry::of::<_, Problem, thin_product::ThinProduct>(),
    Entry::of::<_, Problem, wgmma::Wgmma>(),
    Entry::of::<_, Problem, mma::Mma>(),
    Entry::of::<_, Problem, attention::AttentionWgmma>(),
    Entry::of::<_, Problem, attention::Attention>(),
    Entry::of::<_, Problem, attention::CachedAttention>(),
    Entry::of::<_, Problem, pointwise::Pointwise>(),
    Entry::of::<_, Problem, pool::Pool>(),
    Entry::of::<_, Problem, reduce::Reduce>(),
    Entry::of::<_, Problem, strided_norm::StridedNorm>(),
    Entry::of::<_, Problem, softmax::Softmax>(),
    Entry::of::<_, Problem, norm::Norm>(),
    Entry::of::<_, Problem, gather::Gather>(),
    Entry::of::<_, Problem, scatter::Scatter>(),
    Entry::of::<_, Problem, cumsum::CumSum>(),
    Entry::of::<_, Problem, topk::TopK>(),
    Entry::of::<_, Problem, concat::Concat>(),
    Entry::of::<_, Problem, bilinear::Bilinear>(),
    Entry::of::<_, Problem, resample::Resample>(),
    Entry::of::<_, Problem, float_product::FloatProduct>(),
    // These offer only the sequences that they run faster as one kernel than apart.
    Entry::of::<_, Sequence, stem::StemWgmma>(),
    Entry::of::<_, Sequence, stem::Stem>(),
    Entry::of::<_, Sequence, weight_only::WeightOnly>(),
    Entry::of::<_, Sequence, wgmma::Wgmma>(),
    Entry::of::<_, Sequence, Extended<wgmma::Wgmma, wgmma::AuxOutput>>(),
    Entry::of::<_, Sequence, Extended<wgmma::Wgmma, Shuffle>>(),
    Entry::of::<_, Sequence, Extended<mma::Mma, Shuffle>>(),
    Entry::of::<_, Sequence, Extended<wgmma::Wgmma, UpsampledAddend>>(),
    Entry::of::<_, Sequence, Extended<mma::Mma, UpsampledAddend>>(),
    Entry::of::<_, Sequence, depthwise_mean::DepthwiseMean>(),
    Entry::of::<_, Sequence, norm::Norm>(),
    Entry::of::<_, Sequence, Extended<norm::Norm, GatheredRows>>(),
    Entry::of::<_, Sequence, range::Range>(),
    Entry::of::<_, Sequence, Extended<wgmma::Wgmma, Gathering>>(),
    Entry::of::<_, Sequence, Extended<wgmma::Wgmma, DualGathering>>(),
    Entry::of::<_, Sequence, Extended<attention::AttentionWgmma, Gathering>>(),
    Entry::of::<_, Sequence, Extended<attention::Attention, Gathering>>(),
    Entry::of::<_, Sequence, Extended<norm::Norm, Gathering>>(),
];

/// The most problems that any of them takes: a dual GEMM, the scale and the zero point of its result, and its rounding.
pub(super) const LONGEST_SEQUENCE: usize = 5;

pub(super) fn configurations(sequence: &Sequence, target: &Target, bounds: &Bounds) -> Result<Vec<Config>> {
    let (mut configs, mut reasons) = (Vec::new(), Vec::new());
    // Saving the copy that a shuffle or an upsampling makes does not repay a slower template for the convolution.
    let saves_copy = sequence.shuffle().is_some() || sequence.upsampled_addend().is_some();
    let alone = saves_copy.then(|| Sequence::of(&sequence.members[sequence.main_member()].problem));
    let fastest = alone.map(|conv| configurations(&conv, target, bounds)).transpose()?;
    let is_allowed = |name| {
        bounds.allows_template(name) && fastest.as_ref().is_none_or(|ranked| ranked[0].template() == name)
    };
    for template in TEMPLATES.iter().filter(|template| is_allowed(template.name)) {
        match (template.configurations)(sequence, target, bounds) {
            Ok(found) => configs.extend(found),
            Err(reason) if reason.kind() == ErrorKind::Unsupported => reasons.push(format!("; {reason}")),
            Err(fault) => return Err(fault),
        }
    }
    if configs.is_empty() {
        let (kind, reasons) = (kind_of(sequence), reasons.concat());
        return Err(error!(Unsupported, "no allowed CUDA template takes this {kind}{reasons}"));
    }
    Ok(configs)
}

/// If `config` names a general template, why the faster one for its kind of work refuses the sequence.
pub(super) fn slow_path(sequence: &Sequence, target: &Target, config: &Config) -> Option<String> {
    let faster = match config.template() {
        "mma" if target.has_wgmma => "wgmma",
        "attention" if target.has_wgmma && !attention::multiplies_bytes(sequence, target) => {
            "attention_wgmma"
        }
        "float_product" => "mma",
        _ => return None,
    };
    let mut named = TEMPLATES.iter().filter(|template| template.name == faster);
    let refusal =
        named.find_map(|template| (template.configurations)(sequence, target, &Bounds::default()).err());
    refusal.map(|reason| format!("not on {reason}"))
}

/// The program in the form that the configuration's [`Specialization`] asks for.
pub(super) fn build_specialized(
    sequence: &Sequence,
    target: &Target,
    config: &Config,
    is_compiled: impl Fn(&Program) -> bool,
) -> Result<Program> {
    let exact = (config.specialization() == Specialization::Compiled)
        .then(|| build(sequence, target, &config.with_specialization(Specialization::Exact)));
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
