//! Fuses the scaling of a product whose source is dynamically quantized.

use super::inspect::{Argument, arguments, computation};
use super::products::parts;
use crate::fuse::pattern::converted;
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Node, NodeRef, Patch};
use crate::op::{Binary, Param, Quantization, Term, step};
use crate::tensor::DType;

/// Turns `cast(sums) * (scale * constants)` into one product. `scale` comes with the run, and becomes the scale of the
/// product's source. It is a single value, or one for each row of a matrix product.
pub(super) fn dynamic_scale() -> Rule {
    let sums = Pattern::problem(|problem| problem.yields_sums());
    let cast = Pattern::problem(|problem| {
        converted(problem).is_some_and(|src| src.is_plain_integer()) && problem.dst().dtype() == DType::F32
    });
    let rule = Rule::new("dynamic-scale", [sums, cast, Pattern::pointwise()], |[product, cast, node]| {
        let factor = arguments(node, Binary::Mul, |a, b| {
            b.node().filter(|_| a.node().map(NodeRef::value) == Some(cast.value()))
        });
        let (scale, constants) = factor.map(split_factor).ok_or(Miss::Unrelated)?;
        let is_single = scale.desc().len() == 1;
        let is_per_row = Pattern::matmul().matches(product) && scale.dims().last() == Some(&1);
        Miss::unless(is_single || is_per_row)?;
        Miss::unless(node.dims() == product.dims() && scale.dtype() == DType::F32)?;

        let mut scaled = computation(product)?;
        let (src, _, _) = parts(&mut scaled.op)?;
        let rank = src.desc.rank();
        Miss::unless(
            is_single || scale.dims().split_last().map(|it| it.1) == src.dims().split_last().map(|it| it.1),
        )?;
        let zero_point = src.zero_point().tensor().and_then(|zero_points| product.producer_of(zero_points));
        let zero_point = zero_point.and_then(|node| earliest_form(node, rank));
        src.quantization = Some(Quantization {
            scale: if is_single {
                earliest_form(scale, rank).ok_or(Miss::Unrelated)?
            } else {
                scale.operand().into()
            },
            zero_point: zero_point.unwrap_or_else(|| src.zero_point().clone()),
        });
        scaled.post_ops.extend(constants.map(|term| step(Binary::Mul, term)));
        scaled.dst = (*node.desc()).into();
        Ok(Patch::replace(node, Node::compute(product.name(), scaled)?).absorbing(cast).absorbing(product))
    });
    rule.quiet()
}

/// Splits a factor into a run-time value and the constants, if any, that multiply it.
fn split_factor(factor: NodeRef<'_>) -> (NodeRef<'_>, Option<Term>) {
    let split = arguments(factor, Binary::Mul, |scale, constants| match constants {
        Argument::Number(number) => Some((scale.node()?, Some(Term::Scalar(*number)))),
        Argument::Constant(operand) => Some((scale.node()?, Some(Term::Tensor(operand.clone())))),
        Argument::Node(_) => None,
    });
    split.unwrap_or((factor, None))
}

/// Looks through the views of a one-element value for its earliest form of `rank` axes. Products that share a source
/// then read the same node, so they can be merged.
fn earliest_form<T>(node: NodeRef<'_>, rank: usize) -> Option<Param<T>> {
    let forms = std::iter::successors(Some(node), |node| node.as_view().and(node.producers().next()));
    let single = forms.take_while(|node| node.desc().len() == 1);
    Some(single.filter(|node| node.desc().rank() == rank).last()?.operand().into())
}
