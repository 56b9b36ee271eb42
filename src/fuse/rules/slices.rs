//! Keeps a convolution on the tensor cores' fast loads where it reads a slice of channels that starts off alignment.

use super::inspect::computation;
use crate::fuse::{Miss, Pattern, Rule};
use crate::graph::{NodeKind, Patch, Value, ViewOp};
use crate::op::{Op, Operand};
use crate::tensor::{Tensor, TensorDesc};

/// Up to this many times the multiplications are still faster than narrow loads.
const MOST_GROWTH: usize = 4;

/// Has the convolution read every channel, with weights of zero for those outside the slice. The branches of ShuffleNet
/// and Res2Net are the usual cases.
pub(in crate::fuse) fn conv_of_whole(row_alignment: usize) -> Rule {
    let rule = Rule::new("conv-of-whole", [Pattern::view(), Pattern::product()], move |[slice, node]| {
        let (Some(&ViewOp::Slice { axis: 1, start, len, step: 1 }), Some(whole)) =
            (slice.as_view(), slice.producers().next())
        else {
            return Err(Miss::Unrelated);
        };
        let channels = whole.dims()[1];
        Miss::unless(!start.is_multiple_of(row_alignment) && channels <= MOST_GROWTH * len)?;
        Miss::unless(*whole.kind() != NodeKind::Input)?;
        let mut widened = computation(node)?;
        Miss::unless(widened.op.is_integer_product())?;
        let Op::Conv(conv) = &mut widened.op else { return Err(Miss::Unrelated) };
        Miss::unless(conv.groups == 1 && Value::read_by(&conv.src) == Some(slice.value()))?;
        let (weights, zero) =
            conv.weights.as_constant().zip(conv.weights.zero_point().fixed()).ok_or(Miss::Unrelated)?;

        let &[outputs, _, height, width] = weights.dims() else { return Err(Miss::Unrelated) };
        let (values, taps) = (weights.to_values(), height * width);
        let zeros = |count: usize| std::iter::repeat_n(f64::from(zero), count * taps);
        let filters = values.chunks(len * taps).flat_map(|filter| {
            zeros(start).chain(filter.iter().copied()).chain(zeros(channels - start - len))
        });
        let desc = TensorDesc::new(weights.dtype(), &[outputs, channels, height, width])?;
        let filters = Tensor::from_values(desc, filters)?;
        conv.weights = Operand { quantization: conv.weights.quantization.take(), ..filters.into() };
        conv.src = Operand { quantization: conv.src.quantization.take(), ..whole.operand() };
        Ok(Patch::recompute(node, widened)?)
    });
    rule.quiet()
}
