//! csrc/cuda/topk.cu.

use super::reducer::{THREADS, ThreadGroup};
use super::template::Template;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::Chain;
use crate::error::Result;
use crate::op::{Op, Problem};

/// The most candidates that a thread keeps in registers.
const MAX_CANDIDATES: usize = 8;

pub(super) struct TopK;

pub(super) struct Job<'a> {
    source: Source<'a>,
    epilogue: Epilogue,
    largest: bool,
    multiprocessors: usize,
}

impl Template<1> for TopK {
    const NAME: &'static str = "topk";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Op::TopK { ref src, axis, largest } = *problem.op() else { return Ok(None) };
        Ok(Some(Job {
            source: Source::along(src, axis),
            epilogue: Epilogue::along(Chain::after_op(problem)?, axis),
            largest,
            multiprocessors: target.multiprocessors,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 1> {
        Space::new(Self::NAME, [Knob::new("group_size", ThreadGroup::SIZES)])
            .require("a thread group is less than twice as wide as a row", |[size]| {
                (size as usize) < 2 * job.source.columns()
            })
    }

    fn cost(job: &Job<'_>, [size]: [u32; 1]) -> f64 {
        let group = ThreadGroup::along_rows(size, &job.source);
        group.cost(job.epilogue.rows(), job.source.columns(), job.multiprocessors)
    }

    fn build(Job { source, epilogue, largest, .. }: &Job<'_>, [size]: [u32; 1]) -> Result<Program> {
        let group = ThreadGroup::along_rows(size, source);
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.int("THREADS", THREADS).int("AXES", source.indexer.rows.len()).flag("LARGEST", *largest);
        definitions.int("CANDIDATES", epilogue.columns().next_power_of_two().min(MAX_CANDIDATES));
        definitions.alias("Compared", if source.operand.is_plain_integer() { "s64" } else { "f32" });
        source.emit_after(epilogue, &mut definitions, &mut arguments);
        group.emit(&mut definitions);
        arguments.extents(&source.indexer.rows).value(source.columns() as u64);
        Ok(Program {
            file: Self::NAME,
            implementation: format!("topk:{size}"),
            definitions,
            arguments,
            blocks: group.blocks(epilogue.rows()),
            threads: THREADS,
            shared_bytes: group.shared_bytes(size_of::<u64>()),
            prepass: None,
        })
    }
}
