//! csrc/cuda/strided_norm.cu.

use super::Template;
use super::reducer::{self, Slices, THREADS, ThreadGroup};
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::{Axis, Chain, Indexer};
use crate::error::Result;
use crate::op::{Normalization, Op, Operand, Problem};

/// The loads that a thread has in flight.
const BATCH: usize = 4;

/// The most elements in a vector.
const WIDEST: usize = 8;

/// With fewer lines side by side than this, a warp's loads are not coalesced either way.
const FEWEST_LINES: usize = 4;

/// The axis along which the lines of a norm or a softmax along `normalized` lie side by side in memory, if they do.
pub(super) fn line_axis(src: &Operand, normalized: usize) -> Option<Axis> {
    let axis = Axis::innermost(&src.desc);
    (axis.fastest != normalized && axis.extent >= FEWEST_LINES && axis.stride(&src.desc) == 1).then_some(axis)
}

pub(super) struct StridedNorm;

pub(super) struct Job<'a> {
    source: Source<'a>,
    epilogue: Epilogue,
    /// The kind of norm and its epsilon. A softmax has none.
    norm: Option<(Normalization, f32)>,
    /// The elements in a line.
    length: usize,
    /// Whether the normalized axis is the columns.
    is_contiguous: bool,
    multiprocessors: usize,
}

impl Job<'_> {
    fn outer_rows(&self) -> usize {
        self.epilogue.rows() / if self.is_contiguous { 1 } else { self.length.max(1) }
    }

    /// The thread groups that share an outer row.
    fn groups_in_row(&self, width: usize) -> usize {
        if self.is_contiguous { 1 } else { self.source.columns() / width }
    }

    fn groups(&self, width: usize) -> usize {
        self.outer_rows() * self.groups_in_row(width)
    }

    /// The vectors that a thread group reads in one pass.
    fn vectors(&self, width: usize) -> usize {
        self.length / if self.is_contiguous { width } else { 1 }
    }

    fn group(&self, width: usize, size: u32) -> ThreadGroup {
        let (Indexer { rows, .. }, desc) = (&self.source.indexer, &self.source.operand.desc);
        let vectors_adjoin = self.is_contiguous || rows[rows.len() - 1].stride(desc) == width;
        ThreadGroup::new(size, (!vectors_adjoin).then(|| width * desc.dtype().size()))
    }

    fn slices(&self, width: usize, size: u32) -> Slices {
        Slices::new(self.group(width, size), self.groups(width), self.vectors(width), self.multiprocessors)
    }
}

impl Template<2> for StridedNorm {
    const NAME: &'static str = "strided_norm";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let (src, axis, norm) = match *problem.op() {
            Op::Norm { ref src, kind, epsilon } => (src, src.desc.rank() - 1, Some((kind, epsilon))),
            Op::Softmax { ref src, axis } => (src, axis, None),
            _ => return Ok(None),
        };
        let normalized = Axis::of(&src.desc, axis);
        let (columns, last_row_axis) = match line_axis(src, axis) {
            Some(lines) => (lines, normalized),
            None if normalized.stride(&src.desc) == 1 => (normalized, Axis::NONE),
            None => return Ok(None),
        };
        let chain = Chain::after_op(problem)?;
        let outer =
            src.desc.memory_order().into_iter().filter(|&other| other != axis && other != columns.fastest);
        let rows = |outer: Vec<Axis>| [outer, vec![last_row_axis]].concat();
        let indexer = Indexer { rows: rows(Axis::merged(chain.tensors(), outer.clone())), columns };
        Ok(Some(Job {
            source: Source::new(src, rows(Axis::merged(src.layouts(), outer)), columns),
            epilogue: Epilogue::new(chain, indexer),
            norm,
            length: normalized.extent,
            is_contiguous: columns.fastest == axis,
            multiprocessors: target.multiprocessors,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 2> {
        Space::new(
            Self::NAME,
            [Knob::new("width", &[1, 2, 4, 8]), Knob::new("group_size", &[1, 2, 4, 8, 16, 32, 256])],
        )
        .require("the lines are whole vectors that are one load and fit in registers", |[width, _]| {
            reducer::fits(&job.source, &job.epilogue, width as usize)
        })
        .prefer("only a contiguous line has a whole block", |[_, size]| {
            job.is_contiguous == (size as usize == THREADS)
        })
        .prefer("contiguous lines are too few and long for a block each", |[_, size]| {
            !job.is_contiguous || job.slices(WIDEST, size).is_sliced()
        })
    }

    fn cost(job: &Job<'_>, [width, size]: [u32; 2]) -> f64 {
        let (groups, vectors) = (job.groups(width as usize), job.vectors(width as usize));
        job.group(width as usize, size).cost(groups, vectors, job.multiprocessors) - f64::from(16 * width)
    }

    fn build(job: &Job<'_>, [width, size]: [u32; 2]) -> Result<Program> {
        let (Job { source, epilogue, .. }, width) = (job, width as usize);
        let (group, (kind, epsilon)) = (job.group(width, size), job.norm.unzip());
        let slices = job.slices(width, size);
        let outer_axes = &source.indexer.rows[..source.indexer.rows.len() - 1];
        Ok(slices.launches(1 + usize::from(kind != Some(Normalization::Rms)), |launch| {
            let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
            definitions
                .int("THREADS", THREADS)
                .int("WIDTH", width)
                .int("BATCH", BATCH)
                .int("AXES", outer_axes.len());
            definitions
                .int("COLUMN_LOADS", if job.is_contiguous { 0 } else { epilogue.column_loads() })
                .flag("IS_CONTIGUOUS", job.is_contiguous)
                .flag("IS_SOFTMAX", kind.is_none())
                .flag("SUBTRACTS_MEAN", kind == Some(Normalization::Layer));
            source.emit_after(epilogue, &mut definitions, &mut arguments);
            arguments.extents(outer_axes).divisor(job.groups_in_row(width));
            slices.emit(launch, 2 * width * size_of::<f32>(), &mut definitions, &mut arguments);
            arguments.value([job.vectors(width), job.outer_rows()].map(|count| count as u64));
            arguments.value([epsilon.unwrap_or(0.0), 1.0 / job.length as f32]);
            Program {
                file: "strided_norm",
                implementation: format!("strided_norm:{size}x{width}"),
                definitions,
                arguments,
                blocks: slices.all_blocks(),
                threads: THREADS,
                shared_bytes: group.shared_bytes(width * size_of::<f32>()),
                prepass: None,
            }
        }))
    }
}
