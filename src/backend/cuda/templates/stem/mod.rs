//! csrc/cuda/stem/: a convolution of at most four channels, alone or between its quantization and a max pooling.

mod emit;
mod filters;
mod hopper;
mod job;
mod tiling;

use self::filters::{Bank, Taps};
pub(super) use self::hopper::StemWgmma;
use self::job::{HasStem, Job};
use self::tiling::Tiling;
use super::Template;
use crate::backend::cuda::Target;
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::{Knob, Space};
use crate::error::Result;

pub(super) struct Stem;

impl Job<'_> {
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
