//! csrc/cuda/concat.cu.

use super::Template;
use super::output_indexer::{OutputIndexer, WIDTH};
use crate::backend::Space;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Varying;
use crate::backend::cuda::program::Program;
use crate::codegen::Axis;
use crate::error::Result;
use crate::op::{Op, Operand, Problem};
use crate::tensor::TensorDesc;

pub(super) struct Concat;

pub(super) struct Job<'a> {
    output: OutputIndexer<'a>,
    sources: &'a [Operand],
    /// A position in `output.axes`.
    concat_axis: usize,
    /// Where each source starts along that axis, and where the last ends.
    starts: Vec<usize>,
}

/// The fastest axis of channels-last sources that become a row-major result, such as a detector's output.
fn transposed_axis(sources: &[Operand], dst: &TensorDesc, concat_axis: usize) -> Option<Axis> {
    const SHORTEST: usize = 16;
    let columns = Axis::innermost(&sources.first()?.desc);
    let suits =
        |source: &Operand| columns.stride(&source.desc) == 1 && source.dtype().size() <= dst.dtype().size();
    let is_long = columns.extent.min(Axis::innermost(dst).extent) >= SHORTEST;
    (dst.is_row_major() && is_long && columns.fastest != concat_axis && sources.iter().all(suits))
        .then_some(columns)
}

impl Template<1> for Concat {
    const NAME: &'static str = "concat";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, _: &Target) -> Result<Option<Job<'a>>> {
        let Op::Concat { ref sources, axis } = *problem.op() else { return Ok(None) };
        let output = transposed_axis(sources, &problem.dst().desc, axis)
            .map_or_else(|| OutputIndexer::new(problem), |columns| OutputIndexer::along(problem, columns))?;
        let concat_axis = output.axes.iter().take_while(|each| each.fastest != axis).count();
        let mut starts = vec![0];
        for source in sources {
            starts.push(starts[starts.len() - 1] + source.dims()[axis]);
        }
        Ok(Some(Job { output, sources, concat_axis, starts }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 1> {
        job.output.space(Self::NAME, [WIDTH]).require("no vector spans two sources", |[width]| {
            let starts = &job.starts[..job.sources.len()];
            job.concat_axis + 1 < job.output.axes.len()
                || starts.iter().all(|start| start.is_multiple_of(width as usize))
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
        let names: Vec<_> = (0..job.sources.len()).map(|position| format!("Source{position}")).collect();
        for (name, operand) in names.iter().zip(job.sources) {
            job.output.source(operand).emit(name, definitions, arguments);
        }
        definitions.alias("Sources", format!("Tuple<{}>", names.join(", ")));
        definitions.int("COUNT", names.len()).int("CONCAT_AXIS", job.concat_axis);
        for &start in &job.starts {
            arguments.value(start as u64);
        }
        Ok(program)
    }
}
