//! Arithmetic, comparison and logic between tensors that broadcast, and casts.

use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::op::{Binary, Op, PostOp, Ternary, step};
use crate::tensor::DType;

/// Adds one pointwise node that applies `steps` to `x`. The result has the type and shape of `x`.
pub(super) fn chain(node: &mut Node, x: Value, steps: impl IntoIterator<Item = PostOp>) -> Result<Value> {
    let op = Op::Pointwise { src: node.graph.operand(x)? };
    let result = node.graph.compute(op, steps.into_iter().collect(), node.desc(x).into())?;
    node.fold(result)
}

pub(super) fn combine(node: &mut Node, function: Binary, a: Value, b: Value) -> Result<Value> {
    node.check_same_type([a, b])?;
    let result = node.graph.binary(function, a, b)?;
    node.fold(result)
}

pub(super) fn convert(node: &mut Node, x: Value, dtype: DType) -> Result<Value> {
    let result = node.graph.cast(x, dtype)?;
    if result == x { Ok(x) } else { node.fold(result) }
}

pub(super) fn binary(node: &mut Node, function: Binary) -> Result<Value> {
    combine(node, function, node.operand(0)?, node.operand(1)?)
}

pub(super) fn variadic(node: &mut Node, function: Binary) -> Result<Value> {
    let operands = node.all_operands()?;
    operands[1..].iter().try_fold(operands[0], |so_far, &next| combine(node, function, so_far, next))
}

pub(super) fn mean(node: &mut Node) -> Result<Value> {
    node.floats(0)?;
    let sum = variadic(node, Binary::Add)?;
    chain(node, sum, [step(Binary::Div, node.operand_count() as f32)])
}

pub(super) fn modulo(node: &mut Node) -> Result<Value> {
    binary(node, if node.flag("fmod")? { Binary::Fmod } else { Binary::Remainder })
}

/// `function(x, number)`, where `x` is the only operand.
pub(super) fn with_number(node: &mut Node, function: Binary, number: f32) -> Result<Value> {
    chain(node, node.operand(0)?, [step(function, number)])
}

/// `Where`, whose condition is operand 0.
pub(super) fn select(node: &mut Node, if_true: Value, if_false: Value) -> Result<Value> {
    let condition = node.operand(0)?;
    ensure!(node.dtype(condition) == DType::Bool, "the condition is {}, not bool", node.dtype(condition));
    node.check_same_type([if_true, if_false])?;
    node.graph.ternary(Ternary::Where, condition, if_true, if_false)
}

pub(super) fn cast(node: &mut Node, dtype: DType) -> Result<Value> {
    // These attributes apply only to float8, which is not supported.
    node.ignore(&["saturate", "round_mode"]);
    node.graph.cast(node.operand(0)?, dtype)
}
