//! Turns a run of nodes that only permute a tensor's rows into one gather.
//!
//! Shifted windows are the usual case. A roll along each of two axes is a concat of two slices, and the partition into
//! windows is a transpose that must be copied. The gather does the work of all three, and takes a rounding or a residual.
//! A device may in turn run it within the norm before it.

use super::conversions::{gather, round_trip_quant};
use super::inspect::{computation, problem};
use super::movement::quantized;
use super::paths::{is_private, upstream};
use super::reindex::{reindexed, view_of};
use crate::error::Result;
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Computation, Node, NodeRef, Patch, Provenance, ViewOp};
use crate::op::Op;
use crate::tensor::{DType, Tensor, TensorDesc};

/// The most paths from a run's source to its end. A roll along two axes has four.
const MOST_PATHS: usize = 16;
/// The most nodes on one of those paths.
const LONGEST_RUN: usize = 24;

/// Matches the last node of a run.
pub(super) fn permute_rows() -> Rule {
    let last = Pattern::new(|node| moves_rows(node) && !node.readers().any(moves_rows));
    Rule::new("permute-rows", [last], |[node]| {
        let mut sources = Vec::new();
        find_sources(node, LONGEST_RUN, &mut sources).ok_or(Miss::Unrelated)?;
        let x = sources[0];
        Miss::unless(sources.iter().all(|each| each.value() == x.value()) && has_dense_rows(x))?;
        Miss::unless(x.desc().len() == node.desc().len() && !x.desc().is_empty())?;
        // Views alone are at most one copy already. A gather is better only if it shares a kernel with a neighbour.
        let is_added_to =
            |reader: NodeRef<'_>| Pattern::pointwise().matches(reader) && reader.inputs().len() > 1;
        let takes_residual = node.readers().len() == 1 && node.readers().all(is_added_to);
        Miss::unless(sources.len() > 1 || (takes_residual || is_private_norm(x)) && layout(node).is_none())?;

        let width = x.dims()[x.dims().len() - 1];
        let (rows, mut patch) = (x.desc().len() / width, Patch::empty());
        Miss::unless(width > 1 && i32::try_from(rows).is_ok())?;
        let indices = Tensor::new(&[rows, 1], &source_rows(node)?.to_vec::<i32>()?)?.into();
        let src = view_of(&mut patch, x, ViewOp::Reshape(vec![rows, width])).ok_or(Miss::Unrelated)?;
        let dst = src.desc.into();
        let gather = Computation::new(Op::Gather { src, indices, axis: 0 }, Vec::new(), dst);
        let reshape = ViewOp::Reshape(node.dims().to_vec());
        Ok(patch.replacing_by_views(node, Node::compute(node.name(), gather)?, &[reshape])?)
    })
}

/// Whether the node is a view or a plain concat that leaves the last axis as it is.
fn moves_rows(node: NodeRef<'_>) -> bool {
    let Some(last) = node.dims().len().checked_sub(1) else { return false };
    let keeps_rows = match (node.as_view(), node.problem()) {
        (Some(ViewOp::Reshape(_)), _) => true,
        (Some(ViewOp::Transpose(order)), _) => order[last] == last,
        (Some(ViewOp::Slice { axis, .. }), _) => *axis != last,
        (_, Some(problem)) => match problem.op() {
            Op::Concat { sources, axis } => {
                let is_plain = sources.iter().chain([problem.dst()]).all(|each| {
                    each.quantization.is_none()
                        && each.dtype() == node.dtype()
                        && each.as_constant().is_none()
                });
                *axis != last && is_plain && problem.post_ops().is_empty()
            }
            _ => false,
        },
        _ => false,
    };
    keeps_rows && node.producers().all(|x| x.dims().last() == node.dims().last())
}

/// Lists the node at which each path into the run starts. It gives up on a run past the limits.
fn find_sources<'g>(node: NodeRef<'g>, steps: usize, sources: &mut Vec<NodeRef<'g>>) -> Option<()> {
    if moves_rows(node) {
        return node.producers().try_for_each(|x| find_sources(x, steps.checked_sub(1)?, sources));
    }
    sources.push(node);
    (sources.len() <= MOST_PATHS).then_some(())
}

/// Whether a plan stores each row's elements together, as it does after a norm or a matrix product. It stores an image
/// channels-last instead.
fn has_dense_rows(node: NodeRef<'_>) -> bool {
    let origin = upstream(node).find(|&node| !Pattern::pointwise().matches(node) && !moves_rows(node));
    origin
        .and_then(|node| node.node().problem())
        .is_some_and(|it| matches!(it.op(), Op::Norm { .. } | Op::MatMul(_)))
}

/// Whether the node is a norm or pointwise work after one, and no value on the way has another reader.
fn is_private_norm(node: NodeRef<'_>) -> bool {
    let origin =
        upstream(node).take_while(|&node| is_private(node)).find(|&node| !Pattern::pointwise().matches(node));
    origin.is_some_and(|node| norm().matches(node))
}

fn norm() -> Pattern {
    Pattern::problem(|problem| matches!(problem.op(), Op::Norm { .. }))
}

/// The layout of a run of views over its row-major source, unless one of them must be copied.
fn layout(node: NodeRef<'_>) -> Option<TensorDesc> {
    match node.as_view().filter(|_| moves_rows(node)) {
        Some(view) => Some(view.layout(&layout(node.producers().next()?)?)?.0),
        None => Some(*node.desc()),
    }
}

/// For each row of the node, its position among the rows of the run's source. The shape is the node's, with rows of 1.
fn source_rows(node: NodeRef<'_>) -> Result<Tensor> {
    let dims = [&node.dims()[..node.dims().len() - 1], &[1]].concat();
    if !moves_rows(node) {
        return Tensor::new(&dims, &Vec::from_iter(0..dims.iter().product::<usize>() as i32));
    }
    let parts = node.producers().map(source_rows).collect::<Result<Vec<_>>>()?;
    match (node.as_view(), node.problem().map(|problem| problem.op())) {
        (Some(ViewOp::Reshape(_)), _) => ViewOp::Reshape(dims).apply(&parts[0]),
        (Some(view), _) => view.apply(&parts[0]),
        (None, Some(&Op::Concat { axis, .. })) => {
            let parts = parts.iter().map(Tensor::to_vec::<i32>).collect::<Result<Vec<_>>>()?;
            let blocks: usize = dims[..axis].iter().product();
            let block = |at: usize| {
                parts.iter().flat_map(move |part| &part[at * part.len() / blocks..][..part.len() / blocks])
            };
            Tensor::new(&dims, &Vec::from_iter((0..blocks).flat_map(block).copied()))
        }
        _ => unreachable!("only views and concats move rows"),
    }
}

/// Moves a quantize above a permutation of rows, so that it can fuse into the kernel before and the gather moves bytes.
pub(super) fn quantize_above_gather() -> Rule {
    let pattern = [Pattern::new(has_dense_rows), gather(), Pattern::quantize()];
    let rule = Rule::new("quantize-above-gather", pattern, |[x, node, quantize]| {
        let quant = round_trip_quant(problem(quantize)?.dst()).ok_or(Miss::Unrelated)?;
        let Computation { op: Op::Gather { src, indices, axis }, post_ops, dst } = computation(node)? else {
            return Err(Miss::Unrelated);
        };
        Miss::unless(
            src == x.operand() && x.dtype() == DType::F32 && dst.desc == *x.desc() && post_ops.is_empty(),
        )?;
        let integers = quantized(x.dims(), quantize.dtype(), quant)?;
        let raised = Node::compute(quantize.name(), Computation::conversion(src, integers.clone()))?;
        let mut patch = Patch::empty();
        let src = patch
            .add(x, raised, Provenance::Quantized(x.value(), quant))
            .operand(integers.desc)
            .quantized(quant);
        let lowered = Computation::new(Op::Gather { src, indices, axis }, Vec::new(), integers);
        Ok(patch.replacing(quantize, Node::compute(node.name(), lowered)?).absorbing(node))
    });
    rule.quiet()
}

/// Computes a norm in the shape of the matrix whose rows a gather permutes, so that no view lies between the two.
pub(super) fn reshape_above_norm() -> Rule {
    let rule =
        Rule::new("reshape-above-norm", [norm(), Pattern::view(), gather()], |[norm, view, gather]| {
            let Some(reshape @ ViewOp::Reshape(_)) = view.as_view() else { return Err(Miss::Unrelated) };
            let source = norm.producers().next().and_then(layout);
            Miss::unless(gather.dims() == view.dims() && moves_rows(view))?;
            Miss::unless(source.is_some_and(|desc| desc.reshaped(view.dims()).is_some()))?;
            let (mut lowered, mut patch, mut can_move) = (computation(norm)?, Patch::empty(), true);
            lowered.for_each_read(|read| match reindexed(&mut patch, norm, read, norm.dims(), reshape) {
                Some(moved) => *read = moved,
                None => can_move = false,
            });
            Miss::unless(can_move)?;
            lowered.dst.desc = *view.desc();
            Ok(patch.replacing(view, Node::compute(norm.name(), lowered)?).absorbing(norm))
        });
    rule.quiet()
}
