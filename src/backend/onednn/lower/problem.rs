//! Gives a problem's tensors their slots, and lowers its operation.

use super::layer::Layer;
use super::lowering::{Epilogue, Lowering};
use super::template::Template;
use crate::backend::onednn::api::Threads;
use crate::backend::onednn::context::OneDnn;
use crate::backend::onednn::loops::CachedAttention;
use crate::backend::onednn::program::{Buffer, Program, Step};
use crate::codegen::Arithmetic;
use crate::error::Result;
use crate::op::{Op, Operand, PostOp, Problem, Sequence, Term};
use crate::tensor::Quant;

pub(super) fn program(
    backend: &OneDnn,
    problem: &Problem,
    template: Template,
    threads: Threads,
) -> Result<Program> {
    let mut lowering = Lowering::new(backend, template, threads);
    let inputs = (0..problem.inputs().len()).map(|position| (Buffer::Input(position), 0));
    lowering.program.slots.extend(inputs);

    lowering.program.derived.extend(Layer::of(problem).map(|layer| layer.preference(backend)).transpose()?);

    let mut dst = problem.dst().clone();
    dst.source = lowering.slot((Buffer::Destination, 0));
    let mut chain = problem.post_ops().to_vec();
    for term in chain.iter_mut().flat_map(PostOp::terms_mut) {
        if let Term::Destination(quant) = *term {
            let quantization = (quant != Quant::IDENTITY).then(|| quant.into());
            *term = Operand { quantization, ..dst.clone() }.into();
        }
    }
    let epilogue = Epilogue { chain: &chain, dst: &dst, arithmetic: Arithmetic::of(problem) };

    match problem.op() {
        Op::Conv(_) | Op::MatMul(_) if lowering.product_then_table(problem.op(), epilogue)? => Ok(()),
        Op::Conv(_) | Op::MatMul(_) => lowering.product(problem.op(), problem.yields_sums(), epilogue),
        Op::Attention(attention) => lowering.attention(attention, epilogue),
        Op::CachedAttention(attention) => {
            let tensors = problem.op().operands().into_iter().chain([&dst]).cloned().collect();
            let body = CachedAttention { op: (**attention).clone(), tensors };
            lowering.program.steps.push(Step::CachedAttention(Box::new(body)));
            Ok(())
        }
        Op::Pointwise { src } => lowering.elementwise(src, epilogue),
        Op::Gate(_) => unreachable!("a back end is given the halves of a gate"),
        Op::Pool { src, kind, window } => lowering.pool(src, *kind, *window, epilogue),
        Op::Reduce { src, kind } => lowering.reduce(src, *kind, epilogue),
        Op::DynamicQuant { src, .. } => lowering.range(src, &Sequence::of(problem)),
        Op::Softmax { src, axis } => lowering.softmax(src, *axis, epilogue),
        Op::Norm { src, kind, epsilon } => lowering.norm(src, *kind, *epsilon, epilogue),
        Op::Gather { src, indices, axis } => lowering.gather(src, indices, *axis, epilogue),
        Op::Scatter { src, indices, updates, axis, combine } => {
            lowering.scatter([src, indices, updates], *axis, *combine, epilogue)
        }
        Op::CumSum { src, axis } => lowering.cumsum(src, *axis, epilogue),
        Op::TopK { src, axis, largest } => lowering.top_k(src, *axis, *largest, epilogue),
        Op::Concat { sources, axis } => lowering.concat(sources, *axis, epilogue),
        Op::Resample { src, axes, fill } => lowering.resample(src, axes, *fill, epilogue),
    }?;
    Ok(lowering.program)
}
