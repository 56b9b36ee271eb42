//! csrc/cuda/depthwise/.

use super::Template;
use super::product::{Product, column_table, corrections};
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Varying;
use crate::backend::cuda::program::{Address, Arguments, Deferred, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::Axis;
use crate::error::{Result, error};
use crate::op::{Op, Problem, Window};
use crate::tensor::Tensor;

const THREADS: usize = 128;

/// The most channels of a thread.
const MAX_WIDTH: usize = 4;

/// The taps that one dp4a takes.
const DP4A_TAPS: usize = 4;

/// The limit on the estimate of [`Tile::registers`], which leaves the compiler room below a thread's 255.
const MAX_REGISTERS: usize = 200;

/// The most instructions in a kernel, which is fully unrolled. A longer one compiles slowly and misses the instruction
/// cache.
const MAX_INSTRUCTIONS: usize = 3000;

/// The value of `ahead` that loads every line at once.
const WHOLE_PATCH: usize = 1024;

pub(super) struct Depthwise;

pub(super) struct Job<'a> {
    product: Product<'a>,
    source: Source<'a>,
    window: Window,
    result_size: [usize; 2],
    /// The pixels of the result between windows whose taps fall on one grid.
    step: [usize; 2],
    /// The taps between those windows.
    advance: [usize; 2],
    /// Whether the image's size is compiled in.
    is_fixed: bool,
    multiprocessors: usize,
}

/// The pixels and channels that one thread computes.
struct Tile<'a> {
    job: &'a Job<'a>,
    channels: usize,
    size: [usize; 2],
    /// The most lines of the source that are loaded before they are needed.
    ahead: usize,
}

impl Job<'_> {
    fn tile(&self, setting: [u32; 4]) -> Tile<'_> {
        let [channels, rows, columns, ahead] = setting.map(|knob| knob as usize);
        Tile { job: self, channels, size: [rows, columns], ahead }
    }

    pub(super) fn tiles_in_image(&self, setting: [u32; 4]) -> usize {
        self.tile(setting).counts().iter().product()
    }

    /// Whether the window's last row would be a row group by itself, and is packed horizontally. See taps.cuh.
    fn last_row_is_horizontal(&self) -> bool {
        self.window.kernel[0] % DP4A_TAPS == 1
    }

    fn row_groups(&self) -> usize {
        (self.window.kernel[0] - usize::from(self.last_row_is_horizontal())).div_ceil(DP4A_TAPS)
    }

    /// The words that hold a channel's weights, and so the dp4a instructions for a value.
    fn filter_words(&self) -> usize {
        let width = self.window.kernel[1];
        self.row_groups() * width + if self.last_row_is_horizontal() { width.div_ceil(DP4A_TAPS) } else { 0 }
    }

    /// The length of each table of channels, which is whole vectors of any width.
    fn padded_channels(&self) -> usize {
        self.source.columns().next_multiple_of(MAX_WIDTH)
    }

    /// The layout of `Params::weights`.
    fn packed_weights(&self, centred: &Tensor) -> Result<Tensor> {
        let ([height, width], channels) = (self.window.kernel, self.padded_channels());
        let byte_of =
            |tap: usize, taps: usize| DP4A_TAPS + tap - taps.min((tap + 1).next_multiple_of(DP4A_TAPS));
        let mut packed = vec![0_u8; self.filter_words() * channels * DP4A_TAPS];
        for (index, &weight) in centred.bytes().iter().enumerate() {
            let (channel, y, x) = (index / (height * width), index / width % height, index % width);
            let (word, byte) = match y / DP4A_TAPS < self.row_groups() {
                true => (x, byte_of(y, height)),
                false => (x / DP4A_TAPS, byte_of(x, width)),
            };
            packed[((y / DP4A_TAPS * width + word) * channels + channel) * DP4A_TAPS + byte] = weight;
        }
        Tensor::new(&[packed.len()], &packed)
    }
}

impl Tile<'_> {
    /// The source's pixels under it, along each axis.
    fn patch(&self) -> [usize; 2] {
        [0, 1].map(|axis| (self.size[axis] - 1) * self.job.advance[axis] + self.job.window.kernel[axis])
    }

    /// The number of tiles in an image, along each axis.
    fn counts(&self) -> [usize; 2] {
        let Job { result_size, step, .. } = self.job;
        [0, 1].map(|axis| result_size[axis].div_ceil(self.size[axis] * step[axis]) * step[axis])
    }

    fn threads(&self) -> usize {
        let [images, channels] = [0, 1].map(|axis| self.job.source.operand.dims()[axis]);
        images * self.counts()[0] * self.counts()[1] * channels.div_ceil(self.channels)
    }

    /// An `Axis` of span.cuh.
    fn axis(&self, axis: usize) -> Definitions {
        let Job { window, source, result_size, step, advance, is_fixed, .. } = self.job;
        let fixed = |value: usize| if *is_fixed { value } else { 0 };
        let mut members = Definitions::default();
        members
            .int("TILE", self.size[axis])
            .int("STEP", step[axis])
            .int("ADVANCE", advance[axis])
            .int("KERNEL", window.kernel[axis])
            .int("STRIDE", window.stride[axis])
            .int("DILATION", window.dilation[axis])
            .int("PAD", window.pad_before[axis])
            .int("TILES", fixed(self.counts()[axis]))
            .int("LENGTH", fixed(source.operand.dims()[2 + axis]))
            .int("RESULTS", fixed(result_size[axis]));
        members
    }

    fn registers(&self) -> usize {
        const ADDRESSES: usize = 24;
        let ([rows, columns], job) = (self.patch(), self.job);
        let filter = job.filter_words() + 3;
        let later_rows =
            job.window.kernel[0].saturating_sub(DP4A_TAPS + usize::from(job.last_row_is_horizontal()));
        let live_accumulators = self.size[1] * self.size[0].min(later_rows);
        let fetched = job.product.epilogue.fetched_words(self.channels);
        rows.min(self.ahead) * columns
            + self.channels * (columns + filter + live_accumulators)
            + fetched
            + ADDRESSES
    }

    fn instructions(&self) -> usize {
        const SETUP: usize = 50;
        let ([rows, columns], job) = (self.patch(), self.job);
        let value = job.filter_words() + 2 + job.product.epilogue.instructions();
        SETUP
            + rows * columns * (1 + self.channels)
            + self.size[0] * self.size[1] * (6 + self.channels * value)
    }
}

impl Template<4> for Depthwise {
    const NAME: &'static str = "depthwise";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Op::Conv(conv) = problem.op() else { return Ok(None) };
        if conv.weights.dims()[..2] != [conv.groups, 1] {
            return Ok(None);
        }
        let Some(mut product) = Product::of_integers(problem)? else { return Ok(None) };
        product.epilogue.tabulate(0);
        product.constant_weights()?;
        let Window { stride, dilation, .. } = conv.window;
        if conv.groups.max(dilation[0] * stride[0]).max(dilation[1] * stride[1]) > 1 << 24 {
            return Err(error!(Unsupported, "the channels, or a stride times its dilation, are over 2^24"));
        }
        let common = [0, 1].map(|axis| greatest_common_divisor(stride[axis], dilation[axis]));
        Ok(Some(Job {
            product,
            source: Source::image(&conv.src),
            window: conv.window,
            result_size: [2, 3].map(|axis| problem.dst().dims()[axis]),
            step: [0, 1].map(|axis| dilation[axis] / common[axis]),
            advance: [0, 1].map(|axis| stride[axis] / common[axis]),
            is_fixed: true,
            multiprocessors: target.multiprocessors,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 4> {
        const SIDES: &[u32] = &[1, 2, 4, 7, 8];
        let knobs = [
            Knob::new("width", &[1, 2, MAX_WIDTH as u32]),
            Knob::new("pixels_y", SIDES),
            Knob::new("pixels_x", SIDES),
            Knob::new("ahead", &[2, 3, WHOLE_PATCH as u32]),
        ];
        Space::new(Self::NAME, knobs)
            .require("a thread's channels are one load", |[width, ..]| {
                width as usize <= job.source.vector() && (width as usize) < 2 * job.source.columns()
            })
            .require("a tile lies in the image, and its windows leave no gaps", |setting| {
                job.tile(setting).size.into_iter().enumerate().all(|(axis, side)| {
                    let fits = !job.is_fixed || side <= job.result_size[axis].div_ceil(job.step[axis]);
                    side == 1 || fits && job.advance[axis] <= job.window.kernel[axis]
                })
            })
            .require("a tile fits in registers and in the instruction cache", |setting| {
                let tile = job.tile(setting);
                tile.registers() <= MAX_REGISTERS && tile.instructions() <= MAX_INSTRUCTIONS
            })
            .prefer("only tall windows are loaded in parts", |setting| {
                let tile = job.tile(setting);
                tile.ahead == WHOLE_PATCH
                    || job.window.kernel[0] > DP4A_TAPS && tile.ahead + 3 <= tile.patch()[0]
            })
    }

    /// The instructions that a scheduler issues, and more for the stalls that few warps cannot hide.
    fn cost(job: &Job<'_>, setting: [u32; 4]) -> f64 {
        const SCHEDULERS: usize = 4;
        const REGISTERS_IN_LANE: usize = 512;
        let tile = job.tile(setting);
        let warps = tile.threads().div_ceil(32 * SCHEDULERS * job.multiprocessors).max(1);
        let resident = (REGISTERS_IN_LANE / tile.registers()).min(warps);
        (warps * tile.instructions()) as f64 * (1.0 + 1.0 / resident as f64)
    }

    fn generalize(job: &mut Job<'_>, _: &mut [u32; 4]) {
        job.is_fixed = false;
        job.product.epilogue.generalize(Varying::Axes);
    }

    fn build(job: &Job<'_>, setting: [u32; 4]) -> Result<Program> {
        let (Job { product, source, .. }, tile) = (job, job.tile(setting));
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        let desc = &source.operand.desc;
        let is_huge = product.epilogue.is_huge() || tile.threads() >= 1 << 30;
        let [line, pixel] = [if job.is_fixed { desc.strides()[2] } else { 0 }, desc.strides()[3]];
        definitions
            .int("THREADS", THREADS)
            .int("WIDTH", tile.channels)
            .structure("Y", &tile.axis(0))
            .structure("X", &tile.axis(1))
            .int("LINES_AHEAD", tile.ahead.min(tile.patch()[0]))
            .flag("LAST_ROW_IS_HORIZONTAL", job.last_row_is_horizontal())
            .int("CHANNELS", source.columns())
            .flag("CHANNELS_LAST", Axis::innermost(desc).fastest == 1)
            .line(format_args!("constexpr s64 LINE_STRIDE = {line}, PIXEL_STRIDE = {pixel};"))
            .flag("FIXED_IMAGE", job.is_fixed)
            .flag("FLAT", job.is_fixed && !is_huge && product.epilogue.is_flat());

        product.epilogue.emit_as("Epilogue", is_huge, &mut definitions, &mut arguments);
        source.emit("Source", &mut definitions, &mut arguments);

        let centred = product.centred_weights()?;
        arguments.pointer(Address::Constant(job.packed_weights(&centred)?));
        arguments.pointer(column_table(&corrections(&centred, 1), job.padded_channels())?);
        for values in [&product.scales, &product.offsets] {
            arguments.pointer(column_table(values, job.padded_channels())?);
        }
        for axis in [0, 1] {
            let lengths = [desc.dims()[2 + axis], job.result_size[axis]];
            arguments.divisor(tile.counts()[axis]).value(lengths.map(|length| length as u32));
        }
        arguments.defer(Deferred::Direction);
        Ok(Program {
            file: "depthwise/depthwise",
            implementation: format!("depthwise:{}x{}x{}", tile.size[0], tile.size[1], tile.channels),
            definitions,
            arguments,
            blocks: tile.threads().div_ceil(THREADS),
            threads: THREADS,
            shared_bytes: 0,
            prepass: None,
        })
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
