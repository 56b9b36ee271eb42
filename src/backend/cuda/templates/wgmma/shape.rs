//! What a setting of the knobs implies: the grid, the registers and the shared memory.

use super::job::{Job, Layer};
use super::pack::{MAX_SWIZZLE_BYTES, Packing};
use crate::backend::cuda::templates::warpgroups::Warpgroups;

pub(in crate::backend::cuda::templates) const KNOBS: usize = 11;
pub(super) type Setting = [u32; KNOBS];

const WGMMA_M: usize = 64;
const SWIZZLE_PERIOD: usize = 1024;

/// Shared memory that the driver keeps for each block.
const RESERVED_BYTES: usize = 1024;
const BARRIER_BYTES: usize = 8;

// The registers that a consumer thread needs besides its accumulators and operands, fitted to the reports of ptxas.
const WORKING_REGISTERS: usize = 14;
const REGISTERS_PER_ROW: usize = 5;
const REGISTERS_PER_LAYER: usize = 8;
const LONG_CHAIN_REGISTERS: usize = 12;
/// With fewer than this for everything but the accumulators, even the simplest chain spills.
const FEWEST_OTHER_REGISTERS: usize = 50;

/// ptxas needs this many registers at launch, before `setmaxnreg`, besides one instruction's accumulators.
const INSTRUCTION_REGISTERS: usize = 26;

/// With a K below this, the main loop ends before the chain's loads that were started with it arrive.
const SHORT_K: usize = 512;

/// A job with a value for each knob: the shape of the kernel, and not of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Shape<'a> {
    pub job: &'a Job<'a>,
    pub tile_m: usize,
    pub tile_n: usize,
    pub tile_k: usize,
    /// The warpgroups in a consumer, which share a tile.
    pub warpgroups: usize,
    /// The ping-pong consumers in a block.
    pub consumers: usize,
    /// Blocks that fit on a multiprocessor.
    pub occupancy: usize,
    /// Blocks that share their weights.
    pub multicast: usize,
    /// Blocks that share a tile's K.
    pub split_k: usize,
    /// Whether a block keeps one tile of weights for all of its life.
    pub resident: bool,
    /// Whether a tile's pixels are loaded once with their halo, rather than once for each tap.
    pub patch: bool,
    /// The most stages in a pipeline.
    pub max_stages: usize,
    /// The channels that a tile of the main layer reads.
    pub span: usize,
}

/// The number of stages in each pipeline.
#[derive(Clone, Copy)]
pub(super) struct Stages {
    pub sources: usize,
    pub weights: usize,
    pub constants: usize,
}

impl<'a> Shape<'a> {
    pub(super) fn new(job: &'a Job<'a>, setting: Setting) -> Self {
        let [
            tile_m,
            tile_n,
            tile_k,
            warpgroups,
            consumers,
            occupancy,
            multicast,
            split_k,
            resident,
            patch,
            max_stages,
        ] = setting.map(|knob| knob as usize);
        let (resident, patch) = (resident == 1, patch == 1);
        Self {
            job,
            tile_m,
            tile_n,
            tile_k,
            warpgroups,
            consumers,
            occupancy,
            multicast,
            split_k,
            resident,
            patch,
            max_stages,
            span: job.main.span(tile_n),
        }
    }

    pub(super) fn consumer_warpgroups(&self) -> usize {
        self.warpgroups * self.consumers
    }

    pub(super) fn cluster(&self) -> usize {
        self.multicast * self.split_k
    }

    pub(super) fn has_whole_mma_tiles(&self) -> bool {
        self.tile_m.is_multiple_of(WGMMA_M * self.warpgroups)
    }

    pub(super) fn mmas_m(&self) -> usize {
        self.tile_m / WGMMA_M / self.warpgroups
    }

    pub(super) fn steps_per_load(&self) -> usize {
        if self.patch { self.job.main.source.window.taps() } else { 1 }
    }

    pub(super) fn loads_of(&self, layer: &Layer<'_>) -> usize {
        let span = if self.job.sequence.is_some() { layer.source.channels } else { self.span };
        layer.steps(span, self.tile_k) / self.steps_per_load()
    }

    /// The copies of the source that a tile takes, in all its layers.
    pub(super) fn loads(&self) -> usize {
        self.job.streamed().map(|layer| self.loads_of(layer)).sum()
    }

    pub(super) fn positions(&self) -> usize {
        self.job.main.source.positions(self.patch)
    }

    /// The tiles along M. Those that share their weights by multicast count as one.
    pub(super) fn tiles_m(&self) -> usize {
        self.positions().div_ceil(self.tile_m * self.multicast)
    }

    pub(super) fn tiles_n(&self) -> usize {
        self.job.main.columns().div_ceil(self.tile_n)
    }

    /// The tiles along N in one work tile. A back-to-back GEMM needs whole rows.
    pub(super) fn tiles_in_work(&self) -> usize {
        if self.job.back_to_back.is_some() { self.tiles_n() } else { 1 }
    }

    /// The clusters in the grid. With resident weights it is a multiple of the tiles along N, so that each keeps its
    /// columns.
    pub(super) fn clusters(&self) -> usize {
        let tiles_n = self.tiles_n() / self.tiles_in_work();
        let room = self.job.target.multiprocessors * self.occupancy / self.cluster();
        let room = if self.resident { room / tiles_n * tiles_n } else { room };
        (self.tiles_m() * tiles_n).min(if self.split_k > 1 { usize::MAX } else { room })
    }

    pub(super) fn blocks(&self) -> usize {
        self.clusters() * self.cluster()
    }

    /// The most work tiles that one block has.
    pub(super) fn work_tiles(&self) -> usize {
        (self.tiles_m() * self.tiles_n() / self.tiles_in_work()).div_ceil(self.clusters().max(1))
    }

    /// The number of work tiles that the code is specialized for. With split-K a block never has more than one.
    fn expected_work_tiles(&self) -> usize {
        if self.job.is_general && self.split_k == 1 {
            self.max_stages.max(self.consumers + 1)
        } else {
            self.work_tiles()
        }
    }

    /// Whether the chain's tensors are prefetched into L2 one wave early.
    pub(super) fn prefetches(&self) -> bool {
        self.expected_work_tiles() > self.consumers
            && self.job.streamed().map(Layer::depth).sum::<usize>() < SHORT_K
    }

    /// The columns that are finished together. The largest tiles have registers only for half as many.
    fn block(&self) -> usize {
        let is_cramped = self.mmas_m() * self.tile_n > 256
            && self.job.back_to_back.is_none()
            && self.job.main.depth() >= SHORT_K;
        self.job.main.max_block().min(if is_cramped { 32 } else { 64 }).min(1 << self.tile_n.ilog2())
    }

    /// How the weights of a layer that goes through the pipelines are packed.
    pub(super) fn packing(&self) -> Packing {
        Packing {
            tile_n: self.tile_n,
            tile_k: self.tile_k,
            max_block: self.block(),
            source_in_registers: false,
        }
    }

    /// A back-to-back GEMM is one tile wide, and takes the main layer's results a block of columns at a time.
    pub(super) fn back_to_back_packing(&self) -> Option<Packing> {
        self.job.back_to_back.as_ref().map(|back_to_back| Packing {
            tile_n: back_to_back.columns().next_multiple_of(16),
            tile_k: self.job.main.max_block(),
            max_block: back_to_back.max_block(),
            source_in_registers: true,
        })
    }

    pub(super) fn back_to_back_bytes(&self) -> usize {
        self.back_to_back_packing()
            .zip(self.job.back_to_back.as_ref())
            .map_or(0, |(packing, back_to_back)| packing.bytes(back_to_back))
    }

    pub(super) fn warpgroups(&self) -> Warpgroups {
        Warpgroups { consumers: self.consumer_warpgroups(), occupancy: self.occupancy }
    }

    /// The registers of a consumer that are free for operands fetched ahead, if it has enough at all.
    pub(super) fn spare_registers(&self) -> Option<usize> {
        let at_launch = self.warpgroups().registers_at_launch();
        let (job, rows) = (self.job, 2 * self.mmas_m());
        let second_gemm = self.back_to_back_packing().map_or(0, |packing| packing.tile_n);
        at_launch.checked_sub(self.tile_n.max(second_gemm) / 2 + INSTRUCTION_REGISTERS)?;

        // The results of a dual GEMM that shares its source replace its accumulators, so they take no more registers.
        let earlier = job.dual.as_ref().filter(|_| !job.shares_source);
        let held = earlier.map_or(0, |dual| self.tile_n * dual.result_size() / 16);
        let stored = self.block() * job.main.result_size() / 16;
        let has_long_chain = job.layers().any(|layer| layer.product.epilogue.instructions() > 20);
        let working = WORKING_REGISTERS
            + rows * (stored + REGISTERS_PER_ROW)
            + REGISTERS_PER_LAYER * (job.layers().count() - 1)
            + if has_long_chain { LONG_CHAIN_REGISTERS } else { 0 };
        let (accumulators, operands) = (
            rows * (job.gemms_in_step() * self.tile_n + second_gemm) / 4,
            rows * held + held.saturating_sub(16),
        );
        let registers = self.warpgroups().consumer_registers();
        registers.checked_sub(accumulators + FEWEST_OTHER_REGISTERS)?;
        registers.checked_sub(accumulators + operands + working)
    }

    /// The columns whose operands a layer can fetch ahead of their use, if the registers suffice at all.
    pub(super) fn lookahead(&self, layer: &Layer<'_>) -> Option<usize> {
        let block = self.block();
        let for_block = 2 * self.mmas_m() * layer.product.epilogue.fetched_words(block / 4);
        let blocks = self.spare_registers()?.checked_div(for_block).unwrap_or(self.tile_n);
        // The block being finished needs its registers too, unless the whole tile has been fetched.
        if blocks * block >= self.tile_n {
            Some(self.tile_n)
        } else {
            Some(blocks.checked_sub(1)?.min(1) * block)
        }
    }

    fn halo(&self) -> usize {
        if self.patch { self.job.main.source.halo() } else { 0 }
    }

    /// The rows in one TMA copy of the source. Rows that a small problem lacks are not copied, and their accumulators
    /// are ignored.
    pub(super) fn source_rows(&self) -> usize {
        let most =
            if self.job.is_general { self.tile_m } else { self.positions().next_power_of_two().max(8) };
        self.tile_m.min(most) + self.halo()
    }

    pub(super) fn source_bytes(&self) -> usize {
        let depth = self.tile_k.min(MAX_SWIZZLE_BYTES);
        self.tile_k / depth * (self.source_rows() * depth).next_multiple_of(SWIZZLE_PERIOD)
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.job.gemms_in_step() * self.tile_n * self.tile_k
    }

    pub(super) fn max_constant_bytes(&self) -> usize {
        self.job
            .dual
            .iter()
            .chain([&self.job.main])
            .map(|layer| layer.constant_bytes(self.tile_n))
            .max()
            .unwrap_or(0)
    }

    /// As many pipeline stages as fit and can be used, or `None` if too few fit.
    pub(super) fn stages(&self) -> Option<Stages> {
        let (steps_per_load, passes) =
            (self.steps_per_load(), self.job.streamed().count() * self.tiles_in_work());
        let loads = self.loads().div_ceil(self.split_k) * self.tiles_in_work() * self.expected_work_tiles();
        let constants = if self.resident {
            passes
        } else {
            (self.expected_work_tiles() * passes).min(self.consumers + 1)
        };
        let sources = self.max_stages.min(loads);
        let weights = match self.resident {
            true => self.loads() * steps_per_load * self.tiles_in_work(),
            false => self.max_stages.min(loads * steps_per_load),
        };
        // A stage is released one step late, and each consumer holds one.
        let enough = |most: usize| most.min(2.max(self.consumers));
        let mut stages = Stages {
            sources: enough(sources),
            weights: if self.resident { weights } else { enough(weights) },
            constants,
        };
        let budget = (self.job.target.shared_bytes + RESERVED_BYTES) / self.occupancy
            - RESERVED_BYTES
            - self.job.layers().map(|layer| layer.product.epilogue.table_bytes()).max().unwrap_or(0);
        if self.shared_bytes(stages) > budget {
            return None;
        }
        loop {
            // The pipeline that runs fewer steps ahead grows first.
            let more_sources =
                (stages.sources < sources).then_some(Stages { sources: stages.sources + 1, ..stages });
            let more_weights =
                (stages.weights < weights).then_some(Stages { weights: stages.weights + 1, ..stages });
            let sources_lag = (stages.sources - 1) * steps_per_load < stages.weights;
            let choices =
                if sources_lag { [more_sources, more_weights] } else { [more_weights, more_sources] };
            match choices.into_iter().flatten().find(|&grown| self.shared_bytes(grown) <= budget) {
                Some(grown) => stages = grown,
                None => return Some(stages),
            }
        }
    }

    pub(super) fn shared_bytes(&self, stages: Stages) -> usize {
        let reduction_buffers =
            if self.split_k > 1 { (4 * self.warpgroups).div_ceil(self.split_k) } else { 0 };
        let reduction_bytes = (self.split_k - 1) * 16 * self.mmas_m() * self.tile_n * 4;
        let pipeline = |stages: usize, bytes: usize| stages * (bytes + 2 * BARRIER_BYTES);
        let used = pipeline(stages.sources, self.source_bytes())
            + pipeline(stages.weights, self.weight_bytes())
            + pipeline(stages.constants, self.job.gemms_in_step() * self.max_constant_bytes())
            + pipeline(self.job.back_to_back.iter().count(), self.back_to_back_bytes())
            + reduction_buffers * (reduction_bytes + BARRIER_BYTES);
        // The tensor cores read 64 rows at a time, even where a stage holds fewer.
        let overhang = (self.tile_m + self.halo() - self.source_rows()) * self.tile_k.min(MAX_SWIZZLE_BYTES);
        used.max(stages.sources * self.source_bytes() + overhang)
    }
}
