//! The host side of output_indexer.cuh, which gather, concat, resample and bilinear share.

use crate::backend::cuda::epilogue::{Epilogue, VECTOR_BYTES};
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::{Axis, Chain};
use crate::error::Result;
use crate::op::{Operand, Problem};

const THREADS: usize = 256;

/// The most registers that a thread's loads for the chain may take.
const MAX_FETCHED_WORDS: usize = 64;

/// The columns of a thread.
pub(super) const WIDTH: Knob = Knob::new("width", &[1, 2, 4, 8, 16]);

/// The most columns that a thread takes if each has its own position in the source.
pub(super) const MAX_LOOKUPS: u32 = 4;

/// A result with fewer elements needs a thread for each of those lookups to fill the GPU.
const FEWEST_FOR_SEVERAL_LOOKUPS: usize = 1 << 20;

/// A grid with a thread for each vector of the result.
pub(super) struct OutputIndexer<'a> {
    pub problem: &'a Problem,
    pub epilogue: Epilogue,
    /// Each of the result's axes: those of the rows, and last the columns, which are the fastest in memory.
    pub axes: Vec<Axis>,
    /// Whether the columns are the fastest axis of the sources instead, and a warp runs along the result's.
    transposes: bool,
}

impl<'a> OutputIndexer<'a> {
    pub(super) fn new(problem: &'a Problem) -> Result<Self> {
        Ok(Self::with_chain(problem, Chain::after_op(problem)?))
    }

    pub(super) fn with_chain(problem: &'a Problem, chain: Chain) -> Self {
        Self::of(problem, chain, Axis::innermost(&problem.dst().desc))
    }

    pub(super) fn along(problem: &'a Problem, columns: Axis) -> Result<Self> {
        Ok(Self::of(problem, Chain::after_op(problem)?, columns))
    }

    fn of(problem: &'a Problem, chain: Chain, columns: Axis) -> Self {
        let dst = &problem.dst().desc;
        let transposes = columns.fastest != Axis::innermost(dst).fastest;
        let rows = (0..dst.rank()).filter(|&axis| axis != columns.fastest).map(|axis| Axis::of(dst, axis));
        let axes = if dst.rank() > 1 { rows.chain([columns]).collect() } else { vec![Axis::NONE, columns] };
        Self { problem, epilogue: Epilogue::along(chain, columns.fastest), axes, transposes }
    }

    /// An operand of the result's rank, along the same axes.
    pub(super) fn source(&self, operand: &'a Operand) -> Source<'a> {
        let mut rows: Vec<_> = self.axes.iter().map(|axis| Axis::of(&operand.desc, axis.fastest)).collect();
        let columns = rows.remove(rows.len() - 1);
        Source::new(operand, rows, columns)
    }

    /// The first of the `knobs` is [`WIDTH`].
    pub(super) fn space<const KNOBS: usize>(
        &self,
        template: &'static str,
        knobs: [Knob; KNOBS],
    ) -> Space<'_, KNOBS> {
        Space::new(template, knobs).require(
            "a vector is less than twice as long as a row, and fits in registers",
            |setting| {
                let width = setting[0] as usize;
                width == 1
                    || width < 2 * self.epilogue.columns()
                        && self.epilogue.fetched_words(width) <= MAX_FETCHED_WORDS
            },
        )
    }

    /// Best is a 16-byte access to the widest tensor that is not a constant.
    pub(super) fn cost(&self, width: u32) -> f64 {
        let sources = self.problem.op().operands().into_iter().filter(|src| self.source(src).columns() > 1);
        let sources = sources.map(|operand| operand.dtype().size());
        let widest = sources
            .chain(self.epilogue.streamed_element_sizes().skip(usize::from(self.transposes)))
            .max()
            .unwrap_or(1);
        f64::from((width as usize * widest).ilog2().abs_diff(VECTOR_BYTES.ilog2()))
    }

    /// As [`Self::cost`], where each column is looked up apart. Several in a thread hide each other's latency.
    pub(super) fn lookup_cost(&self, width: u32) -> f64 {
        let is_large = self.problem.dst().desc.len() >= FEWEST_FOR_SEVERAL_LOOKUPS;
        f64::from(width.abs_diff(if is_large { MAX_LOOKUPS } else { 1 }))
    }

    /// A program that defines only `OutputIndexer`. The caller adds the rest of its definitions and arguments.
    pub(super) fn program(&self, file: &'static str, width: u32) -> Program {
        self.program_in_runs(file, width, 1)
    }

    /// As [`Self::program`], where a thread takes `run` neighbouring positions of the last row axis.
    pub(super) fn program_in_runs(&self, file: &'static str, width: u32, run: usize) -> Program {
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        let (rows, vectors) =
            (&self.axes[..self.axes.len() - 1], self.epilogue.columns().div_ceil(width as usize));
        let row_run = if self.transposes { 32 } else { 1 };
        let has_huge_source = self.problem.op().operands().into_iter().any(|src| self.source(src).is_huge());
        definitions.int("THREADS", THREADS).int("WIDTH", width).int("AXES", rows.len());
        self.epilogue.emit_as(
            "Epilogue",
            self.epilogue.is_huge() || has_huge_source,
            &mut definitions,
            &mut arguments,
        );
        definitions.include("output_indexer.cuh").alias(
            "OutputIndexer",
            format!("OutputIndexerOf<Epilogue, AXES, THREADS, WIDTH, {row_run}, {run}>"),
        );
        let line = rows[rows.len() - 1].extent;
        arguments.extents(rows).divisor(vectors).divisor(line.div_ceil(run));
        let runs = self.epilogue.rows() / line.max(1) * line.div_ceil(run);
        Program {
            file,
            implementation: format!("{file}:{width}"),
            definitions,
            arguments,
            blocks: (runs.next_multiple_of(row_run) * vectors).div_ceil(THREADS),
            threads: THREADS,
            shared_bytes: 0,
            prepass: None,
        }
    }
}
