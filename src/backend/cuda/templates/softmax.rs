//! csrc/cuda/softmax.cu.

use super::Template;
use super::reducer::{self, THREADS, ThreadGroup};
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::Chain;
use crate::error::Result;
use crate::op::{Op, Problem};

pub(super) struct Softmax;

pub(super) struct Job<'a> {
    source: Source<'a>,
    epilogue: Epilogue,
    multiprocessors: usize,
}

impl Template<2> for Softmax {
    const NAME: &'static str = "softmax";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Op::Softmax { ref src, axis } = *problem.op() else { return Ok(None) };
        Ok(Some(Job {
            source: Source::along(src, axis),
            epilogue: Epilogue::along(Chain::after_op(problem)?, axis),
            multiprocessors: target.multiprocessors,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 2> {
        let columns = job.epilogue.columns();
        Space::new(
            Self::NAME,
            [Knob::new("width", &[1, 2, 4, 8]), Knob::new("group_size", ThreadGroup::SIZES)],
        )
        .require("a row is whole vectors that are one load and fit in registers", |[width, _]| {
            reducer::fits(&job.source, &job.epilogue, width as usize)
        })
        .require("a thread group is less than twice as wide as a row", move |[width, group]| {
            group == 1 || ((width * group) as usize) < 2 * columns
        })
    }

    fn cost(job: &Job<'_>, [width, group]: [u32; 2]) -> f64 {
        let vectors = job.epilogue.columns() / width as usize;
        ThreadGroup::along_rows(group, &job.source).cost(job.epilogue.rows(), vectors, job.multiprocessors)
            - f64::from(16 * width)
    }

    fn build(job: &Job<'_>, [width, size]: [u32; 2]) -> Result<Program> {
        let (Job { source, epilogue, .. }, group) = (job, ThreadGroup::along_rows(size, &job.source));
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.int("THREADS", THREADS).int("WIDTH", width).int("AXES", source.indexer.rows.len());
        epilogue.emit(&mut definitions, &mut arguments);
        source.emit("Source", &mut definitions, &mut arguments);
        group.emit(&mut definitions);
        arguments.extents(&source.indexer.rows);
        Ok(Program {
            file: "softmax",
            implementation: format!("softmax:{size}x{width}"),
            definitions,
            arguments,
            blocks: group.blocks(epilogue.rows()),
            threads: THREADS,
            shared_bytes: group.shared_bytes(size_of::<f32>()),
            prepass: None,
        })
    }
}
