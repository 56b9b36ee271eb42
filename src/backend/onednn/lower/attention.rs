//! Attention: a matmul, a softmax and a matmul. The scores become the probabilities in place, in the workspace.

use super::lowering::{Epilogue, Lowering};
use crate::error::Result;
use crate::op::{Attention, Binary, MatMul, Op, Operand, PostOp, Term};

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
            let scores: Vec<_> = attention.scores.iter().map(without_division).collect();
            let rest = self.score_product(attention.score_product(), &scores, &matrix)?;
            self.scoped(|this| {
                this.pointwise(&matrix, Epilogue::real(rest, &matrix))?;
                this.softmax(&matrix, matrix.desc.rank() - 1, Epilogue::real(&[], &matrix))?;
                this.pointwise(&matrix, Epilogue::real(&attention.probabilities, &matrix))
            })?;
        }
        let product = attention.value_product(matrix);
        #[cfg(target_arch = "x86_64")]
        if self.sgemm(&product, (1.0, None), epilogue)? {
            return Ok(());
        }
        self.product(&Op::MatMul(product), false, epilogue)
    }

    /// Writes the scores to `matrix`, and gives the part of their chain that is still to run.
    fn score_product<'c>(
        &mut self,
        product: MatMul,
        chain: &'c [PostOp],
        matrix: &Operand,
    ) -> Result<&'c [PostOp]> {
        #[cfg(target_arch = "x86_64")]
        {
            let folded = super::avx2::scale_and_mask(chain, matrix);
            if self.sgemm(&product, folded.unwrap_or((1.0, None)), Epilogue::real(&[], matrix))? {
                return Ok(if folded.is_some() { &[] } else { chain });
            }
        }
        // On the processor, a loop over scores that are in the cache is faster than a matmul's post-ops.
        let (fused, rest) = chain.split_at(if self.engine.is_asynchronous { chain.len() } else { 0 });
        self.scoped(|this| this.product(&Op::MatMul(product), false, Epilogue::real(fused, matrix)))?;
        Ok(rest)
    }
}
