//! Views of operands, small constants and post-ops.

use crate::codegen::{Arithmetic, Load, Memory};
use crate::error::Result;
use crate::op::{Binary, Operand, Param, PostOp, Source, Term, Unary};
use crate::tensor::{DType, Element, Quant, Tensor, TensorDesc};

/// The stored elements of `operand`, read through another description.
pub(super) fn view(operand: &Operand, desc: TensorDesc) -> Operand {
    Operand { source: operand.source.clone(), ..Operand::new(desc) }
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
    Ok(Operand { desc: without_repeats(desc)?, source: source.clone(), quantization, packing: None })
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

/// The faster arithmetic that holds every value of a type.
pub(super) fn exact_for(dtype: DType) -> Arithmetic {
    if matches!(dtype, DType::S32 | DType::S64) { Arithmetic::Integer } else { Arithmetic::Real }
}
