//! Recognizes layer norm and RMS norm where a model computes them from simpler operations.

use super::inspect::{argument, arguments, rounded_arguments};
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Computation, NodeRef, Patch};
use crate::op::{Binary, Normalization, Op, Reduction, Unary};
use crate::tensor::DType;

/// Matches `x / sqrt(mean(x^2) + epsilon)`, where `x` may be `y - mean(y)`. The gain and bias fuse later.
pub(super) fn name_norm() -> Rule {
    Rule::new("name-norm", [Pattern::pointwise()], |[node]| {
        let (x, deviation) = quotient(node).ok_or(Miss::Unrelated)?;
        let (squared, epsilon) = root_mean_square(deviation).ok_or(Miss::Unrelated)?;
        // Some exporters compute `y - mean(y)` twice, once for each use.
        let (src, kind) = match (uncentred(x), uncentred(squared)) {
            (Some(y), Some(same)) if y.value() == same.value() => (y, Normalization::Layer),
            _ if x.value() == squared.value() => (x, Normalization::Rms),
            _ => return Err(Miss::Unrelated),
        };
        Miss::unless([x, squared, src].iter().all(|each| each.dims() == node.dims()))?;
        let op = Op::Norm { src: src.operand(), kind, epsilon };
        Ok(Patch::recompute(node, Computation::new(op, Vec::new(), (*node.desc()).into()))?)
    })
}

/// The dividend and the divisor of `a / b` or `a * (1 / b)`.
fn quotient(node: NodeRef<'_>) -> Option<(NodeRef<'_>, NodeRef<'_>)> {
    let inverted =
        |node| arguments(node, Binary::Div, |one, b| b.node().filter(|_| one.number() == Some(1.0)));
    rounded_arguments(node, Binary::Div, |a, b| a.node().zip(b.node())).or_else(|| {
        rounded_arguments(node, Binary::Mul, |a, inverse| a.node().zip(inverted(inverse.node()?)))
    })
}

/// The `x` and the `epsilon` of `sqrt(mean(x^2) + epsilon)`.
fn root_mean_square(node: NodeRef<'_>) -> Option<(NodeRef<'_>, f32)> {
    let sum = argument(node, Unary::Sqrt)?;
    let (squares, epsilon) =
        arguments(sum, Binary::Add, |mean, epsilon| averaged(mean.node()?).zip(epsilon.number()))?;
    let x = arguments(squares, Binary::Pow, |x, two| x.node().filter(|_| two.number() == Some(2.0)))
        .or_else(|| {
            arguments(squares, Binary::Mul, |a, b| {
                a.node().filter(|a| b.node().is_some_and(|b| a.value() == b.value()))
            })
        })?;
    (squares.dims() == x.dims()).then_some((x, epsilon))
}

/// The `y` of `y - mean(y)`.
fn uncentred(node: NodeRef<'_>) -> Option<NodeRef<'_>> {
    arguments(node, Binary::Sub, |y, mean| {
        let (y, same) = y.node().zip(averaged(mean.node()?))?;
        (y.value() == same.value()).then_some(y)
    })
}

/// The node's source, if the node is a mean along the last axis alone.
fn averaged(node: NodeRef<'_>) -> Option<NodeRef<'_>> {
    let problem = node.problem().filter(|problem| problem.post_ops().is_empty())?;
    let Op::Reduce { src, kind: Reduction::Mean } = problem.op() else { return None };
    let is_of_rows = node.dims() == [src.dims().split_last()?.1, &[1]].concat();
    node.producers().next().filter(|_| is_of_rows && node.dtype() == DType::F32 && src.quantization.is_none())
}
