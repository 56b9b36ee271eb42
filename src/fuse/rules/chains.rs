//! Fuses pointwise nodes into the kernel before them, so that the value between them stays in registers.
//!
//! A pointwise graph that forks and meets again needs no rule of its own: its branches join their reader one by
//! one, until that is the only reader of the fork.

use super::inspect::{computation, in_integers, problem};
use crate::fuse::{Miss, Outcome, Pattern, Rule};
use crate::graph::{Computation, Node, NodeRef, Patch, Value};
use crate::op::{Binary, Op, Operand, Param, PostOp, Term, Unary, step};
use crate::tensor::{DType, Quant};

/// Fuses pointwise work into a product. Users look for this fusion, so its misses are reported.
pub(super) fn post_op() -> Rule {
    Rule::new("post-op", [Pattern::product(), Pattern::pointwise()], absorb)
}

/// Joins two consecutive pointwise nodes into one chain.
pub(super) fn pointwise_run() -> Rule {
    Rule::new("pointwise-run", [Pattern::pointwise(), Pattern::pointwise()], absorb).quiet()
}

/// Fuses pointwise work into a pool, a reduction, a softmax, a norm, a concat or a resampling.
pub(super) fn trailing_chain() -> Rule {
    Rule::new("trailing-chain", [neither_product_nor_pointwise(), Pattern::pointwise()], absorb).quiet()
}

/// Fuses only a quantize, so that pools, reductions and the like write integers in the unfused baseline too.
pub(super) fn quantize_alone() -> Rule {
    Rule::new("quantize-result", [neither_product_nor_pointwise(), Pattern::quantize()], absorb).quiet()
}

/// Moves a pointwise node into the chain that reads it as a post-op's other operand.
pub(super) fn inline_term() -> Rule {
    let pattern = [Pattern::pointwise(), Pattern::compute().except(Pattern::pointwise())];
    let rule = Rule::new("inline-term", pattern, |[producer, node]| {
        check_same_shape(producer, node)?;
        inline([producer, node])
    });
    rule.quiet()
}

/// Computes the pointwise `producer` in the chain of `node`, once for each element of that node's result.
pub(super) fn inline([producer, node]: [NodeRef<'_>; 2]) -> Outcome {
    let (inlined, Computation { op, post_ops, dst }) = (computation(producer)?, computation(node)?);
    let (Op::Pointwise { src }, false) = (inlined.op, post_ops.is_empty()) else {
        return Err(Miss::Unrelated);
    };
    let read = only_read(producer, node, problem(node)?.chain_operands())?;
    let mut chain = Chain::default();
    let unstored = chain.append(inlined.post_ops, src.into(), |term| term);
    let stored = chain.store_and_read(unstored, producer, read)?;
    chain.append(post_ops, Term::Earlier(0), substitute(producer.value(), &stored));
    replace(node, producer, Node::compute(node.name(), Computation::new(op, chain.0, dst))?)
}

fn neither_product_nor_pointwise() -> Pattern {
    Pattern::compute().except(Pattern::product().or(Pattern::pointwise()))
}

/// Replaces `producer` and the pointwise `node` that reads it with one node, whose chain does the work of both.
fn absorb([producer, node]: [NodeRef<'_>; 2]) -> Outcome {
    let joined = Node::compute(producer.name(), join(producer, node)?);
    replace(node, producer, joined.map_err(|error| not_fused(producer, error))?)
}

fn replace(node: NodeRef<'_>, producer: NodeRef<'_>, joined: Node) -> Outcome {
    // A kernel computes wholly in integers or wholly in floats, and floats do not hold every integer.
    Miss::unless([&*node, &*producer].map(in_integers) == [in_integers(&joined); 2])?;
    Ok(Patch::replace(node, joined).absorbing(producer))
}

/// The operation and chain of `producer`, then its rounding, then the chain of the pointwise `node` that reads it.
pub(super) fn join(producer: NodeRef<'_>, node: NodeRef<'_>) -> Result<Computation, Miss> {
    check_same_shape(producer, node)?;
    join_broadcast(producer, node)
}

/// As [`join`]. If `node` broadcasts a pointwise `producer`, the result repeats that work for each of its elements.
pub(super) fn join_broadcast(producer: NodeRef<'_>, node: NodeRef<'_>) -> Result<Computation, Miss> {
    let reader = problem(node)?;
    let read = only_read(producer, node, reader.op().operands().into_iter().chain(reader.chain_operands()))?;
    let (Computation { op, post_ops: first, .. }, second) = (computation(producer)?, computation(node)?);
    let Op::Pointwise { src } = second.op else { return Err(Miss::Unrelated) };

    let mut chain = Chain(first);
    let stored = chain.store_and_read(chain.last(), producer, read)?;
    let from_registers = substitute(producer.value(), &stored);
    // Where both nodes read the same source, the second takes the value that the first has already loaded.
    let read_once = |term| match (from_registers(term), &op) {
        (Term::Tensor(operand), Op::Pointwise { src }) if *operand == *src => Term::Earlier(0),
        (term, _) => term,
    };
    chain.append(second.post_ops, read_once(src.into()), read_once);
    Ok(Computation::new(op, chain.0, second.dst))
}

fn check_same_shape(producer: NodeRef<'_>, node: NodeRef<'_>) -> Result<(), Miss> {
    match (producer.dims(), node.dims()) {
        (small, large) if small != large => {
            Err(not_fused(producer, format_args!("its result is broadcast from {small:?} to {large:?}")))
        }
        _ => Ok(()),
    }
}

/// The operand through which `node` reads `producer`. Every read must be among `operands`, and have the same quantization.
pub(super) fn only_read<'g>(
    producer: NodeRef<'_>,
    node: NodeRef<'_>,
    operands: impl Iterator<Item = &'g Operand>,
) -> Result<&'g Operand, Miss> {
    let reads: Vec<_> = operands.filter(|operand| node.input_of(operand) == Some(producer.value())).collect();
    let all = node.inputs().iter().filter(|&&input| input == producer.value()).count();
    Miss::unless(reads.len() == all && reads.iter().all(|read| read.quantization == reads[0].quantization))?;
    Ok(reads[0])
}

/// The function that turns each term which reads `value` from memory into `with`.
pub(super) fn substitute(value: Value, with: &Term) -> impl Fn(Term) -> Term {
    move |term| match &term {
        Term::Tensor(operand) if Value::read_by(operand) == Some(value) => with.clone(),
        _ => term,
    }
}

pub(super) fn not_fused(producer: NodeRef<'_>, why: impl std::fmt::Display) -> Miss {
    Miss::Declined(format!("not fused into {:?}: {why}", producer.name()))
}

/// A list of post-ops under construction.
#[derive(Default)]
pub(super) struct Chain(pub Vec<PostOp>);

impl Chain {
    /// The term for the value after all the steps so far.
    pub(super) fn last(&self) -> Term {
        Term::Earlier(self.0.len())
    }

    /// Adds a chain that starts from this one's value.
    pub(super) fn followed_by(mut self, post_ops: Vec<PostOp>) -> Self {
        self.append(post_ops, self.last(), |term| term);
        self
    }

    fn push(&mut self, post_op: PostOp) -> Term {
        self.0.push(post_op);
        self.last()
    }

    /// Appends a chain whose initial value is `first`, passing its other terms through `map`. Returns its last value.
    pub(super) fn append(&mut self, post_ops: Vec<PostOp>, first: Term, map: impl Fn(Term) -> Term) -> Term {
        let mut values = vec![first];
        for (step, mut post_op) in post_ops.into_iter().enumerate() {
            for term in post_op.terms_mut() {
                *term = match *term {
                    Term::Previous => values[step].clone(),
                    Term::Earlier(steps) => values[steps].clone(),
                    _ => map(term.clone()),
                };
            }
            values.push(self.push(post_op));
        }
        values.swap_remove(values.len() - 1)
    }

    /// Appends the rounding that `value` would get from being stored by `producer` and then loaded as `read`.
    pub(super) fn store_and_read(
        &mut self,
        value: Term,
        producer: NodeRef<'_>,
        read: &Operand,
    ) -> Result<Term, Miss> {
        let problem = problem(producer)?;
        let (dst, is_plain) = (problem.dst(), read.quantization.is_none());
        // The second part is `None` without quantization, and `Some(None)` if the scale or the zero point is a tensor.
        let post_op = match (dst.dtype(), dst.quantization.as_ref().map(|_| dst.fixed_quant())) {
            (DType::F32, _) => return Ok(value),
            (DType::S64, _) if problem.computes_in_integers() => return Ok(value),
            (DType::S32, _) if problem.yields_sums() && is_plain => return Ok(value),
            (DType::S32, _) if problem.yields_sums() && read.zero_point().fixed() == Some(0) => {
                let scale = match read.scale() {
                    Param::Fixed(scale) => Term::Scalar(*scale),
                    Param::Tensor(scales) if scales.as_constant().is_some() => Term::Tensor(scales.clone()),
                    Param::Tensor(_) => return Err(Miss::Unrelated),
                };
                PostOp::Binary(Binary::Mul, [value, scale])
            }
            (dtype @ (DType::F16 | DType::BF16), _) => PostOp::Unary(Unary::Narrow(dtype), value),
            (DType::Bool, _) => match problem.post_ops().last() {
                Some(PostOp::Binary(function, _)) if function.is_predicate() => return Ok(value),
                _ => PostOp::Binary(Binary::Ne, [value, Term::Scalar(0.0)]),
            },
            (dtype, Some(Some(quant))) if read.fixed_quant() == Some(quant) => {
                PostOp::Unary(Unary::Requantize(dtype, quant), value)
            }
            (dtype, Some(Some(quant))) => {
                let why = "its result is read with scales or zero points that are not one fixed number";
                let read = read.fixed_quant().ok_or_else(|| not_fused(producer, why))?;
                // Rounding with a scale of 1 gives exact integers, so a tie in a later rounding is still a tie.
                self.push(PostOp::Binary(Binary::Div, [value, quant.scale.into()]));
                self.push(Unary::Requantize(dtype, Quant::new(1.0, quant.zero_point)).into());
                if read.zero_point != quant.zero_point {
                    self.push(step(Binary::Add, (quant.zero_point - read.zero_point) as f32));
                }
                step(Binary::Mul, read.scale)
            }
            (_, Some(None)) => {
                return Err(not_fused(
                    producer,
                    "a rounding inside a kernel takes one fixed scale and zero point",
                ));
            }
            (_, None) => return Err(Miss::Unrelated),
        };
        Ok(self.push(post_op))
    }
}
