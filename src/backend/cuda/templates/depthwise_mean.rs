//! A depthwise convolution with the mean of each of its images, as in squeeze-and-excitation. The convolution sums its
//! tiles, and csrc/cuda/depthwise/mean.cu adds those up.

use super::Template;
use super::depthwise::{self, Depthwise};
use crate::backend::Space;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{Epilogue, Varying};
use crate::backend::cuda::program::{Address, Arguments, Definitions, Program};
use crate::codegen::{Axis, Chain};
use crate::error::Result;
use crate::op::{Op, Reduction, Sequence};
use crate::tensor::{DType, Quant};

const THREADS: usize = 128;

/// The channels in a `TileSums`, and its size.
const WIDTH: usize = 4;
const SUMS_BYTES: usize = 8;

/// One warp adds up an image's tiles, so with more than this a reduction of its own is faster.
const MAX_TILES: usize = 1024;

/// The tiles that a thread adds up, unless its group is a whole warp already.
const TILES_IN_THREAD: usize = 8;

pub(super) struct DepthwiseMean;

pub(super) struct Job<'a> {
    conv: depthwise::Job<'a>,
    /// The mean's epilogue, with a row for each image.
    epilogue: Epilogue,
    /// The quantization of the convolution's result, for bytes that count from the lowest value of their type.
    quant: Quant,
    pixels: usize,
    sequence: &'a Sequence,
}

impl Template<4, Sequence> for DepthwiseMean {
    const NAME: &'static str = Depthwise::NAME;
    type Job<'a> = Job<'a>;

    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<Job<'a>>> {
        let (Some(mean), first) = (sequence.reader_of_kept(), &sequence.members[0].problem) else {
            return Ok(None);
        };
        let (Op::Conv(conv), Op::Reduce { src, kind: Reduction::Mean }) = (first.op(), mean.op()) else {
            return Ok(None);
        };
        let (&[images, channels, height, width], Some(quant)) = (src.dims(), src.fixed_quant()) else {
            return Ok(None);
        };
        let epilogue = Epilogue::along(Chain::after_finite_op(mean)?, 1);
        let fits = mean.dst().dims() == [images, channels, 1, 1]
            && channels.is_multiple_of(4)
            && src.dtype().is_int8()
            && !mean.computes_in_integers()
            && !epilogue.is_huge()
            && Axis::innermost(&conv.src.desc).fastest == 1;
        let quant =
            Quant::new(quant.scale, quant.zero_point + if src.dtype() == DType::S8 { 128 } else { 0 });
        let conv = Depthwise::accept(first, target)?.filter(|_| fits);
        Ok(conv.map(|conv| Job { conv, epilogue, quant, pixels: height * width, sequence }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 4> {
        Depthwise::space(&job.conv)
            .require("a mean needs 4 channels in a tile, and at most 1024 tiles", |setting| {
                setting[0] as usize == WIDTH && job.conv.tiles_in_image(setting) <= MAX_TILES
            })
    }

    fn cost(job: &Job<'_>, setting: [u32; 4]) -> f64 {
        Depthwise::cost(&job.conv, setting)
    }

    fn generalize(job: &mut Job<'_>, setting: &mut [u32; 4]) {
        Depthwise::generalize(&mut job.conv, setting);
        job.epilogue.generalize(Varying::RowAlignment);
    }

    fn build(
        Job { conv, epilogue, quant, pixels, sequence }: &Job<'_>,
        setting: [u32; 4],
    ) -> Result<Program> {
        let (tiles, vectors) = (conv.tiles_in_image(setting), epilogue.columns() / WIDTH);
        let sums = Address::Workspace(0..epilogue.rows() * tiles * vectors * SUMS_BYTES);
        let mut summing = Depthwise::build(conv, setting)?;
        summing.link(sequence);
        summing.definitions.line("#define SUMS_TILES");
        summing.arguments.pointer(sums.clone());

        let group_size = tiles.div_ceil(TILES_IN_THREAD).next_power_of_two().min(32);
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions.int("THREADS", THREADS);
        arguments.of_member(sequence, 1, |arguments| epilogue.emit(&mut definitions, arguments));
        arguments.pointer(sums).divisor(vectors).value(tiles as u32).value(group_size.ilog2());
        arguments
            .value(quant.zero_point * *pixels as i32)
            .value([quant.scale, (1.0 / *pixels as f64) as f32]);
        Ok(Program {
            file: "depthwise/mean",
            implementation: "mean".into(),
            definitions,
            arguments,
            blocks: (epilogue.rows() * vectors * group_size).div_ceil(THREADS),
            threads: THREADS,
            shared_bytes: 0,
            prepass: Some(Box::new(summing)),
        })
    }
}
