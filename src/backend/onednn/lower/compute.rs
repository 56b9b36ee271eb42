//! Conversions between operands that take at most one pointwise step. Those of constants are done at once.

use super::lowering::{Epilogue, Lowering};
use super::values::{exact_for, param, stored, with};
use crate::backend::onednn::context::Recipe;
use crate::backend::onednn::loops::{Loop, Pointwise};
use crate::codegen::{Arithmetic, Chain, Dialect};
use crate::error::Result;
use crate::op::{Binary, Operand, Param, PostOp, Term, tensors_mut};
use crate::tensor::{DType, Tensor, TensorDesc, broadcast_dims};

fn is_known(operand: &Operand) -> bool {
    operand.as_constant().is_some() && operand.params().all(is_known)
}

impl Lowering<'_> {
    /// `chain(src)` as a new tensor, which is a constant if everything that it depends on is.
    pub(super) fn compute(
        &mut self,
        src: &Operand,
        chain: &[PostOp],
        desc: TensorDesc,
        arithmetic: Arithmetic,
    ) -> Result<Operand> {
        let terms = chain.iter().flat_map(PostOp::terms).filter_map(Term::tensor);
        if !is_known(src) || !terms.clone().all(is_known) {
            let dst = self.scratch(desc);
            self.pointwise(src, Epilogue { chain, dst: &dst, arithmetic })?;
            return Ok(dst);
        }
        let recipe =
            Recipe::new((&src.quantization, chain, desc, arithmetic)).reading(terms.chain(src.params()));
        self.derived(src, recipe, |this| {
            let mut tensor = Tensor::zeros(desc)?;
            let address = tensor.bytes_mut().as_mut_ptr() as usize;
            let dst = Operand::new(desc);
            let body = this.pointwise_loop(src, Epilogue { chain, dst: &dst, arithmetic })?;
            // SAFETY: the only slot is the new tensor.
            unsafe { body.run(&this.frame(&move |_| address)) };
            Ok(Operand::constant(tensor))
        })
    }

    /// `function(a, b)` as a row-major `f32` or `s32` tensor, of the shape that both broadcast to.
    pub(super) fn combine(
        &mut self,
        a: &Operand,
        function: Binary,
        b: &Operand,
        dtype: DType,
    ) -> Result<Operand> {
        let desc = TensorDesc::new(dtype, &broadcast_dims(a.dims(), b.dims())?)?;
        self.compute(a, &[with(function, b)], desc, exact_for(dtype))
    }

    /// The values of `operand`, without quantization, as `desc` describes them. It may be `operand` itself.
    pub(super) fn convert(&mut self, operand: &Operand, desc: TensorDesc) -> Result<Operand> {
        if operand.quantization.is_none() && operand.desc.same_layout(&desc) {
            return Ok(operand.clone());
        }
        self.compute(operand, &[], desc, exact_for(desc.dtype()))
    }

    pub(super) fn row_major(&mut self, operand: &Operand, dtype: DType) -> Result<Operand> {
        self.convert(operand, TensorDesc::new(dtype, operand.dims())?)
    }

    /// Lowers an epilogue for a printer. Without `src`, the chain starts from the value of a primitive or a loop.
    pub(super) fn lower_chain(
        &mut self,
        dialect: Dialect,
        src: Option<&Operand>,
        epilogue: Epilogue<'_>,
    ) -> Result<Chain> {
        let (mut src, mut post_ops) = (src.cloned(), epilogue.chain.to_vec());
        for operand in tensors_mut(&mut post_ops).chain(&mut src) {
            *operand = self.without_wide_zero_point(operand)?;
        }
        Chain::new(dialect, epilogue.arithmetic, src.as_ref(), &post_ops, epilogue.dst)
    }

    pub(super) fn pointwise_loop(&mut self, src: &Operand, epilogue: Epilogue<'_>) -> Result<Pointwise> {
        Ok(Pointwise::new(
            src,
            &self.lower_chain(Dialect::Vector, Some(src), epilogue)?,
            &epilogue.dst.source,
        ))
    }

    /// Subtracts the zero point of an `s32` tensor in integers, because converting it to `f32` first would round it.
    fn without_wide_zero_point(&mut self, operand: &Operand) -> Result<Operand> {
        let mut quantization = operand.quantization.clone();
        let Some(each) = quantization
            .as_mut()
            .filter(|each| operand.dtype() == DType::S32 && each.zero_point != Param::Fixed(0))
        else {
            return Ok(operand.clone());
        };
        let zero_point = param(&std::mem::replace(&mut each.zero_point, Param::Fixed(0)));
        Ok(Operand { quantization, ..self.combine(&stored(operand), Binary::Sub, &zero_point, DType::S64)? })
    }

    /// Where an operation should write a result that is laid out as `desc` and quantized as `like`. That is the
    /// destination if nothing else is left to do, and otherwise the workspace, for [`pointwise`](Self::pointwise) to read.
    pub(super) fn target(
        &mut self,
        desc: TensorDesc,
        like: Option<&Operand>,
        epilogue: Epilogue<'_>,
    ) -> Operand {
        let quantization = like.and_then(|like| like.quantization.clone());
        if epilogue.chain.is_empty()
            && epilogue.dst.desc.same_layout(&desc)
            && epilogue.dst.quantization == quantization
        {
            return epilogue.dst.clone();
        }
        Operand { quantization, ..self.scratch(desc) }
    }
}
