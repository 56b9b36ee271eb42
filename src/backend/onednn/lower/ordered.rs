//! Prefix sums, the top k and scatters. They run on the host, because oneDNN has no such primitives.

use super::lowering::{Epilogue, Lowering};
use crate::backend::onednn::loops::{CumSum, Scatter, TopK};
use crate::backend::onednn::program::Step;
use crate::error::Result;
use crate::op::{Binary, Operand, Unary};
use crate::tensor::{DType, TensorDesc};

impl Lowering<'_> {
    pub(super) fn cumsum(&mut self, src: &Operand, axis: usize, epilogue: Epilogue<'_>) -> Result<()> {
        let src = self.row_major(src, epilogue.arithmetic.dtype())?;
        let sums = self.scratch(TensorDesc::new(src.dtype(), src.dims())?);
        self.program
            .steps
            .push(Step::Loop("cumsum", Box::new(CumSum { tensors: [src, sums.clone()], axis })));
        self.pointwise(&sums, epilogue)
    }

    pub(super) fn top_k(
        &mut self,
        src: &Operand,
        axis: usize,
        largest: bool,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        let src = self.row_major(src, if src.is_plain_integer() { DType::S64 } else { DType::F32 })?;
        let positions = self.scratch(TensorDesc::new(DType::S64, epilogue.dst.dims())?);
        self.program
            .steps
            .push(Step::Loop("topk", Box::new(TopK { tensors: [src, positions.clone()], axis, largest })));
        self.pointwise(&positions, epilogue)
    }

    pub(super) fn scatter(
        &mut self,
        [src, indices, updates]: [&Operand; 3],
        axis: usize,
        combine: Option<Binary>,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        let (dtype, rounded_to) = (epilogue.arithmetic.dtype(), epilogue.dst.dtype());
        let values = self.scratch(TensorDesc::new(dtype, src.dims())?);
        let rounding = Vec::from_iter(rounded_to.is_float().then(|| Unary::Narrow(rounded_to).into()));
        self.pointwise(src, Epilogue { chain: &rounding, dst: &values, ..epilogue })?;
        if !updates.desc.is_empty() {
            let indices = match indices.dtype() {
                DType::S64 => indices.clone(),
                _ => self.row_major(indices, DType::S64)?,
            };
            let tensors = [values.clone(), indices, self.row_major(updates, dtype)?];
            self.program.steps.push(Step::Scatter(Box::new(Scatter { tensors, axis, combine, rounded_to })));
        }
        self.pointwise(&values, epilogue)
    }
}
