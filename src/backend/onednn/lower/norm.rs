//! Layer norm and RMS norm. On `cpu` a norm is one loop, which may also run the pointwise problem that reads its
//! result, or find that result's range for a dynamic quantization. On `intel` it is a series of primitives.

use super::lowering::{Epilogue, Lowering};
use super::values::{linear, prefixed, with};
use crate::backend::onednn::loops::Norm;
use crate::codegen::{Arithmetic, Dialect};
use crate::error::Result;
use crate::op::{Binary, Normalization, Operand, PostOp, Reduction, Term, Unary};
use crate::tensor::DType;

impl Lowering<'_> {
    pub(super) fn norm(
        &mut self,
        src: &Operand,
        kind: Normalization,
        epsilon: f32,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        if self.engine.is_asynchronous {
            return self.norm_primitives(src, kind, epsilon, epilogue);
        }
        let norm = self.norm_loop(src, kind, epsilon, epilogue)?;
        self.push_loop("norm", norm);
        Ok(())
    }

    /// Runs a norm as reductions along the rows, with pointwise steps between them.
    fn norm_primitives(
        &mut self,
        src: &Operand,
        kind: Normalization,
        epsilon: f32,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        let (mut rows, axis) = (self.row_major(src, DType::F32)?, src.desc.rank() - 1);
        if kind == Normalization::Layer {
            let means = self.reduce_axis(&rows, axis, Reduction::Mean, &[])?;
            rows = self.compute(&rows, &[with(Binary::Sub, &means)], rows.desc, Arithmetic::Real)?;
        }
        let square = PostOp::Binary(Binary::Mul, [Term::Previous, Term::Previous]);
        let squares = self.compute(&rows, &[square], rows.desc, Arithmetic::Real)?;
        let root = [linear(1.0, epsilon), Unary::Sqrt.into()];
        let deviations = self.reduce_axis(&squares, axis, Reduction::Mean, &root)?;
        self.pointwise(
            &rows,
            Epilogue::real(&prefixed(vec![with(Binary::Div, &deviations)], epilogue.chain), epilogue.dst),
        )
    }

    pub(super) fn norm_loop(
        &mut self,
        src: &Operand,
        kind: Normalization,
        epsilon: f32,
        epilogue: Epilogue<'_>,
    ) -> Result<Norm> {
        let mut norm = Norm::new(&self.row_major(src, DType::F32)?, kind, epsilon);
        norm.write(&self.lower_chain(Dialect::Vector, None, epilogue)?, epilogue.dst);
        Ok(norm)
    }
}
