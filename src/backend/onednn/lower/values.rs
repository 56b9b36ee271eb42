//! Views of operands, and conversions between them that take at most one pointwise step.

use super::lowering::{Epilogue, Lowering};
use crate::backend::onednn::context::Recipe;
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

pub(super) fn scalar<T: Element>(value: T) -> Operand {
    Operand::constant(Tensor::new(&[1], &[value]).expect("one value fills the shape [1]"))
}

/// One number, broadcast to the shape `dims`.
pub(super) fn filled<T: Element>(value: T, dims: &[usize]) -> Result<Operand> {
    Ok(view(&scalar(value), TensorDesc::strided(T::DTYPE, dims, &vec![0; dims.len()])?))
}

/// A scale or a zero point as a tensor.
pub(super) fn param<T: Element>(param: &Param<T>) -> Operand {
    match param {
        Param::Fixed(value) => scalar(*value),
        Param::Tensor(operand) => (**operand).clone(),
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

/// Puts the steps `first` before `chain`, and renumbers the references of `chain` to its earlier values.
pub(super) fn prefixed(first: Vec<PostOp>, chain: &[PostOp]) -> Vec<PostOp> {
    let (shift, mut chain) = (first.len(), chain.to_vec());
    for term in chain.iter_mut().flat_map(PostOp::terms_mut) {
        if let Term::Earlier(steps) = term {
            *steps += shift;
        }
    }
    [first, chain].concat()
}

/// Whether two operands start at the same run-time address.
pub(super) fn share_memory(a: &Operand, b: &Operand) -> bool {
    matches!((&a.source, &b.source), (Source::Input(a), Source::Input(b)) if a == b)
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
            self.pointwise(src, Epilogue { chain, dst: &dst, arithmetic })?;
            return Ok(dst);
        }
        let recipe =
            Recipe::new((&src.quantization, chain, desc, arithmetic)).reading(terms.chain(src.params()));
        self.derived(src, recipe, |this| {
            let mut tensor = Tensor::zeros(desc)?;
            let address = tensor.bytes_mut().as_mut_ptr() as usize;
            let dst = Operand { desc, source: Source::Input(0), quantization: None };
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

/// The faster arithmetic that holds every value of a type.
pub(super) fn exact_for(dtype: DType) -> Arithmetic {
    if matches!(dtype, DType::S32 | DType::S64) { Arithmetic::Integer } else { Arithmetic::Real }
}
