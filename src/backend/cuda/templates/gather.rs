//! csrc/cuda/gather.cu.

use super::Template;
use super::output_indexer::{MAX_LOOKUPS, OutputIndexer, WIDTH};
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

impl Job<'_> {
    /// Whether all the columns of a row have one index.
    fn takes_whole_rows(&self) -> bool {
        self.indices.columns() == 1 && self.gather_axis + 1 < self.output.axes.len()
    }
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
        job.output
            .space(Self::NAME, [WIDTH])
            .require("a thread has few indices", |[width]| width <= MAX_LOOKUPS || job.takes_whole_rows())
    }

    fn cost(job: &Job<'_>, [width]: [u32; 1]) -> f64 {
        if job.takes_whole_rows() { job.output.cost(width) } else { job.output.lookup_cost(width) }
    }

    fn generalize(job: &mut Job<'_>, _: &mut [u32; 1]) {
        job.output.epilogue.generalize(Varying::Axes);
    }

    fn build(job: &Job<'_>, [width]: [u32; 1]) -> Result<Program> {
        let mut program = job.output.program(Self::NAME, width);
        let Program { definitions, arguments, .. } = &mut program;
        job.source.emit("Source", definitions, arguments);
        job.indices.emit("Indices", definitions, arguments);
        definitions
            .int("GATHER_AXIS", job.gather_axis)
            .int("RUN", if job.takes_whole_rows() { width } else { 1 });
        arguments.value(job.length as i64).defer(Deferred::IndexFault);
        Ok(program)
    }
}
