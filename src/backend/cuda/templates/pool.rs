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

/// The most registers for the loads of a tile of several windows, and the most results that it may have.
const MAX_TILE_WORDS: usize = 64;
const MAX_TILE_VALUES: u32 = 64;

/// The channels of a thread, and its windows down and across.
type Setting = [u32; 3];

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
    fn tiles(&self, [_, down, across]: Setting) -> [usize; 2] {
        [self.result_size[0].div_ceil(down as usize), self.result_size[1].div_ceil(across as usize)]
    }

    fn blocks(&self, setting: Setting) -> usize {
        let ([down, across], images) = (self.tiles(setting), self.source.operand.dims()[0]);
        (images * down * across * self.epilogue.columns().div_ceil(setting[0] as usize)).div_ceil(THREADS)
    }

    /// The pixels that a thread reads.
    fn loads(&self, [_, down, across]: Setting) -> usize {
        let (Window { kernel, stride, .. }, pixels) = (self.window, [down, across]);
        let span = |axis: usize| (pixels[axis] as usize - 1) * stride[axis] + kernel[axis];
        span(0).saturating_mul(span(1))
    }

    fn can_tile(&self, setting @ [width, down, across]: Setting) -> bool {
        let overlaps = |axis: usize| self.window.stride[axis] < self.window.kernel[axis];
        let words = self.loads(setting).saturating_mul(self.source.fetched_words(width as usize));
        down * across == 1
            || self.window.dilation == [1; 2]
                && (down == 1 || overlaps(0))
                && (across == 1 || overlaps(1))
                && words <= MAX_TILE_WORDS
                && down * across * width <= MAX_TILE_VALUES
    }
}

impl Template<3> for Pool {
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

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 3> {
        let knobs = [
            Knob::new("width", &[1, 2, 4, 8, 16]),
            Knob::new("pixels_y", &[1, 2, 4]),
            Knob::new("pixels_x", &[1, 2]),
        ];
        Space::new(Self::NAME, knobs)
            .added_from(1)
            .require(
                "the channels are whole vectors that are one load and fit in registers",
                |[width, ..]| reducer::fits(&job.source, &job.epilogue, width as usize),
            )
            .require("the windows of a tile overlap, and fit in registers", |setting| job.can_tile(setting))
    }

    /// The work for each value, while every multiprocessor has a block. Past 8 channels, the registers cost more.
    fn cost(job: &Job<'_>, setting @ [width, down, across]: Setting) -> f64 {
        let loads = job.loads(setting) as f64 / f64::from(down * across);
        let work = (loads + 4.0) * (1.0 + 4.0 / f64::from(width.min(8))) + f64::from(width / 16);
        // Windows two apart share too little to repay a tile's registers.
        let work = if down * across > 1 && job.window.stride != [1; 2] { 2.0 * work } else { work };
        let idleness = job.multiprocessors as f64 / job.blocks(setting).max(1) as f64;
        if width > 4 || down * across > 1 { work * idleness.max(1.0) } else { work }
    }

    fn build(job: &Job<'_>, setting @ [width, down, across]: Setting) -> Result<Program> {
        let (Job { source, epilogue, kind, window, .. }, width) = (job, width as usize);
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        let desc = &source.operand.desc;
        definitions
            .int("THREADS", THREADS)
            .int("WIDTH", width)
            .int("BATCH", reducer::batch(source, width, window.taps()))
            .window(window)
            .pair("PIXELS", [down as usize, across as usize])
            .flag("AVERAGES", *kind != Pooling::Max)
            .flag("COUNTS_PADDING", *kind == Pooling::AverageWithPadding)
            .flag("REPEATS_EDGE", *kind == Pooling::Max && window.dilation == [1; 2] && !desc.is_empty())
            .flag("CHANNELS_LAST", Axis::innermost(desc).fastest == 1);
        source.emit_after(epilogue, &mut definitions, &mut arguments);
        job.reducer.emit(&mut definitions);

        let image = [2, 3].map(|axis| desc.dims()[axis]);
        let padded = [0, 1].map(|axis| window.pad_before[axis] + image[axis] + window.pad_after[axis]);
        arguments.divisor(epilogue.columns().div_ceil(width));
        let tiles = job.tiles(setting);
        arguments.divisor(tiles[0]).divisor(tiles[1]);
        arguments.value([job.result_size, image, padded].map(|size| size.map(|length| length as u32)));
        arguments.defer(Deferred::Direction);
        Ok(Program {
            file: "pool",
            implementation: format!("pool:{down}x{across}x{width}"),
            definitions,
            arguments,
            blocks: job.blocks(setting),
            threads: THREADS,
            shared_bytes: 0,
            prepass: None,
        })
    }
}
