//! What to compute.
//!
//! A [`Problem`] is an [`Op`] that gives a value for each element of the result, a chain of [`PostOp`]s that
//! works on that value, and the [`Operand`] that stores it.

mod attention;
mod cached_attention;
mod check;
mod dynamic;
mod elementwise;
mod function;
mod gate;
mod geometry;
mod kind;
mod layer;
mod operand;
mod packed;
mod post_op;
mod problem;
mod sample;
mod sequence;
mod text;

pub(crate) use attention::OnePass;
pub(crate) use check::{MAX_OPERANDS, MAX_POST_OPS, concat_dims, gather_dims, gather_position, image_dims};
pub(crate) use dynamic::RangeGroup;
pub use elementwise::{Elementwise, elementwise, gelu_and_mul, gelu_tanh_and_mul, silu_and_mul};
pub(crate) use gate::Expansion;
pub use geometry::Window;
pub(crate) use kind::sort_order;
pub use kind::{
    Attention, CachedAttention, Conv, Gate, MatMul, Normalization, Op, Pooling, QuantParameter, Reduction,
    Rotary, Taps,
};
pub use layer::{Layer, qconv2d, qlinear};
pub(crate) use operand::Packing;
pub use operand::{Operand, Param, Quantization, Source};
pub(crate) use packed::{QuantizedWeights, WeightsKey};
pub use post_op::{Binary, PostOp, Term, Ternary, Unary};
pub(crate) use post_op::{step, tensors, tensors_mut};
pub use problem::Problem;
pub(crate) use sample::{Sample, independent_axis, is_independent};
pub(crate) use sequence::{Link, Member, Sequence};
#[cfg(feature = "capi")]
pub(crate) use text::chain::{parse as parse_chain, parse_gate};
