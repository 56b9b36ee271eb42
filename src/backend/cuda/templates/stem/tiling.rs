//! What a setting of the knobs means for one stem: a block's pixels, its memory, and the likely time.

use super::filters::Taps;
use super::job::{Job, QUAD, Reader};
use crate::backend::cuda::program::Definitions;

/// A thread may have 255, and the estimate is rough.
const MAX_REGISTERS: usize = 232;

/// The channels in a plane of the pixels that wait for the pooling.
const PLANE: usize = 32;

/// Sizes are `[height, width]`.
pub(super) struct Tiling<'a> {
    job: &'a Job<'a>,
    taps: Taps,
    pub tile: [usize; 2],
    pub tiles: [usize; 2],
    pub warp_n: usize,
    pub warps: usize,
    conv: [usize; 2],
    patch: [usize; 2],
}

impl<'a> Tiling<'a> {
    /// The knobs are the most that a tile may have. It shrinks so that the tiles divide the result evenly.
    pub(super) fn new(job: &'a Job<'a>, setting: [u32; 4]) -> Self {
        let [height, width, warp_n, warps] = setting.map(|value| value as usize);
        let (taps, window, pool) = (Taps::new(job), &job.conv.window, &job.pool_window);
        let even =
            |axis: usize, most| job.result_dims[2 + axis].div_ceil(job.result_dims[2 + axis].div_ceil(most));
        let tile = [even(0, height), even(1, width).next_multiple_of(QUAD)];
        let conv = [0, 1].map(|axis| (tile[axis] - 1) * pool.stride[axis] + pool.kernel[axis]);
        let reach =
            [window.reach(0), taps.margin - taps.lead + (2 * taps.pairs_in_row - 1) * window.dilation[1] + 1];
        let [patch_height, patch_width] =
            [0, 1].map(|axis| (conv[axis] - 1) * window.stride[axis] + reach[axis]);
        let tiles = [0, 1].map(|axis| job.result_dims[2 + axis].div_ceil(tile[axis]));
        Self {
            job,
            taps,
            tile,
            tiles,
            warp_n,
            warps,
            conv,
            patch: [patch_height, patch_width.next_multiple_of(QUAD)],
        }
    }

    pub(super) fn threads(&self) -> usize {
        32 * self.warps
    }

    pub(super) fn blocks(&self) -> usize {
        self.job.result_dims[0] * self.tiles[0] * self.tiles[1]
    }

    fn groups(&self) -> usize {
        self.job.result_dims[1].div_ceil(self.warp_n)
    }

    fn groups_at_once(&self) -> usize {
        self.warps.min(1 << self.groups().ilog2())
    }

    /// A warp convolves 16 pixels at a time.
    fn strips(&self) -> usize {
        (self.conv[0] * self.conv[1]).div_ceil(16)
    }

    fn quads(&self) -> usize {
        self.patch[0] * self.patch[1] / QUAD
    }

    fn plane_bytes(&self) -> usize {
        (16 * self.strips() + 1) * PLANE
    }

    pub(super) fn shared_bytes(&self) -> usize {
        let planes = if self.job.pool.is_some() { (self.groups() * self.warp_n).div_ceil(PLANE) } else { 0 };
        4 * QUAD * self.quads() + planes * self.plane_bytes()
    }

    /// An estimate for each thread while it convolves.
    fn registers(&self) -> usize {
        let (epilogue, run) = (&self.job.product.epilogue, self.warp_n / 8);
        let pair_offsets = if self.taps.pairs_in_row.is_multiple_of(4) { 0 } else { self.taps.steps };
        let chain = 4 * epilogue.fetched_words(run) + 4 * epilogue.element_sizes().count();
        self.warp_n / 4 * self.taps.steps + 8 * run + pair_offsets + chain + 24
    }

    pub(super) fn fits_registers(&self) -> bool {
        self.registers().max(2 * self.job.quad_words()) <= MAX_REGISTERS
    }

    /// Loads get the registers that convolving needs anyway.
    fn batch(&self) -> usize {
        self.job.batch(self.quads(), self.threads(), self.registers() - 16)
    }

    pub(super) fn define(&self, definitions: &mut Definitions) {
        definitions
            .pair("TILE", self.tile)
            .pair("CONV", self.conv)
            .pair("PATCH", self.patch)
            .int("MARGIN", self.taps.margin)
            .int("FIRST_TAP", self.taps.margin - self.taps.lead)
            .int("PAIRS_IN_ROW", self.taps.pairs_in_row)
            .flag("HAS_ALIGNED_PAIRS", self.taps.are_aligned)
            .int("GROUPS", self.groups())
            .int("GROUPS_AT_ONCE", self.groups_at_once())
            .int("THREADS", self.threads())
            .int("BATCH", self.batch())
            .int("PLANE_BYTES", self.plane_bytes());
    }

    /// Clock cycles, from the instructions that a warp issues and the latency that other blocks cannot hide.
    pub(super) fn cycles(&self) -> f64 {
        const MEMORY_LATENCY: usize = 1000;
        const MMA_CYCLES: usize = 5;

        let (job, threads, steps) = (self.job, self.threads(), self.taps.steps);
        let for_byte = match &job.reader {
            Reader::Stored(source) => 1 + 4 / source.vector().min(QUAD),
            Reader::Quantized(quantizer) => quantizer.instructions(),
        };
        let batches = self.quads().div_ceil(threads * self.batch());
        let loading = batches * self.batch() * (30 + job.conv.src.dims()[1] * (6 + QUAD * for_byte));
        let placing = if job.pool.is_some() { 20 } else { 70 };
        let strip = steps * (self.warp_n / 8 * MMA_CYCLES + 4)
            + self.warp_n / 2 * (2 + job.product.epilogue.instructions());
        let strips = self.strips().div_ceil(self.warps / self.groups_at_once());
        let convolving = self.groups().div_ceil(self.groups_at_once())
            * (strips * (strip + placing) + self.warp_n * steps);
        let vectors = self.tile[0] * self.tile[1] * job.result_dims[1].div_ceil(16);
        let pooling =
            job.pool.as_ref().map_or(0, |_| vectors.div_ceil(threads) * (50 + 20 * job.pool_window.taps()));
        let issuing = (100 + loading + convolving + pooling) * self.warps / 4;

        let resident = job.target.resident_blocks(threads, self.registers(), self.shared_bytes());
        let blocks = self.blocks().div_ceil(job.target.multiprocessors);
        let latency = (batches + 1) * MEMORY_LATENCY + issuing * (4 + self.warps) / self.warps;
        let (busy, waiting) = ((blocks * issuing) as f64, (blocks.div_ceil(resident) * latency) as f64);
        // The first blocks all load at once, so nothing hides that.
        let filling = (blocks.min(resident) * (issuing / 2 + self.quads())) as f64;
        busy.max(waiting) + 0.5 * busy.min(waiting) + filling
    }
}
