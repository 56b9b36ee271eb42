//! Reads nodes that are still one function each, for the rules that know a spelling of several nodes.

use super::constants::number;
use crate::graph::NodeRef;
use crate::op::{Binary, Op, Operand, PostOp, Term, Unary};
use crate::tensor::DType;

/// What such a node reads.
#[derive(Clone)]
pub(super) enum Side<'g> {
    Node(NodeRef<'g>),
    Number(f32),
    /// Of several elements.
    Constant(Box<Operand>),
}

impl<'g> Side<'g> {
    pub fn node(&self) -> Option<NodeRef<'g>> {
        if let Self::Node(node) = self { Some(*node) } else { None }
    }

    pub fn number(&self) -> Option<f32> {
        if let Self::Number(number) = self { Some(*number) } else { None }
    }
}

/// The only step of a pointwise node that gives `F32`, and what it reads, none of which is quantized.
fn only_step(node: NodeRef<'_>) -> Option<(&PostOp, Vec<Side<'_>>)> {
    let problem = node.node().problem().filter(|_| node.dtype() == DType::F32)?;
    let (Op::Pointwise { src }, [step]) = (problem.op(), problem.post_ops()) else { return None };
    let side = |term: &Term| {
        let operand = match term {
            Term::Scalar(value) => return Some(Side::Number(*value)),
            Term::Tensor(operand) => operand,
            _ => src,
        };
        let side = match node.input_of(operand) {
            Some(value) => Side::Node(node.producers().find(|producer| producer.value() == value)?),
            None => number(operand).map_or_else(|| Side::Constant(operand.clone().into()), Side::Number),
        };
        operand.quantization.is_none().then_some(side)
    };
    Some((step, step.terms().iter().map(side).collect::<Option<_>>()?))
}

/// What the node applies `function` to.
pub(super) fn argument(node: NodeRef<'_>, function: Unary) -> Option<NodeRef<'_>> {
    let (step, sides) = only_step(node)?;
    sides[0].node().filter(|_| matches!(step, PostOp::Unary(own, _) if *own == function))
}

/// What `read` makes of the two sides of the node's `function`, in either order if that commutes.
pub(super) fn sides<'g, T>(
    node: NodeRef<'g>,
    function: Binary,
    read: impl Fn(&Side<'g>, &Side<'g>) -> Option<T>,
) -> Option<T> {
    let (step, sides) = only_step(node)?;
    let (PostOp::Binary(own, _), [a, b]) = (step, &sides[..]) else { return None };
    let commutes = matches!(function, Binary::Add | Binary::Mul);
    (*own == function).then(|| read(a, b).or_else(|| commutes.then(|| read(b, a))?))?
}
