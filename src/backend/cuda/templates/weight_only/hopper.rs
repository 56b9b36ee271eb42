//! weight_only_wgmma.cu, for more than a few rows on Hopper.

use super::format::{STEP_K, WEIGHT_TILE_N};
use super::job::{FEW_ROWS, HasWeights, Job};
use crate::backend::cuda::Target;
use crate::backend::cuda::program::{Arguments, Deferred, Definitions, Program};
use crate::backend::cuda::templates::Template;
use crate::backend::cuda::templates::instruction::Wgmma;
use crate::backend::cuda::templates::split::Split;
use crate::backend::cuda::templates::warpgroups::Warpgroups;
use crate::backend::cuda::templates::wgmma::Source;
use crate::backend::{Knob, Space};
use crate::error::{Result, error, supported};
use crate::op::Problem;

const KNOBS: usize = 5;

/// The bytes of a row in one load of the source, and the loads in a step.
const SWIZZLE_BYTES: usize = 128;
const LOADS_IN_STEP: usize = 2 * STEP_K / SWIZZLE_BYTES;

const MAX_WEIGHT_STAGES: usize = 8;

/// Room for every mbarrier.
const BARRIER_BYTES: usize = 512;

/// The registers that a consumer needs for two runs of fragments, its addresses and its counters.
const WORKING_REGISTERS: usize = 56;

/// The registers that the loads of a batch of rows may take in the epilogue.
const BATCH_REGISTERS: usize = 16;

type Rule = (&'static str, fn(&Shape<'_>) -> bool);

/// What a configuration must satisfy. Each rule may rely on those before it.
const RULES: [Rule; 4] = [
    ("each warpgroup has 64 or 128 columns", |s| {
        [64, 128].map(|n| n * s.block.consumers).contains(&s.tile_n)
    }),
    ("each block has a part of K", |s| s.split_k <= s.job.steps()),
    ("a thread's accumulators and operands fit in its registers", |s| s.fits_in_registers()),
    ("the pipelines fit in shared memory", |s| s.stages().is_some()),
];

/// A kernel that breaks one of these is right, but slow.
const PREFERENCES: [Rule; 4] = [
    ("there are more than a few rows", |s| s.job.rows() > FEW_ROWS),
    ("a tile is no larger than it takes to cover the result, and many rows have tall tiles", |s| {
        let rows = s.job.rows().next_power_of_two();
        (rows.min(256) / 4..=rows).contains(&s.tile_m) && s.tile_n < s.job.columns() + 64
    }),
    ("split-K has no more blocks than can run at once", |s| s.split_k == 1 || s.work() <= s.slots()),
    ("split-K leaves each block a few steps", |s| s.split_k == 1 || 2 * s.split_k <= s.job.steps()),
];

pub(in crate::backend::cuda::templates) struct WeightOnlyWgmma;

/// A product, and how TMA reads its source: in place, or from a first launch that splits or aligns it.
pub(in crate::backend::cuda::templates) struct HopperJob<'a> {
    job: Job<'a>,
    split: Split,
    source: Source,
}

/// A job with its knobs set. weight_only_wgmma.cu explains them, and the constants that the methods are named for.
struct Shape<'a> {
    job: &'a Job<'a>,
    tile_m: usize,
    tile_n: usize,
    block: Warpgroups,
    split_k: usize,
}

impl<'a> Shape<'a> {
    fn new(job: &'a Job<'a>, setting: [u32; KNOBS]) -> Self {
        let [tile_m, tile_n, consumers, occupancy, split_k] = setting.map(|value| value as usize);
        Self { job, tile_m, tile_n, block: Warpgroups { consumers, occupancy }, split_k }
    }

    /// A warp's tiles of weights in one step.
    fn tiles(&self) -> usize {
        self.tile_n / (4 * self.block.consumers * WEIGHT_TILE_N)
    }

    /// The tiles of the result, times the blocks that share each.
    fn work(&self) -> usize {
        self.job.grid(self.tile_m, self.tile_n).iter().product::<usize>() * self.split_k
    }

    /// The blocks that can run at once. A cluster lies within one GPC, so large ones leave some multiprocessors over.
    fn slots(&self) -> usize {
        let all = self.job.target.multiprocessors * self.block.occupancy;
        if self.split_k >= 8 { all * 10 / 11 } else { all }
    }

    fn blocks(&self) -> usize {
        if self.split_k > 1 { self.work() } else { self.work().min(self.slots()) }
    }

    /// The registers of the loads for one of a thread's rows, other than those that all rows share.
    fn row_words(&self) -> usize {
        let epilogue = &self.job.main.epilogue;
        self.tiles() * epilogue.fetched_words_but(epilogue.constant_column_loads(), 2)
    }

    fn batch(&self) -> usize {
        let fitting = BATCH_REGISTERS / self.row_words().max(1) / self.job.main.epilogue.row_axes();
        1 << fitting.clamp(1, 4).ilog2()
    }

    fn fits_in_registers(&self) -> bool {
        let (layer, promotes) = (&self.job.main, self.job.main.format.terms() > 1);
        let accumulators = self.tiles() * self.tile_m / 2 * (1 + usize::from(promotes));
        let operands = self.tiles() * (8 + layer.epilogue.fetched_words(2));
        // ptxas checks each `wgmma` against the registers that the kernel starts with.
        self.tile_m / 2 + 32 <= self.block.registers_at_launch()
            && accumulators + operands + WORKING_REGISTERS <= self.block.consumer_registers()
    }

    /// The bytes in a stage of the source, and in one of weights.
    fn stage_bytes(&self) -> [usize; 2] {
        let format = self.job.main.format;
        [format.terms() * self.tile_m * SWIZZLE_BYTES, format.step_bytes(self.tile_n)]
    }

    fn reduction_bytes(&self) -> usize {
        let of_warp = self.tiles() * WEIGHT_TILE_N * self.tile_m * 4;
        (4 * self.block.consumers).div_ceil(self.split_k) * (self.split_k - 1) * of_warp
    }

    /// The stages of the source and of the weights, if at least three and two fit.
    fn stages(&self) -> Option<[usize; 2]> {
        const RESERVED_BYTES: usize = 1024;
        let own = (self.job.target.shared_bytes + RESERVED_BYTES) / self.block.occupancy - RESERVED_BYTES;
        let room = own.checked_sub(self.reduction_bytes() + BARRIER_BYTES)?;
        let [source, weights] = self.stage_bytes();
        let weight_stages = (room / (LOADS_IN_STEP * source + weights)).clamp(2, MAX_WEIGHT_STAGES);
        let source_stages = room.checked_sub(weight_stages * weights)? / source;
        (source_stages >= 3).then_some([source_stages.min(LOADS_IN_STEP * MAX_WEIGHT_STAGES), weight_stages])
    }

    /// A rough count of cycles. A step takes as long as the tensor cores, the widening or L2 do.
    fn cycles(&self) -> f64 {
        let (job, format) = (self.job, self.job.main.format);
        let per_multiprocessor = self.work().div_ceil(job.target.multiprocessors);
        let fragments = (8 * self.tile_n / 64) as f64;
        let multiplying = fragments * (format.terms() * self.tile_m / 2) as f64;
        let widening = fragments * 2.0 * (format.widening_instructions() + 6) as f64;
        let [source, weights] = self.stage_bytes();
        let loading = (LOADS_IN_STEP * source + weights) as f64 / 64.0;
        let together = self.block.consumers * per_multiprocessor.min(self.block.occupancy);
        let step = multiplying.hypot(widening).hypot(loading) * (1.0 + 0.3 / together as f64);
        let epilogue = (self.tile_m * self.tile_n / 8 + if self.split_k > 1 { 1000 } else { 0 }) as f64;
        let lacks_room = if self.block.occupancy > per_multiprocessor { 0.0 } else { 1500.0 };
        let own_steps = job.steps().div_ceil(self.split_k);
        // A warpgroup's steps wait for each other, which bounds a tile of few rows.
        let latency =
            per_multiprocessor.div_ceil(self.block.occupancy) * own_steps * (1750 + 200 * self.tiles());
        (per_multiprocessor as f64 * (own_steps as f64 * step + epilogue)).max(latency as f64) + lacks_room
    }

    fn define_block(&self, definitions: &mut Definitions) {
        let (producer_registers, consumer_registers) = self.block.register_split().unwrap_or_default();
        let cluster = if self.split_k > 1 { " __cluster_dims__(SPLIT_K, 1, 1)" } else { "" };
        let instruction = Wgmma {
            types: [self.job.main.format.half(); 2],
            columns: self.tile_m,
            declares_floats: false,
            a_in_registers: true,
            b_is_transposed: false,
        };
        self.job.main.format.define(definitions);
        definitions
            .int("TILE_M", self.tile_m)
            .int("TILE_N", self.tile_n)
            .int("WARPGROUPS", self.block.consumers)
            .int("THREADS", self.block.threads())
            .int("OCCUPANCY", self.block.occupancy)
            .int("PRODUCER_REGISTERS", producer_registers)
            .int("CONSUMER_REGISTERS", consumer_registers)
            .int("SPLIT_K", self.split_k)
            .int("BATCH", self.batch())
            .int("COLUMN_LOADS", self.job.main.epilogue.constant_column_loads())
            .flag("PREFETCHES", self.row_words() > 0)
            .line(format_args!("#define CLUSTER_ATTRIBUTE{cluster}"))
            .structure("Instruction", Definitions::default().line(instruction));
    }
}

impl Template<KNOBS> for WeightOnlyWgmma {
    const NAME: &'static str = "weight_only_wgmma";
    const READS_PACKED_WEIGHTS: bool = true;
    type Job<'a> = HopperJob<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<HopperJob<'a>>> {
        let (Some(job), Some((src, weights, _))) = (problem.job(target)?, problem.op().product()) else {
            return Ok(None);
        };
        let format = job.main.format;
        supported!(target.has_wgmma, "it needs sm_90, and NVRTC 12.4 or later");
        supported!(!src.desc.is_empty(), "K is 0");
        supported!(format.terms() == 1 || !format.has_offsets(), "f32 activations meet float zero points");
        let split = Split::new(problem, src, weights, false)?;
        Ok(Some(HopperJob { job, source: Source::of(&split.source.factor)?, split }))
    }

    fn space<'a>(HopperJob { job, .. }: &'a HopperJob<'_>) -> Space<'a, KNOBS> {
        let knobs = [
            Knob::new("tile_m", &[16, 32, 64, 128, 256]),
            Knob::new("tile_n", &[64, 128, 192, 256]),
            Knob::new("warpgroups", &[1, 2, 3, 4]),
            Knob::new("occupancy", &[1, 2, 3]),
            Knob::new("split_k", &[1, 2, 4, 8]),
        ];
        let on_setting = |holds: fn(&Shape<'_>) -> bool| move |setting| holds(&Shape::new(job, setting));
        let space = Space::new(Self::NAME, knobs);
        let space =
            RULES.into_iter().fold(space, |space, (rule, holds)| space.require(rule, on_setting(holds)));
        PREFERENCES.into_iter().fold(space, |space, (rule, holds)| space.prefer(rule, on_setting(holds)))
    }

    fn cost(HopperJob { job, .. }: &HopperJob<'_>, setting: [u32; KNOBS]) -> f64 {
        Shape::new(job, setting).cycles()
    }

    fn generalize(HopperJob { job, .. }: &mut HopperJob<'_>, _: &mut [u32; KNOBS]) {
        job.generalize();
    }

    fn build(HopperJob { job, split, source }: &HopperJob<'_>, setting: [u32; KNOBS]) -> Result<Program> {
        let (shape, layer) = (Shape::new(job, setting), &job.main);
        let [source_stages, weight_stages] =
            shape.stages().ok_or_else(|| error!(Invalid, "the pipelines do not fit in shared memory"))?;
        let [source_bytes, weight_bytes] = shape.stage_bytes();
        let shared_bytes = source_stages * source_bytes
            + weight_stages * weight_bytes
            + shape.reduction_bytes()
            + BARRIER_BYTES;
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        shape.define_block(&mut definitions);
        definitions
            .int("SOURCE_STAGES", source_stages)
            .int("WEIGHT_STAGES", weight_stages)
            .int("SHARED_BYTES", shared_bytes);

        let map = source.tensor_map(SWIZZLE_BYTES, shape.tile_m, false);
        arguments.defer(Deferred::TensorMap(split.source.address(layer.src), map));
        layer.emit("Main", &job.target, &mut definitions, &mut arguments)?;
        arguments
            .value(job.grid(shape.tile_m, shape.tile_n).map(|tiles| tiles as u32))
            .value([job.steps(), source.channels / layer.format.terms()].map(|count| count as u32));
        let suffix = if shape.split_k > 1 { "+split_k" } else { "" };
        Ok(Program {
            file: "weight_only/weight_only_wgmma",
            implementation: format!("{}:{}x{}{suffix}", Self::NAME, shape.tile_m, shape.tile_n),
            definitions,
            arguments,
            blocks: shape.blocks(),
            threads: shape.block.threads(),
            shared_bytes,
            prepass: split.prepass(layer.problem),
        })
    }
}
