//! Attention: a matmul, a softmax and a matmul, with the scores and the probabilities in the workspace.

use super::{Lowering, Tail};
use crate::error::Result;
use crate::op::{Attention, Op};

impl Lowering<'_> {
    pub(super) fn attention(&mut self, attention: &Attention, tail: Tail<'_>) -> Result<()> {
        let matrix = attention.matrix()?;
        let probabilities = self.scratch(matrix);
        if !matrix.is_empty() {
            self.scoped(|this| {
                let (scores, comparison) = (this.scratch(matrix), Op::MatMul(attention.comparison()));
                this.scoped(|this| this.product(&comparison, false, Tail::real(&attention.scores, &scores)))?;
                this.softmax(&scores, matrix.rank() - 1, Tail::real(&attention.probabilities, &probabilities))
            })?;
        }
        self.product(&Op::MatMul(attention.weighing(probabilities)), false, tail)
    }
}
