//! What a setting of the knobs implies: the grid, the registers and the shared memory.

use super::{Job, Setting};

const SLAB_ROWS: usize = 64;
const WARPGROUP: usize = 128;
const SWIZZLE_PERIOD: usize = 1024;

/// Shared memory that the driver keeps for each block.
const RESERVED_BYTES: usize = 1024;
const BARRIER_BYTES: usize = 8;

/// Registers that a consumer needs besides its accumulators and fetched operands: a base, and for each of its rows.
const WORKING_REGISTERS: usize = 28;
const REGISTERS_PER_ROW: usize = 4;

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
    /// Whether the chain's tensors are asked into L2 a turn early.
    pub prefetch: bool,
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
        let [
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
            prefetch,
            stages,
        ] = setting.map(|knob| knob as usize);
        let [resident, patch, prefetch] = [resident, patch, prefetch].map(|flag| flag == 1);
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
            prefetch,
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

    pub(super) fn chunks(&self) -> usize {
        self.job.source.channels.div_ceil(self.tile_k)
    }

    pub(super) fn steps(&self) -> usize {
        self.chunks() * self.job.source.window.taps()
    }

    pub(super) fn loads(&self) -> usize {
        if self.patch { self.chunks() } else { self.steps() }
    }

    pub(super) fn positions(&self) -> usize {
        self.job.source.positions(self.patch)
    }

    /// Tiles down the result, counting those that share their weights by multicast as one.
    pub(super) fn down(&self) -> usize {
        self.positions().div_ceil(self.tile_m * self.multicast)
    }

    pub(super) fn across(&self) -> usize {
        self.job.sums.epilogue.columns().div_ceil(self.tile_n)
    }

    /// Clusters in the grid. With resident weights it is a multiple of `across`, so each keeps to one column.
    pub(super) fn clusters(&self) -> usize {
        let (tiles, room) =
            (self.down() * self.across(), self.job.target.multiprocessors * self.occupancy / self.cluster());
        match (self.split_k, self.resident) {
            (2.., _) => tiles,
            (_, true) => tiles.min(room / self.across() * self.across()),
            (_, false) => tiles.min(room),
        }
    }

    pub(super) fn blocks(&self) -> usize {
        self.clusters() * self.cluster()
    }

    /// The most tiles that one block computes.
    pub(super) fn turns(&self) -> usize {
        (self.down() * self.across()).div_ceil(self.clusters().max(1))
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

    fn registers(&self) -> usize {
        // Each of a multiprocessor's four schedulers has 512 registers for each lane of its warps.
        let warps = (self.occupancy * self.threads()).div_ceil(WARPGROUP);
        self.handover().map_or((512 / warps / 8 * 8).min(255), |(_, consumer)| consumer)
    }

    /// The columns whose operands can be fetched ahead of use, if the registers suffice at all.
    pub(super) fn lookahead(&self) -> Option<usize> {
        let (rows, block) = (2 * self.slabs(), self.job.widest_block().min(self.tile_n));
        let fixed = self.slabs() * self.tile_n / 2
            + WORKING_REGISTERS
            + rows * REGISTERS_PER_ROW
            + self.job.chain_registers();
        let for_block = rows * self.job.sums.epilogue.fetched_words(block / 4);
        let blocks = self.registers().checked_sub(fixed)?.checked_div(for_block).unwrap_or(self.tile_n);
        // The block being finished needs its registers too, unless the whole tile has been fetched.
        if blocks * block >= self.tile_n { Some(self.tile_n) } else { Some(blocks.checked_sub(1)? * block) }
    }

    /// The rows in one copy of the source. Rows that a small problem lacks are left out, and their sums unused.
    pub(super) fn source_rows(&self) -> usize {
        self.tile_m.min(self.positions().next_power_of_two().max(8))
            + if self.patch { self.job.source.halo() } else { 0 }
    }

    pub(super) fn source_bytes(&self) -> usize {
        (self.source_rows() * self.tile_k).next_multiple_of(SWIZZLE_PERIOD)
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.tile_n * self.tile_k
    }

    pub(super) fn constant_bytes(&self) -> usize {
        (2 + self.job.borders()) * self.tile_n * 4
    }

    /// As many slots as fit and can be used, if that is enough to run.
    pub(super) fn slots(&self) -> Option<Slots> {
        let (loads, steps_per_load) =
            (self.loads().div_ceil(self.split_k) * self.turns(), self.steps() / self.loads());
        let constants = if self.resident { 1 } else { self.turns().min(self.teams + 1) };
        let sources = self.stages.min(loads);
        let weights = if self.resident { self.steps() } else { self.stages.min(loads * steps_per_load) };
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
            + ring(slots.constants, self.constant_bytes())
            + inboxes * (inbox_bytes + BARRIER_BYTES);
        // The tensor cores read whole slabs, also where a slot holds fewer rows.
        let slab_rows = self.tile_m + if self.patch { self.job.source.halo() } else { 0 };
        used.max((slots.sources - 1) * self.source_bytes() + slab_rows * self.tile_k)
    }
}
