//! Gathers, which run on the host because oneDNN has no such primitive. The table stays in its stored type, and only
//! the gathered elements are dequantized.

use super::lowering::{Epilogue, Lowering};
use super::values::stored;
use crate::backend::onednn::loops::Lookup;
use crate::backend::onednn::program::Step;
use crate::error::Result;
use crate::op::{Operand, gather_dims};
use crate::tensor::{DType, TensorDesc};

impl Lowering<'_> {
    pub(super) fn gather(
        &mut self,
        src: &Operand,
        indices: &Operand,
        axis: usize,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        let indices = self.row_major(indices, DType::S64)?;
        let mut pick = |table: &Operand| {
            let picked = self.scratch(TensorDesc::new(table.dtype(), &gather_dims(table, &indices, axis)?)?);
            let lookup = Lookup::new([stored(table), indices.clone(), picked.clone()], axis)?;
            self.program.steps.push(Step::Lookup(Box::new(lookup)));
            Result::<_>::Ok(picked)
        };
        let mut picked = Operand { quantization: src.quantization.clone(), ..pick(src)? };
        for param in picked.params_mut().filter(|param| param.dims()[axis] > 1) {
            *param = pick(param)?;
        }
        self.pointwise(&picked, epilogue)
    }
}
