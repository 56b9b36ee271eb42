//! csrc/cuda/reduce.cu.

use super::Template;
use super::reducer::{self, ReduceOp, Reducer, Slices, THREADS, ThreadGroup};
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::Axis;
use crate::error::Result;
use crate::op::{Op, Problem, Reduction};

pub(super) struct Reduce;

pub(super) struct Job<'a> {
    /// Its columns are along the axis that is fastest in memory, whether that is kept or reduced.
    source: Source<'a>,
    epilogue: Epilogue,
    reducer: Reducer,
    kind: Reduction,
    /// How many of the source's row axes are kept. They come first.
    kept: usize,
    columns_reduce: bool,
    in_integers: bool,
    multiprocessors: usize,
}

impl Job<'_> {
    /// The vectors of `width` columns that one thread group reduces.
    fn terms(&self, width: usize) -> usize {
        let rows: usize = self.source.indexer.rows[self.kept..].iter().map(|axis| axis.extent).product();
        if self.columns_reduce { rows * self.source.columns() / width } else { rows }
    }

    fn groups(&self, width: usize) -> usize {
        self.epilogue.rows() * self.epilogue.columns().div_ceil(width)
    }

    fn group(&self, width: usize, size: u32) -> ThreadGroup {
        ThreadGroup::new(size, (!self.columns_reduce).then(|| width * self.source.operand.dtype().size()))
    }
}

impl Template<2> for Reduce {
    const NAME: &'static str = "reduce";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Op::Reduce { ref src, kind } = *problem.op() else { return Ok(None) };
        let is_reduced = |axis: usize| problem.dst().dims().get(axis) == Some(&1);
        let innermost = Axis::innermost(&src.desc);
        let columns_reduce = is_reduced(innermost.fastest);

        let kept = (0..src.desc.rank()).filter(|&axis| !is_reduced(axis) && axis != innermost.fastest);
        let kept = Axis::merged(src.layouts(), kept);
        let mut reduced =
            Axis::merged(src.layouts(), src.desc.memory_order().into_iter().filter(|&axis| is_reduced(axis)));
        let columns = reduced.pop_if(|_| columns_reduce).unwrap_or(innermost);
        if reduced.is_empty() {
            reduced.push(Axis::NONE);
        }
        let op = match kind {
            Reduction::Mean | Reduction::Sum => ReduceOp::Sum,
            Reduction::Max => ReduceOp::Max,
            Reduction::Min => ReduceOp::Min,
            Reduction::AbsMax => ReduceOp::AbsMax,
        };
        let reducer = Reducer::new(
            op,
            src,
            src.desc.len() / problem.dst().desc.len().max(1),
            problem.computes_in_integers(),
        );
        Ok(Some(Job {
            kept: kept.len(),
            source: Source::new(src, [kept, reduced].concat(), columns),
            epilogue: Epilogue::along(reducer.chain(problem)?, innermost.fastest),
            reducer,
            kind,
            columns_reduce,
            in_integers: problem.computes_in_integers(),
            multiprocessors: target.multiprocessors,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 2> {
        Space::new(
            Self::NAME,
            [Knob::new("width", &[1, 2, 4, 8, 16]), Knob::new("group_size", ThreadGroup::SIZES)],
        )
        .require("a row is whole vectors that are one load and fit in registers", |[width, _]| {
            reducer::fits(&job.source, &job.epilogue, width as usize)
        })
        .require("most of a thread group has a term", |[width, group]| {
            group == 1 || (group as usize) < 2 * job.terms(width as usize)
        })
    }

    /// Wide loads are best, but a small problem ends sooner when each thread has few results to finish.
    fn cost(job: &Job<'_>, [width, group]: [u32; 2]) -> f64 {
        let is_small = job.source.operand.desc.span_bytes() < 4096 * job.multiprocessors;
        let misfit = width.ilog2().abs_diff(if is_small { 2 } else { 3 });
        let (width, multiprocessors) = (width as usize, job.multiprocessors);
        // Neighbouring groups should read two whole sectors of each row together, which a large group prevents.
        let together = THREADS / group as usize * width * job.source.operand.dtype().size();
        let is_scattered = !is_small && !job.columns_reduce && together < 64;
        f64::from(16 * misfit + 4 * u32::from(is_scattered))
            + job.group(width, group).cost(job.groups(width), job.terms(width), multiprocessors)
    }

    fn build(job: &Job<'_>, [width, size]: [u32; 2]) -> Result<Program> {
        let (Job { source, epilogue, .. }, width) = (job, width as usize);
        let (group, terms) = (job.group(width, size), job.terms(width));
        let slices = Slices::new(group, job.groups(width), terms, job.multiprocessors);
        // The extreme of a single byte has two parts.
        let part_bytes = width.max(2) * if job.in_integers { 8 } else { 4 };
        Ok(slices.launches(1, |launch| {
            let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
            definitions
                .int("THREADS", THREADS)
                .int("WIDTH", width)
                .int("BATCH", reducer::batch(source, width, terms.div_ceil(size as usize)))
                .int("KEPT", job.kept)
                .int("REDUCED", source.indexer.rows.len() - job.kept)
                .flag("COLUMNS_REDUCE", job.columns_reduce);
            source.emit_after(epilogue, &mut definitions, &mut arguments);
            job.reducer.emit(&mut definitions);
            definitions.line(format_args!("constexpr ReduceOp REDUCE_OP = {};", job.reducer.op.name()));

            let factor = if job.kind == Reduction::Mean { 1.0 / job.terms(1) as f64 } else { 1.0 };
            arguments.extents(&source.indexer.rows).divisor(source.columns().div_ceil(width));
            slices.emit(launch, part_bytes, &mut definitions, &mut arguments);
            arguments.value(terms as u64).value(factor as f32);
            Program {
                file: "reduce",
                implementation: format!("reduce:{size}x{width}"),
                definitions,
                arguments,
                blocks: if launch == 0 { slices.all_blocks() } else { slices.blocks },
                threads: THREADS,
                shared_bytes: group.shared_bytes(part_bytes),
                prepass: None,
            }
        }))
    }
}
