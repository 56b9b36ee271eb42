//! Splits a linear layer whose halves meet in a gate, as in SwiGLU, so that the gate can fuse into one half.
//!
//! A plan then offers the pair to the device as a sequence, as it does when the model holds them as two products.

use super::inspect::computation;
use crate::fuse::{Miss, Outcome, Pattern, Rule};
use crate::graph::{Computation, Node, NodeRef, Patch, ViewOp};
use crate::op::{Operand, Source, tensors_mut};
use crate::tensor::{Identity, Memo, Tensor, TensorDesc};

/// Makes one half a product of its own. That leaves the other half to [`slice_of_linear`].
pub(super) fn gated_linear() -> Rule {
    Rule::new("gated-linear", [linear(), columns(), Pattern::pointwise()], |[linear, half, gate]| {
        let is_half = |reader: NodeRef<'_>| {
            columns().matches(reader)
                && 2 * reader.desc().len() == linear.desc().len()
                && gate.inputs().contains(&reader.value())
        };
        Miss::unless(linear.readers().len() == 2 && linear.readers().all(is_half))?;
        sliced(linear, half)
    })
}

/// Shrinks a linear layer to the columns that its only reader slices out.
pub(super) fn slice_of_linear() -> Rule {
    let read_once = Pattern::new(|node| node.readers().len() == 1);
    Rule::new("slice-of-linear", [linear().and(read_once), columns()], |[linear, slice]| {
        sliced(linear, slice)
    })
}

fn linear() -> Pattern {
    Pattern::matmul().except(Pattern::new(|node| node.is_output()))
}

/// A slice of the last axis.
fn columns() -> Pattern {
    Pattern::new(
        |node| matches!(node.as_view(), Some(ViewOp::Slice { axis, len: 1.., .. }) if axis + 1 == node.dims().len()),
    )
}

/// Puts the product, with its chain and its rounding, in the place of a slice of its columns.
fn sliced(linear: NodeRef<'_>, slice: NodeRef<'_>) -> Outcome {
    let Some(&ViewOp::Slice { start, len, step, .. }) = slice.as_view() else { return Err(Miss::Unrelated) };
    let mut patch = Patch::empty();
    let product = columns_of(&mut patch, linear, [start, len, step])?;
    Ok(patch.replacing(slice, product))
}

/// The product that computes `len` of the columns of `linear`, from `start` on and `step` apart.
pub(super) fn columns_of(
    patch: &mut Patch,
    linear: NodeRef<'_>,
    [start, len, step]: [usize; 3],
) -> Result<Node, Miss> {
    static SLICES: Memo<(Identity, [usize; 3]), Tensor> = Memo::new();
    let mut cut = |tensor: &mut Operand| {
        let Some(axis) = tensor.desc.rank().checked_sub(1).filter(|&axis| tensor.dims()[axis] > 1) else {
            return Ok(());
        };
        let whole = tensor.as_constant().ok_or(Miss::Unrelated)?;
        let part = SLICES.get_or_make((whole.identity(), [start, len, step]), || {
            let part = ViewOp::Slice { axis, start, len, step }.apply(whole)?;
            // A dense copy, since a strided view would keep all of the other columns in memory.
            let order = part.desc().memory_order();
            part.to_layout(TensorDesc::dense(part.dtype(), part.dims(), order.into_iter())?)
        })?;
        (tensor.desc, tensor.source) = (*part.desc(), Source::Constant(Tensor::clone(&part)));
        patch.cached.push(part);
        Ok::<_, Miss>(())
    };

    let Computation { mut op, mut post_ops, mut dst } = computation(linear)?;
    let chained = tensors_mut(&mut post_ops);
    for operand in op.operands_mut().into_iter().skip(1).chain(chained) {
        cut(operand)?;
        operand.params_mut().try_for_each(&mut cut)?;
    }
    dst.params_mut().try_for_each(cut)?;
    dst.desc =
        TensorDesc::new(linear.dtype(), &[&linear.dims()[..linear.desc().rank() - 1], &[len]].concat())?;
    Ok(Node::compute(linear.name(), Computation::new(op, post_ops, dst))?)
}
