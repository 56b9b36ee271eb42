//! Work that can be done before any run.

use super::conversions::gather;
use super::{computation, problem};
use crate::backend::reference;
use crate::error::Result;
use crate::fuse::pattern::dequantized;
use crate::fuse::{Miss, Outcome, Pattern, Rule};
use crate::graph::{Node, NodeRef, Patch, Value};
use crate::op::{Op, Operand, PostOp, Problem, Term};
use crate::tensor::{DType, TensorDesc};

/// How many more elements a folded constant may have than those it is made from, as by broadcasting or padding.
const MAX_GROWTH: usize = 1 << 26;

/// A node that reads a constant holds it, so that a back end can pack it.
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

/// Leaves the dequantizes that a product or a gather may yet read as integers.
pub(super) fn fold_all_but_weights() -> Rule {
    let may_read_integers = Pattern::product().or(Pattern::view()).or(gather());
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
    Ok(Patch::replace(node, Node::constant(node.name(), reference::evaluate(problem, &[])?)?))
}

/// A constant of one element becomes a number in the kernel.
pub(super) fn scalar() -> Rule {
    let has_one = Pattern::problem(|problem| problem.chain_operands().any(|each| number(each).is_some()));
    Rule::new("scalar", [has_one], |[node]| {
        let mut computation = computation(node)?;
        for term in computation.post_ops.iter_mut().flat_map(PostOp::terms_mut) {
            if let Term::Tensor(operand) = term {
                *term = number(operand).map_or_else(|| term.clone(), Term::Scalar);
            }
        }
        // A whole float may be all that keeps a chain from integer arithmetic.
        let new = Node::compute(node.name(), computation)?;
        Miss::unless(in_integers(&new) == in_integers(&node))?;
        Ok(Patch::replace(node, new))
    })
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

/// What a kernel would read from an operand, if all of it is known in advance.
pub(in crate::fuse) fn real_values(operand: &Operand) -> Option<Vec<f32>> {
    let tensor = operand.as_constant()?;
    if operand.quantization.is_none() {
        return Some(tensor.values().map(|value| value as f32).collect());
    }
    let dequantize = || -> Result<_> {
        let dst = TensorDesc::new(DType::F32, operand.dims())?;
        let problem = Problem::new(Op::Pointwise { src: operand.clone() }, Vec::new(), dst.into())?;
        reference::evaluate(&problem, &[])?.to_vec()
    };
    dequantize().ok()
}
