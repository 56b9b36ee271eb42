//! The operands that a text describes when it has no attributes. Parsing starts from them, and printing omits them.
//!
//! Scales are such that full-range random data gives results that spread over the result's range.

use crate::error::Result;
use crate::op::{Attention, Binary, Operand, Packing, Param, PostOp, Quantization, Source, Term, Ternary};
use crate::tensor::{DType, Quant, TensorDesc};

/// The input number that marks a constant without data yet, so that a problem can be checked before any is allocated.
pub(super) const PLACEHOLDER: usize = usize::MAX;

/// No scale is a simple multiple of another, or requantizing would land on ties, which have two right answers.
pub(super) const SOURCE_SCALE: f32 = 0.02;
const ARGUMENT_SCALE: f32 = 0.0171;
pub(super) const RESULT_SCALE: f32 = 0.0413;

/// Zero points as `s8`. They differ, so that one used in another's place gives a wrong result.
const SOURCE_ZERO_POINT: i32 = -3;
const ARGUMENT_ZERO_POINT: i32 = 5;
pub(super) const RESULT_ZERO_POINT: i32 = -7;

/// The names of 4-bit weights, by the type of the bytes that hold them.
pub(super) const NIBBLES: [(&str, DType); 2] = [("s4", DType::S8), ("u4", DType::U8)];

pub(super) const EPSILON: f32 = 1e-5;

/// What an operand is for, which decides its default type, layout and quantization.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Source,
    Weights,
    Bias,
    /// The key of an attention.
    Key,
    /// The indices of a gather or a scatter.
    Indices,
    /// A tensor that a chain reads, and its default type.
    Argument(DType),
    Result,
}

/// What the default operands of one problem depend on.
#[derive(Clone, Copy)]
pub(super) struct Defaults {
    /// The [name](crate::op::Op::name) of the operation, or of the one before its gate.
    pub op: &'static str,
    pub src: DType,
    pub weights: DType,
    pub packing: Packing,
    pub dst: DType,
    /// Whether activations with 4 axes are NHWC.
    pub channels_last: bool,
}

/// The usual factor of an attention's scores, for heads of this size.
pub(super) fn score_scale(size: usize) -> f32 {
    (size as f32).sqrt().recip()
}

pub(super) fn is_product(op: &str) -> bool {
    matches!(op, "conv" | "linear")
}

pub(super) fn is_channels_last(op: &str) -> bool {
    matches!(op, "conv" | "pool")
}

pub(super) fn weights_type(src: DType) -> DType {
    if src.is_int8() { DType::S8 } else { src }
}

/// The source's type, unless the chain ends in a comparison or a logical function.
pub(super) fn result_type(src: DType, last: Option<&PostOp>) -> DType {
    if matches!(last, Some(PostOp::Binary(function, _)) if function.is_predicate()) {
        DType::Bool
    } else {
        src
    }
}

/// Converts an `s8` zero point to `dtype`.
fn zero_point_as(dtype: DType, zero_point: i32) -> i32 {
    if dtype == DType::U8 { zero_point + 128 } else { zero_point }
}

/// A constant tensor of scales or zero points that vary along `axes` of an operand of the shape `dims`.
pub(super) fn parameter(dtype: DType, dims: &[usize], axes: &[usize]) -> Result<Operand> {
    let dims: Vec<_> =
        (0..dims.len()).map(|axis| if axes.contains(&axis) { dims[axis] } else { 1 }).collect();
    Ok(placeholder(TensorDesc::new(dtype, &dims)?))
}

/// A layout whose last two axes are swapped in memory, so that each column of a matrix is contiguous.
fn transposed(dtype: DType, dims: &[usize]) -> Result<TensorDesc> {
    let mut order: Vec<_> = (0..dims.len()).collect();
    order[dims.len().saturating_sub(2)..].reverse();
    TensorDesc::dense(dtype, dims, order.into_iter())
}

fn placeholder(desc: TensorDesc) -> Operand {
    Operand { source: Source::Input(PLACEHOLDER), ..Operand::new(desc) }
}

impl Defaults {
    fn yields_sums(self) -> bool {
        is_product(self.op) && self.src.is_int8() && self.weights.is_int8() && self.dst == DType::S32
    }

    pub(super) fn dtype(self, role: Role) -> DType {
        match role {
            Role::Source | Role::Key => self.src,
            Role::Weights => self.weights,
            Role::Bias if self.yields_sums() => DType::S32,
            Role::Bias => DType::F32,
            Role::Indices => DType::S64,
            Role::Argument(dtype) => dtype,
            Role::Result => self.dst,
        }
    }

    pub(super) fn operand(self, role: Role, dtype: DType, dims: &[usize]) -> Result<Operand> {
        let activation = |scale, zero_point| self.activation(dtype, dims, scale, zero_point);
        match (role, self.op) {
            (Role::Source, _) if self.yields_sums() => activation(1.0, SOURCE_ZERO_POINT),
            (Role::Source, _)
            | (Role::Result, "pool" | "reduce" | "norm" | "gather" | "concat" | "resample") => {
                activation(SOURCE_SCALE, SOURCE_ZERO_POINT)
            }
            (Role::Indices, _) | (Role::Result, "dynamic_quant") => {
                TensorDesc::new(dtype, dims).map(Operand::new)
            }
            (Role::Result, "softmax") => activation(1.0 / 256.0, -128),
            (Role::Result, _) => activation(RESULT_SCALE, RESULT_ZERO_POINT),
            (Role::Argument(_), _) => activation(ARGUMENT_SCALE, ARGUMENT_ZERO_POINT),
            (Role::Key, _) => Ok(Operand {
                desc: transposed(dtype, dims)?,
                ..activation(ARGUMENT_SCALE, ARGUMENT_ZERO_POINT)?
            }),
            (Role::Weights, _) => self.weights(dtype, dims),
            (Role::Bias, _) => TensorDesc::new(dtype, dims).map(placeholder),
        }
    }

    fn activation(self, dtype: DType, dims: &[usize], scale: f32, zero_point: i32) -> Result<Operand> {
        let operand = Operand::new(match self.channels_last && dims.len() == 4 {
            true => TensorDesc::channels_last(dtype, dims)?,
            false => TensorDesc::new(dtype, dims)?,
        });
        let quant = Quant::new(scale, zero_point_as(dtype, zero_point));
        Ok(if dtype.is_int8() { operand.quantized(quant) } else { operand })
    }

    /// Each output channel's weights are contiguous, and have a scale of their own, or one for each block.
    fn weights(self, dtype: DType, dims: &[usize]) -> Result<Operand> {
        let (desc, output_axis) = match dims.len() {
            rank @ 2.. if self.op == "linear" => (transposed(dtype, dims)?, rank - 1),
            _ => (TensorDesc::channels_last(dtype, dims)?, 0),
        };
        if !dtype.is_int8() {
            return Ok(placeholder(desc));
        }
        let weights = placeholder(desc).packed(self.packing.bits, self.packing.block);
        let axes = if self.packing.block.is_some() { vec![0, output_axis] } else { vec![output_axis] };
        let scale = match self.yields_sums() {
            true => Param::Fixed(1.0),
            false => parameter(DType::F32, &weights.param_dims(), &axes)?.into(),
        };
        let zero_point = zero_point_as(dtype, 0) >> (8 - self.packing.bits);
        Ok(weights.quantized(Quantization { scale, zero_point: Param::Fixed(zero_point) }))
    }

    /// The attribute name and the role of each term of a chain, in order. Tensors are `{prefix}0`, `{prefix}1` and so
    /// on, and the destination's old value is `old0`, `old1` and so on. Other terms have no attributes.
    pub(super) fn terms(self, prefix: &str, chain: &[PostOp]) -> Vec<(String, Role)> {
        let (mut terms, mut tensors, mut olds) = (Vec::new(), 0.., 0..);
        for post_op in chain {
            for (position, term) in post_op.terms().iter().enumerate() {
                let name = match term {
                    Term::Tensor(_) => tensors.next().map(|index| format!("{prefix}{index}")),
                    Term::Destination(_) => olds.next().map(|index| format!("old{index}")),
                    _ => None,
                };
                terms.push((name.unwrap_or_default(), Role::Argument(self.argument_type(post_op, position))));
            }
        }
        terms
    }

    /// As [`terms`](Self::terms), for both chains of an attention. They work on `f32` scores.
    pub(super) fn masks(self, attention: &Attention) -> Vec<(String, Role)> {
        Self { src: DType::F32, ..self }
            .terms("mask", &[&attention.scores[..], &attention.probabilities].concat())
    }

    /// The type of the tensor that is term `position` of a post-op.
    fn argument_type(self, post_op: &PostOp, position: usize) -> DType {
        match post_op {
            PostOp::Ternary(Ternary::Where, _) if position == 0 => DType::Bool,
            PostOp::Binary(Binary::And | Binary::Or, _) => DType::Bool,
            _ if is_product(self.op) && self.dst != DType::Bool => self.dst,
            _ => self.src,
        }
    }
}

/// By default, the destination's old contents have the same quantization as the result.
pub(super) fn old_quant(dst: &Operand) -> Quant {
    dst.fixed_quant().unwrap_or(Quant::IDENTITY)
}
