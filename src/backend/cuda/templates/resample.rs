//! csrc/cuda/resample.cu.

use super::Template;
use super::output_indexer::OutputIndexer;
use crate::backend::Space;
use crate::backend::cuda::Target;
use crate::backend::cuda::program::{Address, Program};
use crate::error::Result;
use crate::op::{Op, Operand, Problem, Taps};

pub(super) struct Resample;

pub(super) struct Job<'a> {
    output: OutputIndexer<'a>,
    src: &'a Operand,
    /// The table of each of `output.axes`, if it has one.
    tables: Vec<Option<&'a Taps>>,
    fill: f32,
}

impl Template<1> for Resample {
    const NAME: &'static str = "resample";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, _: &Target) -> Result<Option<Job<'a>>> {
        let Op::Resample { src, axes, fill } = problem.op() else { return Ok(None) };
        let output = OutputIndexer::new(problem)?;
        let tables = output.axes.iter().map(|axis| axes.get(axis.fastest)?.as_ref()).collect();
        Ok(Some(Job { output, src, tables, fill: *fill }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 1> {
        job.output.space(Self::NAME).require("a vector's columns are neighbours in the source", |[width]| {
            width == 1 || matches!(job.tables.last(), Some(None))
        })
    }

    fn cost(job: &Job<'_>, [width]: [u32; 1]) -> f64 {
        job.output.cost(width)
    }

    fn build(job: &Job<'_>, [width]: [u32; 1]) -> Result<Program> {
        let (mut program, source) = (job.output.program(Self::NAME, width), job.output.source(job.src));
        let Program { definitions, arguments, .. } = &mut program;
        source.emit("Source", definitions, arguments);
        let (mut taps, mut weighted) = (Vec::new(), Vec::new());
        for (table, axis) in
            job.tables.iter().zip(source.indexer.rows.iter().chain([&source.indexer.columns]))
        {
            let (indices, weights) =
                (table.map(|table| &table.indices), table.and_then(|table| table.weights.as_ref()));
            taps.push(indices.map_or(0, |indices| indices.dims()[1]).to_string());
            weighted.push(weights.is_some().to_string());
            for tensor in [indices, weights] {
                match tensor {
                    Some(tensor) => arguments.pointer(Address::Constant(tensor.clone())),
                    None => arguments.value(0_u64),
                };
            }
            arguments.value(axis.extent as u64);
        }
        definitions.line(format_args!("constexpr int TAPS[] = {{{}}};", taps.join(", ")));
        definitions.line(format_args!("constexpr bool WEIGHTED[] = {{{}}};", weighted.join(", ")));
        match job.output.problem.computes_in_integers() {
            true => arguments.value(job.fill as i64),
            false => arguments.value(job.fill),
        };
        Ok(program)
    }
}
