//! csrc/cuda/concat.cu.

use super::Template;
use super::walk::Walk;
use crate::backend::Space;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Varying;
use crate::backend::cuda::program::Program;
use crate::error::Result;
use crate::op::{Op, Operand, Problem};

pub(super) struct Concat;

pub(super) struct Job<'a> {
    walk: Walk<'a>,
    sources: &'a [Operand],
    /// Among the walk's axes.
    joined: usize,
    /// Where each source starts along that axis, and where the last ends.
    starts: Vec<usize>,
}

impl Template<1> for Concat {
    const NAME: &'static str = "concat";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, _: &Target) -> Result<Option<Job<'a>>> {
        let Op::Concat { ref sources, axis } = *problem.op() else { return Ok(None) };
        let walk = Walk::new(problem)?;
        let joined = walk.axes.iter().take_while(|each| each.fastest != axis).count();
        let mut starts = vec![0];
        for source in sources {
            starts.push(starts[starts.len() - 1] + source.dims()[axis]);
        }
        Ok(Some(Job { walk, sources, joined, starts }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 1> {
        job.walk.space(Self::NAME).require("no vector spans two sources", |[width]| {
            let starts = &job.starts[..job.sources.len()];
            job.joined + 1 < job.walk.axes.len()
                || starts.iter().all(|start| start.is_multiple_of(width as usize))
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
        let names: Vec<_> = (0..job.sources.len()).map(|position| format!("Source{position}")).collect();
        for (name, operand) in names.iter().zip(job.sources) {
            job.walk.source(operand).emit(name, definitions, arguments);
        }
        definitions.alias("Sources", format!("List<{}>", names.join(", ")));
        definitions.int("COUNT", names.len()).int("JOINED", job.joined);
        for &start in &job.starts {
            arguments.value(start as u64);
        }
        Ok(program)
    }
}
