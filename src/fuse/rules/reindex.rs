//! Gives a node's operands the indexing that they need when the node moves to the other side of a view.

use crate::error::Result;
use crate::graph::{Node, NodeRef, Patch, Provenance, ViewOp};
use crate::op::Operand;
use crate::tensor::{Tensor, TensorDesc};

/// The operand that stands for `read` once it is broadcast to `dims` and seen through a reshape or a transpose. It keeps
/// length 1 wherever it repeats. If `read` comes with the run, `patch` gets a view of it.
///
/// Every run reads a constant in full, so it may grow only to a value for each position along one axis.
pub(super) fn reindexed(
    patch: &mut Patch,
    reader: NodeRef<'_>,
    read: &Operand,
    dims: &[usize],
    view: &ViewOp,
) -> Option<Operand> {
    let moved = match (read.as_constant(), reader.producer_of(read)) {
        (Some(tensor), _) => view_of_broadcast(view, tensor, dims).ok()?.into(),
        (None, producer) => {
            let viewed = without_repeats(&view.layout(&read.desc.broadcast_to(dims).ok()?)?.0);
            match view {
                _ if read.desc.len() == 1 && read.desc.rank() <= viewed.len() => read.clone(),
                ViewOp::Reshape(_) => view_of(patch, producer?, ViewOp::Reshape(viewed))?,
                _ => view_of(patch, producer?, view.clone())?,
            }
        }
    };
    (moved.desc.len() <= read.desc.len() || moved.dims().contains(&moved.desc.len()))
        .then(|| Operand { quantization: read.quantization.clone(), ..moved })
}

/// An operand that reads a reshape or a transpose of `x`. The view is added to `patch` unless the graph holds its value.
pub(super) fn view_of(patch: &mut Patch, x: NodeRef<'_>, view: ViewOp) -> Option<Operand> {
    if view == ViewOp::Reshape(x.dims().to_vec()) {
        return Some(x.operand());
    }
    if let Some((own, source)) = x.as_view().zip(x.producers().next())
        && own.inverse(source.dims()).as_ref() == Some(&view)
    {
        return Some(source.operand());
    }
    let node = Node::view(x.name(), view.clone(), x.value(), x.desc()).ok()?;
    let desc = *node.desc();
    Some(patch.add(x, node, Provenance::ViewOf(x.value(), view.inverse(x.dims())?)).operand(desc))
}

/// Applies a view to a constant broadcast to `dims`, and shrinks the axes along which it still repeats to length 1.
pub(super) fn view_of_broadcast(view: &ViewOp, param: &Tensor, dims: &[usize]) -> Result<Tensor> {
    let whole = param.viewed_as(param.desc().broadcast_to(dims)?)?;
    // A reshape that strides cannot express has copied the repeats, so only the elements show them.
    let was_copied = param.desc().len() < whole.desc().len() && view.layout(whole.desc()).is_none();
    let mut shrunk = view.apply(&whole)?;
    for (axis, (dim, stride)) in shrunk.desc().axes().enumerate().collect::<Vec<_>>() {
        let first = ViewOp::Slice { axis, start: 0, len: dim.min(1), step: 1 }.apply(&shrunk)?;
        let repeated = first.viewed_as(first.desc().broadcast_to(shrunk.dims())?)?;
        if stride == 0 || (was_copied && repeated.values().eq(shrunk.values())) {
            shrunk = first;
        }
    }
    shrunk.to_row_major()
}

fn without_repeats(desc: &TensorDesc) -> Vec<usize> {
    desc.axes().map(|(dim, stride)| if stride == 0 { dim.min(1) } else { dim }).collect()
}
