//! Prints a [`Chain`] as a series of binary and eltwise primitives, which keeps it on an Intel GPU for any values.
//!
//! The post-ops of a single primitive are right only for finite values, because oneDNN's clamps and activations turn
//! NaN into a number, and finding a NaN beforehand would need the host. Here each such function is followed by a
//! multiplication that restores the NaN. Values stay in post-ops until they are read twice or as a second operand,
//! and are then stored in the workspace as `f32`.

use super::lowering::{Epilogue, Lowering};
use super::pointwise::{MAX_ELEMENTS, merge_axes};
use super::post_ops::{binary_primitive, eltwise_function};
use super::values::{dense_like, filled, loaded, share_memory, view, without_repeats};
use crate::backend::onednn::api::{DnnlPostOp, onednn_sys as sys};
use crate::backend::onednn::loops::largest_magnitude;
use crate::codegen::{self, Arithmetic, Chain, Dialect, Function, Instruction};
use crate::error::{Error, ErrorKind, Result, error};
use crate::op::{Binary, Operand, PostOp, Term, Ternary, Unary};
use crate::tensor::{DType, Quant, TensorDesc, broadcast_dims};

/// `f32` holds every integer up to this magnitude.
const MAX_EXACT_INTEGER: f32 = 16_777_216.0;

/// A tensor, and the post-ops that have not yet been applied to it.
#[derive(Clone)]
struct Value {
    /// Dense `f32` with the result's rank and order of axes. It has length 1 along the axes where it is broadcast.
    tensor: Operand,
    post_ops: Vec<DnnlPostOp>,
}

impl From<Operand> for Value {
    fn from(tensor: Operand) -> Self {
        Self { tensor, post_ops: Vec::new() }
    }
}

/// Emits the primitives of one chain. A method fails as `Unsupported` where oneDNN has no primitive for it.
struct Series<'a, 'b> {
    lowering: &'a mut Lowering<'b>,
    result: TensorDesc,
}

fn unsupported() -> Error {
    error!(Unsupported, "oneDNN has no primitive for this step")
}

/// The stored elements. oneDNN has no bool, so that type becomes `u8`.
fn elements(operand: &Operand) -> Operand {
    let desc = operand.desc;
    view(operand, if desc.dtype() == DType::Bool { desc.with_dtype(DType::U8) } else { desc })
}

impl Lowering<'_> {
    /// Stores `chain(src)` with primitives alone. It declines types and functions that oneDNN lacks.
    pub(super) fn series(&mut self, src: &Operand, epilogue: Epilogue<'_>) -> Result<bool> {
        let is_real = epilogue.arithmetic == Arithmetic::Real && epilogue.dst.dtype() != DType::S32;
        if !(is_real || self.is_small_integer_sum(src, epilogue)) || epilogue.dst.desc.len() > MAX_ELEMENTS {
            return Ok(false);
        }
        let chain = self.lower_chain(Dialect::Vector, Some(src), epilogue)?;
        match self.scoped(|lowering| Series { lowering, result: chain.dst }.chain(&chain, epilogue.dst)) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Whether an `s32` result is a sum of integers that `f32` adds exactly, such as a shifted zero point.
    fn is_small_integer_sum(&self, src: &Operand, epilogue: Epilogue<'_>) -> bool {
        let magnitude = |operand: &Operand| match operand.dtype().is_int8() {
            true => Some(255.0),
            false => largest_magnitude(&self.frame(&|_| 0), operand),
        };
        let addends = epilogue.chain.iter().map(|post_op| match post_op {
            PostOp::Binary(Binary::Add | Binary::Sub, [Term::Previous, Term::Tensor(other)]) => {
                magnitude(other)
            }
            _ => None,
        });
        let bound: Option<f32> = addends.chain([magnitude(src)]).sum();
        epilogue.arithmetic == Arithmetic::Integer
            && epilogue.dst.dtype() == DType::S32
            && bound.is_some_and(|bound| bound < MAX_EXACT_INTEGER)
    }
}

impl Series<'_, '_> {
    fn chain(&mut self, chain: &Chain, dst: &Operand) -> Result<()> {
        let mut computed = Vec::new();
        for Instruction { function, arguments } in &chain.instructions {
            let mut read = |at: usize| self.read(chain, &computed, arguments[at]);
            let is_square =
                matches!(arguments[..], [_, codegen::Value::Scalar(index)] if chain.scalars[index] == 2.0);
            let x = read(0)?;
            let mut value =
                match (*function, &(1..arguments.len()).map(read).collect::<Result<Vec<_>>>()?[..]) {
                    (Function::Unary(function), _) => self.unary(function, x),
                    (Function::Binary(Binary::Pow), _) if is_square => {
                        self.eltwise(x, sys::dnnl_eltwise_square, 0.0, 0.0)
                    }
                    (Function::Binary(function), [b]) => self.binary(function, x, b.clone()),
                    (Function::Ternary(Ternary::Where), [a, b]) => self.select(x, a.clone(), b.clone()),
                    (Function::Quantize, [scale, zero_point]) => {
                        let steps = self.binary(Binary::Div, x, scale.clone())?;
                        let steps = self.rounded(steps)?;
                        self.binary(Binary::Add, steps, zero_point.clone())
                    }
                    _ => Err(unsupported()),
                }?;
            if chain.reads_from(0, codegen::Value::Computed(computed.len() + 1)) > 1 {
                value = self.materialize(value)?.into();
            }
            computed.push(value);
        }
        let result = self.read(chain, &computed, chain.result)?;
        self.store(result, dst)
    }

    fn read(&mut self, chain: &Chain, computed: &[Value], value: codegen::Value) -> Result<Value> {
        match value {
            codegen::Value::Computed(instructions) => Ok(computed[instructions - 1].clone()),
            codegen::Value::Scalar(index) => self.number(chain.scalars[index] as f32),
            codegen::Value::Load(index) => self.load(&loaded(&chain.loads[index])?),
        }
    }

    fn number(&self, number: f32) -> Result<Value> {
        Ok(filled(number, &vec![1; self.result.rank()])?.into())
    }

    /// The real values of an operand that has the result's rank, no repeats and a fixed quantization.
    fn load(&mut self, operand: &Operand) -> Result<Value> {
        let given = elements(operand);
        let dense = dense_like(&self.result, DType::F32, given.dims())?;
        let stored = if given.as_constant().is_some() || given.desc.same_layout(&dense) {
            self.lowering.convert(&given, dense)?
        } else {
            self.converted(&given, dense)?
        };
        match operand.dtype() {
            DType::Bool => self.with_number(Binary::Ne, stored.into(), 0.0),
            _ => self.dequantize(stored.into(), operand.fixed_quant().ok_or_else(unsupported)?),
        }
    }

    fn store(&mut self, value: Value, dst: &Operand) -> Result<()> {
        let value = match dst.dtype() {
            DType::S8 | DType::U8 => match dst.fixed_quant() {
                Some(quant) => self.quantize(value, dst.dtype(), quant)?,
                None => self.saturated(value, dst.dtype())?,
            },
            DType::Bool => self.with_number(Binary::Ne, value, 0.0)?,
            _ => value,
        };
        let (value, dst) = (self.expand(value, dst.dims())?, elements(dst));
        // oneDNN allows only the first source of a primitive to be its destination too.
        let reads_dst = |post_op: &DnnlPostOp| matches!(post_op, DnnlPostOp::Binary(_, other) if share_memory(other, &dst));
        let can_write = dst.desc.is_dense() && self.lowering.is_native(dst.dtype());
        if can_write && !value.post_ops.iter().any(reads_dst) {
            return self.emit(value, &dst);
        }
        let real = self.materialize(value)?;
        self.reorder(&real, &dst)
    }

    fn dequantize(&mut self, stored: Value, quant: Quant) -> Result<Value> {
        let steps = self.with_number(Binary::Sub, stored, quant.zero_point as f32)?;
        self.with_number(Binary::Mul, steps, quant.scale)
    }

    /// The stored values of an 8-bit type. NaN becomes the zero point.
    fn quantize(&mut self, x: Value, dtype: DType, quant: Quant) -> Result<Value> {
        let steps = self.with_number(Binary::Div, x, quant.scale)?;
        let steps = self.rounded(steps)?;
        let stored = self.with_number(Binary::Add, steps, quant.zero_point as f32)?;
        self.saturated(stored, dtype)
    }

    /// The nearest whole number of steps from an 8-bit zero point, with 0 for NaN.
    fn rounded(&mut self, steps: Value) -> Result<Value> {
        let (steps, is_number) = self.with_nan_mask(steps)?;
        // The clamp makes every value finite, NaN included, so that the mask can turn it into 0.
        let steps = self.eltwise(steps, sys::dnnl_eltwise_clip, -255.0, 255.0)?;
        let steps = self.eltwise(steps, sys::dnnl_eltwise_round, 0.0, 0.0)?;
        self.binary(Binary::Mul, steps, is_number)
    }

    fn saturated(&mut self, stored: Value, dtype: DType) -> Result<Value> {
        let lowest = if dtype == DType::S8 { -128.0 } else { 0.0 };
        self.eltwise(stored, sys::dnnl_eltwise_clip, lowest, lowest + 255.0)
    }

    fn unary(&mut self, function: Unary, x: Value) -> Result<Value> {
        match function {
            Unary::Linear { alpha, beta } => self.eltwise(x, sys::dnnl_eltwise_linear, alpha, beta),
            Unary::Sqrt => self.eltwise(x, sys::dnnl_eltwise_sqrt, 0.0, 0.0),
            // oneDNN's relu multiplies a negative value by 0, which is NaN for an infinite one.
            Unary::Relu => self.unary(Unary::Clip { low: 0.0, high: f32::INFINITY }, x),
            Unary::Requantize(dtype, quant) => {
                let stored = self.quantize(x, dtype, quant)?;
                self.dequantize(stored, quant)
            }
            Unary::Narrow(dtype) => {
                let wide = self.materialize(x)?;
                let narrow = self.converted(&wide, wide.desc.with_dtype(dtype))?;
                self.load(&narrow)
            }
            // oneDNN's exp clamps its argument near both ends of the range of `f32`, which half of it does not reach.
            Unary::Exp => {
                let (x, is_number) = self.with_nan_mask(x)?;
                let half = self.with_number(Binary::Mul, x, 0.5)?;
                let root = self.eltwise(half, sys::dnnl_eltwise_exp, 0.0, 0.0)?;
                let y = self.eltwise(root, sys::dnnl_eltwise_square, 0.0, 0.0)?;
                self.nan_unless(y, is_number)
            }
            _ => {
                let (algorithm, alpha, beta) = eltwise_function(function).ok_or_else(unsupported)?;
                let (x, is_number) = self.with_nan_mask(x)?;
                if function != Unary::Gelu {
                    let y = self.eltwise(x, algorithm, alpha, beta)?;
                    return self.nan_unless(y, is_number);
                }
                // oneDNN's gelu is NaN at infinity. From 64 on, gelu is `x`, which is exactly `gelu(64) * (x / 64)`.
                let capped = self.eltwise(x.clone(), sys::dnnl_eltwise_clip, f32::NEG_INFINITY, 64.0)?;
                let y = self.eltwise(capped, algorithm, alpha, beta)?;
                let excess = self.with_number(Binary::Mul, x, 1.0 / 64.0)?;
                let excess = self.eltwise(excess, sys::dnnl_eltwise_clip, 1.0, f32::INFINITY)?;
                let y = self.binary(Binary::Mul, y, excess)?;
                self.nan_unless(y, is_number)
            }
        }
    }

    fn binary(&mut self, function: Binary, a: Value, b: Value) -> Result<Value> {
        match function {
            Binary::Min | Binary::Max => {
                let ((a, a_is_number), (b, b_is_number)) = (self.with_nan_mask(a)?, self.with_nan_mask(b)?);
                let algorithm =
                    if function == Binary::Min { sys::dnnl_binary_min } else { sys::dnnl_binary_max };
                let extreme = self.combine(a, algorithm, b)?;
                let are_numbers = self.binary(Binary::Mul, a_is_number, b_is_number)?;
                self.nan_unless(extreme, are_numbers)
            }
            Binary::And | Binary::Or => {
                let (a, b) = (self.with_number(Binary::Ne, a, 0.0)?, self.with_number(Binary::Ne, b, 0.0)?);
                let algorithm =
                    if function == Binary::And { sys::dnnl_binary_min } else { sys::dnnl_binary_max };
                self.combine(a, algorithm, b)
            }
            Binary::Add | Binary::Mul if a.tensor.desc.len() < b.tensor.desc.len() => {
                self.binary(function, b, a)
            }
            _ => {
                let (algorithm, [a, b]) = binary_primitive(function, [a, b]).ok_or_else(unsupported)?;
                self.combine(a, algorithm, b)
            }
        }
    }

    /// `a` where the condition is true, and `b` elsewhere.
    fn select(&mut self, condition: Value, a: Value, b: Value) -> Result<Value> {
        let condition = Value::from(self.materialize(condition)?);
        let (a, b) = (self.masked(a, &condition, Binary::Ne)?, self.masked(b, &condition, Binary::Eq)?);
        self.binary(Binary::Add, a, b)
    }

    /// `x` where `comparison(condition, 0)` holds, and 0 elsewhere. A product with the mask would be NaN where `x`
    /// is infinite, so `x` is clamped to a limit that is infinite where it is kept and 0 where it is not.
    fn masked(&mut self, x: Value, condition: &Value, comparison: Binary) -> Result<Value> {
        let is_kept = self.with_number(comparison, condition.clone(), 0.0)?;
        let is_dropped = self.eltwise(is_kept.clone(), sys::dnnl_eltwise_linear, -1.0, 1.0)?;
        let high = self.binary(Binary::Div, is_kept, is_dropped.clone())?;
        let low = self.with_number(Binary::Mul, high.clone(), -1.0)?;
        let (x, is_number) = self.with_nan_mask(x)?;
        let x = self.combine(x, sys::dnnl_binary_min, high)?;
        let x = self.combine(x, sys::dnnl_binary_max, low)?;
        let is_right = self.combine(is_number, sys::dnnl_binary_max, is_dropped)?;
        self.nan_unless(x, is_right)
    }

    /// The same value, and a mask that is 0 where it is NaN and 1 elsewhere.
    fn with_nan_mask(&mut self, x: Value) -> Result<(Value, Value)> {
        let x = Value::from(self.materialize(x)?);
        Ok((x.clone(), self.combine(x.clone(), sys::dnnl_binary_eq, x)?))
    }

    /// `x` where the mask is 1, and NaN where it is 0: the product with `sqrt(2 * mask - 1)`.
    fn nan_unless(&mut self, x: Value, mask: Value) -> Result<Value> {
        let sign = self.eltwise(mask, sys::dnnl_eltwise_linear, 2.0, -1.0)?;
        let one_or_nan = self.eltwise(sign, sys::dnnl_eltwise_sqrt, 0.0, 0.0)?;
        self.binary(Binary::Mul, x, one_or_nan)
    }

    fn with_number(&mut self, function: Binary, x: Value, number: f32) -> Result<Value> {
        match (function, number) {
            (Binary::Add | Binary::Sub, 0.0) | (Binary::Mul | Binary::Div, 1.0) => Ok(x),
            _ => self.binary(function, x, self.number(number)?),
        }
    }

    fn eltwise(&mut self, x: Value, algorithm: sys::dnnl_alg_kind_t, alpha: f32, beta: f32) -> Result<Value> {
        self.append(x, DnnlPostOp::Eltwise(algorithm, alpha, beta))
    }

    /// Appends a binary post-op. oneDNN broadcasts only its second source.
    fn combine(&mut self, a: Value, algorithm: sys::dnnl_alg_kind_t, b: Value) -> Result<Value> {
        let dims = broadcast_dims(a.tensor.dims(), b.tensor.dims())?;
        let (a, b) = (self.expand(a, &dims)?, self.materialize(b)?);
        self.append(a, DnnlPostOp::Binary(algorithm, Box::new(b)))
    }

    fn append(&mut self, mut x: Value, post_op: DnnlPostOp) -> Result<Value> {
        if x.post_ops.len() == DnnlPostOp::MAX {
            x = self.materialize(x)?.into();
        }
        x.post_ops.push(post_op);
        Ok(x)
    }

    /// Broadcasts `x` by multiplying it with ones. Whatever the workspace holds, `(y < y) + 1` is 1.
    fn expand(&mut self, x: Value, dims: &[usize]) -> Result<Value> {
        if x.tensor.dims() == dims {
            return Ok(x);
        }
        let any = Value::from(self.lowering.scratch(dense_like(&self.result, DType::F32, dims)?));
        let zeros = self.combine(any.clone(), sys::dnnl_binary_lt, any)?;
        let ones = self.eltwise(zeros, sys::dnnl_eltwise_linear, 1.0, 1.0)?;
        self.combine(ones, sys::dnnl_binary_mul, x)
    }

    /// A tensor that holds the value.
    fn materialize(&mut self, value: Value) -> Result<Operand> {
        if value.post_ops.is_empty() {
            return Ok(value.tensor);
        }
        let dst = self.lowering.scratch(value.tensor.desc);
        self.emit(value, &dst).map(|()| dst)
    }

    /// Adds the one primitive that writes the value to a dense tensor of its shape and order of axes.
    fn emit(&mut self, Value { tensor, mut post_ops }: Value, dst: &Operand) -> Result<()> {
        let mut operands: Vec<&mut Operand> = (post_ops.iter_mut())
            .filter_map(
                |post_op| if let DnnlPostOp::Binary(_, other) = post_op { Some(&mut **other) } else { None },
            )
            .collect();
        let reshape =
            merge_axes(dst.desc, operands.iter().map(|operand| &**operand)).ok_or_else(unsupported)?;
        let (mut src, mut written) = (tensor, dst.clone());
        operands.extend([&mut src, &mut written]);
        for operand in operands {
            let merged = reshape(&operand.desc.broadcast_to(dst.dims())?).ok_or_else(unsupported)?;
            operand.desc = without_repeats(&merged)?;
        }
        let request = self.lowering.primitive_for(src, written, &post_ops)?.ok_or_else(unsupported)?;
        self.lowering.primitive(&request, &|_| true)?.then_some(()).ok_or_else(unsupported)
    }

    /// A copy in the workspace, with another type or layout.
    fn converted(&mut self, src: &Operand, desc: TensorDesc) -> Result<Operand> {
        let dst = self.lowering.scratch(desc);
        self.reorder(src, &dst).map(|()| dst)
    }

    fn reorder(&mut self, src: &Operand, dst: &Operand) -> Result<()> {
        self.lowering.reorder_primitive(src, dst)?.then_some(()).ok_or_else(unsupported)
    }
}
