//! Attention: two products with a softmax between them.
//!
//! Exporters differ in how they scale, mask and round, but all of that is pointwise. So the chain rules gather it
//! behind the first product and behind the softmax, and every spelling ends as the same three nodes.

use super::chains::Chain;
use super::constants::real_values;
use super::conversions::source;
use super::{computation, problem};
use crate::fuse::{Miss, Outcome, Pattern, Rule};
use crate::graph::{Computation, Node, NodeRef, Patch, Value, ViewOp};
use crate::op::{Attention, Binary, MatMul, Op, Operand, PostOp, Term};
use crate::tensor::DType;

pub(super) fn attention() -> Rule {
    Rule::new("attention", [matmul(), softmax(), matmul()], join)
}

fn matmul() -> Pattern {
    Pattern::problem(|problem| matches!(problem.op(), Op::MatMul(_)))
}

fn softmax() -> Pattern {
    Pattern::problem(|problem| matches!(problem.op(), Op::Softmax { .. }))
}

fn not_joined(why: impl std::fmt::Display) -> Miss {
    Miss::Declined(format!("not fused into one attention: {why}"))
}

fn join([first, softmax, second]: [NodeRef<'_>; 3]) -> Outcome {
    let (scoring, normalizing, last) = (computation(first)?, computation(softmax)?, computation(second)?);
    let (Op::MatMul(comparison), Op::Softmax { src: scores, axis }, Op::MatMul(weighing)) =
        (scoring.op, normalizing.op, last.op)
    else {
        return Err(Miss::Unrelated);
    };
    let reads_only = |node: NodeRef<'_>, operand: &Operand, producer: NodeRef<'_>| {
        let reads = node.inputs().iter().filter(|&&input| input == producer.value()).count();
        reads == 1 && Value::read_by(operand) == Some(producer.value())
    };
    Miss::unless(reads_only(softmax, &scores, first) && reads_only(second, &weighing.src, softmax))?;
    Miss::unless(!second.inputs().contains(&first.value()))?;
    // A softmax between two layers of weights is no attention, and their kernels pack those.
    Miss::unless([&comparison, &weighing].iter().any(|each| each.weights.as_constant().is_none()))?;
    if axis + 1 != scores.desc.rank() {
        return Err(not_joined(format_args!("the softmax {:?} is not along the keys", softmax.name())));
    }
    if problem(first)?.yields_sums() || problem(second)?.yields_sums() {
        return Err(not_joined("a product's result is its integer sums"));
    }

    let stored = |mut chain: Chain, producer: NodeRef<'_>, read: &Operand| {
        chain.store_and_read(chain.last(), producer, read).map(|_| chain.0)
    };
    let attention = Attention {
        scores: stored(with_bias(&comparison, scoring.post_ops)?, first, &scores)?,
        probabilities: stored(Chain(normalizing.post_ops), softmax, &weighing.src)?,
        query: comparison.src,
        key: comparison.weights,
        value: weighing.weights.clone(),
    };
    let joined = Computation::new(Op::Attention(attention), with_bias(&weighing, last.post_ops)?.0, last.dst);
    let joined = Node::compute(softmax.name(), joined).map_err(not_joined)?;
    Ok(Patch::replace(second, joined).absorbing(first).absorbing(softmax))
}

/// A product's chain, after the addition of its bias. That is what a constant mask along the keys has become.
fn with_bias(product: &MatMul, post_ops: Vec<PostOp>) -> Result<Chain, Miss> {
    if product.bias.as_ref().is_some_and(Operand::is_plain_integer) {
        return Err(not_joined("a product has an integer bias"));
    }
    let addition = |bias: &Operand| PostOp::Binary(Binary::Add, [Term::Previous, bias.clone().into()]);
    Ok(Chain(product.bias.iter().map(addition).collect()).followed_by(post_ops))
}

/// A scale on the query or on the key moves behind their product, so that the projections before it stay alike.
pub(super) fn scale_after_product() -> Rule {
    let pattern = [Pattern::pointwise(), matmul().and(Pattern::new(leads_to_softmax))];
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

/// The multiplication that a chain amounts to, if it only scales by a number of ordinary size.
fn scale_of(chain: &[PostOp]) -> Option<PostOp> {
    let (function, term) = match chain {
        [PostOp::Binary(function @ (Binary::Mul | Binary::Div), [Term::Previous, term])]
        | [PostOp::Binary(function @ Binary::Mul, [term, Term::Previous])] => (*function, term),
        _ => return None,
    };
    let number = match term {
        Term::Scalar(number) => *number,
        Term::Tensor(operand) if operand.desc.len() == 1 => real_values(operand)?[0],
        _ => return None,
    };
    let factor = if function == Binary::Div { number.recip() } else { number };
    (1e-4..1e4).contains(&factor).then_some(PostOp::Binary(Binary::Mul, [Term::Previous, factor.into()]))
}

/// Whether only a few pointwise steps and expansions lie between a node and a softmax.
pub(super) fn leads_to_softmax(node: NodeRef<'_>) -> bool {
    const MOST_STEPS: usize = 12;
    let pointwise = Pattern::pointwise();
    let is_step =
        |node: NodeRef<'_>| pointwise.matches(node) || matches!(node.as_view(), Some(ViewOp::Expand(_)));
    let downstream = std::iter::successors(node.readers().next(), |node| node.readers().next());
    downstream.take(MOST_STEPS).find(|&node| !is_step(node)).is_some_and(|node| softmax().matches(node))
}

/// PyTorch transposes keys between two reshapes that merge and split batch and heads. Strides cannot merge those,
/// so the keys would be copied.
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
