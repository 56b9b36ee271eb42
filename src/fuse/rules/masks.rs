//! Makes an attention's masks cheap to compute and to read. Exporters spread a mask over casts, reshapes and logic, and
//! expand a padding mask over all queries before they finish, which takes time and memory quadratic in the sequence length.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Mutex, PoisonError};

use super::attention::leads_to_softmax;
use super::chains::join_broadcast;
use super::inspect::{computation, in_integers, number, problem};
use super::reindex::view_of_broadcast;
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Node, NodeRef, Patch, Provenance, Value, ViewOp};
use crate::op::{Binary, Op, Operand, PostOp, Problem, Term, Ternary};
use crate::tensor::{DType, Tensor, TensorDesc, broadcast_dims};

/// The longest run of reshapes that a mask is followed through.
const MAX_RESHAPES: usize = 4;

/// Lays an attention's constant masks and biases out along the keys, as its kernels read them. A table of relative
/// positions, once gathered, has the heads as its fastest axis. Layers that share a constant share its copy.
pub(super) fn keys_fastest() -> Rule {
    let attention = Pattern::problem(|problem| matches!(problem.op(), Op::Attention(_)));
    let copies = Mutex::new(HashMap::new());
    let rule = Rule::new("keys-fastest", [attention], move |[node]| {
        let (mut computation, mut has_changed) = (computation(node)?, false);
        let mut copies = copies.lock().unwrap_or_else(PoisonError::into_inner);
        for mask in computation.op.operands_mut().into_iter().skip(3) {
            let is_strided =
                mask.desc.axes().next_back().is_some_and(|(keys, stride)| keys > 1 && stride > 1);
            let Some(strided) = mask.as_constant().filter(|_| is_strided) else { continue };
            let copy = match copies.entry(strided.identity()) {
                Entry::Occupied(copy) => copy.into_mut(),
                Entry::Vacant(slot) => {
                    let unchanged = ViewOp::Reshape(strided.dims().to_vec());
                    slot.insert(view_of_broadcast(&unchanged, strided, strided.dims())?)
                }
            };
            *mask = Operand { quantization: mask.quantization.take(), ..copy.clone().into() };
            has_changed = true;
        }
        Miss::unless(has_changed)?;
        Ok(Patch::recompute(node, computation)?)
    });
    rule.quiet()
}

/// Computes a pointwise node once along an axis on which all its operands repeat, and expands the result.
pub(super) fn expand_mask_last() -> Rule {
    let mask =
        Pattern::pointwise().and(Pattern::new(|node| !node.inputs().is_empty() && leads_to_softmax(node)));
    let rule = Rule::new("expand-mask-last", [mask], |[node]| {
        let (mut small, mut dims) = (computation(node)?, vec![1; node.dims().len()]);
        Miss::unless(small.dst.quantization.is_none() && !node.desc().is_empty())?;
        for operand in small.operands_mut() {
            Miss::unless(operand.quantization.is_none())?;
            *operand = without_repeats(node, operand).unwrap_or_else(|| operand.clone());
            dims = broadcast_dims(&dims, operand.dims())?;
        }
        if dims == node.dims() {
            let direct = Node::compute(node.name(), small)?;
            Miss::unless(direct.inputs() != node.inputs())?;
            return Ok(Patch::replace(node, direct));
        }
        small.dst.desc = TensorDesc::new(node.dtype(), &dims)?;
        let (small, expand) = (Node::compute(node.name(), small)?, ViewOp::Expand(node.dims().to_vec()));
        let repeated = Node::view(node.name(), expand.clone(), node.next_value(), small.desc())?;
        Ok(Patch::replace(node, repeated).adding(small, Provenance::BehindView(node.value(), expand)))
    });
    rule.quiet()
}

/// Moves the first function of a mask of integers below a reshape, where it meets the rest of the mask's arithmetic.
pub(super) fn mask_below_reshape() -> Rule {
    let is_reshape = |node: NodeRef<'_>| matches!(node.as_view(), Some(ViewOp::Reshape(_)));
    let given = Pattern::new(|node| node.problem().is_none() && !node.dtype().is_float());
    let pattern = [given, Pattern::pointwise(), Pattern::new(is_reshape)];
    let rule = Rule::new("mask-below-reshape", pattern, move |[x, function, view]| {
        let downstream = std::iter::successors(Some(view), |node| node.readers().next());
        let last_reshape = downstream.take(MAX_RESHAPES).take_while(|&node| is_reshape(node)).last();
        Miss::unless(last_reshape.is_some_and(leads_to_softmax) && x.dims() == function.dims())?;
        let reshaped = Node::view(view.name(), ViewOp::Reshape(view.dims().to_vec()), x.value(), x.desc())?;
        let mut lowered = computation(function)?;
        Miss::unless(lowered.dst.quantization.is_none())?;
        for operand in lowered.operands_mut() {
            let reads_x = Value::read_by(operand) == Some(x.value());
            Miss::unless(operand.quantization.is_none() && (reads_x || operand.dims().is_empty()))?;
            if reads_x {
                *operand = view.next_value().operand(*reshaped.desc());
            }
        }
        lowered.dst.desc = *view.desc();
        let provenance = Provenance::BehindView(x.value(), ViewOp::Reshape(x.dims().to_vec()));
        let patch = Patch::replace(view, Node::compute(function.name(), lowered)?);
        Ok(patch.adding(reshaped, provenance).absorbing(function))
    });
    rule.quiet()
}

/// Joins the pointwise nodes that make a mask from integers. Unlike other chains they may broadcast, and their logic may
/// move into a kernel that computes in floats.
pub(super) fn mask_run() -> Rule {
    let mask = Pattern::pointwise().and(Pattern::new(leads_to_softmax));
    let rule = Rule::new("mask-run", [Pattern::pointwise(), mask], |[producer, node]| {
        let joined = Node::compute(node.name(), join_broadcast(producer, node)?)?;
        let is_whole = |dtype| matches!(dtype, DType::Bool | DType::S32 | DType::S64);
        let is_mask = |input: NodeRef<'_>| {
            input.value() == producer.value() || is_whole(input.dtype()) && !Pattern::product().matches(input)
        };
        Miss::unless(
            !producer.inputs().is_empty() && producer.producers().chain(node.producers()).all(is_mask),
        )?;
        for part in [producer, node] {
            Miss::unless(in_integers(&part) == in_integers(&joined) || is_logic(problem(part)?))?;
        }
        Ok(Patch::replace(node, joined).absorbing(producer))
    });
    rule.quiet()
}

/// Whether a pointwise problem gives the same bools in floats as in integers. Rounding an integer to `f32` changes
/// neither its truth nor how it compares with a small number.
fn is_logic(problem: &Problem) -> bool {
    let is_small = |term: &Term| {
        match term {
            Term::Scalar(value) => Some(*value),
            _ => term.tensor().and_then(number),
        }
        .is_some_and(|value| value.abs() < (1 << 24) as f32)
    };
    let is_exact = |step: &PostOp| match step {
        PostOp::Binary(Binary::And | Binary::Or, _) | PostOp::Ternary(Ternary::Where, _) => true,
        PostOp::Binary(function, terms) => function.is_predicate() && terms.iter().any(is_small),
        _ => false,
    };
    problem.dst().dtype() == DType::Bool && problem.post_ops().iter().all(is_exact)
}

/// The operand before it was expanded, or a scalar for a constant whose elements are all equal.
fn without_repeats(node: NodeRef<'_>, operand: &Operand) -> Option<Operand> {
    if let Some(tensor) = operand.as_constant() {
        let mut elements = tensor.bytes().chunks(tensor.dtype().size());
        let only = elements.next().filter(|&first| elements.all(|other| other == first))?;
        return Tensor::from_bytes(TensorDesc::new(tensor.dtype(), &[]).ok()?, only).ok().map(Operand::from);
    }
    let mut upstream = std::iter::successors(node.producer_of(operand), |view| view.producers().next());
    upstream.find(|each| !matches!(each.as_view(), Some(ViewOp::Expand(_)))).map(NodeRef::operand)
}
