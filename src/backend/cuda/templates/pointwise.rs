//! csrc/cuda/pointwise.cu.

use super::Template;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{Epilogue, Varying};
use crate::backend::cuda::program::{Arguments, Deferred, Definitions, Program};
use crate::backend::{Knob, Space};
use crate::codegen::Chain;
use crate::error::Result;
use crate::op::{Op, Problem};

const THREADS: usize = 256;

/// More loads in flight than this cost a thread its neighbours' registers.
const MAX_FETCHED_WORDS: usize = 64;

pub(super) struct Pointwise;

pub(super) struct Job {
    epilogue: Epilogue,
    multiprocessors: usize,
}

impl Job {
    fn blocks(&self, width: u32, vectors: u32) -> usize {
        let vectors_in_row = self.epilogue.columns().div_ceil(width as usize);
        (self.epilogue.rows() * vectors_in_row).div_ceil(THREADS * vectors as usize)
    }
}

impl Template<2> for Pointwise {
    const NAME: &'static str = "pointwise";
    type Job<'a> = Job;

    fn accept(problem: &Problem, target: &Target) -> Result<Option<Job>> {
        let Op::Pointwise { src } = problem.op() else { return Ok(None) };
        let epilogue = Epilogue::in_memory_order(Chain::from_source(problem, src)?);
        Ok(Some(Job { epilogue, multiprocessors: target.multiprocessors }))
    }

    fn space<'a>(job: &'a Self::Job<'_>) -> Space<'a, 2> {
        let epilogue = &job.epilogue;
        Space::new(Self::NAME, [Knob::new("width", &[1, 2, 4, 8, 16]), Knob::new("vectors", &[1, 2, 4])])
            .prefer("a vector is less than twice as long as a row", |[width, _]| {
                (width as usize) < 2 * epilogue.columns()
            })
            .require("a thread's loads fit in its registers", |[width, vectors]| {
                width * vectors == 1
                    || epilogue.fetched_words(width as usize) * vectors as usize <= MAX_FETCHED_WORDS
            })
    }

    /// Best is a 16-byte access to the widest tensor, two for each thread once the GPU is full.
    fn cost(job: &Job, [width, vectors]: [u32; 2]) -> f64 {
        let widest = job.epilogue.element_sizes().max().unwrap_or(1) as u32;
        let best_vectors: u32 = if job.blocks(width, 2) >= 8 * job.multiprocessors { 2 } else { 1 };
        f64::from(4 * (width * widest).ilog2().abs_diff(4) + vectors.abs_diff(best_vectors))
    }

    fn generalize(job: &mut Job, setting: &mut [u32; 2]) {
        job.epilogue.generalize(Varying::Columns);
        // Each element is an access of its own, which takes a register.
        *setting = [4, 1];
    }

    fn build(job: &Job, [width, vectors]: [u32; 2]) -> Result<Program> {
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.int("THREADS", THREADS).int("WIDTH", width).int("VECTORS", vectors);
        job.epilogue.emit(&mut definitions, &mut arguments);
        arguments.divisor(job.epilogue.columns().div_ceil(width as usize)).defer(Deferred::Direction);
        Ok(Program {
            file: "pointwise",
            implementation: format!("pointwise:{vectors}x{width}"),
            definitions,
            arguments,
            blocks: job.blocks(width, vectors),
            threads: THREADS,
            shared_bytes: 0,
            prepass: None,
        })
    }
}
