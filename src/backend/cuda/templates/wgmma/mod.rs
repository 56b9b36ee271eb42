//! csrc/cuda/wgmma/: products on Hopper.

mod aux_output;
mod cost;
mod emit;
mod job;
mod pack;
mod shape;
mod source;

use std::ops::RangeInclusive;

pub(super) use self::aux_output::AuxOutput;
pub(super) use self::job::Job;
use self::job::Layer;
pub(super) use self::shape::KNOBS;
use self::shape::{Setting, Shape};
pub(super) use self::source::Source;
use super::Template;
use super::shuffle::Shuffles;
use super::upsampled_addend::Convolves;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::Program;
use crate::backend::{Knob, Space};
use crate::error::Result;
use crate::op::{Problem, Sequence};

const TILE_WIDTHS: &[u32] = &[16, 32, 64, 96, 128, 160, 192, 256];

/// The most rows in one copy of pixels.
const MAX_PATCH_ROWS: usize = 1024;

type Rule = (&'static str, fn(Shape<'_>) -> bool);

/// What a configuration must satisfy. Each rule may rely on those before it.
const RULES: [Rule; 11] = [
    ("each warpgroup has a multiple of 64 rows", |s| s.has_whole_mma_tiles()),
    ("a multiprocessor has at most 4 multiplying warpgroups", |s| s.consumer_warpgroups() * s.occupancy <= 4),
    ("a patch needs several taps and a stride of 1", |s| !s.patch || s.job.main.source.allows_patches()),
    ("multicast, split-K and resident weights exclude each other", |s| {
        usize::from(s.multicast > 1) + usize::from(s.split_k > 1) + usize::from(s.resident) <= 1
    }),
    ("split-K has one layer and one consumer, and each block has a part of K", |s| {
        s.split_k == 1 || (s.job.sequence.is_none() && s.consumers == 1 && s.split_k <= s.loads())
    }),
    ("a back-to-back GEMM has resident weights, and whole tiles of 64 columns", |s| {
        s.job.back_to_back.is_none()
            || (s.resident && s.tile_n % 64 == 0 && s.job.main.columns() % s.tile_n == 0)
    }),
    ("a patch has at most 1024 pixels", |s| s.source_rows() <= MAX_PATCH_ROWS),
    ("there is a block for each column of resident weights", |s| s.clusters() > 0),
    ("a thread's accumulators and operands fit in its registers", |s| {
        s.job.streamed().all(|layer| s.lookahead(layer).is_some())
    }),
    ("a tile is no wider than it takes to cover the columns", |s| {
        let narrower = TILE_WIDTHS.iter().rfind(|&&width| (width as usize) < s.tile_n);
        s.tile_n == 64
            || narrower.is_none_or(|&width| s.job.main.columns().div_ceil(width as usize) > s.tiles_n())
    }),
    ("the pipelines fit in shared memory", |s| s.stages().is_some()),
];

/// A kernel that breaks one of these is right, but slow.
const PREFERENCES: [Rule; 3] = [
    ("a step of a grouped convolution is not mostly padding", |s| {
        s.job.main.product.factor().groups == 1
            || s.tile_k == 32
            || 3 * s.span.next_multiple_of(s.tile_k) <= 4 * s.span.next_multiple_of(32)
    }),
    ("each consumer has a work tile, and resident weights a second use", |s| {
        s.work_tiles() >= s.consumers.max(1 + usize::from(s.resident))
    }),
    ("split-K has no more blocks than can run at once", |s| {
        s.split_k == 1 || s.blocks() <= s.job.target.multiprocessors * s.occupancy
    }),
];

pub(super) struct Wgmma;

/// What the kernel runs: a product, or up to three.
pub(super) trait HasProducts: super::Work {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>>;
}

impl HasProducts for Problem {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>> {
        Job::of_problem(self, target)
    }
}

impl HasProducts for Sequence {
    fn job(&self, target: &Target) -> Result<Option<Job<'_>>> {
        Job::of_members(self, self.members.len(), target)
    }
}

impl<W: HasProducts> Template<KNOBS, W> for Wgmma {
    const NAME: &'static str = "wgmma";
    type Job<'a> = Job<'a>;

    fn accept<'a>(work: &'a W, target: &Target) -> Result<Option<Job<'a>>> {
        work.job(target)
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, KNOBS> {
        let on_setting = |holds: fn(Shape<'_>) -> bool| move |setting| holds(Shape::new(job, setting));
        let gains = job.gains_by_fusing();
        let space =
            Space::new("wgmma", knobs(job)).prefer("layers are faster fused than apart", move |_| gains);
        let space =
            RULES.into_iter().fold(space, |space, (rule, holds)| space.require(rule, on_setting(holds)));
        PREFERENCES.into_iter().fold(space, |space, (rule, holds)| space.prefer(rule, on_setting(holds)))
    }

    fn cost(job: &Job<'_>, setting: Setting) -> f64 {
        cost::log_cycles(&Shape::new(job, setting))
    }

    fn generalize(job: &mut Job<'_>, _: &mut Setting) {
        job.generalize();
    }

    fn range_reports(job: &Job<'_>, setting: Setting) -> usize {
        4 * Shape::new(job, setting).consumer_warpgroups()
    }

    fn build(job: &Job<'_>, setting: Setting) -> Result<Program> {
        emit::program(&Shape::new(job, setting))
    }
}

impl Shuffles<KNOBS> for Wgmma {
    const NEEDS_VECTORS: bool = true;

    fn epilogue<'a>(job: &'a Job<'_>) -> &'a Epilogue {
        &job.main.product.epilogue
    }
}

impl Convolves<KNOBS> for Wgmma {
    fn epilogue_mut<'a>(job: &'a mut Job<'_>) -> &'a mut Epilogue {
        &mut job.main.product.epilogue
    }
}

/// The default ranges leave out what has never won on a problem of this size.
fn knobs(job: &Job<'_>) -> [Knob; KNOBS] {
    let (rows, columns) = (job.main.product.epilogue.rows(), job.main.columns());
    let depth: usize = job.streamed().map(Layer::depth).sum();
    let has_tiles =
        |each: usize| rows.div_ceil(64) * columns.div_ceil(64) >= each * job.target.multiprocessors;
    let is_grouped = job.main.product.factor().groups > 1;
    let knob = |name, values, default_range| Knob { name, values, default_range };
    [
        knob(
            "tile_m",
            &[64, 128, 192, 256],
            0..=if has_tiles(1) { rows.next_multiple_of(64).min(256) as u32 } else { 64 },
        ),
        knob(
            "tile_n",
            TILE_WIDTHS,
            if has_tiles(2) && columns >= 64 && !is_grouped { 64..=256 } else { 0..=128 },
        ),
        knob(
            "tile_k",
            &[32, 64, 128, 256],
            if is_grouped { 32..=128 } else { default_tile_k(job, has_tiles(2)) },
        ),
        Knob::new("warpgroups", &[1, 2, 3]),
        Knob::new("consumers", &[1, 2, 3, 4]),
        knob("occupancy", &[1, 2, 3], if has_tiles(2) { 1..=2 } else { 1..=3 }),
        knob("multicast", &[1, 2], 1..=if depth >= 1024 && rows > 128 && has_tiles(2) { 2 } else { 1 }),
        knob("split_k", &[1, 2, 4, 8], 1..=if has_tiles(4) { 1 } else { 8 }),
        Knob::new("resident", &[0, 1]),
        Knob::new("patch", &[0, 1]),
        knob("stages", &[2, 3, 4, 6, 8, 16, 32], 32..=32),
    ]
}

/// The largest `tile_k` that needs little padding of the channels. Where steps are brief, twice that halves the waits.
fn default_tile_k(job: &Job<'_>, is_large: bool) -> RangeInclusive<u32> {
    let channels = || job.streamed().map(|layer| layer.source.channels);
    let suits = |depth: usize| {
        channels().all(|count| 8 * count.next_multiple_of(depth) <= 9 * count.next_multiple_of(32))
    };
    let deepest = [128, 64].into_iter().find(|&depth| suits(depth)).unwrap_or(32) as u32;
    let has_brief_steps = !is_large || job.streamed().all(|layer| layer.depth() <= 512);
    match deepest {
        128 if suits(256) && has_brief_steps => 128..=256,
        128 => 128..=128,
        _ if channels().all(|count| count.is_multiple_of(64)) => 64..=64,
        _ => deepest..=2 * deepest,
    }
}
