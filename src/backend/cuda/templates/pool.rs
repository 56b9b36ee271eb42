//! csrc/cuda/pool.cu.

use super::Template;
use super::reducer::{self, ReduceOp, Reducer, THREADS};
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::{Arguments, Deferred, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::Axis;
use crate::error::{Result, error};
use crate::op::{Op, Pooling, Problem, Window};

pub(super) struct Pool;

pub(super) struct Job<'a> {
    source: Source<'a>,
    epilogue: Epilogue,
    reducer: Reducer,
    kind: Pooling,
    window: Window,
    result_size: [usize; 2],
    multiprocessors: usize,
}

impl Job<'_> {
    fn blocks(&self, width: usize) -> usize {
        (self.epilogue.rows() * self.epilogue.columns().div_ceil(width)).div_ceil(THREADS)
    }
}

impl Template<1> for Pool {
    const NAME: &'static str = "pool";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Op::Pool { ref src, kind, window } = *problem.op() else { return Ok(None) };
        if window.taps() >= 1 << 31 {
            return Err(error!(Unsupported, "the window has {} taps; the limit is 2^31", window.taps()));
        }
        // A dilated window can step over the whole image.
        let may_be_empty = src.desc.is_empty() || window.dilation != [1; 2] && window.is_padded();
        let op = if kind == Pooling::Max { ReduceOp::Max } else { ReduceOp::Sum };
        let reducer = Reducer::new(op, src, if may_be_empty { 0 } else { window.taps() }, false);
        Ok(Some(Job {
            source: Source::image(src),
            epilogue: Epilogue::along(reducer.chain(problem)?, 1),
            reducer,
            kind,
            window,
            result_size: [2, 3].map(|axis| problem.dst().dims()[axis]),
            multiprocessors: target.multiprocessors,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 1> {
        Space::new(Self::NAME, [Knob::new("width", &[1, 2, 4, 8, 16])])
            .require("the channels are whole vectors that are one load and fit in registers", |[width]| {
                reducer::fits(&job.source, &job.epilogue, width as usize)
            })
    }

    /// Wide loads are best while they give every multiprocessor a block. Past 8 channels, the registers cost more.
    fn cost(job: &Job<'_>, [width]: [u32; 1]) -> f64 {
        let leaves_some_idle = width > 4 && job.blocks(width as usize) < job.multiprocessors;
        if leaves_some_idle || width > 8 { f64::from(width) } else { -f64::from(width) }
    }

    fn build(job: &Job<'_>, [width]: [u32; 1]) -> Result<Program> {
        let (Job { source, epilogue, kind, window, .. }, width) = (job, width as usize);
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        let desc = &source.operand.desc;
        definitions
            .int("THREADS", THREADS)
            .int("WIDTH", width)
            .int("BATCH", reducer::batch(source, width, window.taps()))
            .window(window)
            .flag("AVERAGES", *kind != Pooling::Max)
            .flag("COUNTS_PADDING", *kind == Pooling::AverageWithPadding)
            .flag("REPEATS_EDGE", *kind == Pooling::Max && window.dilation == [1; 2] && !desc.is_empty())
            .flag("CHANNELS_LAST", Axis::innermost(desc).fastest == 1);
        source.emit_after(epilogue, &mut definitions, &mut arguments);
        job.reducer.emit(&mut definitions);

        let image = [2, 3].map(|axis| desc.dims()[axis]);
        let padded = [0, 1].map(|axis| window.pad_before[axis] + image[axis] + window.pad_after[axis]);
        arguments.divisor(epilogue.columns().div_ceil(width));
        arguments.divisor(job.result_size[0]).divisor(job.result_size[1]);
        arguments.value([image, padded].map(|size| size.map(|length| length as u32)));
        arguments.defer(Deferred::Direction);
        Ok(Program {
            file: "pool",
            implementation: format!("pool:{width}"),
            definitions,
            arguments,
            blocks: job.blocks(width),
            threads: THREADS,
            shared_bytes: 0,
            prepass: None,
        })
    }
}
