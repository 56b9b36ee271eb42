//! The shader templates, and the choice among them.

mod cached_attention;
mod candidate;
mod depthwise;
mod float_gemm;
mod gemm;
mod map;
mod product;
mod rows;
mod weight_only;

use self::candidate::Candidate;
use self::product::Product;
use super::shader::{Address, Shader};
use super::target::Target;
use crate::backend::{Bounds, Config, Space, WORKSPACE_ALIGNMENT};
use crate::error::{ErrorKind, Result, error};
use crate::op::{Attention, Link, Op, Problem};

/// The revision of each template that has knobs. Raise one when a change makes its stored tuning results stale.
pub(super) const REVISIONS: &[(&str, u32)] = &[
    ("coopmat", 1),
    ("dot", 1),
    ("scalar", 1),
    ("float_gemm", 1),
    ("depthwise", 1),
    ("map", 1),
    ("rows", 1),
    ("weight_only", 1),
];

/// The templates that take a problem, the likely fastest first.
fn candidates<'a>(problem: &'a Problem, target: &'a Target) -> Result<Vec<Candidate<'a>>> {
    Ok(match problem.op() {
        Op::Conv(_) | Op::MatMul(_) => {
            let product = Product::new(problem)?;
            let mut candidates = Vec::from_iter(depthwise::candidate(&product, target));
            if problem.op().is_integer_product() {
                candidates
                    .extend(target.tiers().into_iter().map(|tier| gemm::candidate(&product, target, tier)));
            } else {
                candidates.push(float_gemm::candidate(&product, target));
                if let Some(weights) = problem.op().quantized_weights() {
                    let position = if product.m <= weight_only::MOST_ROWS { 0 } else { candidates.len() };
                    candidates.insert(position, weight_only::candidate(&product, weights, target));
                }
            }
            candidates
        }
        Op::Attention(attention) => {
            let build = move |[]: [u32; 0]| attention_stages(problem, attention, target);
            vec![Candidate::of_stages(Space::new("attention", []), |_| 0.0, build)]
        }
        Op::CachedAttention(attention) => vec![cached_attention::candidate(attention, problem.dst(), target)],
        Op::Pointwise { .. }
        | Op::Pool { .. }
        | Op::Gather { .. }
        | Op::Concat { .. }
        | Op::Resample { .. } => {
            vec![map::candidate(problem, target)?]
        }
        Op::Gate(_) => return Err(error!(Unsupported, "a gate runs as the problems that it expands to")),
        _ => vec![rows::candidate(problem, target)],
    })
}

pub(super) fn configurations(problem: &Problem, target: &Target, bounds: &Bounds) -> Result<Vec<Config>> {
    let (mut configs, mut reasons) = (Vec::new(), String::new());
    for candidate in candidates(problem, target)?.iter().filter(|each| bounds.allows_template(each.name)) {
        match (candidate.configurations)(bounds) {
            Ok(found) => configs.extend(found),
            Err(reason) if reason.kind() == ErrorKind::Unsupported => reasons += &format!("; {reason}"),
            Err(fault) => return Err(fault),
        }
    }
    if configs.is_empty() {
        let kind = problem.op().name();
        return Err(error!(Unsupported, "no allowed Vulkan template takes this {kind}{reasons}"));
    }
    Ok(configs)
}

/// The shaders that run a problem, in order.
pub(super) fn build(problem: &Problem, target: &Target, config: &Config) -> Result<Vec<Shader>> {
    let (candidates, name, kind) = (candidates(problem, target)?, config.template(), problem.op().name());
    let named = candidates.iter().find(|candidate| candidate.name == name);
    (named.ok_or_else(|| error!(Invalid, "no Vulkan template {name:?} runs this {kind}"))?.build)(config)
}

/// The two products and the softmax, each in its default configuration. The scores and the probabilities lie in the
/// workspace.
fn attention_stages(problem: &Problem, attention: &Attention, target: &Target) -> Result<Vec<Shader>> {
    let (members, mut shaders) = (attention.stages(problem)?.members, Vec::new());
    let matrix_bytes = attention.matrix()?.span_bytes().next_multiple_of(WORKSPACE_ALIGNMENT);
    let locate = |link| match link {
        Link::Input(position) => Address::Input(position),
        Link::Result(stage) if stage + 1 == members.len() => Address::Destination,
        Link::Result(stage) => Address::Workspace(stage * matrix_bytes),
    };
    for (stage, member) in members.iter().enumerate().filter(|(_, each)| !each.problem.dst().desc.is_empty())
    {
        let config = configurations(&member.problem, target, &Bounds::default())?.swap_remove(0);
        for mut shader in build(&member.problem, target, &config)? {
            for pointer in &mut shader.pointers {
                match pointer.address {
                    Address::Input(position) => pointer.address = locate(member.reads[position]),
                    Address::Destination => pointer.address = locate(Link::Result(stage)),
                    _ => {}
                }
            }
            shaders.push(shader);
        }
    }
    Ok(shaders)
}
