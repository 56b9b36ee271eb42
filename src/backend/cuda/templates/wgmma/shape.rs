//! What a setting of the knobs implies: the grid, the registers and the shared memory.

use super::Setting;
use super::job::{Job, Layer};
use super::pack::{MAX_DEPTH, Packing};

const SLAB_ROWS: usize = 64;
const WARPGROUP: usize = 128;
const SWIZZLE_PERIOD: usize = 1024;

/// Shared memory that the driver keeps for each block.
const RESERVED_BYTES: usize = 1024;
const BARRIER_BYTES: usize = 8;

// What a consumer needs besides its accumulators and operands, by the assembler's reports.
const WORKING_REGISTERS: usize = 14;
const REGISTERS_PER_ROW: usize = 5;
const REGISTERS_PER_LAYER: usize = 8;
const LONG_CHAIN_REGISTERS: usize = 12;
/// With fewer than this for everything but the accumulators, even the simplest chain spills.
const FEWEST_OTHER_REGISTERS: usize = 50;

/// The assembler wants this many besides one instruction's accumulators, before any are handed over.
const INSTRUCTION_REGISTERS: usize = 26;

/// A sum shorter than this ends before operands that were asked of memory at its start arrive.
const SHORT_SUM: usize = 512;

#[derive(Clone, Copy)]
pub(super) struct Shape<'a> {
    pub job: &'a Job<'a>,
    pub tile_m: usize,
    pub tile_n: usize,
    pub tile_k: usize,
    /// Warpgroups that share a tile.
    pub groups: usize,
    /// Sets of such warpgroups that take turns.
    pub teams: usize,
    /// Blocks that fit on a multiprocessor.
    pub occupancy: usize,
    /// Blocks that share their weights.
    pub multicast: usize,
    /// Blocks that share a tile's sum.
    pub split_k: usize,
    /// Whether a block keeps one tile of weights for all of its life.
    pub resident: bool,
    /// Whether a tile's pixels are loaded once with their halo, rather than once for each tap.
    pub patch: bool,
    /// The most slots in a ring.
    pub stages: usize,
}

/// The slots in each ring.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    pub sources: usize,
    pub weights: usize,
    pub constants: usize,
}

impl<'a> Shape<'a> {
    pub(super) fn new(job: &'a Job<'a>, setting: Setting) -> Self {
        let [tile_m, tile_n, tile_k, groups, teams, occupancy, multicast, split_k, resident, patch, stages] =
            setting.map(|knob| knob as usize);
        let (resident, patch) = (resident == 1, patch == 1);
        Self {
            job,
            tile_m,
            tile_n,
            tile_k,
            groups,
            teams,
            occupancy,
            multicast,
            split_k,
            resident,
            patch,
            stages,
        }
    }

    pub(super) fn consumers(&self) -> usize {
        self.groups * self.teams
    }

    pub(super) fn cluster(&self) -> usize {
        self.multicast * self.split_k
    }

    pub(super) fn has_whole_slabs(&self) -> bool {
        self.tile_m.is_multiple_of(SLAB_ROWS * self.groups)
    }

    pub(super) fn slabs(&self) -> usize {
        self.tile_m / SLAB_ROWS / self.groups
    }

    pub(super) fn steps_per_load(&self) -> usize {
        if self.patch { self.job.main.source.window.taps() } else { 1 }
    }

    pub(super) fn loads_of(&self, layer: &Layer<'_>) -> usize {
        layer.source.channels.div_ceil(self.tile_k) * layer.source.window.taps() / self.steps_per_load()
    }

    /// The copies of the source that a tile takes, in all its layers.
    pub(super) fn loads(&self) -> usize {
        self.job.streamed().map(|layer| self.loads_of(layer)).sum()
    }

    pub(super) fn positions(&self) -> usize {
        self.job.main.source.positions(self.patch)
    }

    /// Tiles down the result, counting those that share their weights by multicast as one.
    pub(super) fn down(&self) -> usize {
        self.positions().div_ceil(self.tile_m * self.multicast)
    }

    pub(super) fn across(&self) -> usize {
        self.job.main.columns().div_ceil(self.tile_n)
    }

    /// The tiles side by side that a team computes in one turn. A following layer needs whole rows.
    pub(super) fn sweep(&self) -> usize {
        if self.job.after.is_some() { self.across() } else { 1 }
    }

    /// Clusters in the grid. With resident weights their number lets each keep to its columns.
    pub(super) fn clusters(&self) -> usize {
        let across = self.across() / self.sweep();
        let room = self.job.target.multiprocessors * self.occupancy / self.cluster();
        let room = if self.resident { room / across * across } else { room };
        (self.down() * across).min(if self.split_k > 1 { usize::MAX } else { room })
    }

    pub(super) fn blocks(&self) -> usize {
        self.clusters() * self.cluster()
    }

    /// The most turns that one block has.
    pub(super) fn turns(&self) -> usize {
        (self.down() * self.across() / self.sweep()).div_ceil(self.clusters().max(1))
    }

    /// The turns that the code is written for. A split sum never has more than one.
    fn expected_turns(&self) -> usize {
        if self.job.is_general && self.split_k == 1 { self.stages.max(self.teams + 1) } else { self.turns() }
    }

    /// Whether the chain's tensors are asked into L2 a round early.
    pub(super) fn prefetches(&self) -> bool {
        self.expected_turns() > self.teams && self.job.streamed().map(Layer::depth).sum::<usize>() < SHORT_SUM
    }

    /// The columns that are finished together. The largest tiles have registers only for half as many.
    fn block(&self) -> usize {
        let is_cramped = self.slabs() * self.tile_n > 256
            && self.job.after.is_none()
            && self.job.main.depth() >= SHORT_SUM;
        self.job.main.widest_block().min(if is_cramped { 32 } else { 64 }).min(1 << self.tile_n.ilog2())
    }

    /// How the weights of a layer that goes through the rings are cut.
    pub(super) fn packing(&self) -> Packing {
        Packing {
            tile_n: self.tile_n,
            tile_k: self.tile_k,
            widest_block: self.block(),
            source_in_registers: false,
        }
    }

    /// A following layer is one tile wide, and takes the results a block of columns at a time.
    pub(super) fn follower_packing(&self) -> Option<Packing> {
        self.job.after.as_ref().map(|after| Packing {
            tile_n: after.columns().next_multiple_of(16),
            tile_k: self.job.main.widest_block(),
            widest_block: after.widest_block(),
            source_in_registers: true,
        })
    }

    pub(super) fn follower_bytes(&self) -> usize {
        self.follower_packing()
            .zip(self.job.after.as_ref())
            .map_or(0, |(packing, after)| packing.bytes(after))
    }

    /// `(producer, consumer)` registers after a whole producer warpgroup has handed over its spare ones.
    /// A small block has just its two producer warps, and every thread keeps what it starts with.
    pub(super) fn handover(&self) -> Option<(usize, usize)> {
        match (self.occupancy, self.consumers()) {
            (1, 2) => Some((40, 232)),
            (1, 3) => Some((32, 160)),
            (1, 4) => Some((32, 112)),
            _ => None,
        }
    }

    pub(super) fn threads(&self) -> usize {
        self.consumers() * WARPGROUP + if self.handover().is_some() { WARPGROUP } else { WARPGROUP / 2 }
    }

    /// The registers of a consumer that are free for operands fetched ahead, if it has enough at all.
    pub(super) fn spare_registers(&self) -> Option<usize> {
        // Each of a multiprocessor's four schedulers has 512 registers for each lane of its warps.
        let at_launch = (512 / (self.occupancy * self.threads()).div_ceil(WARPGROUP) / 8 * 8).min(255);
        let (job, rows) = (self.job, 2 * self.slabs());
        let follower = self.follower_packing().map_or(0, |packing| packing.tile_n);
        at_launch.checked_sub(self.tile_n.max(follower) / 2 + INSTRUCTION_REGISTERS)?;

        // A twin's results take the place of its sums.
        let earlier = job.before.as_ref().filter(|_| !job.has_twins);
        let held = earlier.map_or(0, |before| self.tile_n * before.result_size() / 16);
        let stored = self.block() * job.main.result_size() / 16;
        let has_long_chain = job.layers().any(|layer| layer.sums.epilogue.instructions() > 20);
        let working = WORKING_REGISTERS
            + rows * (stored + REGISTERS_PER_ROW)
            + REGISTERS_PER_LAYER * (job.layers().count() - 1)
            + if has_long_chain { LONG_CHAIN_REGISTERS } else { 0 };
        let (sums, operands) =
            (rows * (job.side_by_side() * self.tile_n + follower) / 4, rows * held + held.saturating_sub(16));
        let registers = self.handover().map_or(at_launch, |(_, consumer)| consumer);
        registers.checked_sub(sums + FEWEST_OTHER_REGISTERS)?;
        registers.checked_sub(sums + operands + working)
    }

    /// The columns whose operands a layer can fetch ahead of their use, if the registers suffice at all.
    pub(super) fn lookahead(&self, layer: &Layer<'_>) -> Option<usize> {
        let block = self.block();
        let for_block = 2 * self.slabs() * layer.sums.epilogue.fetched_words(block / 4);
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

    /// The rows in one copy of the source. Rows that a small problem lacks are left out, and their sums unused.
    pub(super) fn source_rows(&self) -> usize {
        let most =
            if self.job.is_general { self.tile_m } else { self.positions().next_power_of_two().max(8) };
        self.tile_m.min(most) + self.halo()
    }

    pub(super) fn source_bytes(&self) -> usize {
        let depth = self.tile_k.min(MAX_DEPTH);
        self.tile_k / depth * (self.source_rows() * depth).next_multiple_of(SWIZZLE_PERIOD)
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.job.side_by_side() * self.tile_n * self.tile_k
    }

    pub(super) fn most_constant_bytes(&self) -> usize {
        self.job
            .before
            .iter()
            .chain([&self.job.main])
            .map(|layer| layer.constant_bytes(self.tile_n))
            .max()
            .unwrap_or(0)
    }

    /// As many slots as fit and can be used, if that is enough to run.
    pub(super) fn slots(&self) -> Option<Slots> {
        let (steps_per_load, passes) = (self.steps_per_load(), self.job.streamed().count() * self.sweep());
        let loads = self.loads().div_ceil(self.split_k) * self.sweep() * self.expected_turns();
        let constants =
            if self.resident { passes } else { (self.expected_turns() * passes).min(self.teams + 1) };
        let sources = self.stages.min(loads);
        let weights = match self.resident {
            true => self.loads() * steps_per_load * self.sweep(),
            false => self.stages.min(loads * steps_per_load),
        };
        // A slot is released a step late, and each team holds one.
        let enough = |most: usize| most.min(2.max(self.teams));
        let mut slots = Slots {
            sources: enough(sources),
            weights: if self.resident { weights } else { enough(weights) },
            constants,
        };
        let budget = (self.job.target.shared_bytes + RESERVED_BYTES) / self.occupancy - RESERVED_BYTES;
        if self.shared_bytes(slots) > budget {
            return None;
        }
        loop {
            // The ring that looks fewer steps ahead grows first.
            let more_sources =
                (slots.sources < sources).then_some(Slots { sources: slots.sources + 1, ..slots });
            let more_weights =
                (slots.weights < weights).then_some(Slots { weights: slots.weights + 1, ..slots });
            let sources_lag = (slots.sources - 1) * steps_per_load < slots.weights;
            let choices =
                if sources_lag { [more_sources, more_weights] } else { [more_weights, more_sources] };
            match choices.into_iter().flatten().find(|&grown| self.shared_bytes(grown) <= budget) {
                Some(grown) => slots = grown,
                None => return Some(slots),
            }
        }
    }

    pub(super) fn shared_bytes(&self, slots: Slots) -> usize {
        let inboxes = if self.split_k > 1 { (4 * self.groups).div_ceil(self.split_k) } else { 0 };
        let inbox_bytes = (self.split_k - 1) * 16 * self.slabs() * self.tile_n * 4;
        let ring = |slots: usize, bytes: usize| slots * (bytes + 2 * BARRIER_BYTES);
        let used = ring(slots.sources, self.source_bytes())
            + ring(slots.weights, self.weight_bytes())
            + ring(slots.constants, self.job.side_by_side() * self.most_constant_bytes())
            + ring(self.job.after.iter().count(), self.follower_bytes())
            + inboxes * (inbox_bytes + BARRIER_BYTES);
        // The tensor cores read whole slabs, also where a slot holds fewer rows.
        let overhang = (self.tile_m + self.halo() - self.source_rows()) * self.tile_k.min(MAX_DEPTH);
        used.max(slots.sources * self.source_bytes() + overhang)
    }
}
