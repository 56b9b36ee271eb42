//! Merges linear layers that read the same floats, such as attention's Q, K and V projections.
//!
//! Their weights may be quantized. They must differ only in their constants, which are joined along the columns.

use std::sync::Arc;

use super::projections::replace_by_slices;
use crate::error::Result;
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Computation, Node, NodeRef, Patch, Value};
use crate::op::{MatMul, Op, Operand, Source};
use crate::tensor::{Identity, Memo, Tensor, TensorDesc};

struct Projection<'g> {
    node: NodeRef<'g>,
    /// The node's computation with one column, and without the data of its constants. Equal ones can merge.
    outline: Computation,
    /// Each has a value for every column along its last axis. The weights come first.
    constants: Vec<Tensor>,
}

/// The input number that marks a constant in an outline.
const CONSTANT: usize = usize::MAX;

/// Matches the shared source, and merges one group of its readers at a time. Layers whose weights are floats merge only
/// if `copies_floats` is set, since a processor would otherwise read those in place.
pub(in crate::fuse) fn merge_float_projections(copies_floats: bool) -> Rule {
    let rule =
        Rule::new("merge-projections", [Pattern::new(|node| node.readers().len() > 1)], move |[source]| {
            let mut candidates = Vec::from_iter(
                source.readers().filter_map(|node| Projection::of(node, source, copies_floats)),
            );
            while let Some(outline) = candidates.first().map(|first| first.outline.clone()) {
                // The first is always taken, since an outline that holds a NaN does not equal itself.
                let mut group = vec![candidates.remove(0)];
                group.extend(candidates.extract_if(.., |each| each.outline == outline));
                if group.len() > 1 {
                    return Ok(merge(&group)?);
                }
            }
            Err(Miss::Unrelated)
        });
    rule.quiet()
}

impl<'g> Projection<'g> {
    /// An output is left alone, since it writes straight to the caller's memory.
    fn of(node: NodeRef<'g>, source: NodeRef<'_>, copies_floats: bool) -> Option<Self> {
        let op @ Op::MatMul(MatMul { src, weights, .. }) = node.problem()?.op() else { return None };
        let &[_, columns] = weights.as_constant()?.dims() else { return None };
        let is_float = src.dtype().is_float() && weights.dtype().is_float();
        ((is_float && copies_floats) || op.quantized_weights().is_some()).then_some(())?;
        let is_free = !node.desc().is_empty() && !node.is_output() && !node.is_concatenation();
        let (mut outline, mut constants, mut is_joinable) = (node.computation()?, Vec::new(), true);
        let reads_source = Value::read_by(outline.op.operands()[0]) == Some(source.value());
        (is_free && reads_source && node.inputs().len() == 1).then_some(())?;
        outline.for_each_read(|operand| {
            let Some(tensor) = operand.as_constant() else { return };
            is_joinable &= tensor.dims().last() == Some(&columns);
            constants.push(tensor.clone());
            (operand.desc, operand.source) = (with_columns(&operand.desc, 1), Source::Input(CONSTANT));
        });
        outline.dst.desc = with_columns(&outline.dst.desc, 1);
        is_joinable.then_some(Self { node, outline, constants })
    }
}

/// A row-major tensor with another length along its last axis.
fn with_columns(desc: &TensorDesc, columns: usize) -> TensorDesc {
    let dims = [&desc.dims()[..desc.rank().saturating_sub(1)], &[columns]].concat();
    TensorDesc::new(desc.dtype(), &dims).unwrap_or(*desc)
}

fn merge(group: &[Projection<'_>]) -> Result<Patch> {
    let join = |position: usize| joined(&Vec::from_iter(group.iter().map(|each| &each.constants[position])));
    let constants = (0..group[0].constants.len()).map(join).collect::<Result<Vec<_>>>()?;
    let (mut wide, mut unused) = (group[0].outline.clone(), constants.iter());
    wide.for_each_read(|operand: &mut Operand| {
        if let Some(tensor) = (operand.source == Source::Input(CONSTANT)).then(|| unused.next()).flatten() {
            (operand.desc, operand.source) = (*tensor.desc(), Source::Constant(Tensor::clone(tensor)));
        }
    });
    wide.dst.desc = with_columns(&wide.dst.desc, constants[0].dims()[1]);
    let nodes = Vec::from_iter(group.iter().map(|each| each.node));
    let wide = Node::compute(nodes[0].name(), wide)?;
    let mut patch = replace_by_slices(&nodes, wide, Arc::clone(&constants[0]))?;
    patch.cached.extend(constants);
    Ok(patch)
}

/// Concatenates tensors along their last axis, which becomes the slowest. The result is cached, so that plans of one model for
/// several shapes get the same tensor and share its packed form.
fn joined(parts: &[&Tensor]) -> Result<Arc<Tensor>> {
    static JOINED: Memo<Vec<Identity>, Tensor> = Memo::new();
    JOINED.get_or_make(parts.iter().map(|part| part.identity()).collect(), || {
        let (dtype, last) = (parts[0].dtype(), parts[0].desc().rank() - 1);
        let by_columns = |dims: &[usize]| TensorDesc::dense(dtype, dims, [last].into_iter().chain(0..last));
        let columns = parts.iter().map(|part| part.dims()[last]).sum();
        let mut whole = Tensor::zeros(by_columns(with_columns(parts[0].desc(), columns).dims())?)?;
        let mut rest = whole.bytes_mut();
        for part in parts {
            let part = part.to_layout(by_columns(part.dims())?)?;
            let own;
            (own, rest) = rest.split_at_mut(part.bytes().len());
            own.copy_from_slice(part.bytes());
        }
        Ok(whole)
    })
}
