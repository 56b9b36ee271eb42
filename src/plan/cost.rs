//! The work in a problem, which turns its time into rates.

use crate::op::{Op, Problem, Sequence};
use crate::tensor::TensorDesc;

/// The bytes in a problem's operands and its result, each counted once: the least that a kernel moves.
pub fn bytes(problem: &Problem) -> usize {
    sequence_bytes(&Sequence::of(problem))
}

/// As [`bytes`], without the results that stay inside the kernel.
pub(crate) fn sequence_bytes(sequence: &Sequence) -> usize {
    let last = sequence.last();
    let results = std::iter::repeat_n(last.dst().desc, 1 + usize::from(last.reads_destination()));
    let tensors = sequence.inputs.iter().copied().chain(sequence.kept_results()).chain(results);
    let all: usize =
        tensors.map(|desc| stored_bytes(&desc)).chain(sequence.problems().map(constant_bytes)).sum();
    all.saturating_sub(sequence.problems().map(unread_bytes).sum())
}

/// A gather reads no more of its table than it gives.
fn unread_bytes(problem: &Problem) -> usize {
    let Op::Gather { src, .. } = problem.op() else { return 0 };
    stored_bytes(&src.desc).saturating_sub(problem.dst().desc.len() * src.dtype().size())
}

/// The arithmetic in a problem: a multiplication and an addition for each term of a product, and otherwise one
/// operation for each element that is combined or goes through a post-op.
pub fn operations(problem: &Problem) -> f64 {
    let (results, post_ops) = (problem.dst().desc.len() as f64, problem.post_ops().len() as f64);
    match problem.op() {
        Op::Conv(conv) => 2.0 * results * conv.weights.dims()[1..].iter().product::<usize>() as f64,
        Op::MatMul(matmul) => 2.0 * results * matmul.src.dims()[matmul.src.desc.rank() - 1] as f64,
        Op::Gate(gate) => match &*gate.op {
            Op::MatMul(matmul) => 4.0 * results * matmul.src.dims()[matmul.src.desc.rank() - 1] as f64,
            _ => results * (2.0 + post_ops),
        },
        Op::Attention(attention) => {
            let [size, value_size] =
                [&attention.query, &attention.value].map(|each| each.dims()[each.desc.rank() - 1]);
            2.0 * attention.matrix().map_or(0, |matrix| matrix.len()) as f64 * (size + value_size) as f64
        }
        Op::CachedAttention(attention) => 4.0 * results * attention.cache_dims()[2] as f64,
        Op::Pool { window, .. } => results * (window.taps() as f64 + post_ops),
        Op::Reduce { src, .. }
        | Op::DynamicQuant { src, .. }
        | Op::Softmax { src, .. }
        | Op::CumSum { src, .. }
        | Op::TopK { src, .. }
        | Op::Norm { src, .. } => src.desc.len() as f64 + results * post_ops,
        _ => results * post_ops,
    }
}

/// The bytes of a product's weights, bias and other constants, all of which each run reads. Other problems have none.
pub fn weight_bytes(problem: &Problem) -> usize {
    problem.op().ungated().product().map_or(0, |_| constant_bytes(problem))
}

/// The weights, biases, scales and zero points, before a back end packs them.
pub(super) fn constant_bytes(problem: &Problem) -> usize {
    problem.constants().map(|tensor| stored_bytes(tensor.desc())).sum()
}

/// Neither the gaps of a slice nor the repeats of a broadcast are moved.
fn stored_bytes(desc: &TensorDesc) -> usize {
    desc.span_bytes().min(desc.len() * desc.dtype().size())
}
