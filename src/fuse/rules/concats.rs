//! Prepares concats for the planner, which has each part's producer write straight into its slice of the result.

use std::collections::HashMap;

use super::conversions::round_trip_quant;
use super::inspect::{computation, problem};
use super::movement::quantized;
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Computation, Node, NodeRef, Patch, Provenance, ViewOp};
use crate::op::Op;
use crate::tensor::DType;

/// Rewrites `quantize(concat(a, b))` as `concat(quantize(a), quantize(b))`, which leaves the concat only bytes to copy.
///
/// The later rules fuse each new quantize into its part's producer, or drop it if the part is already stored that way.
/// It remains a step of its own where other readers need the part with another scale.
pub(super) fn quantize_above_concat() -> Rule {
    let rule = Rule::new("quantize-above-concat", [concat(), Pattern::quantize()], |[concat, quantize]| {
        let dst = problem(quantize)?.dst();
        let quant = round_trip_quant(dst).ok_or(Miss::Unrelated)?;
        let mut joined = computation(concat)?;
        Miss::unless(concat.dtype() == DType::F32 && joined.post_ops.is_empty())?;
        Miss::unless(
            joined.op.operands().len() == concat.inputs().len() && is_worth_splitting(concat, quantize),
        )?;

        let (mut patch, mut stored) = (Patch::empty(), HashMap::new());
        for (source, &part) in joined.op.operands_mut().into_iter().zip(concat.inputs()) {
            Miss::unless(source.dtype() == DType::F32 && source.as_constant().is_none())?;
            let integers = quantized(source.dims(), dst.dtype(), quant)?;
            let node =
                Node::compute(concat.name(), Computation::conversion(source.clone(), integers.clone()))?;
            let add = || patch.add(concat, node, Provenance::Quantized(part, quant));
            *source = stored.entry(part).or_insert_with(add).operand(integers.desc).quantized(quant);
        }
        joined.dst = dst.clone();
        Ok(patch.replacing(quantize, Node::compute(concat.name(), joined)?).absorbing(concat))
    });
    rule.quiet()
}

pub(super) fn concat() -> Pattern {
    Pattern::problem(|problem| matches!(problem.op(), Op::Concat { .. }))
}

/// Whether quantizing the parts one by one saves a pass over memory.
///
/// It does not if pointwise work follows, which needs a pass anyway and can requantize in it. Nor does it in a densely
/// connected block, where each part would be copied once for every concat that holds it.
fn is_worth_splitting(node: NodeRef<'_>, quantize: NodeRef<'_>) -> bool {
    let (concat, pointwise) = (concat(), Pattern::pointwise());
    let is_in_another = |part| {
        let readers = upstream(part).flat_map(real_readers);
        readers.into_iter().any(|reader| reader.value() != node.value() && concat.matches(reader))
    };
    let has_private_producer = |part| {
        upstream(part).all(|each| each.readers().len() == 1 && !each.is_output())
            && upstream(part).last().is_some_and(takes_chains)
    };
    !quantize.is_output()
        && real_readers(quantize).into_iter().any(|reader| !pointwise.matches(reader))
        && node.producers().any(has_private_producer)
        && node.producers().filter(|&part| is_in_another(part)).nth(1).is_none()
}

/// Whether pointwise work can join the kernel that produces a node's value, which a pixel shuffle may lie behind.
fn takes_chains(node: NodeRef<'_>) -> bool {
    node.problem().is_some() || matches!(node.as_view(), Some(ViewOp::Reshape(_) | ViewOp::Transpose(_)))
}

/// A value, and the nodes behind it as far as the producer of what a quantize and a dequantize round.
fn upstream(part: NodeRef<'_>) -> impl Iterator<Item = NodeRef<'_>> {
    let converts = Pattern::quantize().or(Pattern::dequantize());
    std::iter::successors(Some(part), move |&node| node.producers().next().filter(|_| converts.matches(node)))
        .take(3)
}

/// The readers of a value, with each dequantize replaced by its own readers.
fn real_readers<'g>(node: NodeRef<'g>) -> Vec<NodeRef<'g>> {
    let dequantize = Pattern::dequantize();
    let (behind, direct): (Vec<_>, Vec<_>) = node.readers().partition(|&reader| dequantize.matches(reader));
    direct.into_iter().chain(behind.into_iter().flat_map(NodeRef::readers)).collect()
}
