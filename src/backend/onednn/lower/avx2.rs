//! Steps that have a loop of their own on a processor with AVX2. Each adds nothing if it declines.

use super::lowering::{Epilogue, Lowering};
use super::template::Template;
use super::values::{param, scalar, view};
use crate::backend::onednn::loops::has_avx2;
use crate::backend::onednn::loops::quantize::{PACKED, Quantize};
use crate::backend::onednn::loops::sgemm::Sgemm;
use crate::error::Result;
use crate::op::{Binary, MatMul, Operand, PostOp, Term};
use crate::tensor::{DType, TensorDesc};

fn is_plain_f32(operand: &Operand) -> bool {
    operand.dtype() == DType::F32 && operand.quantization.is_none()
}

/// The scale and the additive mask that [`Sgemm`] takes, if the chain has nothing else.
pub(super) fn scale_and_mask<'a>(chain: &'a [PostOp], dst: &Operand) -> Option<(f32, Option<&'a Operand>)> {
    let (scale, rest) = match chain {
        [PostOp::Binary(Binary::Mul, [Term::Previous, Term::Scalar(scale)]), rest @ ..] => (*scale, rest),
        _ => (1.0, chain),
    };
    match rest {
        [] => Some((scale, None)),
        [PostOp::Binary(Binary::Add, [Term::Previous, term])] => {
            let mask = term.tensor()?;
            let has_rows = mask.desc.broadcast_to(dst.dims()).ok()?.strides().last()? <= &1;
            (is_plain_f32(mask) && has_rows).then_some((scale, Some(mask)))
        }
        _ => None,
    }
}

impl Lowering<'_> {
    /// Quantizes dense floats with one scale and zero point that come with each run.
    pub(super) fn quantize_in_one_pass(
        &mut self,
        src: &Operand,
        Epilogue { chain, dst, .. }: Epilogue<'_>,
    ) -> bool {
        let is_dynamic = chain.is_empty() && dst.dtype().is_int8() && dst.fixed_quant().is_none();
        if !(is_dynamic && is_plain_f32(src) && has_avx2()) || self.engine.is_asynchronous {
            return false;
        }
        let (scale, zero_point) = (param(dst.scale()), param(dst.zero_point()));
        let is_in_range = dst.zero_point().fixed().is_some() || zero_point.dtype() == dst.dtype();
        let has_one_pair = is_plain_f32(&scale) && scale.desc.len() == 1 && zero_point.desc.len() == 1;
        let is_one_run = src.desc.is_dense() && src.desc.with_dtype(dst.dtype()).same_layout(&dst.desc);
        let suits = has_one_pair
            && is_in_range
            && zero_point.quantization.is_none()
            && is_one_run
            && src.desc.len() >= PACKED;
        if suits {
            self.push_loop("quantize", Quantize::new([src.clone(), view(dst, dst.desc), scale, zero_point]));
        }
        suits
    }

    /// Multiplies attention's `f32` matrices, where oneDNN has neither AVX-512 nor VNNI. The scale and the mask come before
    /// the epilogue, and the mask must not overlap the result.
    pub(super) fn sgemm(
        &mut self,
        product: &MatMul,
        (scale, mask): (f32, Option<&Operand>),
        epilogue: Epilogue<'_>,
    ) -> Result<bool> {
        let (MatMul { src, weights, bias }, dst) = (product, epilogue.dst);
        let (rank, depth) = (dst.desc.rank(), src.dims()[src.desc.rank() - 1]);
        let may_loop = self.template == Template::Fused && !self.engine.is_asynchronous;
        let is_plain = is_plain_f32(src) && is_plain_f32(weights) && bias.is_none();
        let fits = (1..=Sgemm::MAX_DEPTH).contains(&depth) && !dst.desc.is_empty();
        if !(may_loop && is_plain && fits && has_avx2() && self.engine.isa.is_avx2_at_most()) {
            return Ok(false);
        }
        let (batch, matrix) = dst.dims().split_at(rank - 2);
        let spread = |factor: &Operand, matrix: [usize; 2]| {
            factor.desc.broadcast_to(&[batch, &matrix].concat()).map(|desc| view(factor, desc))
        };
        let result = match epilogue.chain.is_empty() && is_plain_f32(dst) && dst.desc.strides()[rank - 1] == 1
        {
            true => dst.clone(),
            false => self.scratch(TensorDesc::new(DType::F32, dst.dims())?),
        };
        let addend = spread(mask.unwrap_or(&scalar(-0_f32)), [matrix[0], matrix[1]])?;
        let tensors =
            [spread(src, [matrix[0], depth])?, spread(weights, [depth, matrix[1]])?, addend, result.clone()];
        self.push_loop("sgemm", Sgemm::new(tensors, scale)?);
        self.pointwise(&result, epilogue).map(|()| true)
    }
}
