//! csrc/cuda/stem/stem_wgmma.cu.

use super::filters::Bank;
use super::job::{HasStem, Job, QUAD};
use crate::backend::Space;
use crate::backend::cuda::Target;
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::templates::Template;
use crate::error::Result;
use crate::op::{Param, PostOp, Sequence, Term, Unary};

const WARPGROUP: usize = 128;
const OUTPUTS: usize = 64;

/// The pooled rows that a strip of 16 convolved ones gives.
const TILE_HEIGHT: usize = 7;

/// The weights of more steps do not fit in registers.
const MAX_STEPS: usize = 8;

/// The padding keeps the four pixels that a warp writes in different banks.
const PIXEL_PITCH: usize = OUTPUTS + 16;

/// The registers for a loading thread's quads.
const QUAD_REGISTERS: usize = 96;

pub(in crate::backend::cuda::templates) struct StemWgmma;

/// A stem whose patch is in cells of 2 by 2 pixels. Sizes are `[height, width]`.
pub(in crate::backend::cuda::templates) struct Cells<'a> {
    job: Job<'a>,
    /// The pixels by which the patch starts before its first window, to start at a whole quad.
    margin: usize,
    /// Each step takes two neighbouring cells.
    steps: [usize; 2],
    tile_width: usize,
    patch: [usize; 2],
}

impl<'a> Cells<'a> {
    fn new(job: Job<'a>) -> Self {
        let ([height, width], padding) = (job.conv.window.kernel, job.conv.window.pad_before[1]);
        let margin = padding.next_multiple_of(QUAD) - padding;
        let steps = [height.div_ceil(2), (width + margin % 2).div_ceil(4)];
        let tile_width = job.result_dims[3].next_multiple_of(4);
        let cells_across = margin / 2 + 2 * tile_width + 2 * steps[1] - 1;
        let patch = [4 * TILE_HEIGHT + height, (2 * cells_across).next_multiple_of(QUAD)];
        Self { job, margin, steps, tile_width, patch }
    }

    fn tiles_down(&self) -> usize {
        self.job.result_dims[2].div_ceil(TILE_HEIGHT)
    }

    fn tiles(&self) -> usize {
        self.job.result_dims[0] * self.tiles_down()
    }

    /// A strip's last row is never used. Its cells are read, though nothing is loaded there.
    fn patch_bytes(&self) -> usize {
        (2 * TILE_HEIGHT + 1 + self.steps[0]) * 2 * self.patch[1] * 4
    }

    fn shared_bytes(&self) -> usize {
        2 * self.patch_bytes() + TILE_HEIGHT * self.tile_width * PIXEL_PITCH
    }

    /// Whether the pooling halves the image with 3x3 windows that meet the padding only above and to the left.
    fn has_its_geometry(&self) -> bool {
        let Job { conv, pool_window: pool, result_dims, product, .. } = &self.job;
        (conv.window.stride, conv.window.dilation) == ([2; 2], [1; 2])
            && (pool.kernel, pool.stride, pool.pad_before) == ([3; 2], [2; 2], [1; 2])
            && (2..4).all(|axis| product.problem.dst().dims()[axis] == 2 * result_dims[axis])
            && (OUTPUTS / 2 + 1..=OUTPUTS).contains(&result_dims[1])
    }

    /// Whether the chain is monotonic, so that the largest accumulator gives the largest byte.
    fn chain_keeps_order(&self) -> bool {
        let product = &self.job.product;
        let is_positive = |scale: &Param<f32>| match scale {
            Param::Fixed(scale) => *scale > 0.0,
            Param::Tensor(scales) => {
                scales.as_constant().is_some_and(|all| all.values().all(|scale| scale >= 0.0))
            }
        };
        let is_clamp = |post_op: &PostOp| {
            matches!(post_op, PostOp::Unary(Unary::Relu | Unary::Clip { .. }, Term::Previous))
        };
        [product.src, product.weights, product.problem.dst()]
            .iter()
            .all(|operand| is_positive(operand.scale()))
            && product.problem.post_ops().iter().all(is_clamp)
            && !product.problem.yields_sums()
            && product.epilogue.fetched_words(1) == 0
    }

    fn fits(&self) -> bool {
        self.steps[0] * self.steps[1] <= MAX_STEPS
            && 2 * self.job.quad_words() <= QUAD_REGISTERS
            && self.shared_bytes() <= self.job.target.shared_bytes
    }
}

impl Template<0, Sequence> for StemWgmma {
    const NAME: &'static str = "stem_wgmma";
    type Job<'a> = Cells<'a>;

    fn accept<'a>(sequence: &'a Sequence, target: &Target) -> Result<Option<Cells<'a>>> {
        let cells = sequence.job(target)?.filter(|_| target.has_wgmma).map(Cells::new);
        Ok(cells.filter(|cells| cells.has_its_geometry() && cells.chain_keeps_order() && cells.fits()))
    }

    /// Its tiles are large, so `stem` is faster until each multiprocessor has one.
    fn space<'a>(cells: &'a Cells<'_>) -> Space<'a, 0> {
        Space::new(Self::NAME, [])
            .prefer("each multiprocessor has a tile", |[]| cells.tiles() >= cells.job.target.multiprocessors)
    }

    fn cost(_: &Cells<'_>, []: [u32; 0]) -> f64 {
        0.0
    }

    fn build(cells: &Cells<'_>, []: [u32; 0]) -> Result<Program> {
        let (Cells { job, margin, steps, patch, .. }, shared_bytes) = (cells, cells.shared_bytes());
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions
            .pair("TILE", [TILE_HEIGHT, cells.tile_width])
            .pair("PATCH", *patch)
            .int("MARGIN", margin)
            .int("PATCH_BYTES", cells.patch_bytes())
            .int("PIXEL_PITCH", PIXEL_PITCH)
            .int("STEPS_IN_ROW", steps[1])
            .int("THREADS", WARPGROUP)
            .int("BATCH", job.batch(patch[0] * patch[1] / QUAD, WARPGROUP, QUAD_REGISTERS));
        let slot = |[y, x]: [usize; 2]| {
            let x = x + margin % 2;
            [y / 2 * steps[1] + x / 4, y % 2 * 2 + x % 2, x / 2 % 2]
        };
        let bank = Bank { warp_n: 16, outputs: OUTPUTS, steps: steps[0] * steps[1], slot: &slot };
        job.emit(&bank, &mut definitions, &mut arguments)?;
        arguments.divisor(cells.tiles_down()).value(cells.tiles() as u32);
        let resident = job.target.resident_blocks(2 * WARPGROUP, 128, shared_bytes);
        Ok(Program {
            file: "stem/stem_wgmma",
            implementation: format!("stem_wgmma:{TILE_HEIGHT}x{}", cells.tile_width),
            definitions,
            arguments,
            blocks: cells.tiles().min(resident * job.target.multiprocessors),
            threads: 2 * WARPGROUP,
            shared_bytes,
            prepass: None,
        })
    }
}
