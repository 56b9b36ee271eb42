//! csrc/cuda/scatter.cu.

use super::template::Template;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::{Arguments, Deferred, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::{Axis, Chain, Function};
use crate::error::Result;
use crate::op::{Binary, Op, Operand, Problem};

const THREADS: usize = 256;

pub(super) struct Scatter;

pub(super) struct Job<'a> {
    problem: &'a Problem,
    /// The source, the indices and the updates.
    sources: [Source<'a>; 3],
    epilogue: Epilogue,
    combine: Option<Binary>,
    multiprocessors: usize,
}

impl Template<1> for Scatter {
    const NAME: &'static str = "scatter";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Op::Scatter { ref src, ref indices, ref updates, axis, combine } = *problem.op() else {
            return Ok(None);
        };
        // The three share their row axes, so none of those are merged.
        let source = |operand: &'a Operand| {
            let others = (0..operand.desc.rank()).filter(|&other| other != axis);
            let rows = [Axis::NONE].into_iter().chain(others.map(|other| Axis::of(&operand.desc, other)));
            Source::new(operand, rows.collect(), Axis::of(&operand.desc, axis))
        };
        Ok(Some(Job {
            problem,
            sources: [src, indices, updates].map(source),
            epilogue: Epilogue::along(Chain::after_op(problem)?, axis),
            combine,
            multiprocessors: target.multiprocessors,
        }))
    }

    /// Rows are cut into segments until each multiprocessor has this many blocks. More of them copy the source sooner,
    /// but each segment's thread reads all the indices of its row.
    fn space<'a>(_: &'a Job<'_>) -> Space<'a, 1> {
        Space::new(Self::NAME, [Knob::new("blocks", &[1, 4])])
    }

    fn cost(Job { sources: [source, indices, _], .. }: &Job<'_>, [blocks]: [u32; 1]) -> f64 {
        let has_few_updates = 64 * indices.columns() < source.columns();
        f64::from(has_few_updates != (blocks > 1))
    }

    fn build(job: &Job<'_>, [blocks]: [u32; 1]) -> Result<Program> {
        let Job { sources: sources @ [source, indices, _], epilogue, .. } = job;
        let (rows, columns) = (epilogue.rows(), epilogue.columns());
        let segment_length =
            columns.div_ceil((blocks as usize * THREADS * job.multiprocessors).div_ceil(rows));
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.int("THREADS", THREADS).int("AXES", source.indexer.rows.len());
        epilogue.emit_as("Epilogue", sources.iter().any(Source::is_huge), &mut definitions, &mut arguments);
        for (source, name) in sources.iter().zip(["Source", "Indices", "Updates"]) {
            source.emit(name, &mut definitions, &mut arguments);
        }
        let namespace = if job.problem.computes_in_integers() { "integer" } else { "real" };
        let call = |function| format!("{namespace}::{}(old, update)", Function::Binary(function).name());
        definitions.line(format_args!(
            "DEVICE auto combine(Epilogue::Number old, Epilogue::Number update) {{ return {}; }}",
            job.combine.map_or("update".into(), call)
        ));
        arguments.extents(&source.indexer.rows).divisor(rows);
        arguments.value(segment_length as u64).value(indices.columns() as u64).defer(Deferred::IndexFault);
        Ok(Program {
            file: Self::NAME,
            implementation: format!("scatter:{blocks}"),
            definitions,
            arguments,
            blocks: (rows * columns.div_ceil(segment_length)).div_ceil(THREADS),
            threads: THREADS,
            shared_bytes: 0,
            prepass: None,
        })
    }
}
