//! A linear layer of floats and constant weights of 4 or 8 bits, which are read as they are stored.

use super::lowering::{Epilogue, Lowering};
use super::values::scalar;
use crate::backend::onednn::loops::weight_only::{WeightOnly, Weights};
use crate::error::Result;
use crate::op::{Op, Operand, QuantizedWeights, WeightsKey};
use crate::tensor::{DType, Memo, TensorDesc};

impl Lowering<'_> {
    /// The weights of `op`, if they should stay quantized. An Intel GPU would have to wait for a loop, so it dequantizes plain
    /// 8-bit ones once instead.
    pub(super) fn kept_weights<'o>(&self, op: &'o Op) -> Option<QuantizedWeights<'o>> {
        op.quantized_weights().filter(|_| op.has_packed_weights() || !self.engine.is_asynchronous)
    }

    /// The source and the result must have elements.
    pub(super) fn weight_only(
        &mut self,
        src: &Operand,
        weights: &QuantizedWeights<'_>,
        bias: Option<&Operand>,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        static SHARED: Memo<WeightsKey, Weights> = Memo::new();
        let rows = src.desc.len() / weights.depth;
        let bias =
            self.convert(bias.unwrap_or(&scalar(-0_f32)), TensorDesc::new(DType::F32, &[weights.columns])?)?;
        let src = self.row_major(src, DType::F32)?;
        let result = self.target(TensorDesc::new(DType::F32, epilogue.dst.dims())?, None, epilogue);
        if self.decompressing_matmul([&src, &bias, &result], weights)? {
            return self.pointwise(&result, epilogue);
        }
        let weights = SHARED.get_or_make(weights.key(), || Weights::new(weights))?;
        let scratch = self.scratch(TensorDesc::new(DType::F32, &[weights.scratch_len(rows)])?);
        let name = if Weights::runs_as_gemm(rows) { "weight_only_gemm" } else { "weight_only_gemv" };
        let (tensors, has_avx512) = ([src, bias, result.clone(), scratch], self.engine.isa.has_avx512());
        self.push_loop(name, WeightOnly { tensors, weights, has_avx512 });
        self.pointwise(&result, epilogue)
    }
}
