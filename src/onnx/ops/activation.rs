//! Activations and other unary pointwise operators.

use half::{bf16, f16};

use super::arithmetic::chain;
use crate::error::{Result, ensure, supported};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::op::Term::{Earlier, Previous, Scalar};
use crate::op::{Binary, Op, PostOp, Term, Ternary, Unary, step};
use crate::tensor::{DType, Tensor, TensorDesc};

/// The value that a chain starts from.
const X: Term = Earlier(0);

pub(super) fn unary(node: &mut Node, function: Unary) -> Result<Value> {
    node.graph.unary(function, node.floats(0)?)
}

/// A unary function that takes integers as well as floats.
pub(super) fn unary_of_any_type(node: &mut Node, function: Unary) -> Result<Value> {
    node.graph.unary(function, node.operand(0)?)
}

/// `function(x + bias)`, where the bias is optional.
pub(super) fn biased(node: &mut Node, function: Unary) -> Result<Value> {
    let x = node.floats(0)?;
    let sum = node.optional(1).map_or(Ok(x), |bias| node.graph.binary(Binary::Add, x, bias))?;
    node.graph.unary(function, sum)
}

pub(super) fn gelu(node: &mut Node) -> Result<Value> {
    unary(node, node.choice("approximate", &[("none", Unary::Gelu), ("tanh", Unary::GeluTanh)])?)
}

pub(super) fn hard_sigmoid(node: &mut Node) -> Result<Value> {
    unary(node, Unary::HardSigmoid { alpha: node.float("alpha", 0.2)?, beta: node.float("beta", 0.5)? })
}

pub(super) fn leaky_relu(node: &mut Node, x: Value) -> Result<Value> {
    node.graph.unary(Unary::LeakyRelu { slope: node.float("alpha", 0.01)? }, x)
}

pub(super) fn clip(node: &mut Node) -> Result<Value> {
    let (x, bounds) = (node.operand(0)?, [node.optional(1), node.optional(2)]);
    node.check_same_type(bounds.into_iter().flatten().chain([x]))?;
    let fixed =
        |bound: Option<Value>, default| bound.map_or(Some(default), |at| Some(node.scalar(at)? as f32));
    // A missing bound is the largest finite value of the type, so infinities are clipped too.
    let largest = match node.dtype(x) {
        DType::F16 => f16::MAX.into(),
        DType::BF16 => bf16::MAX.into(),
        _ => f32::MAX,
    };
    let low = fixed(bounds[0], node.float("min", -largest)?);
    let high = fixed(bounds[1], node.float("max", largest)?);
    if let (Some(low), Some(high), true) = (low, high, node.dtype(x).is_float()) {
        // If `min` exceeds `max`, the specification makes every result `max`.
        return node.graph.unary(Unary::Clip { low: low.min(high), high }, x);
    }
    let mut steps = Vec::new();
    for (function, bound, default) in [(Binary::Max, bounds[0], -largest), (Binary::Min, bounds[1], largest)]
    {
        let Some(bound) = bound else {
            steps.extend(node.dtype(x).is_float().then(|| step(function, default)));
            continue;
        };
        ensure!(node.desc(bound).len() == 1, "a bound is {}, not one value", node.desc(bound));
        let bound = node.graph.reshape(bound, &[])?;
        steps.push(step(function, node.graph.operand(bound)?));
    }
    if steps.is_empty() { Ok(x) } else { chain(node, x, steps) }
}

pub(super) fn prelu(node: &mut Node) -> Result<Value> {
    let (x, slope) = (node.operand(0)?, node.operand(1)?);
    node.check_same_type([x, slope])?;
    if let Some(slope) = node.scalar(slope).filter(|_| node.dtype(x).is_float()) {
        return node.graph.unary(Unary::LeakyRelu { slope: slope as f32 }, x);
    }
    let scaled = step(Binary::Mul, node.graph.operand(slope)?);
    chain(node, x, [scaled, is_above(0.0), select(X, Earlier(1))])
}

pub(super) fn swish(node: &mut Node, default_alpha: f32) -> Result<Value> {
    match node.float("alpha", default_alpha)? {
        1.0 => unary(node, Unary::Silu),
        alpha => on_floats(node, [step(Binary::Mul, alpha), Unary::Sigmoid.into(), step(Binary::Mul, X)]),
    }
}

pub(super) fn elu(node: &mut Node) -> Result<Value> {
    on_floats(node, exponential_below_zero(node.float("alpha", 1.0)?, 1.0))
}

pub(super) fn celu(node: &mut Node) -> Result<Value> {
    let alpha = node.float("alpha", 1.0)?;
    on_floats(node, exponential_below_zero(alpha, alpha))
}

pub(super) fn selu(node: &mut Node) -> Result<Value> {
    let (alpha, gamma) = (node.float("alpha", 1.673_263_2)?, node.float("gamma", 1.050_701)?);
    on_floats(node, exponential_below_zero(alpha, 1.0).into_iter().chain([step(Binary::Mul, gamma)]))
}

/// `x` where it is positive, and `depth * (exp(x / width) - 1)` elsewhere.
pub(super) fn exponential_below_zero(depth: f32, width: f32) -> [PostOp; 5] {
    let scaled = Unary::Linear { alpha: depth, beta: -depth };
    [step(Binary::Div, width), Unary::Exp.into(), scaled.into(), is_above(0.0), select(X, Earlier(3))]
}

/// `log(1 + u)` with `u = exp(x)`, to a few units in the last place over the whole range.
pub(super) fn softplus(node: &mut Node) -> Result<Value> {
    let u = || Earlier(1);
    // From 20 on the result is `x` itself in `f32`, and `u` would soon overflow.
    let direct =
        [Unary::Exp.into(), step(Binary::Add, 1.0), Unary::Log.into(), is_above(20.0), select(X, Earlier(3))];
    // Adding 1 to a small `u` loses its digits, so there it is the Padé approximant `u * (u + 6) / (4 * u + 6)`.
    let small = [
        PostOp::Unary(Unary::Linear { alpha: 4.0, beta: 6.0 }, u()),
        PostOp::Binary(Binary::Add, [u(), Scalar(6.0)]),
        step(Binary::Div, Earlier(6)),
        step(Binary::Mul, u()),
    ];
    on_floats(node, direct.into_iter().chain(small).chain([is_above(-3.5), select(Earlier(5), Earlier(9))]))
}

/// `x * tanh(softplus(x))`, which is `x * n / (n + 2)` with `n = exp(x) * (exp(x) + 2)`. No digits cancel in that
/// form. The fraction is 1 from 20 on, so clamping the exponent there only prevents an overflow.
pub(super) fn mish(node: &mut Node) -> Result<Value> {
    let n =
        [step(Binary::Min, 20.0), Unary::Exp.into(), step(Binary::Add, 2.0), step(Binary::Mul, Earlier(2))];
    let rest =
        [step(Binary::Add, 2.0), PostOp::Binary(Binary::Div, [Earlier(4), Previous]), step(Binary::Mul, X)];
    on_floats(node, n.into_iter().chain(rest))
}

pub(super) fn softsign(node: &mut Node) -> Result<Value> {
    on_floats(node, [Unary::Abs.into(), step(Binary::Add, 1.0), PostOp::Binary(Binary::Div, [X, Previous])])
}

pub(super) fn thresholded_relu(node: &mut Node) -> Result<Value> {
    on_floats(node, [is_above(node.float("alpha", 1.0)?), select(X, Scalar(0.0))])
}

pub(super) fn reciprocal(node: &mut Node) -> Result<Value> {
    on_floats(node, [PostOp::Binary(Binary::Div, [Scalar(1.0), X])])
}

pub(super) fn shrink(node: &mut Node) -> Result<Value> {
    let (bias, threshold) = (node.float("bias", 0.0)?, node.float("lambd", 0.5)?);
    let above = [step(Binary::Sub, bias), is_above(threshold), select(Earlier(1), Scalar(0.0))];
    let raised = PostOp::Binary(Binary::Add, [X, Scalar(bias)]);
    let below = [raised, PostOp::Binary(Binary::Lt, [X, Scalar(-threshold)]), select(Earlier(4), Earlier(3))];
    on_floats(node, above.into_iter().chain(below))
}

pub(super) fn is_infinite(node: &mut Node) -> Result<Value> {
    // Nothing equals NaN, so it stands in for an infinity that is not looked for.
    let equals = |attribute, infinity| {
        let sought = if node.int(attribute)? == Some(0) { f32::NAN } else { infinity };
        Result::<_>::Ok(PostOp::Binary(Binary::Eq, [X, Scalar(sought)]))
    };
    let steps = vec![
        equals("detect_positive", f32::INFINITY)?,
        equals("detect_negative", f32::NEG_INFINITY)?,
        step(Binary::Or, Earlier(1)),
    ];
    let src = node.graph.operand(node.floats(0)?)?;
    let dst = TensorDesc::new(DType::Bool, src.dims())?;
    node.graph.compute(Op::Pointwise { src }, steps, dst.into())
}

/// Zero and NaN stay as they are.
pub(super) fn sign(node: &mut Node) -> Result<Value> {
    let steps =
        [step(Binary::Lt, 0.0), select(Scalar(-1.0), X), is_above(0.0), select(Scalar(1.0), Earlier(2))];
    chain(node, node.operand(0)?, steps)
}

/// The identity, with a mask of all ones if the model reads it. Training mode is refused.
pub(super) fn dropout(node: &mut Node) -> Result<Vec<Value>> {
    node.ignore(&["ratio", "seed"]);
    let (x, is_zero) = (node.operand(0)?, |tensor: Tensor| tensor.values().all(|value| value == 0.0));
    let (drops, trains) = (!node.known(1)?.is_some_and(is_zero), !node.known(2)?.is_none_or(is_zero));
    supported!(!(drops && trains), "training mode is not supported");
    if node.outputs().len() < 2 {
        return Ok(vec![x]);
    }
    let mask_type = if node.context.opset < 10 { node.dtype(x) } else { DType::Bool };
    let kept = node.graph.constant(Tensor::from_values(TensorDesc::new(mask_type, &[])?, [1.0])?)?;
    Ok(vec![x, node.graph.expand(kept, &node.dims(x))?])
}

pub(super) fn on_floats(node: &mut Node, steps: impl IntoIterator<Item = PostOp>) -> Result<Value> {
    chain(node, node.floats(0)?, steps)
}

fn is_above(threshold: f32) -> PostOp {
    PostOp::Binary(Binary::Gt, [X, Scalar(threshold)])
}

/// A `where` whose condition is the previous step.
fn select(if_true: Term, if_false: Term) -> PostOp {
    PostOp::Ternary(Ternary::Where, [Previous, if_true, if_false])
}
