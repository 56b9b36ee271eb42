//! csrc/cuda/bilinear.cu.

use super::Template;
use super::output_indexer::{OutputIndexer, WIDTH};
use super::reducer;
use crate::backend::cuda::Target;
use crate::backend::cuda::program::{Address, Program};
use crate::backend::{Knob, Space};
use crate::codegen::Chain;
use crate::error::Result;
use crate::op::{Op, Operand, Problem, Taps};
use crate::tensor::{DType, Tensor};

/// The powers of two by which the kernel scales a byte as it reads it, and then its vertical weight.
const BYTE_EXPONENT: i32 = -133;
const WEIGHT_EXPONENT: i32 = 100;

/// With weights below this, neither of those factors makes a sum overflow.
const LARGEST_WEIGHT: f64 = 256.0;

/// The most registers for the chain's loads, beside the two columns that a thread keeps.
const MAX_FETCHED_WORDS: usize = 16;

pub(super) struct Bilinear;

pub(super) struct Job<'a> {
    output: OutputIndexer<'a>,
    src: &'a Operand,
    /// The indices, the weights and the source's length, along y and along x.
    tables: [(&'a Tensor, &'a Tensor, usize); 2],
    /// The vertical and horizontal factors, the offset, and the inside and outside terms of the kernel's `Params`.
    factors: [f32; 5],
    multiprocessors: usize,
}

/// The indices and the weights of a table with two taps.
fn linear(taps: &Taps) -> Option<(&Tensor, &Tensor)> {
    let weights = taps.weights.as_ref().filter(|weights| weights.dims()[1] == 2)?;
    weights.values().all(|weight| weight.abs() < LARGEST_WEIGHT).then_some((&taps.indices, weights))
}

/// The chain of an 8-bit source and the kernel's factors for it, if none of those is near the ends of `f32`.
fn for_bytes(problem: &Problem, src: &Operand, fill: f32) -> Result<Option<(Chain, [f64; 5])>> {
    let Some(quant) = src.fixed_quant() else { return Ok(None) };
    let (chain, unit) = (Chain::after_scaling(problem, true)?, 2_f64.powi(BYTE_EXPONENT + WEIGHT_EXPONENT));
    let zero = quant.zero_point + if src.dtype() == DType::S8 { 128 } else { 0 };
    let (scale, fill) = (f64::from(quant.scale), f64::from(fill) / f64::from(quant.scale));
    let horizontal = scale * chain.first_scale / unit;
    let factors =
        [2_f64.powi(WEIGHT_EXPONENT), horizontal, chain.first_offset, -f64::from(zero) * unit, fill * unit];
    let is_moderate =
        (1e-20..1e30).contains(&horizontal.abs()) && (fill == 0.0 || (1e-9..1e9).contains(&fill.abs()));
    Ok(is_moderate.then_some((chain, factors)))
}

impl Template<2> for Bilinear {
    const NAME: &'static str = "bilinear";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Op::Resample { src, axes, fill } = problem.op() else { return Ok(None) };
        let form = match src.dtype() {
            _ if problem.computes_in_integers() || src.desc.is_empty() => None,
            dtype if dtype.is_int8() => for_bytes(problem, src, *fill)?,
            dtype if dtype.is_float() && src.quantization.is_none() => {
                Some((Chain::after_op(problem)?, [1.0, 1.0, 0.0, 0.0, f64::from(*fill)]))
            }
            _ => None,
        };
        let Some((chain, factors)) = form else { return Ok(None) };
        let output = OutputIndexer::with_chain(problem, chain);
        let [.., y, x, _] = output.axes[..] else { return Ok(None) };
        let table = |axis: usize| {
            let (indices, weights) = linear(axes.get(axis)?.as_ref()?)?;
            Some((indices, weights, src.dims()[axis]))
        };
        let (Some(vertical), Some(horizontal), 2) =
            (table(y.fastest), table(x.fastest), axes.iter().flatten().count())
        else {
            return Ok(None);
        };
        // Pixels share columns only in an upsampling, and a warp's stores must fill whole sectors.
        let gains = x.extent > horizontal.2 && output.epilogue.columns() * problem.dst().dtype().size() >= 16;
        let is_narrow = src.desc.span_bytes() < 1 << 31;
        Ok((gains && is_narrow).then(|| Job {
            output,
            src,
            tables: [vertical, horizontal],
            factors: factors.map(|factor| factor as f32),
            multiprocessors: target.multiprocessors,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 2> {
        job.output.space(Self::NAME, [WIDTH, Knob::new("run", &[2, 4, 8, 16])]).require(
            "the channels are whole vectors that are one load and fit in registers",
            |[width, _]| {
                let (source, epilogue) = (job.output.source(job.src), &job.output.epilogue);
                reducer::fits(&source, epilogue, width as usize)
                    && (width == 1 || epilogue.fetched_words(width as usize) <= MAX_FETCHED_WORDS)
            },
        )
    }

    /// The longest run of up to 8 that leaves enough threads to fill the GPU.
    fn cost(job: &Job<'_>, [width, run]: [u32; 2]) -> f64 {
        let vectors = job.output.problem.dst().desc.len() / width as usize;
        let best = (vectors / (1024 * job.multiprocessors)).clamp(2, 8);
        job.output.cost(width) + f64::from(run.ilog2().abs_diff(best.ilog2())) / 8.0
    }

    fn build(job: &Job<'_>, [width, run]: [u32; 2]) -> Result<Program> {
        let mut program = job.output.program_in_runs(Self::NAME, width, run as usize);
        let Program { definitions, arguments, .. } = &mut program;
        job.output.source(job.src).emit("Source", definitions, arguments);
        for (indices, weights, length) in job.tables {
            for tensor in [indices, weights] {
                arguments.pointer(Address::Constant(tensor.clone()));
            }
            arguments.value(length as u32).align(8);
        }
        arguments.value(job.factors);
        Ok(program)
    }
}
