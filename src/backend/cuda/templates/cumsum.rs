//! csrc/cuda/cumsum.cu.

use super::reducer::THREADS;
use super::template::Template;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::{Axis, Chain};
use crate::error::Result;
use crate::op::{Op, Problem};

/// The columns of a tile that each lane takes.
const ITEMS: usize = 4;

/// With this many rows, a thread for each keeps a GPU busy.
const MANY_ROWS: usize = 4096;

pub(super) struct CumSum;

pub(super) struct Job<'a> {
    source: Source<'a>,
    epilogue: Epilogue,
}

impl Template<1> for CumSum {
    const NAME: &'static str = "cumsum";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, _: &Target) -> Result<Option<Job<'a>>> {
        let Op::CumSum { ref src, axis } = *problem.op() else { return Ok(None) };
        Ok(Some(Job {
            source: Source::along(src, axis),
            epilogue: Epilogue::along(Chain::after_op(problem)?, axis),
        }))
    }

    fn space<'a>(_: &'a Job<'_>) -> Space<'a, 1> {
        Space::new(Self::NAME, [Knob::new("group_size", &[1, 4, 32])])
    }

    /// Where neighbouring rows are neighbours in memory, a thread for each row reads whole cache lines.
    fn cost(Job { source, epilogue }: &Job<'_>, [lanes]: [u32; 1]) -> f64 {
        let is_interleaved = Axis::innermost(&source.operand.desc).fastest != source.indexer.columns.fastest;
        let best =
            if is_interleaved && epilogue.rows() >= MANY_ROWS { 1 } else { source.columns().div_ceil(ITEMS) };
        f64::from(lanes.ilog2().abs_diff(best.ilog2()))
    }

    fn build(Job { source, epilogue }: &Job<'_>, [lanes]: [u32; 1]) -> Result<Program> {
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.int("THREADS", THREADS).int("LANES", lanes).int("ITEMS", ITEMS);
        definitions.int("AXES", source.indexer.rows.len());
        epilogue.emit(&mut definitions, &mut arguments);
        source.emit("Source", &mut definitions, &mut arguments);
        arguments.extents(&source.indexer.rows);
        Ok(Program {
            file: Self::NAME,
            implementation: format!("cumsum:{lanes}"),
            definitions,
            arguments,
            blocks: epilogue.rows().div_ceil(THREADS / lanes as usize),
            threads: THREADS,
            shared_bytes: 0,
            prepass: None,
        })
    }
}
