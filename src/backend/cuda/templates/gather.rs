//! csrc/cuda/gather.cu.

use super::Template;
use super::output_indexer::{OutputIndexer, WIDTH};
use crate::backend::Space;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Varying;
use crate::backend::cuda::program::{Deferred, Program};
use crate::backend::cuda::source::Source;
use crate::error::Result;
use crate::op::{Op, Problem};

pub(super) struct Gather;

pub(super) struct Job<'a> {
    output: OutputIndexer<'a>,
    source: Source<'a>,
    indices: Source<'a>,
    /// A position in `output.axes`.
    gather_axis: usize,
    length: usize,
}

impl Template<1> for Gather {
    const NAME: &'static str = "gather";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, _: &Target) -> Result<Option<Job<'a>>> {
        let Op::Gather { ref src, ref indices, axis } = *problem.op() else { return Ok(None) };
        let output = OutputIndexer::new(problem)?;
        Ok(Some(Job {
            source: output.source(src),
            indices: output.source(indices),
            gather_axis: output.axes.iter().take_while(|each| each.fastest != axis).count(),
            length: src.dims()[axis],
            output,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 1> {
        job.output.space(Self::NAME, [WIDTH]).require("a vector's columns share their index", |[width]| {
            width == 1 || job.indices.columns() == 1 && job.gather_axis + 1 < job.output.axes.len()
        })
    }

    fn cost(job: &Job<'_>, [width]: [u32; 1]) -> f64 {
        job.output.cost(width)
    }

    fn generalize(job: &mut Job<'_>, _: &mut [u32; 1]) {
        job.output.epilogue.generalize(Varying::Axes);
    }

    fn build(job: &Job<'_>, [width]: [u32; 1]) -> Result<Program> {
        let mut program = job.output.program(Self::NAME, width);
        let Program { definitions, arguments, .. } = &mut program;
        job.source.emit("Source", definitions, arguments);
        job.indices.emit("Indices", definitions, arguments);
        definitions.int("GATHER_AXIS", job.gather_axis);
        arguments.value(job.length as i64).defer(Deferred::IndexFault);
        Ok(program)
    }
}
