//! csrc/cuda/strided_norm.cu.

use super::Template;
use super::reducer::{self, Slices, THREADS, ThreadGroup};
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::{Axis, Chain};
use crate::error::Result;
use crate::op::{Normalization, Op, Operand, Problem};

/// The loads that a thread has in flight.
const BATCH: usize = 4;

/// With fewer lines side by side than this, a warp's loads are not coalesced either way.
const FEWEST_LINES: usize = 8;

/// The axis along which a norm's lines lie side by side in memory, if they do.
pub(super) fn line_axis(src: &Operand) -> Option<Axis> {
    let axis = Axis::innermost(&src.desc);
    (axis.fastest + 1 < src.desc.rank() && axis.extent >= FEWEST_LINES && axis.stride(&src.desc) == 1)
        .then_some(axis)
}

pub(super) struct StridedNorm;

pub(super) struct Job<'a> {
    source: Source<'a>,
    epilogue: Epilogue,
    kind: Normalization,
    epsilon: f32,
    length: usize,
    multiprocessors: usize,
}

impl Job<'_> {
    fn outer_rows(&self) -> usize {
        self.epilogue.rows() / self.length.max(1)
    }

    fn groups(&self, width: usize) -> usize {
        self.outer_rows() * self.source.columns() / width
    }

    fn group(&self, width: usize, size: u32) -> ThreadGroup {
        ThreadGroup::new(size, Some(width * self.source.operand.dtype().size()))
    }
}

impl Template<2> for StridedNorm {
    const NAME: &'static str = "strided_norm";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Op::Norm { ref src, kind, epsilon } = *problem.op() else { return Ok(None) };
        let Some(columns) = line_axis(src) else { return Ok(None) };
        let normalized = Axis::of(&src.desc, src.desc.rank() - 1);
        let mut rows =
            Axis::merged(src.layouts(), (0..normalized.fastest).filter(|&axis| axis != columns.fastest));
        rows.push(normalized);
        Ok(Some(Job {
            source: Source::new(src, rows, columns),
            epilogue: Epilogue::along(Chain::after_op(problem)?, columns.fastest),
            kind,
            epsilon,
            length: normalized.extent,
            multiprocessors: target.multiprocessors,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 2> {
        Space::new(
            Self::NAME,
            [Knob::new("width", &[1, 2, 4, 8]), Knob::new("group_size", &[1, 2, 4, 8, 16, 32])],
        )
        .require("the lines are whole vectors that are one load and fit in registers", |[width, _]| {
            reducer::fits(&job.source, &job.epilogue, width as usize)
        })
    }

    fn cost(job: &Job<'_>, [width, size]: [u32; 2]) -> f64 {
        job.group(width as usize, size).cost(job.groups(width as usize), job.length, job.multiprocessors)
            - f64::from(16 * width)
    }

    fn build(job: &Job<'_>, [width, size]: [u32; 2]) -> Result<Program> {
        let (Job { source, epilogue, .. }, width) = (job, width as usize);
        let (group, subtracts_mean) = (job.group(width, size), job.kind == Normalization::Layer);
        let slices = Slices::new(group, job.groups(width), job.length, job.multiprocessors);
        let outer_axes = &source.indexer.rows[..source.indexer.rows.len() - 1];
        Ok(slices.launches(1 + usize::from(subtracts_mean), |launch| {
            let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
            definitions
                .int("THREADS", THREADS)
                .int("WIDTH", width)
                .int("BATCH", BATCH)
                .int("AXES", outer_axes.len());
            definitions.int("COLUMN_LOADS", epilogue.column_loads()).flag("SUBTRACTS_MEAN", subtracts_mean);
            source.emit_after(epilogue, &mut definitions, &mut arguments);
            arguments.extents(outer_axes).divisor(source.columns() / width);
            slices.emit(launch, 2 * width * size_of::<f32>(), &mut definitions, &mut arguments);
            arguments.value([job.length, job.outer_rows()].map(|count| count as u64));
            arguments.value([job.epsilon, 1.0 / job.length as f32]);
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
