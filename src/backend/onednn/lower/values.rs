//! Small conversions between values, each a pointwise step or nothing.

use super::derived::Recipe;
use super::{Lowering, Tail};
use crate::backend::onednn::loops::{Loop, Pointwise};
use crate::codegen::{Arithmetic, Chain, Dialect, Load, Memory};
use crate::error::Result;
use crate::op::{Binary, Operand, Param, PostOp, Source, Term, Unary, tensors_mut};
use crate::tensor::{DType, Element, Quant, Tensor, TensorDesc, broadcast_dims};

/// The stored elements of `operand`, read through another description.
pub(super) fn view(operand: &Operand, desc: TensorDesc) -> Operand {
    Operand { desc, source: operand.source.clone(), quantization: None }
}

/// The stored elements of `operand`.
pub(super) fn stored(operand: &Operand) -> Operand {
    view(operand, operand.desc)
}

/// The stored elements in a shape that their strides are known to allow: one that only splits or pads axes, or
/// merges those of a row-major tensor.
pub(super) fn reshape(operand: &Operand, dims: &[usize]) -> Operand {
    view(operand, operand.desc.reshaped(dims).expect("the strides allow this shape"))
}

pub(super) fn permute(operand: &Operand, order: &[usize]) -> Result<Operand> {
    Ok(view(operand, operand.desc.permuted(order)?))
}

/// The same memory with length 1 along each broadcast axis, which is how oneDNN describes broadcasting.
pub(super) fn without_repeats(desc: &TensorDesc) -> Result<TensorDesc> {
    let dims: Vec<_> = desc.axes().map(|(dim, stride)| if stride == 0 { 1 } else { dim }).collect();
    TensorDesc::strided(desc.dtype(), &dims, desc.strides())
}

/// The tensor that a chain loads, with the result's rank and without repeats.
pub(super) fn loaded(Load { desc, memory, quant }: &Load) -> Result<Operand> {
    let Memory::Operand(source) = memory else {
        unreachable!("only a sum post-op reads the destination as such")
    };
    let quantization = (*quant != Quant::IDENTITY).then(|| (*quant).into());
    Ok(Operand { desc: without_repeats(desc)?, source: source.clone(), quantization })
}

pub(super) fn scalar<T: Element>(value: T) -> Result<Operand> {
    Tensor::new(&[1], &[value]).map(Operand::constant)
}

/// A scale or a zero point as a tensor.
pub(super) fn param<T: Element>(param: &Param<T>) -> Result<Operand> {
    match param {
        Param::Fixed(value) => scalar(*value),
        Param::Tensor(operand) => Ok((**operand).clone()),
    }
}

/// The stored values of a constant, in logical order.
pub(super) fn known_values(operand: &Operand) -> Result<Option<Vec<f64>>> {
    operand.as_constant().map(|tensor| Ok(tensor.viewed_as(operand.desc)?.values().collect())).transpose()
}

/// The post-op `function(previous, operand)`.
pub(super) fn with(function: Binary, operand: &Operand) -> PostOp {
    PostOp::Binary(function, [Term::Previous, operand.clone().into()])
}

pub(super) fn linear(alpha: f32, beta: f32) -> PostOp {
    Unary::Linear { alpha, beta }.into()
}

/// A dense tensor of the shape `dims` whose axes lie in memory as those of `model` do.
pub(super) fn dense_like(model: &TensorDesc, dtype: DType, dims: &[usize]) -> Result<TensorDesc> {
    TensorDesc::dense(dtype, dims, model.memory_order().into_iter())
}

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
            self.pointwise(src, Tail { chain, dst: &dst, arithmetic })?;
            return Ok(dst);
        }
        let recipe =
            Recipe::new((&src.quantization, chain, desc, arithmetic)).reading(terms.chain(src.params()));
        self.derived(src, recipe, |this| {
            let mut tensor = Tensor::zeros(desc)?;
            let address = tensor.bytes_mut().as_mut_ptr() as usize;
            let dst = Operand { desc, source: Source::Input(0), quantization: None };
            let body = this.pointwise_loop(src, Tail { chain, dst: &dst, arithmetic })?;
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

    /// Lowers a tail for a printer. Without `src`, the chain starts from the value of a primitive or a loop.
    pub(super) fn lower_chain(
        &mut self,
        dialect: Dialect,
        src: Option<&Operand>,
        tail: Tail<'_>,
    ) -> Result<Chain> {
        let (mut src, mut post_ops) = (src.cloned(), tail.chain.to_vec());
        for operand in tensors_mut(&mut post_ops).chain(&mut src) {
            *operand = self.without_wide_zero_point(operand)?;
        }
        Chain::new(dialect, tail.arithmetic, src.as_ref(), &post_ops, tail.dst)
    }

    pub(super) fn pointwise_loop(&mut self, src: &Operand, tail: Tail<'_>) -> Result<Pointwise> {
        Ok(Pointwise::new(src, &self.lower_chain(Dialect::Vector, Some(src), tail)?, &tail.dst.source))
    }

    /// The same real values. An `s32` tensor loses its zero point, which `f32` could not take from it exactly.
    fn without_wide_zero_point(&mut self, operand: &Operand) -> Result<Operand> {
        let mut quantization = operand.quantization.clone();
        let Some(each) = quantization
            .as_mut()
            .filter(|each| operand.dtype() == DType::S32 && each.zero_point != Param::Fixed(0))
        else {
            return Ok(operand.clone());
        };
        let zero_point = param(&std::mem::replace(&mut each.zero_point, Param::Fixed(0)))?;
        Ok(Operand { quantization, ..self.combine(&stored(operand), Binary::Sub, &zero_point, DType::S64)? })
    }

    /// Where an operation should write a result that is laid out as `desc` and quantized as `like`: straight to the
    /// destination if nothing else is left to do. [`pointwise`](Self::pointwise) then does what is.
    pub(super) fn target(&mut self, desc: TensorDesc, like: Option<&Operand>, tail: Tail<'_>) -> Operand {
        let quantization = like.and_then(|like| like.quantization.clone());
        if tail.chain.is_empty() && tail.dst.desc.same_layout(&desc) && tail.dst.quantization == quantization
        {
            return tail.dst.clone();
        }
        Operand { quantization, ..self.scratch(desc) }
    }
}

/// The faster arithmetic that holds every value of a type.
pub(super) fn exact_for(dtype: DType) -> Arithmetic {
    if matches!(dtype, DType::S32 | DType::S64) { Arithmetic::Integer } else { Arithmetic::Real }
}
