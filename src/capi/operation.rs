//! The one description that serves a fused operator and a graph's node.

use std::ffi::c_char;
use std::mem::{MaybeUninit, offset_of};

use super::boundary::{Growable, read, read_list, text};
use super::graph::qfuse_value;
use super::op::{op, qfuse_op};
use super::tensor::qfuse_tensor;
use crate::error::{Result, ensure, error};
use crate::graph::Computation;
use crate::op::{Operand, Param, PostOp, Quantization, Term, parse_chain, tensors_mut};

/// What stored integers mean: real = (stored - zero_point) * scale.
#[repr(C)]
pub struct qfuse_quantization {
    pub struct_size: usize,
    pub scale: f32,
    pub zero_point: i32,
    /// If not null, it replaces `scale`: f32 of the operand's rank that broadcasts to it, such as [O, 1, 1, 1].
    pub scales: *const qfuse_operand,
    /// If not null, it replaces `zero_point` in the same way. It has the operand's type.
    pub zero_points: *const qfuse_operand,
}

/// A tensor that an operation reads or writes.
#[repr(C)]
pub struct qfuse_operand {
    pub struct_size: usize,
    /// Only a constant's `data` and `bytes` are read.
    pub tensor: qfuse_tensor,
    /// If not 0, the elements are copied from host memory during the call, and packed. Otherwise each run brings them.
    pub is_constant: u32,
    /// In a graph, what an operand that is not a constant reads. `tensor` is then ignored.
    pub value: qfuse_value,
    /// Null for floats, and for integers that stand for themselves.
    pub quantization: *const qfuse_quantization,
}

/// An op, a chain of post-ops, and the result that stores them. Pairs are [height, width].
#[repr(C)]
pub struct qfuse_operation {
    pub struct_size: usize,
    pub op: MaybeUninit<qfuse_op>,
    pub operands: *const qfuse_operand,
    pub operand_count: usize,
    /// Null, or a chain as in problem strings: "add+relu", "clip:0:6", "requantize:u8:0.05:128+sum".
    pub post_ops: *const c_char,
    /// The tensors that the chain reads, in order. Each broadcasts to the result.
    pub arguments: *const qfuse_operand,
    pub argument_count: usize,
    pub result: *const qfuse_operand,
    /// How "sum" reads what the result's memory held. Null is the result's own quantization.
    pub old_quantization: *const qfuse_quantization,
    /// A pooling's window. A convolution's is that of its weights.
    pub kernel: [usize; 2],
    /// 0 is 1, here and in `dilation` and `groups`.
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub pad_before: [usize; 2],
    pub pad_after: [usize; 2],
    pub groups: usize,
    pub axis: usize,
    /// Null, or a unary function such as "silu". The rows y of a linear or pointwise op then have 2N elements, and
    /// the chain starts from gate(y[:N]) * y[N:]. "narrow:bf16+silu" first rounds all of a linear op's y.
    pub gate: *const c_char,
    /// Null, or attention's chain before the softmax, such as "mul:0.125+add" for a scale and a mask.
    pub scores: *const c_char,
    /// Null, or its chain after the softmax, such as "narrow:f16".
    pub probabilities: *const c_char,
    /// What a norm adds to the mean square. 0 is 0.
    pub epsilon: f32,
    /// The real value that a resampling reads at an index outside its source.
    pub fill: f32,
}

// SAFETY: it starts with its size, and holds numbers and pointers.
unsafe impl Growable for qfuse_quantization {}
// SAFETY: as above.
unsafe impl Growable for qfuse_operand {}
// SAFETY: as above.
unsafe impl Growable for qfuse_operation {
    const FIRST_SIZE: usize = offset_of!(Self, scores);
}

/// Reads an operation. `variable` gives the unquantized operand for one that is not a constant.
pub(super) struct Reader<'a> {
    pub variable: &'a dyn Fn(&qfuse_operand) -> Result<Operand>,
}

impl Reader<'_> {
    pub(super) unsafe fn operation(&self, operation: *const qfuse_operation) -> Result<Computation> {
        let operation = read("operation", operation)?;
        let op = op(&operation, self.operands("operands", operation.operands, operation.operand_count)?)?;
        let result = read("result", operation.result)?;
        let dst = result.tensor.desc().and_then(|desc| self.quantized(desc.into(), result.quantization));
        let dst = dst.map_err(|error| error.context("result"))?;
        Ok(Computation::new(op, self.post_ops(&operation, &dst)?, dst))
    }

    unsafe fn post_ops(&self, operation: &qfuse_operation, dst: &Operand) -> Result<Vec<PostOp>> {
        let mut post_ops = chain("post_ops", operation.post_ops)?;
        let arguments = self.operands("arguments", operation.arguments, operation.argument_count)?;
        let read = tensors_mut(&mut post_ops).count();
        ensure!(read == arguments.len(), "post_ops reads {read} argument(s), not {}", arguments.len());
        tensors_mut(&mut post_ops).zip(arguments).for_each(|(place, argument)| *place = argument);
        for term in post_ops.iter_mut().flat_map(PostOp::terms_mut) {
            if let Term::Destination(quant) = term {
                let old = self.quantized(dst.clone(), operation.old_quantization)?.fixed_quant();
                *quant = old.ok_or_else(|| error!(Invalid, "a sum takes one scale and one zero point"))?;
            }
        }
        Ok(post_ops)
    }

    unsafe fn operands(&self, name: &str, start: *const qfuse_operand, count: usize) -> Result<Vec<Operand>> {
        let operand = |(at, given): (usize, &qfuse_operand)| {
            let operand = self.unquantized(given).and_then(|plain| self.quantized(plain, given.quantization));
            operand.map_err(|error| error.context(format!("{name}[{at}]")))
        };
        read_list(name, start, count)?.iter().enumerate().map(operand).collect()
    }

    unsafe fn unquantized(&self, given: &qfuse_operand) -> Result<Operand> {
        if given.is_constant == 0 {
            return (self.variable)(given);
        }
        ensure!(given.value == 0, "a constant cannot also read a value");
        given.tensor.to_constant().map(Operand::constant)
    }

    unsafe fn quantized(&self, operand: Operand, given: *const qfuse_quantization) -> Result<Operand> {
        if given.is_null() {
            return Ok(operand);
        }
        let given = read("quantization", given)?;
        Ok(operand.quantized(Quantization {
            scale: self.param("scales", given.scales, given.scale)?,
            zero_point: self.param("zero_points", given.zero_points, given.zero_point)?,
        }))
    }

    unsafe fn param<T>(&self, name: &str, tensor: *const qfuse_operand, fixed: T) -> Result<Param<T>> {
        if tensor.is_null() {
            return Ok(Param::Fixed(fixed));
        }
        let given = read(name, tensor)?;
        ensure!(given.quantization.is_null(), "{name} cannot be quantized themselves");
        self.unquantized(&given).map(Param::from).map_err(|error| error.context(name))
    }
}

/// A null or empty text has no steps.
pub(super) unsafe fn chain(name: &str, start: *const c_char) -> Result<Vec<PostOp>> {
    let steps = if start.is_null() { "" } else { text(name, start)? };
    if steps.is_empty() { Ok(Vec::new()) } else { parse_chain(steps).map_err(|error| error.context(name)) }
}
