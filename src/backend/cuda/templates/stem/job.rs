//! The problems that a stem kernel takes.

use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::source::Source;
use crate::backend::cuda::templates::Work;
use crate::backend::cuda::templates::product::Product;
use crate::codegen::{Axis, Chain};
use crate::error::{Result, error};
use crate::op::{Conv, Op, Pooling, Problem, Sequence, Window};

/// A pixel is a 32-bit word.
pub(super) const MAX_CHANNELS: usize = 4;

/// The pixels that a thread reads at once.
pub(super) const QUAD: usize = 4;

/// A patch holds every pixel between the taps, so it does not suit a window that reaches or strides further.
const MAX_REACH: usize = 32;

/// A pooling's taps are unrolled.
const MAX_POOL_TAPS: usize = 25;

/// Where the convolution's source comes from.
pub(super) enum Reader<'a> {
    Stored(Source<'a>),
    /// Its columns run across the image.
    Quantized(Box<Epilogue>),
}

pub(in crate::backend::cuda::templates) struct Job<'a> {
    pub(super) target: Target,
    pub(super) sequence: Option<&'a Sequence>,
    pub(super) reader: Reader<'a>,
    pub(super) conv: &'a Conv,
    pub(super) product: Product<'a>,
    pub(super) zero_point: i32,
    /// Without a pooling it has one tap.
    pub(super) pool_window: Window,
    pub(super) pool: Option<Epilogue>,
    /// The shape of the last problem's result.
    pub(super) result_dims: &'a [usize],
}

impl<'a> Job<'a> {
    fn of_conv(problem: &'a Problem, target: &Target) -> Result<Option<Self>> {
        let Op::Conv(conv) = problem.op() else { return Ok(None) };
        let (src, window) = (&conv.src, &conv.window);
        if src.dims()[1] > MAX_CHANNELS || conv.groups > 1 {
            return Ok(None);
        }
        let Some(mut product) = Product::of_integers(problem)? else { return Ok(None) };
        product.epilogue.tabulate(0);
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
            target: Target { shared_bytes: target.shared_bytes - product.epilogue.table_bytes(), ..*target },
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
    pub(super) fn quad_words(&self) -> usize {
        self.conv.src.dims()[1]
            * match &self.reader {
                Reader::Stored(source) => source.fetched_words(QUAD),
                Reader::Quantized(quantizer) => quantizer.fetched_words(QUAD),
            }
    }

    /// How many of a patch's quads a thread loads at once: batches of even size, as few as its registers allow.
    pub(super) fn batch(&self, quads: usize, threads: usize, registers: usize) -> usize {
        let most = (registers / (self.quad_words() + 6)).clamp(1, 8);
        quads.div_ceil(threads * quads.div_ceil(threads * most))
    }
}

/// What the template takes: a convolution alone, or in a sequence.
pub(in crate::backend::cuda::templates) trait HasStem: Work {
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
