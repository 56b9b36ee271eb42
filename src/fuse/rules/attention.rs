//! Attention: two products with a softmax between them.
//!
//! Exporters differ in how they scale, mask and round, but all of that is pointwise. The chain rules fuse it into the
//! first product and into the softmax, so every variant ends as the same three nodes.

use super::chains::{Chain, only_read, substitute};
use super::heads::{matrix_transpose, split_leading_axes};
use super::inspect::{computation, number, problem, source};
use super::paths::{behind_reshapes, is_reshape, upstream};
use crate::fuse::{Miss, Outcome, Pattern, Rule};
use crate::graph::{Computation, Node, NodeRef, Patch, Value, ViewOp};
use crate::op::{Attention, Binary, MatMul, Op, Operand, PostOp, Term};
use crate::tensor::DType;

pub(super) fn attention() -> Rule {
    Rule::new("attention", [Pattern::matmul(), softmax(), Pattern::matmul()], |[first, softmax, second]| {
        let scores = softmax_source(softmax, first)?;
        let joined = join([first, softmax, second], &scores, softmax)?;
        let joined = Node::compute(softmax.name(), joined).map_err(not_fused)?;
        Ok(Patch::replace(second, joined).absorbing(first).absorbing(softmax))
    })
}

/// Attention whose scores are masked between two reshapes. Shifted windows split the batch axis in this way, into images
/// and windows, to add each window's mask.
pub(super) fn windowed_attention() -> Rule {
    let pattern = [Pattern::pointwise(), Pattern::view(), softmax(), Pattern::matmul()];
    Rule::new("windowed-attention", pattern, |[masked, merged, softmax, second]| {
        join_split([masked, softmax, second], merged, [merged, softmax])
    })
}

/// The same with the softmax before the second reshape. DeBERTa splits the batch axis into sequences and heads for both.
pub(super) fn attention_of_split_heads() -> Rule {
    let plain = softmax().and(Pattern::problem(|problem| problem.chain_operands().next().is_none()));
    let pattern = [Pattern::pointwise(), plain, Pattern::view(), Pattern::matmul()];
    Rule::new("windowed-attention", pattern, |[masked, softmax, merged, second]| {
        join_split([masked, softmax, second], merged, [masked, merged])
    })
}

/// One attention that keeps the batch axis split, as `masked` has it and the reshape `merged` undoes. The softmax reads
/// `scores`, and the second product reads `probabilities`.
fn join_split(
    [masked, softmax, second]: [NodeRef<'_>; 3],
    merged: NodeRef<'_>,
    [scores, probabilities]: [NodeRef<'_>; 2],
) -> Outcome {
    let is_scores = |&split: &NodeRef<'_>| {
        let is_product = behind_reshapes(split).is_some_and(|node| Pattern::matmul().matches(node));
        is_reshape(split) && split.dims() == masked.dims() && is_product
    };
    let split = masked.producers().find(is_scores).ok_or(Miss::Unrelated)?;
    let first = behind_reshapes(split).ok_or(Miss::Unrelated)?;
    let (leading, matrix) = masked.dims().split_last_chunk::<2>().ok_or(Miss::Unrelated)?;
    Miss::unless(
        is_reshape(merged) && first.dims() == probabilities.dims() && first.dims().ends_with(matrix),
    )?;

    let masking = problem(masked)?;
    let read = only_read(split, masked, masking.op().operands().into_iter().chain(masking.chain_operands()))?;
    let (mut joined, mut patch) = (join([first, softmax, second], read, probabilities)?, Patch::empty());
    split_leading_axes(&mut patch, second, &mut joined, leading, |_| None)?;
    let (Op::Attention(attention), src) = (&mut joined.op, source(masked)?) else {
        return Err(Miss::Unrelated);
    };
    let mut chain = Chain(std::mem::take(&mut attention.scores));
    let unmasked = chain.last();
    let from_registers = substitute(split.value(), &unmasked);
    let last = chain.append(computation(masked)?.post_ops, from_registers(src.into()), &from_registers);
    chain.store_and_read(last, masked, &softmax_source(softmax, scores)?)?;
    attention.scores = chain.0;

    let joined = Node::compute(softmax.name(), joined).map_err(not_fused)?;
    let patch = patch.replacing_by_views(second, joined, &[ViewOp::Reshape(second.dims().to_vec())])?;
    let reshapes = upstream(split).take_while(|&node| is_reshape(node));
    Ok(reshapes.chain([first, masked, merged, softmax]).fold(patch, Patch::absorbing))
}

pub(super) fn softmax() -> Pattern {
    Pattern::problem(|problem| matches!(problem.op(), Op::Softmax { .. }))
}

fn not_fused(why: impl std::fmt::Display) -> Miss {
    Miss::Declined(format!("not fused into one attention: {why}"))
}

/// Whether `operand` reads `producer`, and is the only operand of `node` that does.
fn reads_only(node: NodeRef<'_>, operand: &Operand, producer: NodeRef<'_>) -> bool {
    let reads = node.inputs().iter().filter(|&&input| input == producer.value()).count();
    reads == 1 && Value::read_by(operand) == Some(producer.value())
}

/// The source of a softmax, if that is its only read of `producer`.
fn softmax_source(softmax: NodeRef<'_>, producer: NodeRef<'_>) -> Result<Operand, Miss> {
    match computation(softmax)?.op {
        Op::Softmax { src, .. } if reads_only(softmax, &src, producer) => Ok(src),
        _ => Err(Miss::Unrelated),
    }
}

/// The three nodes as one attention. `scores` is the operand through which the first product's result is read, and
/// `probabilities` is the softmax or a reshape of it.
fn join(
    [first, softmax, second]: [NodeRef<'_>; 3],
    scores: &Operand,
    probabilities: NodeRef<'_>,
) -> Result<Computation, Miss> {
    let (scoring, normalizing, last) = (computation(first)?, computation(softmax)?, computation(second)?);
    let (Op::MatMul(qk), Op::Softmax { axis, .. }, Op::MatMul(pv)) = (scoring.op, normalizing.op, last.op)
    else {
        return Err(Miss::Unrelated);
    };
    Miss::unless(reads_only(second, &pv.src, probabilities))?;
    Miss::unless(!second.inputs().contains(&first.value()))?;
    // A softmax between two linear layers is not an attention, and their own kernels pack their constant weights.
    Miss::unless([&qk, &pv].iter().any(|each| each.weights.as_constant().is_none()))?;
    if axis + 1 != softmax.desc().rank() {
        return Err(not_fused(format_args!("the softmax {:?} is not along the keys", softmax.name())));
    }
    if problem(first)?.yields_sums() || problem(second)?.yields_sums() {
        return Err(not_fused("a product's result is its integer sums"));
    }

    let stored = |mut chain: Chain, producer: NodeRef<'_>, read: &Operand| {
        chain.store_and_read(chain.last(), producer, read).map(|_| chain.0)
    };
    let mut scoring = with_bias(&qk, scoring.post_ops)?;
    scoring.0.iter_mut().for_each(drop_mask_of_zeros);
    let attention = Attention {
        scores: stored(scoring, first, scores)?,
        probabilities: stored(Chain(normalizing.post_ops), softmax, &pv.src)?,
        query: qk.src,
        key: qk.weights,
        value: pv.weights.clone(),
    };
    Ok(Computation::new(Op::Attention(attention), with_bias(&pv, last.post_ops)?.0, last.dst))
}

/// Exporters add a mask of zeros where a model is given none. As the number 0 it needs no loads.
fn drop_mask_of_zeros(post_op: &mut PostOp) {
    if let PostOp::Binary(Binary::Add, [_, term]) = post_op
        && term.is_all(0.0)
    {
        *term = Term::Scalar(0.0);
    }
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
        step.applied_to_previous().filter(|step| matches!(step.0, Binary::Mul | Binary::Div))?;
    let scale = if let Term::Scalar(scale) = term { *scale } else { number(term.tensor()?)? };
    let factor = if function == Binary::Div { scale.recip() } else { scale };
    (1e-4..1e4).contains(&factor).then_some(PostOp::Binary(Binary::Mul, [Term::Previous, factor.into()]))
}

/// Whether the node reaches a softmax through a few pointwise nodes, reshapes and expansions, following each one's first reader.
pub(super) fn leads_to_softmax(node: NodeRef<'_>) -> bool {
    const MAX_STEPS: usize = 12;
    let pointwise = Pattern::pointwise();
    let is_step = |node: NodeRef<'_>| {
        pointwise.matches(node) || matches!(node.as_view(), Some(ViewOp::Expand(_) | ViewOp::Reshape(_)))
    };
    let downstream = std::iter::successors(node.readers().next(), |node| node.readers().next());
    downstream.take(MAX_STEPS).find(|&node| !is_step(node)).is_some_and(|node| softmax().matches(node))
}

/// Rewrites reshape, transpose, reshape as one transpose. PyTorch transposes the keys between reshapes that merge and
/// split the batch and head axes. Strides cannot merge those axes, so the keys would be copied.
pub(super) fn transpose_of_matrices() -> Rule {
    let pattern = [Pattern::any(), Pattern::view(), Pattern::view(), Pattern::view()];
    Rule::new("transpose-of-matrices", pattern, |[x, merged, transposed, split]| {
        let matrix = |node: NodeRef<'_>| node.dims().last_chunk::<2>().copied();
        Miss::unless(is_reshape(merged) && is_reshape(split))?;
        Miss::unless(matrix(x).is_some() && matrix(x) == matrix(merged))?;
        Miss::unless(transposed.as_view() == Some(&matrix_transpose(merged.dims().len())))?;
        let direct = Node::view(split.name(), matrix_transpose(x.dims().len()), x.value(), x.desc())?;
        Miss::unless(direct.dims() == split.dims())?;
        Ok(Patch::replace(split, direct))
    })
}
