//! Arithmetic, comparison and logic between tensors that broadcast, and casts.

use crate::error::{Result, ensure, error, supported};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::op::{Binary, Op, PostOp, Term, Ternary, step};
use crate::tensor::{DType, Tensor};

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

/// An integer is raised by multiplications, which are exact, so its exponent must be a small whole constant.
pub(super) fn power(node: &mut Node) -> Result<Value> {
    let (x, exponent) = (node.operand(0)?, node.operand(1)?);
    if node.dtype(x).is_float() {
        return node.graph.binary(Binary::Pow, x, exponent);
    }
    let count = node.scalar(exponent).filter(|count| count.fract() == 0.0 && (1.0..64.0).contains(count));
    let count = count.filter(|_| node.rank(exponent) <= node.rank(x));
    let count = count
        .ok_or_else(|| error!(Unsupported, "raising integers to anything but 1 to 63 is not supported"))?;
    chain(node, x, vec![step(Binary::Mul, Term::Earlier(0)); count as usize - 1])
}

/// Multiplies or divides by a power of two from a table. A shift by 8 or more leaves 0.
pub(super) fn bit_shift(node: &mut Node) -> Result<Value> {
    let (x, amounts) = (node.operand(0)?, node.operand(1)?);
    node.check_same_type([x, amounts])?;
    supported!(node.dtype(x) == DType::U8, "the type {} is not supported", node.dtype(x));
    let function = node.choice("direction", &[("LEFT", Binary::Mul), ("RIGHT", Binary::Div)])?;
    let powers = node.graph.constant(Tensor::new(&[9], &[1, 2, 4, 8, 16, 32, 64, 128, 256])?)?;
    let amounts = convert(node, amounts, DType::S32)?;
    let amounts = chain(node, amounts, [step(Binary::Min, 8.0)])?;
    let factors = node.graph.gather(powers, amounts, 0)?;
    node.graph.binary(function, x, factors)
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
    select_between(node, node.operand(0)?, if_true, if_false)
}

pub(super) fn select_between(
    node: &mut Node,
    condition: Value,
    if_true: Value,
    if_false: Value,
) -> Result<Value> {
    ensure!(node.dtype(condition) == DType::Bool, "the condition is {}, not bool", node.dtype(condition));
    node.check_same_type([if_true, if_false])?;
    let result = node.graph.ternary(Ternary::Where, condition, if_true, if_false)?;
    node.fold(result)
}

pub(super) fn cast(node: &mut Node, dtype: DType) -> Result<Value> {
    // These attributes apply only to float8, which is not supported.
    node.ignore(&["saturate", "round_mode"]);
    node.graph.cast(node.operand(0)?, dtype)
}
