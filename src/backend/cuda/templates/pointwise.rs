//! csrc/cuda/pointwise.cu.

use super::Template;
use super::transpose::Transposition;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{Epilogue, VECTOR_BYTES, Varying};
use crate::backend::cuda::program::{Arguments, Deferred, Definitions, Program};
use crate::backend::{Knob, Space};
use crate::codegen::{Axis, Chain, Indexer};
use crate::error::Result;
use crate::op::{Op, Problem};
use crate::tensor::TensorDesc;

const THREADS: usize = 256;

/// The most registers for a thread's loads in flight. More would lower the occupancy.
const MAX_FETCHED_WORDS: usize = 64;

/// Along a shorter axis, a transposition gains nothing from its own order.
const SHORTEST_TRANSPOSED: usize = 8;

/// Tiles that waste more work than this are slower than none.
const MAX_TILE_COST: f64 = 3.0;

pub(super) struct Pointwise;

pub(super) struct Job<'a> {
    epilogue: Epilogue,
    tiled: Option<Transposition<'a>>,
    /// The size of the elements whose vectors are one access, if the problem is a transposition.
    transposed_size: Option<usize>,
    column_loads: u32,
    multiprocessors: usize,
}

impl Job<'_> {
    fn row_run(&self) -> usize {
        if self.transposed_size.is_some() { 32 } else { 1 }
    }

    fn blocks(&self, width: u32, vectors: u32) -> usize {
        let (vectors_in_row, rows, run) =
            (self.epilogue.columns().div_ceil(width as usize), self.epilogue.rows(), self.row_run());
        let is_stacked = self.column_loads != 0 || run > 1;
        let rows = if is_stacked { rows.next_multiple_of(run * vectors as usize) } else { rows };
        (rows * vectors_in_row).div_ceil(THREADS * vectors as usize)
    }
}

/// If the source and the result are contiguous along different axes, columns follow the one with the smaller elements,
/// which needs vectors more, and rows follow the other. That size is given too.
fn transposition(chain: &Chain, src: &TensorDesc) -> Option<(Indexer, usize)> {
    let [by_column, by_row] =
        if src.dtype().size() < chain.dst.dtype().size() { [src, &chain.dst] } else { [&chain.dst, src] };
    let columns = Axis::innermost(by_column);
    let rows = Axis::merged(
        chain.tensors(),
        by_row.memory_order().into_iter().filter(|&axis| axis != columns.fastest),
    );
    let is_contiguous = |axis: Axis, desc| axis.stride(desc) == 1 && axis.extent >= SHORTEST_TRANSPOSED;
    (src.dims() == chain.dst.dims()
        && is_contiguous(columns, by_column)
        && is_contiguous(rows[rows.len() - 1], by_row))
    .then(|| (Indexer { rows, columns }, by_column.dtype().size()))
}

impl Template<3> for Pointwise {
    const NAME: &'static str = "pointwise";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Op::Pointwise { src } = problem.op() else { return Ok(None) };
        let chain = Chain::from_source(problem, src)?;
        let tiled = Transposition::of(&chain, src);
        let (epilogue, transposed_size) = match transposition(&chain, &src.desc) {
            Some((indexer, size)) => (Epilogue::new(chain, indexer), Some(size)),
            None => (Epilogue::in_memory_order(chain), None),
        };
        let column_loads = if epilogue.rows() > 1 { epilogue.column_loads() } else { 0 };
        Ok(Some(Job {
            epilogue,
            tiled,
            transposed_size,
            column_loads,
            multiprocessors: target.multiprocessors,
        }))
    }

    fn space<'a>(job: &'a Self::Job<'_>) -> Space<'a, 3> {
        let epilogue = &job.epilogue;
        let knobs = [
            Knob::new("width", &[1, 2, 4, 8, 16]),
            Knob::new("vectors", &[1, 2, 4]),
            Knob::new("tile_columns", &[0, 4, 8, 16, 32, 64, 128, 256, 512, 1024]),
        ];
        Space::new(Self::NAME, knobs)
            .added_from(2)
            .require("a tile is for a transposition, which sets its own vectors", |[width, vectors, tile]| {
                tile == 0 || job.tiled.is_some() && width * vectors == 1
            })
            .prefer("a tile is mostly full", |[.., tile]| {
                tile == 0
                    || job.tiled.as_ref().is_some_and(|tiled| tiled.cost(tile as usize) <= MAX_TILE_COST)
            })
            .prefer("a vector is less than twice as long as a row", |[width, ..]| {
                (width as usize) < 2 * epilogue.columns()
            })
            .require("a thread's loads fit in its registers", |[width, vectors, _]| {
                let [all, own] =
                    [0, job.column_loads].map(|shared| epilogue.fetched_words_but(shared, width as usize));
                width * vectors == 1 || all + own * (vectors as usize - 1) <= MAX_FETCHED_WORDS
            })
    }

    /// A tile is best. Otherwise it is a 16-byte access to the widest tensor, and more of them for each thread once the GPU
    /// is full.
    fn cost(job: &Job<'_>, [width, vectors, tile]: [u32; 3]) -> f64 {
        if let Some(tiled) = job.tiled.as_ref().filter(|_| tile > 0) {
            return -tiled.cost(tile as usize).recip();
        }
        let widest =
            job.transposed_size.or(job.epilogue.element_sizes_but(job.column_loads).max()).unwrap_or(1)
                as u32;
        // Loads that a thread's rows share are usually f32, and 16 of each would take too many registers.
        let widest = if job.column_loads != 0 { widest.max(2) } else { widest };
        // A warp's stores coalesce only if each thread makes few, so a misaligned result narrows the vectors.
        let whole = (VECTOR_BYTES as u32 / widest).max(1);
        let is_narrow = job.transposed_size.is_none() && (job.epilogue.stored_vector() as u32) < whole / 2;
        let best_width = if is_narrow { 2 * job.epilogue.stored_vector() as u32 } else { whole };
        let most =
            if job.column_loads != 0 || is_narrow { 4 } else { 2 - u32::from(job.transposed_size.is_some()) };
        let fills = |vectors: &u32| {
            *vectors <= most && job.blocks(width, *vectors) >= 16 / *vectors as usize * job.multiprocessors
        };
        let best_vectors = [4, 2].into_iter().find(fills).unwrap_or(1);
        f64::from(4 * width.ilog2().abs_diff(best_width.ilog2()) + vectors.abs_diff(best_vectors))
    }

    fn generalize(job: &mut Job<'_>, setting: &mut [u32; 3]) {
        job.epilogue.generalize(Varying::Columns);
        job.column_loads = 0;
        // Each element is an access of its own, which takes a register.
        *setting = [4, 1, 0];
    }

    fn build(job: &Job<'_>, [width, vectors, tile]: [u32; 3]) -> Result<Program> {
        if let Some(tiled) = job.tiled.as_ref().filter(|_| tile > 0) {
            return Ok(tiled.program(tile as usize));
        }
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.int("THREADS", THREADS).int("WIDTH", width).int("VECTORS", vectors);
        definitions.int("COLUMN_LOADS", job.column_loads).int("ROW_RUN", job.row_run());
        job.epilogue.emit(&mut definitions, &mut arguments);
        arguments.divisor(job.epilogue.columns().div_ceil(width as usize)).defer(Deferred::Direction);
        Ok(Program {
            file: "pointwise",
            implementation: format!("pointwise:{vectors}x{width}"),
            definitions,
            arguments,
            blocks: job.blocks(width, vectors),
            threads: THREADS,
            shared_bytes: 0,
            prepass: None,
        })
    }
}
