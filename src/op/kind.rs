//! The operations that start a problem.

use super::{Attention, Gate, Operand, Window};
use crate::tensor::Tensor;

/// What gives each element of the result its first value. Operands are read as real values.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Op {
    /// A two-dimensional convolution.
    Conv(Conv),
    /// A linear layer, or a batched product of two activations.
    MatMul(MatMul),
    /// Two products with a softmax between them.
    Attention(Attention),
    /// The source, broadcast to the result. Without post-ops this quantizes, dequantizes, casts or reorders.
    Pointwise {
        /// Any shape that broadcasts to the result's.
        src: Operand,
    },
    /// Half of each row, gated by the other half.
    Gate(Gate),
    /// A window over each channel. The result may have one more row or column than the whole windows give:
    /// those windows are cut off at the end of the padding.
    Pool {
        /// `[N, C, H, W]`.
        src: Operand,
        /// What is taken of each window.
        kind: Pooling,
        /// The window.
        window: Window,
    },
    /// A reduction over the axes where the result, which has the source's rank, has length 1.
    Reduce {
        /// Any shape.
        src: Operand,
        /// What is taken of those elements.
        kind: Reduction,
    },
    /// The softmax along one axis.
    Softmax {
        /// The result's shape.
        src: Operand,
        /// The axis that sums to 1.
        axis: usize,
    },
    /// Each row, which lies along the last axis, brought to a mean square of 1. A gain and a bias are post-ops.
    Norm {
        /// The result's shape.
        src: Operand,
        /// Whether the row's mean is taken out first.
        kind: Normalization,
        /// What is added to the mean square before its root divides the row.
        epsilon: f32,
    },
    /// The source's elements at the positions along one axis that `indices` give. Along the others, both broadcast:
    /// an embedding is a `[1, V, H]` table with `[B, S, 1]` indices into axis 1.
    Gather {
        /// The result's rank.
        src: Operand,
        /// `s32` or `s64`, of the result's rank. A negative one counts from the end. One outside the axis is an
        /// error, which an asynchronous device reports at the stream's next wait.
        indices: Operand,
        /// The source's axis that is looked up.
        axis: usize,
    },
    /// The sources, one after another along an axis.
    Concat {
        /// Each has a type, layout and quantization of its own.
        sources: Vec<Operand>,
        /// The axis on which their shapes may differ.
        axis: usize,
    },
    /// A separable weighted lookup, which is how tensors are resized, padded, tiled and reversed.
    Resample {
        /// The result's rank.
        src: Operand,
        /// For each axis, its table. An axis without one is copied.
        axes: Vec<Option<Taps>>,
        /// The real value read at an index outside the source.
        fill: f32,
    },
}

/// A convolution. When `src` and `weights` are both 8-bit, the sums are exact integers.
#[derive(Clone, Debug, PartialEq)]
pub struct Conv {
    /// `[N, C, H, W]`. Padding is a real 0.
    pub src: Operand,
    /// `[O, C / groups, KH, KW]`.
    pub weights: Operand,
    /// `[O]`. Real values, except that unquantized `s32` is added to the integer sums before they are scaled.
    pub bias: Option<Operand>,
    /// The window.
    pub window: Window,
    /// The number of channel groups; `C` for a depthwise convolution.
    pub groups: usize,
}

/// A matrix product. When `src` and `weights` are both 8-bit, the sums are exact integers.
#[derive(Clone, Debug, PartialEq)]
pub struct MatMul {
    /// `[.., M, K]`.
    pub src: Operand,
    /// `[K, N]`, or `[.., K, N]` whose leading axes broadcast with the source's. Strides say whether it is transposed.
    pub weights: Operand,
    /// `[N]`, with the meaning of [`Conv::bias`].
    pub bias: Option<Operand>,
}

/// What a pooling takes of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// The largest pixel. Padding never wins, and NaN always does.
    Max,
    /// The mean of the pixels inside the image.
    Average,
    /// The mean with the padding counted as zeros.
    AverageWithPadding,
}

/// What a reduction takes of its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean.
    Mean,
    /// Their sum.
    Sum,
    /// The largest, or NaN if there is one.
    Max,
    /// The smallest, or NaN if there is one.
    Min,
}

/// What a norm divides by its root mean square.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Normalization {
    /// The row less its mean: layer norm.
    Layer,
    /// The row itself: RMS norm.
    Rms,
}

/// One axis of a resampling: position `i` of the result is the sum of `weights[i, t] * src[indices[i, t]]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Taps {
    /// `s32[length, taps]`, row-major.
    pub indices: Tensor,
    /// `f32[length, taps]`, row-major. Without them there is one tap, and it is copied.
    pub weights: Option<Tensor>,
}

impl Op {
    /// The name in problem strings, plans and logs.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Conv(_) => "conv",
            Self::MatMul(_) => "linear",
            Self::Attention(_) => "attention",
            Self::Pointwise { .. } => "pointwise",
            Self::Gate(gate) if gate.op.product().is_some() => "gated_linear",
            Self::Gate(_) => "gate",
            Self::Pool { .. } => "pool",
            Self::Reduce { .. } => "reduce",
            Self::Softmax { .. } => "softmax",
            Self::Norm { .. } => "norm",
            Self::Gather { .. } => "gather",
            Self::Concat { .. } => "concat",
            Self::Resample { .. } => "resample",
        }
    }

    /// The operation before a gate, or else this one.
    pub(crate) fn ungated(&self) -> &Self {
        if let Self::Gate(gate) = self { &gate.op } else { self }
    }

    /// The source, weights and bias of a convolution or a matrix product.
    pub(crate) fn product(&self) -> Option<(&Operand, &Operand, Option<&Operand>)> {
        match self {
            Self::Conv(Conv { src, weights, bias, .. }) | Self::MatMul(MatMul { src, weights, bias }) => {
                Some((src, weights, bias.as_ref()))
            }
            _ => None,
        }
    }

    /// Whether this multiplies 8-bit operands into exact integer sums.
    pub(crate) fn is_integer_product(&self) -> bool {
        self.product().is_some_and(|(src, weights, _)| src.dtype().is_int8() && weights.dtype().is_int8())
    }

    /// The tensors that it reads, the source first.
    pub fn operands(&self) -> Vec<&Operand> {
        match self {
            Self::Conv(Conv { src, weights, bias, .. }) | Self::MatMul(MatMul { src, weights, bias }) => {
                [src, weights].into_iter().chain(bias).collect()
            }
            Self::Gate(gate) => gate.op.operands(),
            Self::Attention(attention) => attention.operands(),
            Self::Concat { sources, .. } => sources.iter().collect(),
            Self::Gather { src, indices, .. } => vec![src, indices],
            Self::Pointwise { src }
            | Self::Pool { src, .. }
            | Self::Reduce { src, .. }
            | Self::Softmax { src, .. }
            | Self::Norm { src, .. }
            | Self::Resample { src, .. } => vec![src],
        }
    }

    pub(crate) fn operands_mut(&mut self) -> Vec<&mut Operand> {
        match self {
            Self::Conv(Conv { src, weights, bias, .. }) | Self::MatMul(MatMul { src, weights, bias }) => {
                [src, weights].into_iter().chain(bias).collect()
            }
            Self::Gate(gate) => gate.op.operands_mut(),
            Self::Attention(attention) => attention.operands_mut(),
            Self::Concat { sources, .. } => sources.iter_mut().collect(),
            Self::Gather { src, indices, .. } => vec![src, indices],
            Self::Pointwise { src }
            | Self::Pool { src, .. }
            | Self::Reduce { src, .. }
            | Self::Softmax { src, .. }
            | Self::Norm { src, .. }
            | Self::Resample { src, .. } => vec![src],
        }
    }
}
