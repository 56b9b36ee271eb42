//! The one description that serves a fused operator and a graph's node.

use std::ffi::c_char;
use std::mem::{MaybeUninit, offset_of};

use super::boundary::Growable;
use super::tensor::qfuse_tensor;

/// A tensor in one graph. 0 is none.
pub type qfuse_value = u32;

/// What gives each element of the result its first value, and the operands that it takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum qfuse_op {
    /// A source [N, C, H, W], weights [O, C / groups, KH, KW], and perhaps a bias [O].
    QFUSE_CONV = 1,
    /// A source [.., M, K], weights [K, N] or [.., K, N], and perhaps a bias [N].
    QFUSE_LINEAR = 2,
    /// A source that broadcasts to the result. Without post-ops this quantizes, dequantizes, casts or reorders.
    QFUSE_POINTWISE = 3,
    /// A source [N, C, H, W], as for the next two.
    QFUSE_POOL_MAX = 4,
    QFUSE_POOL_AVERAGE = 5,
    QFUSE_POOL_AVERAGE_WITH_PADDING = 6,
    /// A source that is reduced over the axes where the result has length 1, as for the next three.
    QFUSE_REDUCE_MEAN = 7,
    QFUSE_REDUCE_SUM = 8,
    QFUSE_REDUCE_MAX = 9,
    QFUSE_REDUCE_MIN = 10,
    /// A source, and an `axis`.
    QFUSE_SOFTMAX = 11,
    /// Any number of sources, joined along `axis`.
    QFUSE_CONCAT = 12,
    /// A source whose last axis is normalized with `epsilon`, as for the next. A gain and a bias are "mul+add".
    QFUSE_LAYER_NORM = 13,
    QFUSE_RMS_NORM = 14,
    /// A source, and s32 or s64 indices into its `axis`. Both have the result's rank, and broadcast along the other
    /// axes: an embedding is a table [1, V, H] with indices [B, S, 1] into axis 1. A negative index counts from the
    /// end. One outside the axis fails the run, or on a GPU the stream's next wait.
    QFUSE_GATHER = 15,
    /// A query [.., Q, D], a key [.., D, K] and a value [.., K, E], then the tensors that `scores` and
    /// `probabilities` read, which broadcast to [.., Q, K]. Nothing but `scores` scales the scores.
    QFUSE_ATTENTION = 16,
    /// A source, then for `axis` and any axes after it in turn, constant s32 indices [length, taps] and perhaps f32
    /// weights of that shape. Position i is the sum over t of weights[i, t] * source[indices[i, t]]. Without weights
    /// there is one tap. This resizes, pads, tiles and reverses.
    QFUSE_RESAMPLE = 17,
    /// A source of floats, as for the next. The result is one f32 in the source's rank: the scale that ONNX's
    /// DynamicQuantizeLinear chooses for it.
    QFUSE_DYNAMIC_SCALE = 18,
    /// The u8 zero point that goes with that scale.
    QFUSE_DYNAMIC_ZERO_POINT = 19,
}

/// What stored integers mean: real = (stored - zero_point) * scale.
#[repr(C)]
pub struct qfuse_quantization {
    pub struct_size: usize,
    pub scale: f32,
    pub zero_point: i32,
    /// If not null, it replaces `scale`: f32 of the operand's rank that broadcasts to it, such as [O, 1, 1, 1].
    pub scales: *const qfuse_operand,
    /// If not null, it replaces `zero_point` in the same way. It has the operand's type.
    pub zero_points: *const qfuse_operand,
}

/// A tensor that an operation reads or writes.
#[repr(C)]
pub struct qfuse_operand {
    pub struct_size: usize,
    /// Only a constant's `data` and `bytes` are read.
    pub tensor: qfuse_tensor,
    /// If not 0, the elements are copied from host memory during the call, and packed. Otherwise each run brings them.
    pub is_constant: u32,
    /// In a graph, what an operand that is not a constant reads. `tensor` is then ignored.
    pub value: qfuse_value,
    /// Null for floats, and for integers that stand for themselves.
    pub quantization: *const qfuse_quantization,
}

/// An op, a chain of post-ops, and the result that stores them. Pairs are [height, width].
#[repr(C)]
pub struct qfuse_operation {
    pub struct_size: usize,
    pub op: MaybeUninit<qfuse_op>,
    pub operands: *const qfuse_operand,
    pub operand_count: usize,
    /// Null, or a chain as in problem strings: "add+relu", "clip:0:6", "requantize:u8:0.05:128+sum".
    pub post_ops: *const c_char,
    /// The tensors that the chain reads, in order. Each broadcasts to the result.
    pub arguments: *const qfuse_operand,
    pub argument_count: usize,
    pub result: *const qfuse_operand,
    /// How "sum" reads what the result's memory held. Null is the result's own quantization.
    pub old_quantization: *const qfuse_quantization,
    /// A pooling's window. A convolution's is that of its weights.
    pub kernel: [usize; 2],
    /// 0 stands for 1, here and in `dilation` and `groups`.
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub pad_before: [usize; 2],
    pub pad_after: [usize; 2],
    pub groups: usize,
    pub axis: usize,
    /// Null, or a unary function such as "silu". The rows y of a linear or pointwise op then have 2N elements, and
    /// the chain starts from gate(y[:N]) * y[N:]. "narrow:bf16+silu" first rounds all of a linear op's y.
    pub gate: *const c_char,
    /// Null, or attention's chain before the softmax, such as "mul:0.125+add" for a scale and a mask.
    pub scores: *const c_char,
    /// Null, or its chain after the softmax, such as "narrow:f16".
    pub probabilities: *const c_char,
    /// What a norm adds to the mean square. It has no default: 0 adds nothing.
    pub epsilon: f32,
    /// The real value that a resampling reads at an index outside its source.
    pub fill: f32,
}

// SAFETY: it starts with its size, and holds numbers and pointers.
unsafe impl Growable for qfuse_quantization {}
// SAFETY: as above.
unsafe impl Growable for qfuse_operand {}
// SAFETY: as above.
unsafe impl Growable for qfuse_operation {
    const FIRST_SIZE: usize = offset_of!(Self, scores);
}
