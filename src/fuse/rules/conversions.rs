//! Quantizes and dequantizes that need no kernel.

use std::collections::HashMap;

use super::inspect::{computation, problem, source};
use crate::fuse::pattern::converted;
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Node, Patch, Value};
use crate::op::{Op, Operand};
use crate::tensor::Quant;

/// Equal quantizes of one value become one.
pub(in crate::fuse) fn merge_quantizes() -> Rule {
    let quantize = Pattern::quantize();
    Rule::new("merge-quantizes", [Pattern::new(|node| node.readers().len() > 1)], move |[node]| {
        let (mut first, mut pairs) = (HashMap::new(), Vec::new());
        for reader in node.readers().filter(|&reader| quantize.matches(reader)) {
            let quant =
                problem(reader)?.dst().fixed_quant().map(|each| (each.scale.to_bits(), each.zero_point));
            let kept = *first.entry((reader.node().inputs(), reader.dtype(), quant)).or_insert(reader);
            if kept.value() != reader.value() && kept.kind() == reader.kind() {
                pairs.push((reader.value(), kept.value()));
            }
        }
        Miss::unless(!pairs.is_empty())?;
        Ok(Patch::deduplicate(pairs))
    })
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
