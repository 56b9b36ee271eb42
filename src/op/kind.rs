//! The main operation of a problem, which its post-ops follow.

use std::cmp::Ordering;

use super::{Binary, Operand, PostOp, Unary, Window, tensors, tensors_mut};
use crate::tensor::{DType, Tensor};

/// The main operation of a problem, whose result the post-ops work on. Quantized operands are dequantized as read.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Op {
    /// A two-dimensional convolution.
    Conv(Conv),
    /// A linear layer, or a batched product of two activations.
    MatMul(MatMul),
    /// Two products with a softmax between them.
    Attention(Attention),
    /// One token's attention over a cache of keys and values.
    CachedAttention(Box<CachedAttention>),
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
        /// How each window is reduced.
        kind: Pooling,
        /// The window.
        window: Window,
    },
    /// A reduction over the axes where the result, which has the source's rank, has length 1.
    Reduce {
        /// Any shape.
        src: Operand,
        /// How the elements are combined.
        kind: Reduction,
    },
    /// The scale or the zero point that maps the range of the source's elements and 0 onto `u8`, as ONNX's
    /// `DynamicQuantizeLinear` chooses them. A device finds both in one pass where they follow each other in a graph.
    ///
    /// The result has the source's rank and one element, and takes no post-ops.
    DynamicQuant {
        /// Floats of any shape.
        src: Operand,
        /// Which of the two is the result.
        kind: QuantParameter,
    },
    /// The softmax along one axis.
    Softmax {
        /// The result's shape.
        src: Operand,
        /// The axis that sums to 1.
        axis: usize,
    },
    /// Normalizes each row (the last axis) to a mean square of 1. A gain and a bias are post-ops.
    Norm {
        /// The result's shape.
        src: Operand,
        /// Whether the row's mean is taken out first.
        kind: Normalization,
        /// Added to the mean square before the square root is taken.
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
    /// The source with `updates` applied, in their order, at the positions along one axis that `indices` give.
    ///
    /// It takes no post-ops. The result is floats, which are rounded to its type after each update, or plain integers of
    /// the type that the source and the updates have too.
    Scatter {
        /// The result's shape.
        src: Operand,
        /// The shape of `updates`. They have the meaning of a [gather](Self::Gather)'s.
        indices: Operand,
        /// The source's shape, but for `axis`.
        updates: Operand,
        /// The source's axis that the indices point into.
        axis: usize,
        /// How an element and its update make the new element: `Add`, `Mul`, `Min` or `Max`. `None` replaces it.
        combine: Option<Binary>,
    },
    /// The prefix sums along one axis, each of which includes its own element.
    CumSum {
        /// The result's shape.
        src: Operand,
        /// The axis that is summed.
        axis: usize,
    },
    /// The positions of the largest or the smallest elements along one axis, the most extreme first. The result's length
    /// along that axis says how many. Of equal elements the earlier comes first, and NaN is larger than any number.
    TopK {
        /// The result's shape, or longer along `axis`.
        src: Operand,
        /// The axis that is searched.
        axis: usize,
        /// Whether the largest are wanted.
        largest: bool,
    },
    /// The concatenation of the sources along an axis.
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

/// `probabilities(softmax(scores(query * key))) * value`, with the softmax along the keys.
///
/// The three factors are floats, or 8-bit with one fixed scale and zero point. When the query and the key are both
/// 8-bit, their sums are exact integers. Scores and probabilities are `f32`, unless their chains round them.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// `[.., queries, size]`.
    pub query: Operand,
    /// `[.., size, keys]`, whose leading axes broadcast with the query's. Strides say whether it is transposed.
    pub key: Operand,
    /// `[.., keys, value size]`, whose leading axes broadcast to the scores'.
    pub value: Operand,
    /// The chain before the softmax: a scale, a mask, a rounding. Its tensors broadcast to `[.., queries, keys]`.
    pub scores: Vec<PostOp>,
    /// The chain after the softmax.
    pub probabilities: Vec<PostOp>,
}

/// The attention of one new token of each sequence, over that token and the keys and values of the earlier ones.
///
/// The lengths come with each run, so one kernel serves every position. The token's key and value are first rounded to the
/// cache's type. All else is `f32`. The result has the query's shape, and takes no post-ops.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CachedAttention {
    /// `[batch, heads, size]`. Neighbouring heads share one of the key's.
    pub query: Operand,
    /// `[batch, key heads, size]`.
    pub key: Operand,
    /// The key's shape.
    pub value: Operand,
    /// `[batch, key heads, capacity, size]`, row-major.
    pub past_key: Operand,
    /// The type and shape of `past_key`.
    pub past_value: Operand,
    /// `[batch]`: the rows of the cache that each sequence has filled. One that leaves no room for the token is an error,
    /// which an asynchronous device reports at the stream's next wait.
    pub lengths: Operand,
    /// The rotary embedding of the query and the key.
    pub rotary: Option<Rotary>,
    /// The factor of the scores.
    pub scale: f32,
    /// If given, a scaled score becomes `softcap * tanh(score / softcap)`.
    pub softcap: Option<f32>,
    /// If given, the token sees only this many keys, its own included.
    pub window: Option<usize>,
    /// Whether a run also stores the token's key and value in the cache's next row. Such a problem writes to its inputs,
    /// so it runs only on memory that qfuse owns, such as a [`KvCache`](crate::KvCache).
    pub appends: bool,
}

/// A rotary position embedding, which turns pairs of a head's first features by angles that depend on the position.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rotary {
    /// `[positions, pairs]`, row-major.
    pub cos: Operand,
    /// The type and shape of `cos`.
    pub sin: Operand,
    /// `[batch]` or `[1]`: rows of the tables.
    pub positions: Operand,
    /// Whether a pair's features are neighbours, rather than `pairs` apart.
    pub interleaved: bool,
}

/// `activation(y[.., :N]) * y[.., N:]`, for an operation `y` whose rows are `2N` long.
#[derive(Clone, Debug, PartialEq)]
pub struct Gate {
    /// An [`Op::MatMul`], or an [`Op::Pointwise`] whose source is floats or quantized.
    pub op: Box<Op>,
    /// A [`Unary::Narrow`] or a [`Unary::Requantize`] that a product's result goes through first, as if it were stored.
    pub rounding: Option<Unary>,
    /// What the first half goes through.
    pub activation: Unary,
}

/// How a pooling reduces each window.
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

/// How a reduction combines its elements.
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
    /// The largest magnitude, or NaN if there is one. It is a real value, and 0 if there are no elements.
    AbsMax,
}

/// The result of an [`Op::DynamicQuant`]. `low` and `high` are the least and the greatest of the elements and 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuantParameter {
    /// `(high - low) / 255` as `f32`, or 1 if all elements are 0.
    Scale,
    /// `-low / scale`, rounded to `u8`.
    ZeroPoint,
}

impl QuantParameter {
    pub(crate) fn dtype(self) -> DType {
        if self == Self::Scale { DType::F32 } else { DType::U8 }
    }
}

/// The kind of a norm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Normalization {
    /// Layer norm, which subtracts the mean of the row and then divides by the root mean square.
    Layer,
    /// RMS norm, which only divides the row by its root mean square.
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

impl Taps {
    /// The number of copies, if it only repeats each of a source's `length` positions that many times in a row.
    pub(crate) fn repeats(&self, length: usize) -> Option<usize> {
        let results = self.indices.dims()[0];
        let copies = results.checked_div(length).filter(|copies| copies * length == results)?;
        let repeated = (0..results).map(|at| (at / copies) as f64);
        (self.weights.is_none() && self.indices.values().eq(repeated)).then_some(copies)
    }
}

/// The order in which [`Op::TopK`] lists two elements, each of which comes with its position.
#[inline]
pub(crate) fn sort_order<T: PartialOrd>(a: (T, usize), b: (T, usize), largest: bool) -> Ordering {
    let is_nan = |x: &T| x.partial_cmp(x).is_none();
    let rising = a.0.partial_cmp(&b.0).unwrap_or_else(|| is_nan(&a.0).cmp(&is_nan(&b.0)));
    (if largest { rising.reverse() } else { rising }).then(a.1.cmp(&b.1))
}

/// The body of [`Op::operands`] and of [`Op::operands_mut`], which must list the operands in the same order.
macro_rules! operands {
    ($op:expr, $operands:ident, $tensors:ident, $unbox:ident) => {
        match $op {
            Op::Conv(Conv { src, weights, bias, .. }) | Op::MatMul(MatMul { src, weights, bias }) => {
                [src, weights].into_iter().chain(bias).collect()
            }
            Op::Gate(gate) => gate.op.$operands(),
            Op::Attention(Attention { query, key, value, scores, probabilities }) => [query, key, value]
                .into_iter()
                .chain($tensors(scores))
                .chain($tensors(probabilities))
                .collect(),
            Op::CachedAttention(attention) => {
                let CachedAttention { query, key, value, past_key, past_value, lengths, rotary, .. } =
                    attention.$unbox();
                let tables =
                    rotary.into_iter().flat_map(|Rotary { cos, sin, positions, .. }| [cos, sin, positions]);
                [query, key, value, past_key, past_value, lengths].into_iter().chain(tables).collect()
            }
            Op::Concat { sources, .. } => sources.into_iter().collect(),
            Op::Gather { src, indices, .. } => vec![src, indices],
            Op::Scatter { src, indices, updates, .. } => vec![src, indices, updates],
            Op::Pointwise { src }
            | Op::Pool { src, .. }
            | Op::Reduce { src, .. }
            | Op::DynamicQuant { src, .. }
            | Op::Softmax { src, .. }
            | Op::Norm { src, .. }
            | Op::CumSum { src, .. }
            | Op::TopK { src, .. }
            | Op::Resample { src, .. } => vec![src],
        }
    };
}

impl Op {
    /// The name in problem strings, plans and logs.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Conv(_) => "conv",
            Self::MatMul(_) => "linear",
            Self::Attention(_) => "attention",
            Self::CachedAttention(_) => "cached_attention",
            Self::Pointwise { .. } => "pointwise",
            Self::Gate(gate) if gate.op.product().is_some() => "gated_linear",
            Self::Gate(_) => "gate",
            Self::Pool { .. } => "pool",
            Self::Reduce { .. } => "reduce",
            Self::DynamicQuant { .. } => "dynamic_quant",
            Self::Softmax { .. } => "softmax",
            Self::Norm { .. } => "norm",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::CumSum { .. } => "cumsum",
            Self::TopK { .. } => "topk",
            Self::Concat { .. } => "concat",
            Self::Resample { .. } => "resample",
        }
    }

    /// The indices that it is given, and the length of the axis that they must stay inside.
    pub(crate) fn indices(&self) -> Option<(&Operand, usize)> {
        let (Self::Gather { src, indices, axis } | Self::Scatter { src, indices, axis, .. }) = self else {
            return None;
        };
        Some((indices, src.dims()[*axis]))
    }

    /// The operation whose result a gate splits, or `self` if this is no gate.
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

    pub(crate) fn product_mut(&mut self) -> Option<(&mut Operand, &mut Operand, &mut Option<Operand>)> {
        let (Self::Conv(Conv { src, weights, bias, .. }) | Self::MatMul(MatMul { src, weights, bias })) =
            self
        else {
            return None;
        };
        Some((src, weights, bias))
    }

    /// Whether this multiplies 8-bit operands into exact integer sums.
    pub(crate) fn is_integer_product(&self) -> bool {
        self.product().is_some_and(|(src, weights, _)| src.dtype().is_int8() && weights.dtype().is_int8())
    }

    /// The tensors that it reads, the source first.
    pub fn operands(&self) -> Vec<&Operand> {
        operands!(self, operands, tensors, as_ref)
    }

    pub(crate) fn operands_mut(&mut self) -> Vec<&mut Operand> {
        operands!(self, operands_mut, tensors_mut, as_mut)
    }
}
