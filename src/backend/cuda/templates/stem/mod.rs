//! csrc/cuda/stem/: a convolution of at most four channels, alone or between its quantization and a max pooling.

mod filters;
mod hopper;
mod tiling;

use self::filters::{Bank, Taps};
pub(super) use self::hopper::StemWgmma;
use self::tiling::Tiling;
use super::Template;
use super::product::Product;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{Epilogue, type_name};
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::{Axis, Chain};
use crate::error::{Result, error};
use crate::op::{Conv, Op, Pooling, Problem, Sequence, Window};

/// A pixel is a 32-bit word.
const MAX_CHANNELS: usize = 4;

/// The pixels that a thread reads at once.
const QUAD: usize = 4;

/// A patch holds every pixel between the taps, so it does not suit a window that reaches or strides further.
const MAX_REACH: usize = 32;

/// A pooling's taps are unrolled.
const MAX_POOL_TAPS: usize = 25;

pub(super) struct Stem;

/// Where the convolution's source comes from.
enum Reader<'a> {
    Stored(Source<'a>),
    /// Its columns run across the image.
    Quantized(Box<Epilogue>),
}

pub(super) struct Job<'a> {
    target: Target,
    sequence: Option<&'a Sequence>,
    reader: Reader<'a>,
    conv: &'a Conv,
    product: Product<'a>,
    zero_point: i32,
    /// Without a pooling it has one tap.
    pool_window: Window,
    pool: Option<Epilogue>,
    /// The last problem's.
    result_dims: &'a [usize],
}

impl<'a> Job<'a> {
    fn of_conv(problem: &'a Problem, target: &Target) -> Result<Option<Self>> {
        let Op::Conv(conv) = problem.op() else { return Ok(None) };
        let (src, window) = (&conv.src, &conv.window);
        if src.dims()[1] > MAX_CHANNELS || conv.groups > 1 {
            return Ok(None);
        }
        let Some(product) = Product::of_integers(problem)? else { return Ok(None) };
        product.constant_weights()?;
        let zero_point = src.zero_point().fixed();
        let zero_point =
            zero_point.ok_or_else(|| error!(Unsupported, "the source's zero point is a tensor"))?;
        let [batch, channels, y, columns] = [0, 1, 2, 3].map(|axis| Axis::of(&src.desc, axis));
        let source = Source::new(src, vec![batch, channels, y], columns);
        if src.desc.is_empty() || source.is_huge() || product.epilogue.is_huge() {
            return Err(error!(Unsupported, "the image is empty, or needs 64-bit indices"));
        }
        if (0..2).any(|axis| window.reach(axis).max(window.stride[axis]) > MAX_REACH) {
            return Err(error!(
                Unsupported,
                "the window reaches or strides over more than {MAX_REACH} pixels"
            ));
        }
        Ok(Some(Self {
            target: *target,
            sequence: None,
            reader: Reader::Stored(source),
            conv,
            product,
            zero_point,
            pool_window: Window::new([1; 2]),
            pool: None,
            result_dims: problem.dst().dims(),
        }))
    }

    fn after(self, quantize: &'a Problem) -> Result<Option<Self>> {
        let Op::Pointwise { src } = quantize.op() else { return Ok(None) };
        let quantizer = Epilogue::unstored(Chain::from_source(quantize, src)?, 3);
        Ok(Some(Self { reader: Reader::Quantized(Box::new(quantizer)), ..self }))
    }

    /// Takes a max pooling that passes bytes on as they are.
    fn before(self, pool: &'a Problem) -> Result<Option<Self>> {
        let Op::Pool { ref src, kind: Pooling::Max, window } = *pool.op() else { return Ok(None) };
        let (dst, quant) = (pool.dst(), src.fixed_quant());
        let keeps_bytes = pool.post_ops().is_empty()
            && src.dtype().is_int8()
            && (src.dtype(), quant) == (dst.dtype(), dst.fixed_quant())
            && quant.is_some_and(|quant| quant.scale > 0.0);
        let epilogue = Epilogue::along(Chain::after_op(pool)?, 1);
        let fits = window.dilation == [1; 2]
            && window.taps() <= MAX_POOL_TAPS
            && (0..2).all(|axis| window.stride[axis] <= window.kernel[axis])
            && !epilogue.is_huge();
        let pooled = Self { pool_window: window, pool: Some(epilogue), result_dims: dst.dims(), ..self };
        Ok((keeps_bytes && fits).then_some(pooled))
    }

    /// The registers that the loads of a quad take.
    fn quad_words(&self) -> usize {
        self.conv.src.dims()[1]
            * match &self.reader {
                Reader::Stored(source) => source.fetched_words(QUAD),
                Reader::Quantized(quantizer) => quantizer.fetched_words(QUAD),
            }
    }

    /// How many of a patch's quads a thread loads at once: batches of even size, as few as its registers allow.
    fn batch(&self, quads: usize, threads: usize, registers: usize) -> usize {
        let most = (registers / (self.quad_words() + 6)).clamp(1, 8);
        quads.div_ceil(threads * quads.div_ceil(threads * most))
    }

    fn space(&self) -> Space<'_, 4> {
        let knobs = [
            Knob::new("tile_height", &[1, 2, 4, 7, 8, 16, 32]),
            Knob::new("tile_width", &[8, 16, 32, 64, 128]),
            Knob::new("warp_n", &[16, 32, 64]),
            Knob::new("warps", &[4, 8]),
        ];
        Space::new(NAME, knobs)
            .require("a tile is less than twice the result's size", |[height, width, ..]| {
                (height as usize) < 2 * self.result_dims[2]
                    && (width as usize) < 2 * self.result_dims[3].max(8)
            })
            .require("a warp has fewer than twice the channels", |[_, _, warp_n, _]| {
                (warp_n as usize) < 2 * self.result_dims[1].max(16)
            })
            .require("a tile fits in shared memory", |setting| {
                Tiling::new(self, setting).shared_bytes() <= self.target.shared_bytes
            })
            .require("a thread's values fit in its registers", |setting| {
                Tiling::new(self, setting).fits_registers()
            })
    }

    /// Appends arguments that point at the tensors of the problem at this position.
    fn emit_member(&self, member: usize, arguments: &mut Arguments, emit: impl FnOnce(&mut Arguments)) {
        match self.sequence {
            Some(sequence) => arguments.of_member(sequence, member, emit),
            None => emit(arguments),
        }
    }

    /// Defines what every stem is given. Appends its loader, the convolution's image, the weights, and the pooled image.
    fn emit(&self, bank: &Bank<'_>, definitions: &mut Definitions, arguments: &mut Arguments) -> Result<()> {
        let (src, size) = (&self.conv.src, |dims: &[usize]| [dims[2] as u32, dims[3] as u32]);
        definitions
            .window(&self.conv.window)
            .int("CHANNELS", src.dims()[1])
            .int("WARP_N", bank.warp_n)
            .int("STEPS", bank.steps)
            .flag("HAS_CORRECTIONS", self.zero_point != 0)
            .flag("HAS_WHOLE_QUADS", src.dims()[3].is_multiple_of(QUAD))
            .alias("Pixel", type_name(src.dtype()))
            .include("stem/patch.cuh");

        let quantizes = matches!(self.reader, Reader::Quantized(_));
        self.emit_member(0, arguments, |arguments| match &self.reader {
            Reader::Stored(source) => source.emit("Source", definitions, arguments),
            Reader::Quantized(quantizer) => quantizer.emit_as("Quantizer", false, definitions, arguments),
        });
        definitions
            .alias("Reader", if quantizes { "QuantizedImage<Quantizer>" } else { "StoredImage<Source>" });
        arguments.value(size(src.dims())).value([self.zero_point as u8; 4]).align(8);

        let conv = usize::from(quantizes);
        self.emit_member(conv, arguments, |arguments| self.product.epilogue.emit(definitions, arguments));
        arguments.value(size(self.product.problem.dst().dims()));
        filters::append(self, bank, arguments)?;
        if let Some(pool) = &self.pool {
            self.emit_member(conv + 1, arguments, |arguments| {
                pool.emit_as("PoolEpilogue", false, definitions, arguments)
            });
            arguments.value(size(self.result_dims));
        }
        Ok(())
    }

    fn build(&self, setting: [u32; 4]) -> Result<Program> {
        let (tiling, taps) = (Tiling::new(self, setting), Taps::new(self));
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        tiling.define(&mut definitions);
        definitions
            .pair("POOL_KERNEL", self.pool_window.kernel)
            .pair("POOL_STRIDE", self.pool_window.stride)
            .pair("POOL_PAD", self.pool_window.pad_before)
            .int("OUTPUTS", self.result_dims[1]);
        let outputs = self.result_dims[1].next_multiple_of(tiling.warp_n);
        let bank = Bank { warp_n: tiling.warp_n, outputs, steps: taps.steps, slot: &|tap| taps.slot(tap) };
        self.emit(&bank, &mut definitions, &mut arguments)?;
        definitions.include("stem/results.cuh");
        if self.pool.is_some() {
            definitions.alias("Destination", "Pooled<PoolEpilogue>");
        } else {
            // An empty struct takes a byte.
            arguments.value(0_u8);
            definitions.alias("Destination", "Unpooled");
        }
        arguments.divisor(tiling.tiles[1]).divisor(tiling.tiles[0]);
        let ([height, width], warp_n, warps) = (tiling.tile, tiling.warp_n, tiling.warps);
        Ok(Program {
            file: "stem/stem",
            implementation: format!("stem:{height}x{width}x{warp_n}:w{warps}"),
            definitions,
            arguments,
            blocks: tiling.blocks(),
            threads: tiling.threads(),
            shared_bytes: tiling.shared_bytes(),
            prepass: None,
        })
    }
}

const NAME: &str = "stem";

/// What the template takes: a convolution alone, or in a sequence.
pub(super) trait HasStem: super::Work {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>>;
}

impl HasStem for Problem {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>> {
        Job::of_conv(self, target)
    }
}

impl HasStem for Sequence {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>> {
        let (quantize, conv, pool) = match self.problems().collect::<Vec<_>>()[..] {
            _ if !self.is_pipeline() => return Ok(None),
            [quantize, conv, pool] => (Some(quantize), conv, Some(pool)),
            [quantize, conv] if matches!(conv.op(), Op::Conv(_)) => (Some(quantize), conv, None),
            [conv, pool] => (None, conv, Some(pool)),
            _ => return Ok(None),
        };
        let mut job = Job::of_conv(conv, target)?.map(|job| Job { sequence: Some(self), ..job });
        if let Some(quantize) = quantize {
            job = job.map_or(Ok(None), |job| job.after(quantize))?;
        }
        if let Some(pool) = pool {
            job = job.map_or(Ok(None), |job| job.before(pool))?;
        }
        Ok(job)
    }
}

impl<W: HasStem> Template<4, W> for Stem {
    const NAME: &'static str = NAME;
    type Job<'a> = Job<'a>;

    fn accept<'a>(work: &'a W, target: &Target) -> Result<Option<Job<'a>>> {
        work.job(target)
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 4> {
        job.space()
    }

    fn cost(job: &Job<'_>, setting: [u32; 4]) -> f64 {
        Tiling::new(job, setting).cycles()
    }

    fn build(job: &Job<'_>, setting: [u32; 4]) -> Result<Program> {
        job.build(setting)
    }
}
