//! Layer norm and RMS norm. On `cpu` a norm is one loop, which may also run the pointwise problem that reads its
//! result, or find that result's range for a dynamic quantization. On `intel` it is a series of primitives.

use super::product::prefixed;
use super::values::{linear, with};
use super::{Lowering, Tail, Template};
use crate::backend::onednn::OneDnn;
use crate::backend::onednn::loops::Norm;
use crate::backend::onednn::program::{Program, Slot, Step};
use crate::codegen::Arithmetic;
use crate::codegen::Dialect;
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
    let (src, chain, result) = lowering.member(&sequence.members[0], Slot::Kept { position: 0, offset: 0 });
    let Op::Norm { kind, epsilon, .. } = *sequence.members[0].problem.op() else {
        lowering.range(&src, sequence)?;
        return Ok(lowering.program);
    };
    let mut norm = lowering.norm_loop(&src, kind, epsilon, Tail::real(&chain, &result))?;
    if sequence.follower().is_some() {
        let (result, chain, dst) = lowering.member(&sequence.members[1], Slot::Destination(0));
        norm.write(&lowering.lower_chain(Dialect::Vector, Some(&result), Tail::real(&chain, &dst))?, &dst);
    } else {
        norm.read_back(&result);
        norm.gather_range(lowering.range_results(sequence)?);
    }
    lowering.program.steps.push(Step::Loop(Box::new(norm)));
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
        tail: Tail<'_>,
    ) -> Result<()> {
        if self.engine.is_asynchronous {
            return self.norm_primitives(src, kind, epsilon, tail);
        }
        let norm = self.norm_loop(src, kind, epsilon, tail)?;
        self.program.steps.push(Step::Loop(Box::new(norm)));
        Ok(())
    }

    /// Runs a norm as reductions along the rows, with pointwise steps between them.
    fn norm_primitives(
        &mut self,
        src: &Operand,
        kind: Normalization,
        epsilon: f32,
        tail: Tail<'_>,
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
            Tail::real(&prefixed(vec![with(Binary::Div, &deviations)], tail.chain), tail.dst),
        )
    }

    fn norm_loop(
        &mut self,
        src: &Operand,
        kind: Normalization,
        epsilon: f32,
        tail: Tail<'_>,
    ) -> Result<Norm> {
        let mut norm = Norm::new(&self.row_major(src, DType::F32)?, kind, epsilon);
        norm.write(&self.lower_chain(Dialect::Vector, None, tail)?, tail.dst);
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
            Link::Input(position) => Slot::Input { position, offset: 0 },
            Link::Result(_) => Slot::Kept { position: 0, offset: 0 },
        }));
        let (mut src, mut dst) = (problem.op().operands()[0].clone(), problem.dst().clone());
        let mut chain = problem.post_ops().to_vec();
        tensors_mut(&mut chain).chain([&mut src, &mut dst]).for_each(|operand| renumber(operand, first));
        dst.source = self.slot(written);
        (src, chain, dst)
    }
}
