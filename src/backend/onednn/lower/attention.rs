//! Attention: a matmul, a softmax and a matmul. The scores become the probabilities in place, in the workspace.

use super::lowering::{Epilogue, Lowering};
use crate::error::Result;
use crate::op::{Attention, Binary, Op, PostOp, Term};

/// Rewrites a division by a constant as a multiplication by its reciprocal, which a matmul can take as a post-op.
fn without_division(post_op: &PostOp) -> PostOp {
    match post_op {
        PostOp::Binary(Binary::Div, [term, Term::Scalar(divisor)]) if divisor.recip().is_normal() => {
            PostOp::Binary(Binary::Mul, [term.clone(), Term::Scalar(divisor.recip())])
        }
        _ => post_op.clone(),
    }
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, attention: &Attention, epilogue: Epilogue<'_>) -> Result<()> {
        let matrix = self.scratch(attention.matrix()?);
        if !matrix.desc.is_empty() {
            // On the processor, a loop over scores that are in the cache is faster than a matmul's post-ops.
            let scores: Vec<_> = attention.scores.iter().map(without_division).collect();
            let fused = if self.engine.is_asynchronous { scores.len() } else { 0 };
            let ((fused, rest), comparison) = (scores.split_at(fused), Op::MatMul(attention.score_product()));
            self.scoped(|this| this.product(&comparison, false, Epilogue::real(fused, &matrix)))?;
            self.scoped(|this| {
                this.pointwise(&matrix, Epilogue::real(rest, &matrix))?;
                this.softmax(&matrix, matrix.desc.rank() - 1, Epilogue::real(&[], &matrix))?;
                this.pointwise(&matrix, Epilogue::real(&attention.probabilities, &matrix))
            })?;
        }
        self.product(&Op::MatMul(attention.value_product(matrix)), false, epilogue)
    }
}
