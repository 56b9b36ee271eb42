//! Attention: two products with a softmax between them.
//!
//! Exporters differ in how they scale, mask and round, but all of that is pointwise. The chain rules fuse it into the
//! first product and into the softmax, so every variant ends as the same three nodes.

use super::chains::Chain;
use super::inspect::{applied_to_previous, computation, number, problem, source};
use crate::fuse::{Miss, Outcome, Pattern, Rule};
use crate::graph::{Computation, Node, NodeRef, Patch, Value, ViewOp};
use crate::op::{Attention, Binary, MatMul, Op, Operand, PostOp, Term};
use crate::tensor::DType;

pub(super) fn attention() -> Rule {
    Rule::new("attention", [Pattern::matmul(), softmax(), Pattern::matmul()], join)
}

fn softmax() -> Pattern {
    Pattern::problem(|problem| matches!(problem.op(), Op::Softmax { .. }))
}

fn not_fused(why: impl std::fmt::Display) -> Miss {
    Miss::Declined(format!("not fused into one attention: {why}"))
}

fn join([first, softmax, second]: [NodeRef<'_>; 3]) -> Outcome {
    let (scoring, normalizing, last) = (computation(first)?, computation(softmax)?, computation(second)?);
    let (Op::MatMul(qk), Op::Softmax { src: scores, axis }, Op::MatMul(pv)) =
        (scoring.op, normalizing.op, last.op)
    else {
        return Err(Miss::Unrelated);
    };
    let reads_only = |node: NodeRef<'_>, operand: &Operand, producer: NodeRef<'_>| {
        let reads = node.inputs().iter().filter(|&&input| input == producer.value()).count();
        reads == 1 && Value::read_by(operand) == Some(producer.value())
    };
    Miss::unless(reads_only(softmax, &scores, first) && reads_only(second, &pv.src, softmax))?;
    Miss::unless(!second.inputs().contains(&first.value()))?;
    // A softmax between two linear layers is not an attention, and their own kernels pack their constant weights.
    Miss::unless([&qk, &pv].iter().any(|each| each.weights.as_constant().is_none()))?;
    if axis + 1 != scores.desc.rank() {
        return Err(not_fused(format_args!("the softmax {:?} is not along the keys", softmax.name())));
    }
    if problem(first)?.yields_sums() || problem(second)?.yields_sums() {
        return Err(not_fused("a product's result is its integer sums"));
    }

    let stored = |mut chain: Chain, producer: NodeRef<'_>, read: &Operand| {
        chain.store_and_read(chain.last(), producer, read).map(|_| chain.0)
    };
    let attention = Attention {
        scores: stored(with_bias(&qk, scoring.post_ops)?, first, &scores)?,
        probabilities: stored(Chain(normalizing.post_ops), softmax, &pv.src)?,
        query: qk.src,
        key: qk.weights,
        value: pv.weights.clone(),
    };
    let joined = Computation::new(Op::Attention(attention), with_bias(&pv, last.post_ops)?.0, last.dst);
    let joined = Node::compute(softmax.name(), joined).map_err(not_fused)?;
    Ok(Patch::replace(second, joined).absorbing(first).absorbing(softmax))
}

/// A product's chain, preceded by the addition of its bias. An earlier rule folds a constant mask into that bias.
fn with_bias(product: &MatMul, post_ops: Vec<PostOp>) -> Result<Chain, Miss> {
    if product.bias.as_ref().is_some_and(Operand::is_plain_integer) {
        return Err(not_fused("a product has an integer bias"));
    }
    let addition = |bias: &Operand| PostOp::Binary(Binary::Add, [Term::Previous, bias.clone().into()]);
    Ok(Chain(product.bias.iter().map(addition).collect()).followed_by(post_ops))
}

/// Moves a scale on the query or the key to after their product, so that their projections can still be merged.
pub(super) fn scale_after_product() -> Rule {
    let pattern = [Pattern::pointwise(), Pattern::matmul().and(Pattern::new(leads_to_softmax))];
    let rule = Rule::new("scale-after-product", pattern, |[scaling, node]| {
        let (src, mut product) = (source(scaling)?, computation(node)?);
        let scale = scale_of(&computation(scaling)?.post_ops).ok_or(Miss::Unrelated)?;
        let Op::MatMul(MatMul { src: query, weights: key, bias: None }) = &mut product.op else {
            return Err(Miss::Unrelated);
        };
        Miss::unless(scaling.dtype() == DType::F32 && src.dims() == scaling.dims())?;
        Miss::unless((src.dtype() == DType::F32 || src.dtype().is_int8()) && key.as_constant().is_none())?;
        let read = [query, key].into_iter().find(|read| Value::read_by(read) == Some(scaling.value()));
        *read.ok_or(Miss::Unrelated)? = src;
        product.post_ops = Chain(vec![scale]).followed_by(product.post_ops).0;
        Ok(Patch::recompute(node, product)?.absorbing(scaling))
    });
    rule.quiet()
}

/// The chain as one multiplication, if it only scales by a number that is too moderate to overflow or underflow.
fn scale_of(chain: &[PostOp]) -> Option<PostOp> {
    let [step] = chain else { return None };
    let (function, term) =
        applied_to_previous(step).filter(|step| matches!(step.0, Binary::Mul | Binary::Div))?;
    let scale = if let Term::Scalar(scale) = term { *scale } else { number(term.tensor()?)? };
    let factor = if function == Binary::Div { scale.recip() } else { scale };
    (1e-4..1e4).contains(&factor).then_some(PostOp::Binary(Binary::Mul, [Term::Previous, factor.into()]))
}

/// Whether the node reaches a softmax through a few pointwise nodes and expansions, following each one's first reader.
pub(super) fn leads_to_softmax(node: NodeRef<'_>) -> bool {
    const MAX_STEPS: usize = 12;
    let pointwise = Pattern::pointwise();
    let is_step =
        |node: NodeRef<'_>| pointwise.matches(node) || matches!(node.as_view(), Some(ViewOp::Expand(_)));
    let downstream = std::iter::successors(node.readers().next(), |node| node.readers().next());
    downstream.take(MAX_STEPS).find(|&node| !is_step(node)).is_some_and(|node| softmax().matches(node))
}

/// Rewrites reshape, transpose, reshape as one transpose. PyTorch transposes the keys between reshapes that merge and
/// split the batch and head axes. Strides cannot merge those axes, so the keys would be copied.
pub(super) fn transpose_of_matrices() -> Rule {
    let pattern = [Pattern::any(), Pattern::view(), Pattern::view(), Pattern::view()];
    Rule::new("transpose-of-matrices", pattern, |[x, merged, transposed, split]| {
        let swap = |rank: usize| (0..rank - 2).chain([rank - 1, rank - 2]).collect::<Vec<_>>();
        let is_reshape = |node: NodeRef<'_>| matches!(node.as_view(), Some(ViewOp::Reshape(_)));
        let matrix = |node: NodeRef<'_>| node.dims().last_chunk::<2>().copied();
        Miss::unless(is_reshape(merged) && is_reshape(split))?;
        Miss::unless(matrix(x).is_some() && matrix(x) == matrix(merged))?;
        Miss::unless(transposed.as_view() == Some(&ViewOp::Transpose(swap(merged.dims().len()))))?;
        let direct = Node::view(split.name(), ViewOp::Transpose(swap(x.dims().len())), x.value(), x.desc())?;
        Miss::unless(direct.dims() == split.dims())?;
        Ok(Patch::replace(split, direct))
    })
}
