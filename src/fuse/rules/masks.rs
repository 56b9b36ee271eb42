//! Keeps a padding mask small. Exporters expand it over all queries before they finish computing it, which takes time
//! and memory quadratic in the sequence length.

use super::attention::leads_to_softmax;
use super::inspect::computation;
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Node, NodeRef, Patch, Provenance, ViewOp};
use crate::op::Operand;
use crate::tensor::{Tensor, TensorDesc, broadcast_dims};

/// Computes a pointwise node once along an axis on which all its operands repeat, and expands the result.
pub(super) fn expand_mask_last() -> Rule {
    let mask =
        Pattern::pointwise().and(Pattern::new(|node| !node.inputs().is_empty() && leads_to_softmax(node)));
    let rule = Rule::new("expand-mask-last", [mask], |[node]| {
        let (mut small, mut dims) = (computation(node)?, vec![1; node.dims().len()]);
        Miss::unless(small.dst.quantization.is_none() && !node.desc().is_empty())?;
        for operand in small.operands_mut() {
            Miss::unless(operand.quantization.is_none())?;
            *operand = without_repeats(node, operand).unwrap_or_else(|| operand.clone());
            dims = broadcast_dims(&dims, operand.dims())?;
        }
        Miss::unless(dims != node.dims())?;
        small.dst.desc = TensorDesc::new(node.dtype(), &dims)?;
        let (small, expand) = (Node::compute(node.name(), small)?, ViewOp::Expand(node.dims().to_vec()));
        let repeated = Node::view(node.name(), expand.clone(), node.next_value(), small.desc())?;
        Ok(Patch::replace(node, repeated).adding(small, Provenance::BehindView(node.value(), expand)))
    });
    rule.quiet()
}

/// The operand before it was expanded, or a scalar for a constant whose elements are all equal.
fn without_repeats(node: NodeRef<'_>, operand: &Operand) -> Option<Operand> {
    if let Some(tensor) = operand.as_constant() {
        let mut elements = tensor.bytes().chunks(tensor.dtype().size());
        let only = elements.next().filter(|&first| elements.all(|other| other == first))?;
        return Tensor::from_bytes(TensorDesc::new(tensor.dtype(), &[]).ok()?, only).ok().map(Operand::from);
    }
    let mut upstream = std::iter::successors(node.producer_of(operand), |view| view.producers().next());
    upstream.find(|each| !matches!(each.as_view(), Some(ViewOp::Expand(_)))).map(NodeRef::operand)
}
