//! Runs a vision transformer's patch embedding as a plain matrix product.

use super::inspect::computation;
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{Node, Patch, Provenance, ViewOp};
use crate::op::{Op, Operand, Window};

/// With fewer taps or fewer filters, a kernel that reads the image itself is faster than a copy and a product.
const FEWEST_TAPS: usize = 64;
const FEWEST_FILTERS: usize = 96;

/// Makes each patch of the image the channels of one pixel (space to depth), so that an integer convolution whose
/// windows tile the image becomes a 1 x 1 one. It applies where a pixel is narrower than `row_alignment`.
pub(in crate::fuse) fn patches_to_channels(row_alignment: usize) -> Rule {
    let rule = Rule::new("patches-to-channels", [Pattern::product()], move |[node]| {
        let mut product = computation(node)?;
        Miss::unless(product.op.is_integer_product())?;
        let Op::Conv(conv) = &mut product.op else { return Err(Miss::Unrelated) };
        let (image, filters) =
            node.producer_of(&conv.src).zip(conv.weights.as_constant()).ok_or(Miss::Unrelated)?;
        let (&[batch, channels, height, width], &[_, outputs, down, across]) = (image.dims(), node.dims())
        else {
            return Err(Miss::Unrelated);
        };
        let (kernel @ [tall, wide], taps) = (conv.window.kernel, conv.window.taps());
        let tiles_image = conv.window == Window { stride: kernel, ..Window::new(kernel) }
            && [down * tall, across * wide] == [height, width];
        Miss::unless(tiles_image && conv.groups == 1 && channels < row_alignment)?;
        Miss::unless(taps >= FEWEST_TAPS && outputs >= FEWEST_FILTERS)?;

        let (mut patch, mut value, mut desc) = (Patch::empty(), image.value(), *image.desc());
        for view in [
            ViewOp::Reshape(vec![batch, channels, down, tall, across, wide]),
            ViewOp::Transpose(vec![0, 1, 3, 5, 2, 4]),
            ViewOp::Reshape(vec![batch, channels * taps, down, across]),
        ] {
            let provenance = Provenance::ViewOf(value, view.inverse(desc.dims()).ok_or(Miss::Unrelated)?);
            let viewed = Node::view(node.name(), view, value, &desc)?;
            desc = *viewed.desc();
            value = patch.add(node, viewed, provenance);
        }
        let filters = ViewOp::Reshape(vec![outputs, channels * taps, 1, 1]).apply(filters)?;
        conv.weights = Operand { quantization: conv.weights.quantization.take(), ..filters.into() };
        conv.src = Operand { quantization: conv.src.quantization.take(), ..value.operand(desc) };
        conv.window = Window::new([1; 2]);
        Ok(patch.replacing(node, Node::compute(node.name(), product)?))
    });
    rule.quiet()
}
