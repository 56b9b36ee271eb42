//! The leading axes of an attention: its batch, its windows and its heads.

use super::inspect::computation;
use super::paths::behind_reshapes;
use super::reindex::{reindexed, view_of};
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Computation, Node, NodeRef, Patch, Value, ViewOp};
use crate::op::{Op, Operand};
use crate::tensor::TensorDesc;

/// Lets grouped heads of queries share their keys and values by broadcasting. Exporters repeat those with an expansion
/// and a reshape that merges the group into the heads' axis, which is a copy. The attention splits that axis instead.
pub(super) fn grouped_heads() -> Rule {
    let attention = Pattern::problem(|problem| matches!(problem.op(), Op::Attention(_)));
    Rule::new("grouped-heads", [attention], |[node]| {
        let (mut grouped, mut patch) = (computation(node)?, Patch::empty());
        let Op::Attention(attention) = &grouped.op else { return Err(Miss::Unrelated) };
        let repeats: Vec<_> = [&attention.key, &attention.value]
            .into_iter()
            .filter_map(|read| Repeat::of(node, read))
            .collect();
        let leading = leading_axes(repeats.first().ok_or(Miss::Unrelated)?.expanded.node().dims());
        let mut shared = Vec::new();
        for repeat in repeats.iter().filter(|repeat| leading_axes(repeat.expanded.dims()) == leading) {
            shared.push((repeat.read, repeat.original(&mut patch).ok_or(Miss::Unrelated)?));
        }
        let original = |value| shared.iter().find(|(read, _)| *read == value).map(|(_, each)| each.clone());
        split_leading_axes(&mut patch, node, &mut grouped, leading, original)?;
        let merge = ViewOp::Reshape(node.dims().to_vec());
        Ok(patch.replacing_by_views(node, Node::compute(node.name(), grouped)?, &[merge])?)
    })
}

/// Keys or values whose matrices are repeated along the attention's leading axes.
struct Repeat<'g> {
    /// The value that the attention reads.
    read: Value,
    expanded: NodeRef<'g>,
    /// Whether each matrix is transposed after it is repeated.
    is_transposed: bool,
}

impl<'g> Repeat<'g> {
    fn of(attention: NodeRef<'g>, read: &Operand) -> Option<Self> {
        let last = attention.producer_of(read)?;
        let is_transposed = last.as_view() == Some(&matrix_transpose(last.dims().len()));
        let merged = if is_transposed { last.producers().next()? } else { last };
        let expanded = behind_reshapes(merged)?;
        let matrix = |node: NodeRef<'_>| node.dims().last_chunk::<2>().copied();
        let repeats = matches!(expanded.as_view(), Some(ViewOp::Expand(_)))
            && [expanded, expanded.producers().next()?].map(matrix) == [matrix(merged); 2]
            && leading_axes(merged.dims()) == leading_axes(attention.dims())
            && expanded.dims().len() > merged.dims().len();
        repeats.then_some(Self { read: last.value(), expanded, is_transposed })
    }

    /// The matrices before they were repeated.
    fn original(&self, patch: &mut Patch) -> Option<Operand> {
        let source = self.expanded.producers().next()?;
        match self.is_transposed {
            true => view_of(patch, source, matrix_transpose(source.dims().len())),
            false => Some(source.operand()),
        }
    }
}

/// Reshapes the leading axes of an attention's result and operands to `leading`. `node` gives the result as it is now.
/// `replacement` may give the operand to read in place of a value.
pub(super) fn split_leading_axes(
    patch: &mut Patch,
    node: NodeRef<'_>,
    attention: &mut Computation,
    leading: &[usize],
    replacement: impl Fn(Value) -> Option<Operand>,
) -> Result<(), Miss> {
    let with_matrix_of = |leading: &[usize], dims: &[usize]| {
        let matrix = [2, 1].map(|back| dims.len().checked_sub(back).map_or(1, |axis| dims[axis]));
        [leading, &matrix].concat()
    };
    let mut fits = true;
    attention.for_each_read(|read| {
        let [from, to] = [leading_axes(node.dims()), leading].map(|axes| with_matrix_of(axes, read.dims()));
        let split = match Value::read_by(read).and_then(&replacement) {
            Some(other) => Some(Operand { quantization: read.quantization.clone(), ..other }),
            None => reindexed(patch, node, read, &from, &ViewOp::Reshape(to)),
        };
        match split {
            Some(split) => *read = split,
            None => fits = false,
        }
    });
    attention.dst.desc = TensorDesc::new(node.dtype(), &with_matrix_of(leading, node.dims()))?;
    Miss::unless(fits)
}

fn leading_axes(dims: &[usize]) -> &[usize] {
    &dims[..dims.len().saturating_sub(2)]
}

/// The view that swaps the last two of at least two axes.
pub(super) fn matrix_transpose(rank: usize) -> ViewOp {
    ViewOp::Transpose((0..rank - 2).chain([rank - 1, rank - 2]).collect())
}
