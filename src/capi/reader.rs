//! Turns a `qfuse_operation` into an op, its post-ops and its result.

use std::ffi::c_char;

use super::boundary::{meaning, read, read_list, text};
use super::operation::qfuse_op::{self, *};
use super::operation::{qfuse_operand, qfuse_operation, qfuse_quantization};
use crate::error::{Result, ensure, error};
use crate::graph::Computation;
use crate::op::{
    Attention, Conv, Gate, MatMul, Normalization, Op, Operand, Param, Pooling, PostOp, QuantParameter,
    Quantization, Reduction, Taps, Term, Window, parse_chain, parse_gate, tensors_mut,
};
use crate::tensor::DType;

#[derive(Clone, Copy)]
enum Kind {
    Conv,
    Linear,
    Pointwise,
    Pool(Pooling),
    Reduce(Reduction),
    Softmax,
    Concat,
    Norm(Normalization),
    Gather,
    Attention,
    Resample,
    DynamicQuant(QuantParameter),
}

const KINDS: [(qfuse_op, Kind); 19] = [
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
    (QFUSE_LAYER_NORM, Kind::Norm(Normalization::Layer)),
    (QFUSE_RMS_NORM, Kind::Norm(Normalization::Rms)),
    (QFUSE_GATHER, Kind::Gather),
    (QFUSE_ATTENTION, Kind::Attention),
    (QFUSE_RESAMPLE, Kind::Resample),
    (QFUSE_DYNAMIC_SCALE, Kind::DynamicQuant(QuantParameter::Scale)),
    (QFUSE_DYNAMIC_ZERO_POINT, Kind::DynamicQuant(QuantParameter::ZeroPoint)),
];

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
unsafe fn chain(name: &str, start: *const c_char) -> Result<Vec<PostOp>> {
    let steps = if start.is_null() { "" } else { text(name, start)? };
    if steps.is_empty() { Ok(Vec::new()) } else { parse_chain(steps).map_err(|error| error.context(name)) }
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
        Kind::DynamicQuant(kind) => Op::DynamicQuant { src: next()?, kind },
        Kind::Softmax => Op::Softmax { src: next()?, axis },
        Kind::Concat => Op::Concat { sources: operands.by_ref().collect(), axis },
        Kind::Norm(kind) => Op::Norm { src: next()?, kind, epsilon: operation.epsilon },
        Kind::Gather => Op::Gather { src: next()?, indices: next()?, axis },
        Kind::Attention => {
            let (query, key, value) = (next()?, next()?, next()?);
            let mut scores = chain("scores", operation.scores)?;
            let mut probabilities = chain("probabilities", operation.probabilities)?;
            for place in tensors_mut(&mut scores).chain(tensors_mut(&mut probabilities)) {
                *place = next()?;
            }
            Op::Attention(Attention { query, key, value, scores, probabilities })
        }
        Kind::Resample => {
            let src = next()?;
            Op::Resample { axes: taps(operands.by_ref(), axis, src.desc.rank())?, src, fill: operation.fill }
        }
    };
    ensure!(operands.len() == 0, "{count} operands are too many for {}", op.name());
    ensure!(
        matches!(kind, Kind::Attention) || operation.scores.is_null() && operation.probabilities.is_null(),
        "scores and probabilities are for attention, not {}",
        op.name()
    );
    if operation.gate.is_null() {
        return Ok(op);
    }
    let (rounding, activation) =
        parse_gate(text("gate", operation.gate)?).map_err(|error| error.context("gate"))?;
    Ok(Op::Gate(Gate { op: Box::new(op), rounding, activation }))
}

/// A resampling's taps for each of `rank` axes. `tables` holds those of the axis `first` and of any that follow it.
fn taps(tables: impl Iterator<Item = Operand>, first: usize, rank: usize) -> Result<Vec<Option<Taps>>> {
    ensure!(first < rank, "the source has no axis {first}");
    let mut axes: Vec<Option<Taps>> = vec![None; first];
    for table in tables {
        let constant = table.as_constant().filter(|_| table.quantization.is_none());
        let constant =
            constant.ok_or_else(|| error!(Invalid, "a resampling's tables are unquantized constants"))?;
        match (constant.to_row_major()?, axes.last_mut()) {
            (indices, _) if indices.dtype() == DType::S32 => axes.push(Some(Taps { indices, weights: None })),
            (table, Some(Some(Taps { weights: weights @ None, .. }))) => *weights = Some(table),
            _ => return Err(error!(Invalid, "an axis's tables start with s32 indices, not {}", table.desc)),
        }
    }
    ensure!(axes.len() <= rank, "there are indices for axis {rank}, which the source lacks");
    axes.resize(rank, None);
    Ok(axes)
}
