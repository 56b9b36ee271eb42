//! From a problem to a program.
//!
//! Values are [`Operand`]s whose `Source::Input` is a slot of the program. A value that depends only on constants
//! is computed at once, so one piece of code serves weights and scales whether they are known or come with each run.

mod attention;
mod convolution;
mod derived;
mod emit;
mod factors;
mod function;
mod gather;
mod links;
mod lookup;
mod matmul;
mod norm;
mod packing;
mod pointwise;
mod product;
mod range;
mod rounds;
mod series;
mod sums;
mod values;

use std::sync::Arc;

pub(super) use self::derived::Derivations;
pub(super) use self::norm::{sequence, sequence_template};
use super::OneDnn;
use super::api::{Engine, Threads};
use super::program::{Program, Slot};
use crate::backend::Kernel;
use crate::codegen::Arithmetic;
use crate::error::Result;
use crate::op::{Op, Operand, PostOp, Problem, Sequence, Source, Term};
use crate::tensor::Quant;

/// The ways to run a problem.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Template {
    /// The chain runs inside a primitive wherever that is exact and fast.
    Fused,
    /// The chain runs in a loop of ours, after any product.
    Staged,
    /// As `Fused`, but a processor without VNNI halves every weight, rather than correct the few that overflow.
    Split,
    /// As `Fused`, but it corrects them even if they are many.
    Corrected,
    /// One product primitive on the problem's own types, even if only a reference implementation is exact.
    Single,
}

impl Template {
    /// The likely fastest comes first.
    pub fn suited_to(problem: &Problem, engine: &Engine) -> Vec<Self> {
        let (op, has_chain) = (problem.op(), !problem.post_ops().is_empty());
        let choices = [
            (Self::Fused, true),
            (Self::Staged, has_chain && !engine.is_asynchronous),
            (Self::Split, op.is_integer_product() && engine.isa.saturates()),
            (Self::Corrected, op.is_integer_product() && engine.isa.saturates()),
            (Self::Single, op.is_integer_product()),
        ];
        choices.into_iter().filter_map(|(template, suits)| suits.then_some(template)).collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Fused => "fused",
            Self::Staged => "staged",
            Self::Split => "split",
            Self::Corrected => "corrected",
            Self::Single => "single",
        }
    }
}

/// A program in the making.
///
/// A method that returns `Result<bool>` may decline with `false`, and is called through [`Lowering::attempt`].
struct Lowering<'a> {
    backend: &'a OneDnn,
    engine: &'a Arc<Engine>,
    template: Template,
    program: Program,
    /// The bytes of the workspace that hold values which are still needed.
    reserved: usize,
    /// Whether these steps run after a scan has found a NaN or a huge value.
    is_careful: bool,
}

impl<'a> Lowering<'a> {
    fn new(backend: &'a OneDnn, template: Template, threads: Threads) -> Self {
        let engine = &backend.engine;
        let program = Program {
            engine: Arc::clone(engine),
            slots: Vec::new(),
            steps: Vec::new(),
            workspace_bytes: 0,
            threads,
            derived: Vec::new(),
        };
        Self { backend, engine, template, program, reserved: 0, is_careful: false }
    }
}

pub(super) fn problem(backend: &OneDnn, problem: &Problem, template: Template) -> Result<Box<dyn Kernel>> {
    let may_divide = template != Template::Single && !backend.engine.is_asynchronous;
    if may_divide && let Some(rounds) = rounds::of_queries(backend, problem, template)? {
        return Ok(Box::new(rounds));
    }
    let whole = program(backend, problem, template, backend.engine.threads)?;
    if may_divide && let Some(rounds) = rounds::of_images(backend, problem, template, whole.workspace_bytes)?
    {
        return Ok(Box::new(rounds));
    }
    Ok(Box::new(whole))
}

fn program(backend: &OneDnn, problem: &Problem, template: Template, threads: Threads) -> Result<Program> {
    let mut lowering = Lowering::new(backend, template, threads);
    lowering
        .program
        .slots
        .extend((0..problem.inputs().len()).map(|position| Slot::Input { position, offset: 0 }));

    let mut dst = problem.dst().clone();
    dst.source = lowering.slot(Slot::Destination(0));
    let mut chain = problem.post_ops().to_vec();
    for term in chain.iter_mut().flat_map(PostOp::terms_mut) {
        if let Term::Destination(quant) = *term {
            let quantization = (quant != Quant::IDENTITY).then(|| quant.into());
            *term = Operand { quantization, ..dst.clone() }.into();
        }
    }
    let arithmetic = if problem.computes_in_integers() { Arithmetic::Integer } else { Arithmetic::Real };
    let tail = Tail { chain: &chain, dst: &dst, arithmetic };

    match problem.op() {
        Op::Conv(_) | Op::MatMul(_) => lowering.product(problem.op(), problem.yields_sums(), tail),
        Op::Attention(attention) => lowering.attention(attention, tail),
        Op::Pointwise { src } => lowering.elementwise(src, tail),
        Op::Gate(_) => unreachable!("a back end is given the halves of a gate"),
        Op::Pool { src, kind, window } => lowering.pool(src, *kind, *window, tail),
        Op::Reduce { src, kind } => lowering.reduce(src, *kind, tail),
        Op::DynamicQuant { src, .. } => lowering.range(src, &Sequence::of(problem)),
        Op::Softmax { src, axis } => lowering.softmax(src, *axis, tail),
        Op::Norm { src, kind, epsilon } => lowering.norm(src, *kind, *epsilon, tail),
        Op::Gather { src, indices, axis } => lowering.gather(src, indices, *axis, tail),
        Op::Concat { sources, axis } => lowering.concat(sources, *axis, tail),
        Op::Resample { src, axes, fill } => lowering.resample(src, axes, *fill, tail),
    }?;
    Ok(lowering.program)
}

/// What becomes of a value: the chain that works on it, and the tensor that stores the outcome.
#[derive(Clone, Copy)]
struct Tail<'a> {
    chain: &'a [PostOp],
    dst: &'a Operand,
    arithmetic: Arithmetic,
}

impl<'a> Tail<'a> {
    fn real(chain: &'a [PostOp], dst: &'a Operand) -> Self {
        Self { chain, dst, arithmetic: Arithmetic::Real }
    }
}

/// Whether two operands start at the same run-time address.
fn share_memory(a: &Operand, b: &Operand) -> bool {
    matches!((&a.source, &b.source), (Source::Input(a), Source::Input(b)) if a == b)
}
