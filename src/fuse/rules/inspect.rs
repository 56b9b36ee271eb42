//! Helpers with which rules read nodes, steps and constants.

use crate::backend::reference;
use crate::fuse::Miss;
use crate::graph::{Computation, Node, NodeRef};
use crate::op::{Binary, Op, Operand, PostOp, Problem, Term, Unary};
use crate::tensor::{DType, TensorDesc};

pub(super) fn problem(node: NodeRef<'_>) -> Result<&Problem, Miss> {
    node.node().problem().ok_or(Miss::Unrelated)
}

pub(super) fn computation(node: NodeRef<'_>) -> Result<Computation, Miss> {
    node.computation().ok_or(Miss::Unrelated)
}

/// The source of a pointwise node.
pub(super) fn source(node: NodeRef<'_>) -> Result<Operand, Miss> {
    match computation(node)?.op {
        Op::Pointwise { src } => Ok(src),
        _ => Err(Miss::Unrelated),
    }
}

pub(super) fn in_integers(node: &Node) -> bool {
    node.problem().is_some_and(Problem::computes_in_integers)
}

/// The value of a constant of one element, if `f32` holds it exactly.
pub(super) fn number(operand: &Operand) -> Option<f32> {
    const EXACT_INTEGERS: f32 = (1 << f32::MANTISSA_DIGITS) as f32;
    let value = *real_values(Some(operand).filter(|operand| operand.desc.len() == 1)?)?.first()?;
    (!operand.is_plain_integer() || value.abs() < EXACT_INTEGERS).then_some(value)
}

/// The dequantized values of an operand, if it and its quantization are constants.
pub(super) fn real_values(operand: &Operand) -> Option<Vec<f32>> {
    let tensor = operand.as_constant()?;
    if operand.quantization.is_none() {
        return Some(tensor.values().map(|value| value as f32).collect());
    }
    let dst = TensorDesc::new(DType::F32, operand.dims()).ok()?;
    let problem = Problem::new(Op::Pointwise { src: operand.clone() }, Vec::new(), dst.into()).ok()?;
    reference::evaluate(&problem, &[]).ok()?.to_vec().ok()
}

/// An argument of a node that applies one function.
#[derive(Clone)]
pub(super) enum Argument<'g> {
    Node(NodeRef<'g>),
    Number(f32),
    /// A constant of several elements.
    Constant(Box<Operand>),
}

impl<'g> Argument<'g> {
    pub fn node(&self) -> Option<NodeRef<'g>> {
        if let Self::Node(node) = self { Some(*node) } else { None }
    }

    pub fn number(&self) -> Option<f32> {
        if let Self::Number(number) = self { Some(*number) } else { None }
    }
}

/// The step and its arguments, if the node applies one function to unquantized values.
fn only_step(node: NodeRef<'_>) -> Option<(&PostOp, Vec<Argument<'_>>)> {
    let problem = node.node().problem()?;
    let (Op::Pointwise { src }, [step]) = (problem.op(), problem.post_ops()) else { return None };
    let classify = |term: &Term| {
        let operand = match term {
            Term::Scalar(value) => return Some(Argument::Number(*value)),
            Term::Tensor(operand) => operand,
            _ => src,
        };
        let argument = match node.input_of(operand) {
            Some(value) => Argument::Node(node.producers().find(|producer| producer.value() == value)?),
            None => {
                number(operand).map_or_else(|| Argument::Constant(operand.clone().into()), Argument::Number)
            }
        };
        operand.quantization.is_none().then_some(argument)
    };
    Some((step, step.terms().iter().map(classify).collect::<Option<_>>()?))
}

/// The node's argument, if it applies only `function` and gives `F32`.
pub(super) fn argument(node: NodeRef<'_>, function: Unary) -> Option<NodeRef<'_>> {
    let (step, arguments) = only_step(node).filter(|_| node.dtype() == DType::F32)?;
    arguments[0].node().filter(|_| matches!(step, PostOp::Unary(own, _) if *own == function))
}

/// Calls `read` on the two arguments if the node applies only `function` and gives `F32`, in both orders if that commutes.
pub(super) fn arguments<'g, T>(
    node: NodeRef<'g>,
    function: Binary,
    read: impl Fn(&Argument<'g>, &Argument<'g>) -> Option<T>,
) -> Option<T> {
    (node.dtype() == DType::F32).then(|| rounded_arguments(node, function, read))?
}

/// As [`arguments`], for a node of any float type. It suits a pattern's last node, whose rounding the replacement keeps.
pub(super) fn rounded_arguments<'g, T>(
    node: NodeRef<'g>,
    function: Binary,
    read: impl Fn(&Argument<'g>, &Argument<'g>) -> Option<T>,
) -> Option<T> {
    let (step, arguments) = only_step(node).filter(|_| node.dtype().is_float())?;
    let (PostOp::Binary(own, _), [a, b]) = (step, &arguments[..]) else { return None };
    let commutes = matches!(function, Binary::Add | Binary::Mul);
    (*own == function).then(|| read(a, b).or_else(|| commutes.then(|| read(b, a))?))?
}
