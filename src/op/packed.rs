//! Weight-only quantization: a linear layer with float activations and constant weights of 4 or 8 bits.

use super::{MatMul, Op, Operand, Packing, Param};
use crate::error::Result;
use crate::tensor::{DType, Identity, Tensor, TensorDesc};

/// The `[K, N]` weights of a weight-only product, whether or not they are [packed](Operand::packed).
///
/// The real weight at `[k, n]` is `(level(k, n) - zero_point(k / block, n)) * scale(k / block, n)`. Making this view
/// copies nothing.
#[derive(Clone, Copy)]
pub(crate) struct QuantizedWeights<'a> {
    /// 4 or 8.
    pub bits: usize,
    pub is_signed: bool,
    /// K, which need not be a multiple of `block`.
    pub depth: usize,
    /// N.
    pub columns: usize,
    /// The consecutive weights along K that share a scale and a zero point: a power of two from 16 to 256. Without it,
    /// a whole column does.
    pub block: Option<usize>,
    stored: &'a Tensor,
    operand: &'a Operand,
}

/// Equal keys mean equal weights, so a back end can cache its own layout of them.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct WeightsKey {
    tensors: [Option<Identity>; 3],
    fixed: (Option<u32>, Option<i32>),
    shape: (usize, usize, Option<usize>),
}

impl Op {
    /// The weights, if this multiplies floats by a constant quantized matrix. All packed weights are such a matrix. So are
    /// plain 8-bit ones whose scales and zero points are constant, and the same all along K.
    pub(crate) fn quantized_weights(&self) -> Option<QuantizedWeights<'_>> {
        let Self::MatMul(MatMul { src, weights, .. }) = self else { return None };
        let is_constant_per_column = |param: &Operand| {
            param.as_constant().is_some() && (weights.packing.is_some() || param.dims()[0] == 1)
        };
        let &[_, columns] = weights.dims() else { return None };
        let is_weight_only = src.dtype().is_float()
            && weights.dtype().is_int8()
            && weights.params().all(is_constant_per_column);
        let Packing { bits, block } = weights.packing.unwrap_or(Packing::BYTES);
        is_weight_only.then_some(QuantizedWeights {
            bits,
            is_signed: weights.dtype() == DType::S8,
            depth: *src.dims().last()?,
            columns,
            block,
            stored: weights.as_constant()?,
            operand: weights,
        })
    }

    /// Whether its weights are [packed](Operand::packed). Only code that reads them as [`QuantizedWeights`] may run it.
    pub(crate) fn has_packed_weights(&self) -> bool {
        self.ungated().product().is_some_and(|(_, weights, _)| weights.packing.is_some())
    }
}

impl QuantizedWeights<'_> {
    /// The number of scales in each column.
    pub(crate) fn blocks(&self) -> usize {
        self.block.map_or(1, |block| self.depth.div_ceil(block))
    }

    /// The block that holds position `k` of a column.
    #[inline]
    pub(crate) fn block_of(&self, k: usize) -> usize {
        self.block.map_or(0, |block| k / block)
    }

    /// The stored integer: -8 to 7 or 0 to 15 for 4 bits.
    #[inline]
    pub(crate) fn level(&self, k: usize, n: usize) -> i32 {
        let (strides, bit) = (self.stored.desc().strides(), k * self.bits);
        let byte = self.stored.bytes()[bit / 8 * strides[0] + n * strides[1]];
        // The value moves to the top of the byte, so that the shift back extends its sign.
        let (top, unused) = (byte << (8 - self.bits - bit % 8), 8 - self.bits);
        if self.is_signed { (top as i8 >> unused).into() } else { (top >> unused).into() }
    }

    #[inline]
    pub(crate) fn scale(&self, block: usize, n: usize) -> f32 {
        parameter(self.operand.scale(), block, n) as f32
    }

    /// The `f32` scales, which broadcast to `[blocks, N]`, unless there is only one.
    pub(crate) fn scale_tensor(&self) -> Option<&Tensor> {
        self.operand.scale().tensor()?.as_constant()
    }

    /// A whole number within the weights' range, unless the zero points are given as floats.
    #[inline]
    pub(crate) fn zero_point(&self, block: usize, n: usize) -> f32 {
        parameter(self.operand.zero_point(), block, n) as f32
    }

    /// The zero point, if there is only one.
    pub(crate) fn fixed_zero_point(&self) -> Option<i32> {
        self.operand.zero_point().fixed()
    }

    /// Whether the zero points are `f32`, and so may be fractions or lie outside the weights' range.
    pub(crate) fn has_float_zero_points(&self) -> bool {
        self.operand.zero_point().tensor().is_some_and(|zero_points| zero_points.dtype().is_float())
    }

    /// The stored bytes as `[bytes, N]`, with each column contiguous, and the distance between columns. They are copied only
    /// if they lie another way. A byte of 4-bit weights has the earlier one in its low half.
    pub(crate) fn stored_columns(&self) -> Result<(Tensor, usize)> {
        let desc = self.stored.desc();
        if desc.strides()[0] == 1 || desc.dims()[0] <= 1 {
            return Ok((self.stored.clone(), desc.strides()[1]));
        }
        let by_columns = TensorDesc::dense(desc.dtype(), desc.dims(), [1, 0].into_iter())?;
        Ok((self.stored.to_layout(by_columns)?, desc.dims()[0]))
    }

    pub(crate) fn key(&self) -> WeightsKey {
        let (scale, zero_point) = (self.operand.scale(), self.operand.zero_point());
        let tensors = [Some(self.operand), scale.tensor(), zero_point.tensor()];
        WeightsKey {
            tensors: tensors.map(|operand| operand.and_then(Operand::as_constant).map(Tensor::identity)),
            fixed: (scale.fixed().map(f32::to_bits), zero_point.fixed()),
            shape: (self.bits, self.depth, self.block),
        }
    }
}

/// An axis of length 1 has the stride 0, so a tensor of parameters broadcasts.
#[inline]
fn parameter<T: Copy + Into<f64>>(param: &Param<T>, block: usize, n: usize) -> f64 {
    match param {
        Param::Fixed(value) => (*value).into(),
        Param::Tensor(operand) => {
            let (tensor, dtype) = (operand.as_constant().expect("it is a constant"), operand.dtype());
            let strides = tensor.desc().strides();
            dtype.load(&tensor.bytes()[(block * strides[0] + n * strides[1]) * dtype.size()..])
        }
    }
}
