//! Several problems as one kernel. Most share a loop, so each block of the first result is read again from the L1 cache.

use super::chunks::WORKSPACE_BYTES;
use super::layer::Layer;
use super::lowering::{Epilogue, Lowering};
use super::template::Template;
use crate::backend::onednn::context::OneDnn;
use crate::backend::onednn::loops::RowQuantization;
use crate::backend::onednn::program::{Buffer, Program, Slot};
use crate::codegen::{Arithmetic, Chain, Dialect};
use crate::error::Result;
use crate::op::{Link, Member, Op, Operand, PostOp, Problem, Sequence, Source, tensors_mut};
use crate::tensor::DType;

/// Where a kept first result and an auxiliary output are stored.
const PAIR: [Slot; 2] = [(Buffer::Kept(0), 0), (Buffer::Destination, 0)];

/// The one template that runs several problems as one kernel, if any does.
pub(in super::super) fn sequence_template(backend: &OneDnn, sequence: &Sequence) -> Option<&'static str> {
    let (first, has_loops) = (&sequence.members[0].problem, !backend.engine.is_asynchronous);
    let is_norm_loop = matches!(first.op(), Op::Norm { .. }) && has_loops;
    match sequence.range_group().map(|group| (group.producers.len(), group.quantizes)) {
        Some((0, false)) => Some("range"),
        Some((1, false)) => is_norm_loop.then_some("norm"),
        Some(_) => None,
        None if sequence.quantizes_rows() => has_loops.then_some("row_quantization"),
        // A larger convolution runs in chunks of images, which a sequence cannot.
        None if sequence.shuffle().is_some() => {
            let is_small = first.dst().desc.span_bytes() <= WORKSPACE_BYTES;
            (is_small && first.op().is_integer_product() && !first.yields_sums()).then_some("shuffle")
        }
        None if sequence.aux_output().is_none() => None,
        None if is_norm_loop => Some("norm"),
        None => (has_loops && adds_float_residual(first)).then_some("residual"),
    }
}

/// Whether the problem is an integer convolution that gives `f32`, and whose chain reads whole tensors of floats.
///
/// As post-ops those need a scan for NaN, so a loop that runs the chain and a quantize makes no more passes over memory.
/// Any other chain is cheaper inside the primitive, which has only one destination.
fn adds_float_residual(problem: &Problem) -> bool {
    let is_residual =
        |operand: &Operand| operand.dtype().is_float() && operand.dims() == problem.dst().dims();
    matches!(problem.op(), Op::Conv(_))
        && problem.op().is_integer_product()
        && problem.dst().dtype() == DType::F32
        && problem.chain_operands().any(is_residual)
}

/// Lowers a sequence that has a [`sequence_template`].
pub(in super::super) fn sequence(backend: &OneDnn, sequence: &Sequence) -> Result<Program> {
    let template = Template::suited_to(&sequence.members[0].problem, backend)?[0];
    let mut lowering = Lowering::new(backend, template, backend.engine.threads);
    if sequence.quantizes_rows() {
        lowering.row_quantization(sequence)?;
        return Ok(lowering.program);
    }
    if sequence.shuffle().is_some() {
        let layer = Layer::of(&sequence.members[0].problem);
        lowering.program.derived.extend(layer.map(|layer| layer.preference(backend)).transpose()?);
        lowering.shuffle(sequence)?;
        return Ok(lowering.program);
    }
    let (op, chain, result) = lowering.member(sequence, 0, &PAIR);
    let epilogue = Epilogue::real(&chain, &result);
    match &op {
        Op::Conv(_) => {
            lowering.product(&op, false, Epilogue::real(&[], &result))?;
            let mut body = lowering.pointwise_loop(&result, epilogue)?;
            let (chain, dst) = lowering.aux_output(sequence)?;
            body.write(&chain, &dst);
            lowering.push_loop("pointwise", body);
        }
        &Op::Norm { ref src, kind, epsilon } => {
            let mut norm = lowering.norm_loop(src, kind, epsilon, epilogue)?;
            if sequence.aux_output().is_some() {
                let (chain, dst) = lowering.aux_output(sequence)?;
                norm.write(&chain, &dst);
            } else {
                norm.gather_range(&result, lowering.range_results(sequence)?);
            }
            lowering.push_loop("norm", norm);
        }
        _ => lowering.range(op.operands()[0], sequence)?,
    }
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
    /// The chain of a [`Sequence::aux_output`], which starts by loading the first result, and its destination.
    fn aux_output(&mut self, sequence: &Sequence) -> Result<(Chain, Operand)> {
        let (op, chain, dst) = self.member(sequence, 1, &PAIR);
        let chain =
            self.lower_chain(Dialect::Vector, Some(op.operands()[0]), Epilogue::real(&chain, &dst))?;
        Ok((chain, dst))
    }

    /// Runs a [`Sequence::shuffle`] as any convolution whose destination is not channels-last: into the workspace, and
    /// from there through a reorder.
    fn shuffle(&mut self, sequence: &Sequence) -> Result<()> {
        let phases = self.reserve(sequence.members[0].problem.dst().desc.span_bytes());
        let results = [self.program.slots[phases], (Buffer::Destination, 0)];
        let (conv, chain, dst) = self.member(sequence, 0, &results);
        if !self.product_then_table(&conv, Epilogue::real(&chain, &dst))? {
            self.product(&conv, false, Epilogue::real(&chain, &dst))?;
        }
        let (copy, chain, dst) = self.member(sequence, 1, &results);
        let arithmetic = Arithmetic::of(sequence.last());
        self.elementwise(copy.operands()[0], Epilogue { chain: &chain, dst: &dst, arithmetic })
    }

    /// Runs a [`Sequence::quantizes_rows`] as one loop. A result that is not kept goes to the workspace.
    fn row_quantization(&mut self, sequence: &Sequence) -> Result<()> {
        let (mut results, last) = (Vec::new(), sequence.members.len() - 1);
        for (member, problem) in sequence.problems().enumerate().take(last) {
            results.push(match sequence.kept.binary_search(&member) {
                Ok(position) => (Buffer::Kept(position), 0),
                Err(_) => {
                    let slot = self.reserve(problem.dst().desc.span_bytes());
                    self.program.slots[slot]
                }
            });
        }
        results.push((Buffer::Destination, 0));
        let norm = match self.member(sequence, 0, &results) {
            (Op::Norm { src, kind, epsilon }, chain, dst) => {
                Some(self.norm_loop(&src, kind, epsilon, Epilogue::real(&chain, &dst))?)
            }
            _ => None,
        };
        let (_, chain, scales) = self.member(sequence, last - 1, &results);
        let scale = self.lower_chain(Dialect::Vector, None, Epilogue::real(&chain, &scales))?;
        let (op, chain, dst) = self.member(sequence, last, &results);
        let src = op.operands()[0];
        let round = self.lower_chain(Dialect::Vector, Some(src), Epilogue::real(&chain, &dst))?;
        self.push_loop(
            "row_quantization",
            RowQuantization::new(norm, src, [(&scale, &scales), (&round, &dst)]),
        );
        Ok(())
    }

    /// Gives slots to the tensors of one problem of a sequence, and returns its operation, chain and destination.
    /// `results` says where each member's result is stored.
    fn member(&mut self, sequence: &Sequence, member: usize, results: &[Slot]) -> (Op, Vec<PostOp>, Operand) {
        let Member { problem, reads } = &sequence.members[member];
        let first = self.program.slots.len();
        self.program.slots.extend(reads.iter().map(|read| match *read {
            Link::Input(position) => (Buffer::Input(position), 0),
            Link::Result(earlier) => results[earlier],
        }));
        let (mut op, mut dst) = (problem.op().clone(), problem.dst().clone());
        let mut chain = problem.post_ops().to_vec();
        let operands = tensors_mut(&mut chain).chain(op.operands_mut()).chain([&mut dst]);
        operands.for_each(|operand| renumber(operand, first));
        dst.source = self.slot(results[member]);
        (op, chain, dst)
    }
}
