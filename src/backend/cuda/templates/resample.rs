//! csrc/cuda/resample.cu.

use super::Template;
use super::output_indexer::{MAX_LOOKUPS, OutputIndexer, WIDTH};
use crate::backend::cuda::Target;
use crate::backend::cuda::program::{Address, Program};
use crate::backend::{Knob, Space};
use crate::error::Result;
use crate::op::{Op, Operand, Problem, Taps};

pub(super) struct Resample;

pub(super) struct Job<'a> {
    output: OutputIndexer<'a>,
    src: &'a Operand,
    /// The table of each of `output.axes`, if it has one.
    tables: Vec<Option<&'a Taps>>,
    fill: f32,
    multiprocessors: usize,
    /// Whether the code must serve any tables.
    is_general: bool,
}

impl Job<'_> {
    /// Whether the last row axis has a table without weights.
    fn allows_runs(&self) -> bool {
        self.tables[self.tables.len() - 2].is_some_and(|table| table.weights.is_none())
    }

    fn copies_columns(&self) -> bool {
        matches!(self.tables.last(), Some(None))
    }

    fn upsamples(&self) -> bool {
        let axis = self.output.axes[self.tables.len() - 2];
        self.src.dims().get(axis.fastest).is_some_and(|&length| axis.extent >= 2 * length)
    }
}

impl Template<2> for Resample {
    const NAME: &'static str = "resample";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Op::Resample { src, axes, fill } = problem.op() else { return Ok(None) };
        let output = OutputIndexer::new(problem)?;
        let tables = output.axes.iter().map(|axis| axes.get(axis.fastest)?.as_ref()).collect();
        Ok(Some(Job {
            output,
            src,
            tables,
            fill: *fill,
            multiprocessors: target.multiprocessors,
            is_general: false,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 2> {
        job.output
            .space(Self::NAME, [WIDTH, Knob::new("run", &[1, 2, 4, 8])])
            .added_from(1)
            .require("a vector is short, or its columns are neighbours in the source", |[width, _]| {
                width <= MAX_LOOKUPS || job.copies_columns()
            })
            .require("a run follows an axis with one tap and no weights", |[_, run]| {
                run == 1 || job.allows_runs()
            })
    }

    /// A run gains in an upsampling, as long as the threads fill the GPU and each warp's stores fill whole sectors.
    fn cost(job: &Job<'_>, [width, run]: [u32; 2]) -> f64 {
        let (epilogue, size) = (&job.output.epilogue, job.output.problem.dst().dtype().size());
        let threads = epilogue.rows() * epilogue.columns() / (width * run) as usize;
        let gains =
            job.upsamples() && threads >= 512 * job.multiprocessors && epilogue.columns() * size >= 32;
        let best = if gains { 4 } else { 1 };
        let of_width =
            if job.copies_columns() { job.output.cost(width) } else { job.output.lookup_cost(width) };
        of_width + f64::from(run.abs_diff(best)) / 16.0
    }

    fn generalize(job: &mut Job<'_>, _: &mut [u32; 2]) {
        job.is_general = true;
    }

    fn build(job: &Job<'_>, [width, run]: [u32; 2]) -> Result<Program> {
        let mut program = job.output.program_in_runs(Self::NAME, width, run as usize);
        let source = job.output.source(job.src);
        let Program { definitions, arguments, .. } = &mut program;
        source.emit("Source", definitions.int("RUN", run), arguments);
        let (mut taps, mut weighted, mut fills) = (Vec::new(), Vec::new(), job.is_general);
        for (table, axis) in
            job.tables.iter().zip(source.indexer.rows.iter().chain([&source.indexer.columns]))
        {
            let (indices, weights) =
                (table.map(|table| &table.indices), table.and_then(|table| table.weights.as_ref()));
            taps.push(indices.map_or(0, |indices| indices.dims()[1]).to_string());
            weighted.push(weights.is_some().to_string());
            let is_outside = |index: f64| !(0.0..axis.extent as f64).contains(&index);
            fills = fills || indices.is_some_and(|indices| indices.values().any(is_outside));
            for tensor in [indices, weights] {
                match tensor {
                    Some(tensor) => arguments.pointer(Address::Constant(tensor.clone())),
                    None => arguments.value(0_u64),
                };
            }
            arguments.value(axis.extent as u64);
        }
        definitions.flag("FILLS", fills);
        definitions.line(format_args!("constexpr int TAPS[] = {{{}}};", taps.join(", ")));
        definitions.line(format_args!("constexpr bool WEIGHTED[] = {{{}}};", weighted.join(", ")));
        match job.output.problem.computes_in_integers() {
            true => arguments.value(job.fill as i64),
            false => arguments.value(job.fill),
        };
        Ok(program)
    }
}
