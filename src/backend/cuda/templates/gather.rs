//! csrc/cuda/gather.cu.

use super::Template;
use super::walk::Walk;
use crate::backend::Space;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Varying;
use crate::backend::cuda::program::{Hole, Program};
use crate::backend::cuda::source::Source;
use crate::error::Result;
use crate::op::{Op, Problem};

pub(super) struct Gather;

pub(super) struct Job<'a> {
    walk: Walk<'a>,
    source: Source<'a>,
    indices: Source<'a>,
    /// Among the walk's axes.
    looked_up: usize,
    length: usize,
}

impl Template<1> for Gather {
    const NAME: &'static str = "gather";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, _: &Target) -> Result<Option<Job<'a>>> {
        let Op::Gather { ref src, ref indices, axis } = *problem.op() else { return Ok(None) };
        let walk = Walk::new(problem)?;
        Ok(Some(Job {
            source: walk.source(src),
            indices: walk.source(indices),
            looked_up: walk.axes.iter().take_while(|each| each.fastest != axis).count(),
            length: src.dims()[axis],
            walk,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 1> {
        job.walk.space(Self::NAME).require("a vector's columns share their index", |[width]| {
            width == 1 || job.indices.columns() == 1 && job.looked_up + 1 < job.walk.axes.len()
        })
    }

    fn cost(job: &Job<'_>, [width]: [u32; 1]) -> f64 {
        job.walk.cost(width)
    }

    fn generalize(job: &mut Job<'_>, _: &mut [u32; 1]) {
        job.walk.epilogue.generalize(Varying::Axes);
    }

    fn build(job: &Job<'_>, [width]: [u32; 1]) -> Result<Program> {
        let mut program = job.walk.program(Self::NAME, width);
        let Program { definitions, arguments, .. } = &mut program;
        job.source.emit("Source", definitions, arguments);
        job.indices.emit("Indices", definitions, arguments);
        definitions.int("LOOKED_UP", job.looked_up);
        arguments.value(job.length as i64).hole(Hole::IndexFault);
        Ok(program)
    }
}
