//! The operands that the short form stands for. Parsing starts from them, and printing says what differs.
//!
//! Scales are such that full-range random data gives results that spread over the result's range.

use crate::error::Result;
use crate::op::{Binary, Op, Operand, Param, PostOp, Quantization, Source, Ternary};
use crate::tensor::{DType, Quant, TensorDesc};

/// Stands for a constant whose data is not made yet, so that a problem is checked before anything is allocated.
pub(super) const PENDING: usize = usize::MAX;

/// No scale is a simple multiple of another, or requantizing would land on ties, which have two right answers.
pub(super) const SOURCE_SCALE: f32 = 0.02;
const ARGUMENT_SCALE: f32 = 0.0171;
pub(super) const RESULT_SCALE: f32 = 0.0413;

/// Zero points as `s8`. They differ, so that one used in another's place gives a wrong result.
const SOURCE_ZERO_POINT: i32 = -3;
const ARGUMENT_ZERO_POINT: i32 = 5;
pub(super) const RESULT_ZERO_POINT: i32 = -7;

pub(super) const EPSILON: f32 = 1e-5;

/// The groups of operations that have the same usual operands.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Family {
    Conv,
    Linear,
    Attention,
    Pointwise,
    Pool,
    Softmax,
    /// Reductions, norms, gathers, concatenations and resamplings.
    Other,
}

/// What the usual operands of one problem depend on.
#[derive(Clone, Copy)]
pub(super) struct Usual {
    pub family: Family,
    pub src: DType,
    pub weights: DType,
    pub dst: DType,
    /// Whether activations with 4 axes are NHWC.
    pub channels_last: bool,
}

impl Family {
    pub(super) fn of(op: &Op) -> Self {
        match op.ungated() {
            Op::Conv(_) => Self::Conv,
            Op::MatMul(_) => Self::Linear,
            Op::Attention(_) => Self::Attention,
            Op::Pointwise { .. } => Self::Pointwise,
            Op::Pool { .. } => Self::Pool,
            Op::Softmax { .. } => Self::Softmax,
            _ => Self::Other,
        }
    }

    pub(super) fn is_product(self) -> bool {
        matches!(self, Self::Conv | Self::Linear)
    }

    pub(super) fn is_channels_last(self) -> bool {
        matches!(self, Self::Conv | Self::Pool)
    }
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

/// The same real zero as `zero_point` is for `s8`.
pub(super) fn zero_point_as(dtype: DType, zero_point: i32) -> i32 {
    if dtype == DType::U8 { zero_point + 128 } else { zero_point }
}

/// A constant tensor of scales or zero points that vary along `axes` of an operand of the shape `dims`.
pub(super) fn parameter(dtype: DType, dims: &[usize], axes: &[usize]) -> Result<Operand> {
    let dims: Vec<_> =
        (0..dims.len()).map(|axis| if axes.contains(&axis) { dims[axis] } else { 1 }).collect();
    Ok(pending(TensorDesc::new(dtype, &dims)?))
}

pub(super) fn indices(dtype: DType, dims: &[usize]) -> Result<Operand> {
    TensorDesc::new(dtype, dims).map(Operand::new)
}

fn pending(desc: TensorDesc) -> Operand {
    Operand { source: Source::Input(PENDING), ..Operand::new(desc) }
}

impl Usual {
    fn is_integer_product(self) -> bool {
        self.family.is_product() && self.src.is_int8() && self.weights.is_int8()
    }

    fn yields_sums(self) -> bool {
        self.is_integer_product() && self.dst == DType::S32
    }

    fn activation(self, dtype: DType, dims: &[usize], scale: f32, zero_point: i32) -> Result<Operand> {
        let operand = Operand::new(match self.channels_last && dims.len() == 4 {
            true => TensorDesc::channels_last(dtype, dims)?,
            false => TensorDesc::new(dtype, dims)?,
        });
        let quant = Quant::new(scale, zero_point_as(dtype, zero_point));
        Ok(if dtype.is_int8() { operand.quantized(quant) } else { operand })
    }

    pub(super) fn source(self, dtype: DType, dims: &[usize]) -> Result<Operand> {
        self.activation(dtype, dims, if self.yields_sums() { 1.0 } else { SOURCE_SCALE }, SOURCE_ZERO_POINT)
    }

    /// Each output channel's weights lie together, and have a scale of their own.
    pub(super) fn weights(self, dtype: DType, dims: &[usize]) -> Result<Operand> {
        let (desc, output_axis) = match dims.len() {
            rank @ 2.. if self.family == Family::Linear => {
                (TensorDesc::dense(dtype, dims, (0..rank - 2).chain([rank - 1, rank - 2]))?, rank - 1)
            }
            _ => (TensorDesc::channels_last(dtype, dims)?, 0),
        };
        if !dtype.is_int8() {
            return Ok(pending(desc));
        }
        let scale = match self.yields_sums() {
            true => Param::Fixed(1.0),
            false => parameter(DType::F32, dims, &[output_axis])?.into(),
        };
        Ok(pending(desc).quantized(Quantization { scale, zero_point: Param::Fixed(zero_point_as(dtype, 0)) }))
    }

    /// The features of each key lie together, as those of a query do.
    pub(super) fn key(self, dtype: DType, dims: &[usize]) -> Result<Operand> {
        let mut order: Vec<_> = (0..dims.len()).collect();
        order[dims.len().saturating_sub(2)..].reverse();
        let desc = TensorDesc::dense(dtype, dims, order.into_iter())?;
        Ok(Operand { desc, ..self.argument(dtype, dims)? })
    }

    /// The type of the tensor that is term `position` of a post-op inside an attention.
    pub(super) fn mask_type(self, post_op: &PostOp, position: usize) -> DType {
        Self { src: DType::F32, ..self }.argument_type(post_op, position)
    }

    pub(super) fn bias_type(self) -> DType {
        if self.yields_sums() { DType::S32 } else { DType::F32 }
    }

    pub(super) fn bias(dtype: DType, dims: &[usize]) -> Result<Operand> {
        Ok(pending(TensorDesc::new(dtype, dims)?))
    }

    /// The type of the tensor that is term `position` of a post-op.
    pub(super) fn argument_type(self, post_op: &PostOp, position: usize) -> DType {
        match post_op {
            PostOp::Ternary(Ternary::Where, _) if position == 0 => DType::Bool,
            PostOp::Binary(Binary::And | Binary::Or, _) => DType::Bool,
            _ if self.family.is_product() && self.dst != DType::Bool => self.dst,
            _ => self.src,
        }
    }

    pub(super) fn argument(self, dtype: DType, dims: &[usize]) -> Result<Operand> {
        self.activation(dtype, dims, ARGUMENT_SCALE, ARGUMENT_ZERO_POINT)
    }

    pub(super) fn result(self, dtype: DType, dims: &[usize]) -> Result<Operand> {
        match self.family {
            Family::Pool | Family::Other => self.source(dtype, dims),
            Family::Softmax => self.activation(dtype, dims, 1.0 / 256.0, -128),
            _ => self.activation(dtype, dims, RESULT_SCALE, RESULT_ZERO_POINT),
        }
    }
}

/// How the destination is read before it is written: as it is written.
pub(super) fn old_quant(dst: &Operand) -> Quant {
    dst.fixed_quant().unwrap_or(Quant::IDENTITY)
}
