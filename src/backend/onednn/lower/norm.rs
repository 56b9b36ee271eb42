//! Layer norm and RMS norm. On `cpu` a norm is one loop, which may also run the pointwise problem that reads its
//! result, or find that result's range for a dynamic quantization. On `intel` it is a series of primitives.

use super::lowering::{Epilogue, Lowering};
use super::template::Template;
use super::values::{linear, prefixed, with};
use crate::backend::onednn::context::OneDnn;
use crate::backend::onednn::loops::Norm;
use crate::backend::onednn::program::{Buffer, Program, Slot};
use crate::codegen::{Arithmetic, Dialect};
use crate::error::Result;
use crate::op::{
    Binary, Link, Member, Normalization, Op, Operand, PostOp, Reduction, Sequence, Source, Term, Unary,
    tensors_mut,
};
use crate::tensor::DType;

/// The one template that runs several problems as one kernel, if any does.
pub(in super::super) fn sequence_template(backend: &OneDnn, sequence: &Sequence) -> Option<&'static str> {
    let (group, first) = (sequence.range_group(), sequence.members[0].problem.op());
    let is_norm_loop = matches!(first, Op::Norm { .. }) && !backend.engine.is_asynchronous;
    match group.map(|group| group.producer) {
        Some(None) => Some("range"),
        Some(Some(_)) => is_norm_loop.then_some("norm"),
        None => (is_norm_loop && sequence.follower().is_some()).then_some("norm"),
    }
}

/// Lowers a sequence that has a [`sequence_template`].
pub(in super::super) fn sequence(backend: &OneDnn, sequence: &Sequence) -> Result<Program> {
    let mut lowering = Lowering::new(backend, Template::Fused, backend.engine.threads);
    let (src, chain, result) = lowering.member(&sequence.members[0], (Buffer::Kept(0), 0));
    let Op::Norm { kind, epsilon, .. } = *sequence.members[0].problem.op() else {
        lowering.range(&src, sequence)?;
        return Ok(lowering.program);
    };
    let mut norm = lowering.norm_loop(&src, kind, epsilon, Epilogue::real(&chain, &result))?;
    if sequence.follower().is_some() {
        let (result, chain, dst) = lowering.member(&sequence.members[1], (Buffer::Destination, 0));
        let chain = lowering.lower_chain(Dialect::Vector, Some(&result), Epilogue::real(&chain, &dst))?;
        norm.write(&chain, &dst);
    } else {
        norm.gather_range(&result, lowering.range_results(sequence)?);
    }
    lowering.push_loop("norm", norm);
    Ok(lowering.program)
}

/// Turns the input positions of `operand` and of its parameters into slots, where input 0 has the slot `first`.
fn renumber(operand: &mut Operand, first: usize) {
    if let Source::Input(position) = &mut operand.source {
        *position += first;
    }
    operand.params_mut().for_each(|param| renumber(param, first));
}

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

    fn norm_loop(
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

    /// Gives slots to the tensors of one problem of a sequence, and returns its source, chain and destination. The only
    /// earlier result that it may read is the norm's.
    fn member(
        &mut self,
        Member { problem, reads }: &Member,
        written: Slot,
    ) -> (Operand, Vec<PostOp>, Operand) {
        let first = self.program.slots.len();
        self.program.slots.extend(reads.iter().map(|read| match *read {
            Link::Input(position) => (Buffer::Input(position), 0),
            Link::Result(_) => (Buffer::Kept(0), 0),
        }));
        let (mut src, mut dst) = (problem.op().operands()[0].clone(), problem.dst().clone());
        let mut chain = problem.post_ops().to_vec();
        tensors_mut(&mut chain).chain([&mut src, &mut dst]).for_each(|operand| renumber(operand, first));
        dst.source = self.slot(written);
        (src, chain, dst)
    }
}
