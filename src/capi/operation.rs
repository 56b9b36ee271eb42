//! The one description that serves a fused operator and a graph's node.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use self::qfuse_op::*;
use super::boundary::{Growable, meaning, read, read_list, text};
use super::graph::qfuse_value;
use super::tensor::qfuse_tensor;
use crate::error::{Result, ensure, error};
use crate::graph::Computation;
use crate::op::{
    Conv, Gate, MatMul, Op, Operand, Param, Pooling, PostOp, Quantization, Reduction, Term, Window,
    parse_chain,
};

/// What gives each element of the result its first value, and the operands that it takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum qfuse_op {
    /// A source [N, C, H, W], weights [O, C / groups, KH, KW], and perhaps a bias [O].
    QFUSE_CONV = 1,
    /// A source [.., M, K], weights [K, N] or [.., K, N], and perhaps a bias [N].
    QFUSE_LINEAR = 2,
    /// A source that broadcasts to the result. Without post-ops this quantizes, dequantizes, casts or reorders.
    QFUSE_POINTWISE = 3,
    /// A source [N, C, H, W], as for the next two.
    QFUSE_POOL_MAX = 4,
    QFUSE_POOL_AVERAGE = 5,
    QFUSE_POOL_AVERAGE_WITH_PADDING = 6,
    /// A source that is reduced over the axes where the result has length 1, as for the next three.
    QFUSE_REDUCE_MEAN = 7,
    QFUSE_REDUCE_SUM = 8,
    QFUSE_REDUCE_MAX = 9,
    QFUSE_REDUCE_MIN = 10,
    /// A source, and an `axis`.
    QFUSE_SOFTMAX = 11,
    /// Any number of sources, joined along `axis`.
    QFUSE_CONCAT = 12,
}

#[derive(Clone, Copy)]
enum Kind {
    Conv,
    Linear,
    Pointwise,
    Pool(Pooling),
    Reduce(Reduction),
    Softmax,
    Concat,
}

const KINDS: [(qfuse_op, Kind); 12] = [
    (QFUSE_CONV, Kind::Conv),
    (QFUSE_LINEAR, Kind::Linear),
    (QFUSE_POINTWISE, Kind::Pointwise),
    (QFUSE_POOL_MAX, Kind::Pool(Pooling::Max)),
    (QFUSE_POOL_AVERAGE, Kind::Pool(Pooling::Average)),
    (QFUSE_POOL_AVERAGE_WITH_PADDING, Kind::Pool(Pooling::AverageWithPadding)),
    (QFUSE_REDUCE_MEAN, Kind::Reduce(Reduction::Mean)),
    (QFUSE_REDUCE_SUM, Kind::Reduce(Reduction::Sum)),
    (QFUSE_REDUCE_MAX, Kind::Reduce(Reduction::Max)),
    (QFUSE_REDUCE_MIN, Kind::Reduce(Reduction::Min)),
    (QFUSE_SOFTMAX, Kind::Softmax),
    (QFUSE_CONCAT, Kind::Concat),
];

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
}

// SAFETY: it starts with its size, and holds numbers and pointers.
unsafe impl Growable for qfuse_quantization {}
// SAFETY: as above.
unsafe impl Growable for qfuse_operand {}
// SAFETY: as above.
unsafe impl Growable for qfuse_operation {}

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
        let chain = if operation.post_ops.is_null() { "" } else { text("post_ops", operation.post_ops)? };
        let mut post_ops = if chain.is_empty() { Vec::new() } else { parse_chain(chain)? };
        let arguments = self.operands("arguments", operation.arguments, operation.argument_count)?;
        let read =
            post_ops.iter().flat_map(PostOp::terms).filter(|term| matches!(term, Term::Tensor(_))).count();
        ensure!(read == arguments.len(), "{chain:?} reads {read} argument(s), not {}", arguments.len());
        let mut arguments = arguments.into_iter();
        for term in post_ops.iter_mut().flat_map(PostOp::terms_mut) {
            match term {
                Term::Tensor(operand) => **operand = arguments.next().expect("they were counted"),
                Term::Destination(quant) => {
                    let old = self.quantized(dst.clone(), operation.old_quantization)?.fixed_quant();
                    *quant =
                        old.ok_or_else(|| error!(Invalid, "a sum takes one scale and one zero point"))?;
                }
                _ => {}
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

unsafe fn op(operation: &qfuse_operation, operands: Vec<Operand>) -> Result<Op> {
    let &qfuse_operation { kernel, stride, dilation, pad_before, pad_after, groups, axis, .. } = operation;
    let [stride, dilation] = [stride, dilation].map(|pair| pair.map(|size| size.max(1)));
    let window = Window { kernel, stride, dilation, pad_before, pad_after };
    let (kind, count) = (meaning("op", operation.op, &KINDS)?, operands.len());
    let mut operands = operands.into_iter();
    let mut next =
        || operands.next().ok_or_else(|| error!(Invalid, "{count} operand(s) are too few for the op"));
    let op = match kind {
        Kind::Conv => {
            let (src, weights, bias) = (next()?, next()?, next().ok());
            // Weights of another rank are refused with the rest of the description.
            let window = Window { kernel: weights.dims().last_chunk().copied().unwrap_or([1; 2]), ..window };
            Op::Conv(Conv { src, weights, bias, window, groups: groups.max(1) })
        }
        Kind::Linear => Op::MatMul(MatMul { src: next()?, weights: next()?, bias: next().ok() }),
        Kind::Pointwise => Op::Pointwise { src: next()? },
        Kind::Pool(kind) => Op::Pool { src: next()?, kind, window },
        Kind::Reduce(kind) => Op::Reduce { src: next()?, kind },
        Kind::Softmax => Op::Softmax { src: next()?, axis },
        Kind::Concat => Op::Concat { sources: operands.by_ref().collect(), axis },
    };
    ensure!(operands.len() == 0, "{count} operands are too many for {}", op.name());
    if operation.gate.is_null() {
        return Ok(op);
    }
    let (rounding, activation) = match parse_chain(text("gate", operation.gate)?)?[..] {
        [PostOp::Unary(activation, Term::Previous)] => (None, activation),
        [PostOp::Unary(rounding, Term::Previous), PostOp::Unary(activation, Term::Previous)] => {
            (Some(rounding), activation)
        }
        _ => return Err(error!(Invalid, "a gate is one unary function, perhaps after a rounding")),
    };
    Ok(Op::Gate(Gate { op: Box::new(op), rounding, activation }))
}
