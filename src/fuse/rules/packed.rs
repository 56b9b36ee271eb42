//! Splits a linear layer that computes the query, the key and the value at once, if each is then quantized in its own way.
//!
//! Each part gets a product of its own, into which its scale and its rounding fuse. `merge-projections` then joins the
//! three again, as one product that writes 8-bit values.

use super::gates::columns_of;
use super::paths::{downstream, is_private, upstream};
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{NodeRef, Patch, ViewOp};

pub(super) fn split_projections() -> Rule {
    // The limit keeps the checks of each slice's siblings from taking quadratic time.
    const MOST_PARTS: usize = 4;
    let fork = Pattern::new(|node| node.readers().len() <= MOST_PARTS && !node.is_output());
    Rule::new("split-projections", [fork, Pattern::new(is_quantized_slice)], |[fork, slice]| {
        let Some(&ViewOp::Slice { axis, start, len, .. }) = slice.as_view() else {
            return Err(Miss::Unrelated);
        };
        let elements: usize = fork.readers().map(|part| part.desc().len()).sum();
        Miss::unless(fork.readers().all(is_quantized_slice) && elements <= fork.desc().len())?;

        let (mut part, mut views) = (Part { axis, start, len }, Vec::new());
        for node in upstream(fork) {
            Miss::unless(node.value() == fork.value() || is_private(node))?;
            if let Some((view, x)) = node.as_view().zip(node.producers().next()) {
                views.insert(0, part.rise_above(view, x.dims(), node.dims()).ok_or(Miss::Unrelated)?);
                continue;
            }
            let is_integer_product = node.problem().is_some_and(|it| it.op().is_integer_product());
            Miss::unless(is_integer_product && Pattern::matmul().matches(node) && node.dtype().is_float())?;
            Miss::unless(part.axis + 1 == node.dims().len())?;
            let mut patch = Patch::empty();
            let product = columns_of(&mut patch, node, [part.start, part.len, 1])?;
            return Ok(patch.replacing_by_views(slice, product, &views)?);
        }
        Err(Miss::Unrelated)
    })
}

/// Whether the node is a slice that only goes through views and functions of its own elements to a fixed quantization.
fn is_quantized_slice(node: NodeRef<'_>) -> bool {
    let is_step = |node: &NodeRef<'_>| {
        node.as_view().is_some() || Pattern::pointwise().matches(*node) && node.inputs().len() == 1
    };
    matches!(node.as_view(), Some(ViewOp::Slice { len: 1.., step: 1, .. }))
        && downstream(node)
            .take_while(is_step)
            .find(|&node| node.dtype().is_int8() || !is_private(node))
            .is_some_and(|node| node.dtype().is_int8())
}

/// Consecutive positions along one axis.
struct Part {
    axis: usize,
    start: usize,
    len: usize,
}

impl Part {
    /// Becomes the same elements of the source of `view`, which turns the shape `from` into `to`. Returns the view that
    /// turns the new part into the old one.
    fn rise_above(&mut self, view: &ViewOp, from: &[usize], to: &[usize]) -> Option<ViewOp> {
        match view {
            ViewOp::Transpose(order) => {
                self.axis = order[self.axis];
                Some(view.clone())
            }
            ViewOp::Reshape(_) => {
                let outer = |dims: &[usize], axis: usize| dims[..axis].iter().product::<usize>();
                let axis = (0..from.len()).rfind(|&axis| outer(from, axis) == outer(to, self.axis))?;
                let inner = from[axis]
                    .checked_div(to[self.axis])
                    .filter(|inner| inner * to[self.axis] == from[axis])?;
                let dims = [&to[..self.axis], &[self.len], &to[self.axis + 1..]].concat();
                *self = Self { axis, start: self.start * inner, len: self.len * inner };
                Some(ViewOp::Reshape(dims))
            }
            ViewOp::Slice { .. } | ViewOp::Expand(_) => None,
        }
    }
}
