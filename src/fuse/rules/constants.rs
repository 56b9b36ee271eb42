//! Constant folding.

use super::conversions::gather;
use super::inspect::{computation, in_integers, number, problem};
use crate::backend::reference;
use crate::fuse::pattern::dequantized;
use crate::fuse::{Miss, Outcome, Pattern, Rule};
use crate::graph::{Node, NodeRef, Patch, Value};
use crate::op::{Op, Operand, PostOp, Term};

/// How many more elements a folded constant may have than those it is made from, as by broadcasting or padding.
const MAX_GROWTH: usize = 1 << 26;

/// Moves a constant into the problem that reads it, so that a back end can pack it.
pub(super) fn inline() -> Rule {
    Rule::new("inline-constant", [Pattern::constant(), Pattern::compute()], |[constant, node]| {
        let mut computation = computation(node)?;
        computation.for_each_read(|operand| {
            if Value::read_by(operand) == Some(constant.value()) {
                *operand = Operand { quantization: operand.quantization.take(), ..constant.operand() };
            }
        });
        computation.fix_uniform_params();
        Ok(Patch::recompute(node, computation)?)
    })
}

pub(super) fn view() -> Rule {
    Rule::new("fold-view", [Pattern::constant(), Pattern::view()], |[constant, node]| {
        let (tensor, view) = constant.as_constant().zip(node.as_view()).ok_or(Miss::Unrelated)?;
        Ok(Patch::replace(node, Node::constant(node.name(), view.apply(tensor)?)?))
    })
}

pub(super) fn fold() -> Rule {
    Rule::new("fold-constant", [without_inputs()], evaluate)
}

/// Folds constants, except for dequantizes whose integers a product or a gather may still read directly.
pub(super) fn fold_all_but_weights() -> Rule {
    let resample = Pattern::problem(|problem| matches!(problem.op(), Op::Resample { .. }));
    let may_read_integers = Pattern::product().or(Pattern::view()).or(gather()).or(resample);
    let weights = Pattern::new(move |node| {
        node.problem().and_then(dequantized).is_some()
            && node.readers().any(|reader| may_read_integers.matches(reader))
    });
    Rule::new("fold-constant", [without_inputs().except(weights)], evaluate)
}

fn without_inputs() -> Pattern {
    Pattern::problem(|problem| problem.inputs().is_empty())
}

fn evaluate([node]: [NodeRef<'_>; 1]) -> Outcome {
    let problem = problem(node)?;
    let stored: usize = problem.constants().map(|tensor| tensor.bytes().len() / tensor.dtype().size()).sum();
    let elements = problem.dst().desc.len();
    if elements > stored + MAX_GROWTH {
        return Err(Miss::Declined(format!(
            "computed at each run: {elements} elements are too many to keep"
        )));
    }
    Ok(Patch::replace(node, Node::constant(node.name(), reference::evaluate_constant(problem, &[])?)?))
}

/// Turns a constant of one element into an immediate value in the kernel.
pub(super) fn scalar() -> Rule {
    let has_one = Pattern::problem(|problem| problem.chain_operands().any(|each| number(each).is_some()));
    Rule::new("scalar", [has_one], |[node]| {
        let mut computation = computation(node)?;
        for term in computation.post_ops.iter_mut().flat_map(PostOp::terms_mut) {
            if let Term::Tensor(operand) = term {
                *term = number(operand).map_or_else(|| term.clone(), Term::Scalar);
            }
        }
        // A scalar has no type, so replacing a float tensor of 2.0 could switch the chain to integer arithmetic.
        let new = Node::compute(node.name(), computation)?;
        Miss::unless(in_integers(&new) == in_integers(&node))?;
        Ok(Patch::replace(node, new))
    })
}
