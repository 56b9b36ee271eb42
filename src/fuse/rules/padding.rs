//! Makes a pad with zeros part of the padding of the convolution that reads it.

use super::conversions::round_trip_quant;
use super::inspect::{computation, problem};
use crate::fuse::{Miss, Outcome, Pattern, Rule};
use crate::graph::{Computation, Node, NodeRef, Patch, Provenance, Value, ViewOp};
use crate::op::{Op, Operand, Problem, Taps};
use crate::tensor::TensorDesc;

/// Rewrites `quantize(pad(x))` as `pad(quantize(x))` if only convolutions read it, so that they can take the pad.
pub(super) fn quantize_above_pad() -> Rule {
    let pattern = [Pattern::any(), pad(), Pattern::quantize().and(Pattern::new(is_only_convolved))];
    let rule = Rule::new("quantize-above-pad", pattern, |[x, pad, quantize]| {
        let (mut padding, dst) = (computation(pad)?, problem(quantize)?.dst());
        let quant = round_trip_quant(dst).ok_or(Miss::Unrelated)?;
        let Op::Resample { src, fill: 0.0, .. } = &mut padding.op else { return Err(Miss::Unrelated) };
        let integers = TensorDesc::new(dst.dtype(), x.dims())?;
        let raised = Computation::conversion(x.operand(), Operand::new(integers).quantized(quant));
        *src = pad.next_value().operand(integers).quantized(quant);
        padding.dst = dst.clone();
        Ok(Patch::replace(quantize, Node::compute(pad.name(), padding)?)
            .adding(Node::compute(quantize.name(), raised)?, Provenance::Quantized(x.value(), quant))
            .absorbing(pad))
    });
    rule.quiet()
}

/// One rule for images, and one for signals, which a reshape gives a height of 1 after the pad.
pub(super) fn pad_into_conv() -> [Rule; 2] {
    let direct = Rule::new("pad-into-conv", [pad(), conv()], |[pad, conv]| {
        let x = pad.producers().next().ok_or(Miss::Unrelated)?;
        padded_conv(conv, pad, pad, x.operand())
    });
    let signal = Rule::new("pad-into-conv", [pad(), reshape(), conv()], |[pad, image, conv]| {
        let x = pad.producers().next().ok_or(Miss::Unrelated)?;
        let (&[batch, channels, length], &[_, _, padded]) = (x.dims(), pad.dims()) else {
            return Err(Miss::Unrelated);
        };
        Miss::unless(image.dims() == [batch, channels, 1, padded])?;
        let unpadded = ViewOp::Reshape(vec![batch, channels, 1, length]);
        let unpadded = Node::view(image.name(), unpadded, x.value(), x.desc())?;
        let patch = padded_conv(conv, pad, image, conv.next_value().operand(*unpadded.desc()))?;
        Ok(patch.adding(unpadded, Provenance::BehindView(x.value(), ViewOp::Reshape(x.dims().to_vec()))))
    });
    [direct.quiet(), signal.quiet()]
}

/// Has `conv` read `unpadded` in place of `image`, which is `pad` or a reshape of it, and pad that itself.
fn padded_conv(conv: NodeRef<'_>, pad: NodeRef<'_>, image: NodeRef<'_>, unpadded: Operand) -> Outcome {
    let (padding, mut computation) = (problem(pad)?, computation(conv)?);
    let (Op::Resample { fill, .. }, Op::Conv(parts)) = (padding.op(), &mut computation.op) else {
        return Err(Miss::Unrelated);
    };
    let stored_fill =
        round_trip_quant(padding.dst()).map_or(*fill, |by| by.quantize(*fill, pad.dtype()) as f32);
    Miss::unless(Value::read_by(&parts.src) == Some(image.value()))?;
    Miss::unless(parts.src.zero_point().fixed().map(|zero| zero as f32) == Some(stored_fill))?;
    let margins = margins(padding).ok_or(Miss::Unrelated)?;
    let ([[0, 0], [0, 0], spatial @ ..], window) = (&margins[..], &mut parts.window) else {
        return Err(Miss::Unrelated);
    };
    for (axis, [before, after]) in [1, 0].into_iter().zip(spatial.iter().rev()) {
        window.pad_before[axis] += before;
        window.pad_after[axis] += after;
    }
    parts.src = Operand { quantization: parts.src.quantization.take(), ..unpadded };
    Ok(Patch::recompute(conv, computation)?)
}

/// A node that only surrounds its source's stored values with a fill.
fn pad() -> Pattern {
    Pattern::problem(|problem| {
        let Op::Resample { src, .. } = problem.op() else { return false };
        let dst = problem.dst();
        let copies = src.dtype() == dst.dtype()
            && src.quantization == dst.quantization
            && (src.quantization.is_none() || round_trip_quant(src).is_some());
        copies && problem.post_ops().is_empty() && margins(problem).is_some()
    })
}

/// For each axis, the positions that a resampling adds before and after its source, if it does nothing else.
fn margins(problem: &Problem) -> Option<Vec<[usize; 2]>> {
    let Op::Resample { src, axes, .. } = problem.op() else { return None };
    let along = |(taps, &length): (&Option<Taps>, &usize)| {
        let Some(Taps { indices, weights }) = taps else { return Some([0, 0]) };
        let indices = indices.to_vec::<i32>().ok().filter(|_| weights.is_none())?;
        let read = |&index: &i32| usize::try_from(index).ok().filter(|&index| index < length);
        let before = indices.iter().position(|index| read(index).is_some())?;
        let after = indices.len().checked_sub(before + length)?;
        let expected = (0..length).map(Some).chain(std::iter::repeat_n(None, after));
        indices[before..].iter().map(read).eq(expected).then_some([before, after])
    };
    axes.iter().zip(src.dims()).map(along).collect()
}

fn conv() -> Pattern {
    Pattern::problem(|problem| matches!(problem.op(), Op::Conv(_)))
}

fn reshape() -> Pattern {
    Pattern::new(|node| matches!(node.as_view(), Some(ViewOp::Reshape(_))))
}

/// Whether every use of the node is a convolution, after at most a dequantize and a reshape.
fn is_only_convolved(node: NodeRef<'_>) -> bool {
    fn within(steps: usize, node: NodeRef<'_>) -> bool {
        let passes_on = |reader| steps > 0 && Pattern::dequantize().or(reshape()).matches(reader);
        !node.is_output()
            && node
                .readers()
                .all(|reader| conv().matches(reader) || passes_on(reader) && within(steps - 1, reader))
    }
    within(2, node)
}
