//! What a setting of the knobs means for one problem: each thread's work, its registers, and the likely time.

use super::job::Job;

/// No warp's share of a tile is longer on a side.
const MAX_WARP_SIDE: usize = 64;

/// The registers that the chain's loads may take at once.
const MAX_FETCHED_WORDS: usize = 32;

pub(super) struct Tiling<'a> {
    job: &'a Job<'a>,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub warps: usize,
    pub stages: usize,
    pub warp_m: usize,
    pub warp_n: usize,
}

impl<'a> Tiling<'a> {
    /// Each warp's share is as square as it can be, and otherwise wide, since a wide one stores longer runs.
    pub(super) fn new(job: &'a Job<'a>, setting: [u32; 5]) -> Self {
        let [m, n, k, warps, stages] = setting.map(|value| value as usize);
        let area = m * n / warps;
        let warp_n = (1 << area.ilog2().div_ceil(2)).max(area / m).min(n);
        Self { job, m, n, k, warps, stages, warp_m: area / warp_n, warp_n }
    }

    pub(super) fn divides_among_warps(&self) -> bool {
        [self.warp_m, self.warp_n].iter().all(|side| (16..=MAX_WARP_SIDE).contains(side))
    }

    pub(super) fn threads(&self) -> usize {
        32 * self.warps
    }

    pub(super) fn shared_bytes(&self) -> usize {
        self.stages * (self.m + self.n) * self.k
    }

    pub(super) fn steps(&self) -> usize {
        self.job.shape.depth.div_ceil(self.k)
    }

    /// The tiles down and across a group.
    pub(super) fn tiles(&self) -> [usize; 2] {
        [self.job.shape.rows.div_ceil(self.m), self.job.shape.columns.div_ceil(self.n)]
    }

    pub(super) fn blocks(&self) -> usize {
        self.job.shape.groups * self.tiles().iter().product::<usize>()
    }

    /// A thread's neighbouring columns: 16 bytes of the result, if its warp is wide enough.
    pub(super) fn thread_columns(&self) -> usize {
        (16 / self.job.product.problem.dst().dtype().size()).clamp(4, self.warp_n / 4)
    }

    /// The columns that go through the epilogue at once. They must start at a multiple of their number.
    pub(super) fn width(&self) -> usize {
        let group_start = if self.job.splits_columns() { self.job.shape.columns } else { 0 };
        let mut width = 1 << (self.thread_columns() | group_start).trailing_zeros();
        while width > 1 && self.job.product.epilogue.fetched_words(width) > MAX_FETCHED_WORDS {
            width /= 2;
        }
        width
    }

    pub(super) fn fetched_rows(&self) -> usize {
        let words = self.job.product.epilogue.fetched_words(self.width()).max(1);
        (1 << (MAX_FETCHED_WORDS / words).max(1).ilog2()).min(self.warp_m / 8)
    }

    pub(super) fn accumulators(&self) -> usize {
        self.warp_m * self.warp_n / 32
    }

    /// The lines of the source and of the weights that a thread copies from.
    pub(super) fn passes(&self) -> [usize; 2] {
        [self.m, self.n].map(|lines| (lines * self.k / 16).div_ceil(self.threads()))
    }

    /// An estimate for each thread, from the greater of the main loop's needs and the epilogue's.
    pub(super) fn registers(&self) -> usize {
        let (job, [source_passes, weights_passes]) = (self.job, self.passes());
        let line_sums = usize::from(job.sums_rows()) * self.warp_m / 4
            + usize::from(job.sums_columns()) * self.warp_n / 2;
        let main_loop = (self.warp_m + self.warp_n) / 2
            + source_passes * job.source.line_registers()
            + weights_passes * job.weights.line_registers()
            + line_sums;
        let epilogue = &job.product.epilogue;
        let finish = 2 * self.width()
            + self.fetched_rows() * epilogue.fetched_words(self.width())
            + 4 * epilogue.element_sizes().count();
        self.accumulators() + main_loop.max(finish) + 32
    }

    /// Clock cycles, from a multiprocessor's throughput and from the latency that its blocks cannot hide.
    pub(super) fn cycles(&self) -> f64 {
        const PRODUCTS_IN_CYCLE: f64 = 2400.0;
        const SHARED_BYTES_IN_CYCLE: f64 = 128.0;
        const L2_BYTES_IN_CYCLE: f64 = 36.0;
        const MEMORY_LATENCY: f64 = 900.0;
        const BARRIER_LATENCY: f64 = 60.0;
        const SLICE_LATENCY: f64 = 35.0;

        let job = self.job;
        let [m, n, k, warps, steps] =
            [self.m, self.n, self.k, self.warps, self.steps()].map(|size| size as f64);
        // A request to L2 for less than half of a line costs as much as one for half.
        let (copied, fetched) = ((m + n) * k, (m + n) * if steps > 1.0 { k.max(64.0) } else { k });
        let [source_passes, weights_passes] = self.passes();
        let copies = source_passes * 16 / job.source.access() + weights_passes * 16 / job.weights.access();
        // A block of fewer than four warps leaves tensor cores and schedulers to other blocks.
        let schedulers = warps.min(4.0);
        let multiplying = m * n * k / PRODUCTS_IN_CYCLE;
        let copying = warps * (30.0 + 8.0 * copies as f64) / 4.0;
        let reading = (warps * (self.warp_m + self.warp_n) as f64 * k + copied) / SHARED_BYTES_IN_CYCLE;
        let step = (multiplying + copying / 2.0).max(reading).max(fetched / L2_BYTES_IN_CYCLE).max(copying);
        let for_value = job.product.epilogue.instructions() as f64 + 2.0 + 24.0 / self.width() as f64;
        let ends = (m * n * for_value / 32.0 + 200.0 * warps) / 4.0;

        let lone_step =
            ((multiplying + copying) * 4.0 / schedulers).max(SLICE_LATENCY * k / 32.0) + BARRIER_LATENCY;
        let lone_step = lone_step.max(step).max(MEMORY_LATENCY / (self.stages - 1) as f64);
        let latency = 2.0 * MEMORY_LATENCY + steps * lone_step + 1.5 * ends * 4.0 / schedulers;
        let blocks = self.blocks().div_ceil(job.target.multiprocessors);
        let busy = blocks as f64 * (steps * step + ends);
        let resident = job.target.resident_blocks(self.threads(), self.registers(), self.shared_bytes());
        let waiting = blocks.div_ceil(resident) as f64 * latency;
        busy.max(waiting) + 0.25 * busy.min(waiting)
    }
}
