//! Counts how much of a fused graph's arithmetic is done in integers.

use super::Fused;
use crate::graph::Graph;
use crate::graph::Int16;
use crate::op::{Attention, Op, Operand, PostOp, Problem, Unary};

/// The multiply-adds in the convolutions, matrix products and attentions of one run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MultiplyAdds {
    /// Those whose factors are both 8-bit integers.
    pub integer: u128,
    /// The others.
    pub float: u128,
}

impl MultiplyAdds {
    /// The share that is done in integers, from 0 to 1. `None` if there are none of either kind.
    pub fn integer_share(self) -> Option<f64> {
        let all = self.integer + self.float;
        (all > 0).then(|| self.integer as f64 / all as f64)
    }

    /// Counts sums of `depth` terms each.
    fn add(&mut self, is_integer: bool, sums: usize, depth: usize) {
        *(if is_integer { &mut self.integer } else { &mut self.float }) += sums as u128 * depth as u128;
    }

    fn add_problem(&mut self, problem: &Problem) {
        let (op, results) = (problem.op().ungated(), problem.dst().desc.len());
        let last = |operand: &Operand| operand.dims()[operand.desc.rank() - 1];
        // A gate makes each result of two sums.
        let sums = if matches!(problem.op(), Op::Gate(_)) { 2 * results } else { results };
        match op {
            Op::Conv(conv) => {
                self.add(op.is_integer_product(), sums, conv.weights.dims()[1..].iter().product())
            }
            Op::MatMul(matmul) => self.add(op.is_integer_product(), sums, last(&matmul.src)),
            Op::Attention(Attention { query, key, value, probabilities, .. }) => {
                let is_rounded =
                    matches!(probabilities.last(), Some(PostOp::Unary(Unary::Requantize(..), _)));
                let scores = results.checked_div(last(value)).unwrap_or(0).saturating_mul(last(key));
                self.add(query.dtype().is_int8() && key.dtype().is_int8(), scores, last(query));
                self.add(is_rounded && value.dtype().is_int8(), results, last(key));
            }
            _ => {}
        }
    }
}

impl Fused {
    /// The multiply-adds of the rewritten graph.
    pub fn multiply_adds(&self) -> MultiplyAdds {
        let mut counts = MultiplyAdds::default();
        self.graph.problems().for_each(|(_, problem)| counts.add_problem(problem));
        counts
    }
}

impl Graph {
    /// Whether the model quantizes or dequantizes anything, or multiplies integers.
    pub fn is_quantized(&self) -> bool {
        let is_quantized = |(value, problem): (_, &Problem)| {
            let mut operands = problem.op().operands().into_iter().chain([problem.dst()]);
            problem.op().is_integer_product()
                || operands.any(|operand| operand.quantization.is_some())
                || Int16::held_by(self, value).is_some()
        };
        self.problems().any(is_quantized)
    }
}
