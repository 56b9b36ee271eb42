//! Quantizes and dequantizes that need no kernel.

use std::collections::HashMap;

use super::inspect::{computation, number, problem, source};
use super::paths::is_private;
use crate::fuse::pattern::converted;
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Node, NodeRef, Patch, Value};
use crate::op::{Binary, Op, Operand, Problem, Term, Unary};
use crate::tensor::{DType, Quant};

/// Equal quantizes of one value become one, with their ranges and a view that only they read. So do equal views and
/// functions of an integer mask, which every layer of a model may compute anew.
pub(in crate::fuse) fn merge_equal() -> Rule {
    // This many different nodes that look alike are compared, which keeps the work linear in the readers.
    const MAX_CANDIDATES: usize = 8;
    let reads_mask = Pattern::new(|node| {
        let is_mask = |dtype| matches!(dtype, DType::S32 | DType::S64 | DType::Bool);
        // A view of the floats that are computed from a mask counts too.
        let upstream = std::iter::successors(node.producers().next(), |each| each.producers().next());
        upstream.take(1 + usize::from(node.as_view().is_some())).any(|each| is_mask(each.dtype()))
    });
    let reads_range = Pattern::new(|node| node.producers().any(|each| Pattern::range().matches(each)));
    let may_repeat = Pattern::new(|node| quantize_of(node).is_some())
        .or(Pattern::range())
        .or(Pattern::view().and(reads_range))
        .or(Pattern::pointwise().or(Pattern::view()).and(reads_mask));
    Rule::new("merge-equal", [Pattern::new(|node| node.readers().len() > 1)], move |[node]| {
        let (mut distinct, mut pairs) = (HashMap::<_, Vec<NodeRef<'_>>>::new(), Vec::new());
        for reader in node.readers().filter(|&reader| may_repeat.matches(reader)) {
            // Views stay apart if their quantizes differ, since a quantize cannot move above a shared view.
            let last = quantize_of(reader).unwrap_or(reader);
            let quant = last.problem().and_then(|problem| problem.dst().fixed_quant());
            let quant = quant.map(|each| (each.scale.to_bits(), each.zero_point));
            let alike = distinct.entry((reader.node().inputs(), last.dtype(), quant)).or_default();
            match alike.iter().find(|kept| kept.kind() == reader.kind()) {
                Some(kept) => pairs.push((reader.value(), kept.value())),
                None if alike.len() < MAX_CANDIDATES => alike.push(reader),
                None => {}
            }
        }
        Miss::unless(!pairs.is_empty())?;
        Ok(Patch::deduplicate(pairs))
    })
}

/// The node if it is a quantize, or the quantize that is a view's only reader.
fn quantize_of(node: NodeRef<'_>) -> Option<NodeRef<'_>> {
    let reader = node.readers().next().filter(|_| node.as_view().is_some() && is_private(node));
    Some(reader.unwrap_or(node)).filter(|&node| Pattern::quantize().matches(node))
}

/// Moves a clip of quantized integers to before their quantize. That is how ranges of fewer than 8 bits are written.
pub(in crate::fuse) fn clip_above_quantize() -> Rule {
    let integer_chain = Pattern::pointwise().and(Pattern::problem(Problem::computes_in_integers));
    let rule = Rule::new("clip-above-quantize", [Pattern::pointwise(), integer_chain], |[quantize, clip]| {
        let mut clipped = computation(quantize)?;
        let quant =
            round_trip_quant(&clipped.dst).filter(|quant| quant.scale > 0.0).ok_or(Miss::Unrelated)?;
        Miss::unless(clip.desc() == quantize.desc() && clip.inputs() == [quantize.value()])?;
        Miss::unless(source(clip)?.as_constant().is_none())?;
        let (mut low, mut high) = (f32::NEG_INFINITY, f32::INFINITY);
        for step in problem(clip)?.post_ops() {
            let bound = |term: &Term| {
                if let Term::Scalar(bound) = term { Some(*bound) } else { number(term.tensor()?) }
            };
            match step.applied_to_previous().and_then(|(function, term)| Some((function, bound(term)?))) {
                Some((Binary::Max, bound)) => low = low.max(bound),
                Some((Binary::Min, bound)) => high = high.min(bound),
                _ if *step == Unary::Relu.into() => low = low.max(0.0),
                _ => return Err(Miss::Unrelated),
            }
        }
        // NaN passes a clip of floats and then becomes the zero point, so that must be inside the range.
        let zero_point = quant.zero_point as f32;
        Miss::unless((low..=high).contains(&zero_point))?;
        let [low, high] = [low, high].map(|bound| (bound - zero_point) * quant.scale);
        clipped.post_ops.push(Unary::Clip { low, high }.into());
        Ok(Patch::replace(clip, Node::compute(quantize.name(), clipped)?).absorbing(quantize))
    });
    rule.quiet()
}

/// Removes a conversion that stores exactly the values that it reads.
pub(super) fn drop_identity() -> Rule {
    Rule::new("drop-identity", [Pattern::problem(|problem| converted(problem).is_some())], |[node]| {
        let (src, dst) = (source(node)?, problem(node)?.dst());
        let same_meaning = match (&src.quantization, &dst.quantization) {
            (None, None) => true,
            _ => round_trip_quant(&src).is_some_and(|quant| Some(quant) == dst.fixed_quant()),
        };
        Miss::unless(src.dtype() == dst.dtype() && same_meaning)?;
        Ok(Patch::bypass(node, node.producer_of(&src).ok_or(Miss::Unrelated)?))
    })
}

/// Has a node read the integers before a dequantize, and dequantize them as it loads.
///
/// A product's two factors must change together, so they are left to `integer-product`.
pub(super) fn dequantize_into_operand() -> Rule {
    Rule::new("dequantize-into-operand", [Pattern::dequantize(), Pattern::compute()], |[dequantize, node]| {
        let integers = source(dequantize)?;
        // A dequantized constant is folded instead, unless it is an embedding table, which is large and sparsely read.
        Miss::unless(!dequantize.inputs().is_empty() || matches!(problem(node)?.op(), Op::Gather { .. }))?;
        let mut computation = computation(node)?;
        let multiplied = if computation.op.product().is_some() { computation.op.operands().len() } else { 0 };
        let reads = computation.operands_mut().skip(multiplied);
        let reads: Vec<_> = reads.filter(|read| Value::read_by(read) == Some(dequantize.value())).collect();
        Miss::unless(!reads.is_empty())?;
        reads.into_iter().for_each(|read| *read = integers.clone());
        Ok(Patch::recompute(node, computation)?)
    })
}

pub(super) fn gather() -> Pattern {
    Pattern::problem(|problem| matches!(problem.op(), Op::Gather { .. }))
}

/// Rewrites `dequantize(gather(table))` as a gather from a quantized table, into which a chain can then fuse.
pub(super) fn dequantize_into_gather() -> Rule {
    let rule = Rule::new("dequantize-into-gather", [gather(), Pattern::dequantize()], |[gather, node]| {
        let quant = source(node)?.fixed_quant().ok_or(Miss::Unrelated)?;
        Miss::unless(problem(gather)?.computes_in_integers())?;
        let mut computation = computation(gather)?;
        let table = computation.op.operands_mut().swap_remove(0);
        Miss::unless(table.dtype() == gather.dtype() && computation.post_ops.is_empty())?;
        table.quantization = Some(quant.into());
        computation.dst = (*node.desc()).into();
        Ok(Patch::replace(node, Node::compute(gather.name(), computation)?).absorbing(gather))
    });
    rule.quiet()
}

/// The one scale and zero point of an 8-bit operand, if quantizing its real values gives back the stored ones.
pub(super) fn round_trip_quant(operand: &Operand) -> Option<Quant> {
    let quant = operand.quantization.as_ref().and(operand.fixed_quant())?;
    (quant.check_as_target(operand.dtype()).is_ok() && (255.0 * quant.scale).is_finite()).then_some(quant)
}
