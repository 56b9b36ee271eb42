//! Symmetric dynamic quantization with a scale for each row, as torchao writes it.
//!
//! It ends as two nodes, which a device can run as one kernel: a reduction whose chain gives the scales, and a pointwise
//! node that rounds. `dynamic-scale` gives those scales to the product.

use super::chains::inline;
use super::inspect::{Argument, argument, arguments, real_values};
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Computation, NodeRef, Patch};
use crate::op::{Binary, Op, Reduction, Unary};
use crate::tensor::DType;

/// Matches `max(abs(x))`, and `max(-min(x), max(x))` where either extreme may first be extended to 0.
pub(super) fn name_absmax() -> Rule {
    Rule::new("name-absmax", [Pattern::compute()], |[node]| {
        let of_extremes = arguments(node, Binary::Max, |a, b| {
            let (a, b) = a.node().zip(b.node())?;
            extremes(a, b).or_else(|| extremes(b, a)).filter(|_| a.dims() == b.dims())
        });
        let of_magnitudes = || {
            let magnitudes = reduced(node, Reduction::Max)?;
            argument(magnitudes, Unary::Abs).filter(|x| x.dims() == magnitudes.dims())
        };
        let x = of_extremes.or_else(of_magnitudes).ok_or(Miss::Unrelated)?;
        Miss::unless(x.dtype().is_float() && !x.desc().is_empty())?;
        let op = Op::Reduce { src: x.operand(), kind: Reduction::AbsMax };
        Ok(Patch::recompute(node, Computation::new(op, Vec::new(), (*node.desc()).into()))?)
    })
}

/// The `x` of `-min(x)` and `max(x)`, if both reduce it to their own shapes.
fn extremes<'g>(negated: NodeRef<'g>, greatest: NodeRef<'g>) -> Option<NodeRef<'g>> {
    let low = without_zero(argument(negated, Unary::Neg)?, Binary::Min);
    let high = without_zero(greatest, Binary::Max);
    let (x, same) = reduced(low, Reduction::Min).zip(reduced(high, Reduction::Max))?;
    (x.value() == same.value() && low.dims() == negated.dims() && high.dims() == greatest.dims()).then_some(x)
}

/// The `x` of `function(x, 0)`, or else the node itself.
fn without_zero(node: NodeRef<'_>, function: Binary) -> NodeRef<'_> {
    let is_zero = |argument: &Argument<'_>| match argument {
        Argument::Constant(zeros) => {
            real_values(zeros).is_some_and(|all| all.iter().all(|&each| each == 0.0))
        }
        other => other.number() == Some(0.0),
    };
    arguments(node, function, |x, zero| x.node().filter(|_| is_zero(zero))).unwrap_or(node)
}

/// The node's unquantized source, if the node is only a reduction of this kind to `F32`.
fn reduced(node: NodeRef<'_>, kind: Reduction) -> Option<NodeRef<'_>> {
    let problem = node.problem().filter(|it| it.post_ops().is_empty() && node.dtype() == DType::F32)?;
    let is_plain =
        matches!(problem.op(), Op::Reduce { src, kind: own } if *own == kind && src.quantization.is_none());
    node.producers().next().filter(|_| is_plain)
}

/// Moves a function of the scales alone, such as their reciprocal, into the node that rounds. It would otherwise be a
/// kernel between the two.
pub(super) fn inline_row_factor() -> Rule {
    let scales =
        Pattern::problem(|problem| matches!(problem.op(), Op::Reduce { kind: Reduction::AbsMax, .. }));
    let factor = Pattern::pointwise().and(Pattern::new(|node| node.inputs().len() == 1));
    let pattern = [scales, factor, Pattern::pointwise()];
    Rule::new("inline-row-factor", pattern, |[_, factor, node]| inline([factor, node])).quiet()
}
