//! The host side of reducer.cuh, thread_group.cuh and slices.cuh, which pooling, reductions, norms and softmax share.

use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::{Address, Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::codegen::{Axis, Chain};
use crate::error::Result;
use crate::op::{Operand, Problem};

pub(super) const THREADS: usize = 256;

/// The registers that a thread's loads in flight may take.
const FETCHED_WORDS: usize = 52;

/// A sum of fewer bytes than this, less their zero points, fits in 32 bits.
const MAX_BYTE_TERMS: usize = 1 << 23;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ReduceOp {
    Sum,
    Max,
    Min,
    AbsMax,
}

impl ReduceOp {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Sum => "ReduceOp::SUM",
            Self::Max => "ReduceOp::MAX",
            Self::Min => "ReduceOp::MIN",
            Self::AbsMax => "ReduceOp::ABS_MAX",
        }
    }
}

/// The choice among the reducers of reducer.cuh.
pub(super) struct Reducer {
    pub op: ReduceOp,
    /// The source's scale, if its bytes are reduced as they are stored.
    byte_scale: Option<f32>,
}

impl Reducer {
    /// `terms` is the most that one result has, or 0 if a result may have none.
    pub(super) fn new(op: ReduceOp, src: &Operand, terms: usize, in_integers: bool) -> Self {
        let packs = op != ReduceOp::AbsMax
            && src.dtype().is_int8()
            && !in_integers
            && (1..MAX_BYTE_TERMS).contains(&terms);
        Self { op, byte_scale: src.fixed_quant().filter(|_| packs).map(|quant| quant.scale) }
    }

    pub(super) fn chain(&self, problem: &Problem) -> Result<Chain> {
        if self.byte_scale.is_some() { Chain::after_finite_op(problem) } else { Chain::after_op(problem) }
    }

    /// Defines `Reducer`, after `Epilogue`, `Source` and `WIDTH`.
    pub(super) fn emit(&self, definitions: &mut Definitions) {
        let reducer = match (self.op, self.byte_scale) {
            (op, None) => format!("NumberReducer<{}, Source, Epilogue::Number, WIDTH>", op.name()),
            (ReduceOp::Sum, _) => "ByteSum<Source, WIDTH>".into(),
            (op, Some(scale)) => {
                let stored =
                    if (op == ReduceOp::Max) == (scale >= 0.0) { ReduceOp::Max } else { ReduceOp::Min };
                format!("ByteExtreme<{}, Source, WIDTH>", stored.name())
            }
        };
        definitions.include("reducer.cuh").alias("Reducer", reducer);
    }
}

/// How many of its `terms` a thread loads at once: batches of even size, as few as its registers allow.
pub(super) fn batch(source: &Source<'_>, width: usize, terms: usize) -> usize {
    let (most, terms) = ((FETCHED_WORDS / source.fetched_words(width)).clamp(1, 16), terms.max(1));
    terms.div_ceil(terms.div_ceil(most))
}

/// Whether the source's rows are whole vectors of `width`, each one load, and a thread can hold the chain's too.
pub(super) fn fits(source: &Source<'_>, epilogue: &Epilogue, width: usize) -> bool {
    let is_one_load = width <= source.vector() && source.columns().is_multiple_of(width);
    width == 1 || is_one_load && epilogue.fetched_words(width) <= FETCHED_WORDS
}

/// The threads that work on one result.
#[derive(Clone, Copy)]
pub(super) struct ThreadGroup {
    size: usize,
    spacing: usize,
}

impl ThreadGroup {
    pub(super) const SIZES: &'static [u32] = &[1, 2, 4, 8, 16, 32, 64, 128, 256];

    /// `interleaved_bytes` is what a thread reads at once, if neighbouring groups read neighbouring memory.
    pub(super) fn new(size: u32, interleaved_bytes: Option<usize>) -> Self {
        const LINE_BYTES: usize = 128;
        let spacing = interleaved_bytes.map_or(1, |bytes| (LINE_BYTES / bytes).clamp(1, 32));
        Self { size: size as usize, spacing: spacing.min(THREADS / size as usize) }
    }

    /// A group that reads one row of `source`, an element or a vector at a time.
    pub(super) fn along_rows(size: u32, source: &Source<'_>) -> Self {
        let desc = &source.operand.desc;
        let rows_are_interleaved = Axis::innermost(desc).fastest != source.indexer.columns.fastest;
        Self::new(size, rows_are_interleaved.then(|| desc.dtype().size()))
    }

    /// It is lower for a size that fills the GPU with threads that each have several of a group's `terms`. A group
    /// whose own threads read neighbouring memory should also be wide enough to read whole cache lines.
    pub(super) fn cost(self, groups: usize, terms: usize, multiprocessors: usize) -> f64 {
        let to_fill = (512 * multiprocessors).div_ceil(groups.max(1));
        let best = if self.spacing == 1 { to_fill.max(terms / 8).max(8) } else { to_fill };
        f64::from(self.size.ilog2().abs_diff(best.min(terms / 4).next_power_of_two().ilog2()))
    }

    pub(super) fn blocks(self, groups: usize) -> usize {
        groups.div_ceil(THREADS / self.size)
    }

    /// The shared memory that it takes to reduce `bytes` from each thread.
    pub(super) fn shared_bytes(self, bytes: usize) -> usize {
        if self.size * self.spacing > 32 { THREADS * bytes } else { 0 }
    }

    /// Defines `ThreadGroup`.
    pub(super) fn emit(self, definitions: &mut Definitions) {
        definitions
            .include("thread_group.cuh")
            .alias("ThreadGroup", format!("ThreadGroupOf<{THREADS}, {}, {}>", self.size, self.spacing));
    }
}

/// How the terms of long reductions are dealt out among blocks.
pub(super) struct Slices {
    group: ThreadGroup,
    /// The blocks in one slice.
    pub blocks: usize,
    count: usize,
}

impl Slices {
    /// There are enough slices to fill the GPU, as long as each thread has enough terms to pay for another launch.
    pub(super) fn new(group: ThreadGroup, groups: usize, terms: usize, multiprocessors: usize) -> Self {
        const TERMS_OF_A_THREAD: usize = 16;
        const FEWEST_SLICES: usize = 4;
        let blocks = group.blocks(groups);
        let count = (8 * multiprocessors / blocks.max(1)).min(terms / group.size / TERMS_OF_A_THREAD);
        Self { group, blocks, count: if count < FEWEST_SLICES { 1 } else { count } }
    }

    pub(super) fn is_sliced(&self) -> bool {
        self.count > 1
    }

    pub(super) fn all_blocks(&self) -> usize {
        self.blocks * self.count
    }

    /// Defines `ThreadGroup` and `IS_SLICED`, and appends a `Slices`. A group's partial results take `bytes` in all.
    pub(super) fn emit(
        &self,
        launch: usize,
        bytes: usize,
        definitions: &mut Definitions,
        arguments: &mut Arguments,
    ) {
        self.group.emit(definitions.flag("IS_SLICED", self.is_sliced()));
        let bytes = if self.is_sliced() { self.all_blocks() * THREADS / self.group.size * bytes } else { 0 };
        arguments
            .divisor(self.blocks)
            .pointer(Address::Workspace(0..bytes))
            .value([self.count as u32, launch as u32]);
    }

    /// The launches of a kernel with this many reductions in a row.
    pub(super) fn launches(&self, reductions: usize, launch: impl Fn(usize) -> Program) -> Program {
        let earlier = if self.is_sliced() { 0..reductions } else { 0..0 };
        let prepass =
            earlier.fold(None, |prepass, index| Some(Box::new(Program { prepass, ..launch(index) })));
        Program { prepass, ..launch(reductions) }
    }
}
