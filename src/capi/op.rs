//! The ops that start an operation, and how each takes its operands.

use self::qfuse_op::*;
use super::boundary::{meaning, text};
use super::operation::{chain, qfuse_operation};
use crate::error::{Result, ensure, error};
use crate::op::{
    Attention, Conv, Gate, MatMul, Normalization, Op, Operand, Pooling, Reduction, Taps, Window, parse_gate,
    tensors_mut,
};
use crate::tensor::DType;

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
    /// A source whose last axis is normalized with `epsilon`, as for the next. A gain and a bias are "mul+add".
    QFUSE_LAYER_NORM = 13,
    QFUSE_RMS_NORM = 14,
    /// A source, and s32 or s64 indices into its `axis`. Both have the result's rank, and broadcast along the other
    /// axes: an embedding is a table [1, V, H] with indices [B, S, 1] into axis 1. A negative index counts from the
    /// end. One outside the axis fails the run, or on a GPU the stream's next wait.
    QFUSE_GATHER = 15,
    /// A query [.., Q, D], a key [.., D, K] and a value [.., K, E], then the tensors that `scores` and
    /// `probabilities` read, which broadcast to [.., Q, K]. Nothing but `scores` scales the scores.
    QFUSE_ATTENTION = 16,
    /// A source, then for `axis` and any axes after it in turn, constant s32 indices [length, taps] and perhaps f32
    /// weights of that shape. Position i is the sum over t of weights[i, t] * source[indices[i, t]]. Without weights
    /// there is one tap. This resizes, pads, tiles and reverses.
    QFUSE_RESAMPLE = 17,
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
    Norm(Normalization),
    Gather,
    Attention,
    Resample,
}

const KINDS: [(qfuse_op, Kind); 17] = [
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
];

pub(super) unsafe fn op(operation: &qfuse_operation, operands: Vec<Operand>) -> Result<Op> {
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

/// For each of so many axes, its table. Those in `tables` start at the axis `first`.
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
