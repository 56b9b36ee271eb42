//! csrc/cuda/attention/attention_wgmma.cu.

use std::f32::consts::LOG2_E;

use super::chains::{Chains, Stage};
use super::mask_scan::{HEAD_AXES, MaskScan};
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::type_name;
use crate::backend::cuda::program::{Address, Arguments, Deferred, Definitions, Program, TensorMap};
use crate::backend::cuda::templates::Template;
use crate::backend::cuda::templates::instruction::Wgmma;
use crate::backend::{Knob, Space};
use crate::error::{Result, supported};
use crate::op::{Op, Operand, Problem};
use crate::tensor::DType;

const WARPGROUP: usize = 128;

/// The queries of one consumer.
const WGMMA_M: usize = 64;

const ALIGNMENT: usize = 16;

/// The registers that a consumer thread needs besides the scores, the probabilities and the accumulators.
const WORKING_REGISTERS: usize = 28;

/// Keys and values of up to this size stay in L2, in whatever order the work tiles come.
const CACHED_BYTES: usize = 24 << 20;

pub(in crate::backend::cuda::templates) struct AttentionWgmma;

/// The query, the key or the value, as TMA sees it.
struct Input<'a> {
    operand: &'a Operand,
    /// The extent and the stride in bytes of the positions, and then of each axis of the heads from the last.
    axes: [(usize, usize); 1 + HEAD_AXES],
    features: usize,
}

impl<'a> Input<'a> {
    /// Axes count from the end, as they broadcast: 1 is the last.
    fn new(operand: &'a Operand, [position, feature]: [usize; 2]) -> Result<Self> {
        let axis = |back: usize| operand.desc.axes().nth_back(back - 1).unwrap_or((1, 0));
        let (features, feature_stride) = axis(feature);
        let axes = [position, 3, 4, 5].map(|back| match axis(back) {
            (_, 0) if back != position || axis(back).0 == 1 => (1, ALIGNMENT),
            (extent, stride) => (extent, 2 * stride),
        });
        let is_aligned = axes
            .iter()
            .all(|&(_, stride)| stride > 0 && stride.is_multiple_of(ALIGNMENT) && stride < 1 << 40);
        supported!(
            is_aligned
                && feature_stride == 1
                && operand.desc.alignment() >= ALIGNMENT
                && !operand.desc.is_empty(),
            "an operand is not made of rows of features aligned to 16 bytes"
        );
        Ok(Self { operand, axes, features })
    }

    fn padded(&self) -> usize {
        self.features.next_multiple_of(16)
    }

    /// Appends an `Operand` of wgmma_operands.cuh, for tiles of this many positions.
    fn append(&self, tile_rows: usize, arguments: &mut Arguments) {
        let map = TensorMap {
            dims: [2 * self.features]
                .into_iter()
                .chain(self.axes.map(|axis| axis.0))
                .map(|dim| dim as u64)
                .collect(),
            strides: self.axes.map(|axis| axis.1 as u64).into(),
            tile_bytes: 1 << ((2 * self.padded()) | 128).trailing_zeros(),
            tile_rows: tile_rows as u32,
            im2col: None,
        };
        arguments.defer(Deferred::TensorMap(Address::of(self.operand), map));
        arguments.value([1, 2, 3].map(|axis| u32::from(self.axes[axis].0 > 1))).align(64);
    }
}

pub(in crate::backend::cuda::templates) struct Job<'a> {
    chains: Chains,
    query: Input<'a>,
    key: Input<'a>,
    value: Input<'a>,
    half: DType,
    /// The registers that the loads of the chain before the softmax take for two keys, and its machine instructions.
    mask_words: usize,
    score_instructions: usize,
    target: Target,
}

/// What a setting of the knobs means for one job.
struct Tiling<'a> {
    job: &'a Job<'a>,
    consumers: usize,
    keys: usize,
}

impl Tiling<'_> {
    fn queries(&self) -> usize {
        self.consumers * WGMMA_M
    }

    fn registers(&self) -> usize {
        self.keys / 2
            + self.keys / 4
            + self.job.value.padded() / 2
            + WORKING_REGISTERS
            + self.chain_registers()
    }

    /// The pairs of keys whose masks a thread loads before the scores are ready. A warp shares those of a padding mask.
    fn prefetched_pairs(&self) -> usize {
        match self.job.queries_share_masks() {
            true => (self.keys / 2).div_ceil(32),
            false if self.keys * self.job.mask_words <= 128 => self.keys / 4,
            false => 0,
        }
    }

    fn chain_registers(&self) -> usize {
        let pairs = if self.prefetched_pairs() > 0 { self.prefetched_pairs() } else { 8 };
        pairs * self.job.mask_words + self.job.score_instructions / 8
    }

    /// The shared memory through which each warp passes its masks. In the general form, a pair may take twice its words.
    fn mask_bytes(&self) -> usize {
        if self.job.queries_share_masks() {
            4 * self.consumers * self.keys * 4 * self.job.mask_words
        } else {
            0
        }
    }

    /// The registers of a producer and of a consumer thread after `setmaxnreg`. A lone consumer has only a producer warp
    /// beside it, and shares the multiprocessor with other blocks instead.
    fn register_split(&self) -> Option<(usize, usize)> {
        [None, Some((40, 232)), Some((32, 160))][self.consumers - 1]
    }

    fn threads(&self) -> usize {
        self.consumers * WARPGROUP + if self.consumers > 1 { WARPGROUP } else { 32 }
    }

    /// The blocks on a multiprocessor.
    fn occupancy(&self) -> usize {
        let fits = |&(blocks, registers): &(usize, usize)| {
            self.consumers == 1
                && self.registers() <= registers
                && self.shared_bytes([2, 2]) <= self.budget(blocks)
        };
        [(3, 128), (2, 168)].into_iter().find(fits).map_or(1, |(blocks, _)| blocks)
    }

    fn budget(&self, blocks: usize) -> usize {
        const RESERVED_BYTES: usize = 1024;
        (self.job.target.shared_bytes + RESERVED_BYTES) / blocks - RESERVED_BYTES
    }

    /// For this many stages of queries, and of keys and values. Each stage has two barriers.
    fn shared_bytes(&self, [query_stages, stages]: [usize; 2]) -> usize {
        let Job { key, value, .. } = self.job;
        self.mask_bytes()
            + query_stages * (2 * self.queries() * key.padded() + 16)
            + stages * (2 * self.keys * (key.padded() + value.padded()) + 32)
    }

    /// The deepest pipelines that fit.
    fn stages(&self) -> Option<[usize; 2]> {
        let budget = self.budget(self.occupancy());
        [[3, 4], [2, 4], [2, 3], [2, 2], [1, 2]]
            .into_iter()
            .find(|&stages| self.shared_bytes(stages) <= budget)
    }

    fn work_tiles(&self) -> usize {
        self.job.chains.heads.iter().product::<usize>() * self.job.chains.queries.div_ceil(self.queries())
    }

    fn blocks(&self) -> usize {
        self.work_tiles().min(self.occupancy() * self.job.target.multiprocessors)
    }

    /// The scan's launch takes about as long as loading the masks of one tile, so a block must have several tiles. A
    /// general kernel is compiled for a scan in any case, and is told at launch whether one has run.
    fn mask_scan(&self) -> Option<MaskScan<'_>> {
        let chains = &self.job.chains;
        let has_several_tiles = chains.keys > self.keys || self.work_tiles() > self.blocks();
        MaskScan::of(chains, [self.queries(), self.keys], has_several_tiles)
            .filter(|_| chains.is_general || has_several_tiles)
    }

    /// Whether each thread loads the masks of its own scores, so that the latency of those loads bounds a warpgroup.
    fn waits_for_masks(&self) -> bool {
        self.job.mask_words > 0 && !self.job.queries_share_masks() && self.mask_scan().is_none()
    }

    /// Clock cycles on the busiest multiprocessor. Its warpgroups overlap their MMAs, softmaxes and waits, the more
    /// fully the more of them there are.
    fn cycles(&self) -> f64 {
        let Job { chains, key, value, target, .. } = self.job;
        let for_key = ((key.padded() + value.padded()) as f64 / 32.0)
            .max(3.5 + self.job.score_instructions as f64 / 2.0);
        // Longer tiles leave the compiler too few registers to overlap the softmax.
        let for_key = for_key * if self.keys > 128 { 1.2 } else { 1.0 };
        let tiles = chains.keys.div_ceil(self.keys) as f64;
        let busy = tiles * (for_key * self.keys as f64 + 80.0) + 2.0 * value.padded() as f64 + 150.0;
        let work_tiles = self.work_tiles().div_ceil(target.multiprocessors);
        let resident = self.occupancy().min(work_tiles);
        // A block that waits for masks is hardly faster alone, so the last wave takes as long as a full one.
        let (work_tiles, busy, waiting) = match (self.waits_for_masks(), self.prefetched_pairs()) {
            (false, _) => (work_tiles, busy, 0.5),
            (true, 0) => (work_tiles.next_multiple_of(resident), 1.2 * busy, 3.0),
            (true, _) => (work_tiles.next_multiple_of(resident), busy, 3.0),
        };
        let together = (self.consumers * resident) as f64;
        let reloads = 1.0 + 0.2 / (self.consumers * self.consumers) as f64;
        (work_tiles * self.consumers) as f64
            * (busy * (1.0 + waiting / together) + 600.0 / together)
            * reloads
    }
}

impl Job<'_> {
    fn tiling(&self, [consumers, keys]: [u32; 2]) -> Tiling<'_> {
        Tiling { job: self, consumers: consumers as usize, keys: keys as usize }
    }

    fn queries_share_masks(&self) -> bool {
        let is_shared = |mask: &Operand| {
            mask.layouts().all(|desc| desc.axes().nth_back(1).is_none_or(|axis| axis.1 == 0))
        };
        self.mask_words > 0 && self.chains.problem(Stage::Scores).chain_operands().all(is_shared)
    }
}

impl Template<2> for AttentionWgmma {
    const NAME: &'static str = "attention_wgmma";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Op::Attention(attention) = problem.op() else { return Ok(None) };
        supported!(target.has_wgmma, "it needs sm_90, and NVRTC 12.4 or later");
        let half = attention.value.dtype();
        let one_pass = attention.one_pass().filter(|one_pass| one_pass.rounding == Some(half));
        supported!(
            one_pass.is_some() && [attention.query.dtype(), attention.key.dtype()] == [half; 2],
            "the operands and the probabilities are not all of one 16-bit float type"
        );
        let chains = Chains::new(problem, attention, half)?;
        supported!(chains.heads.len() <= HEAD_AXES, "the heads have more than {HEAD_AXES} axes");
        let scores = chains.epilogue(Stage::Scores)?;
        Ok(Some(Job {
            query: Input::new(&attention.query, [2, 1])?,
            key: Input::new(&attention.key, [1, 2])?,
            value: Input::new(&attention.value, [2, 1])?,
            half,
            mask_words: scores.fetched_words(2),
            score_instructions: scores.instructions(),
            chains,
            target: *target,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 2> {
        let knobs =
            [Knob::new("consumers", &[1, 2, 3]), Knob::new("keys", &[32, 64, 96, 112, 128, 176, 208])];
        Space::new(Self::NAME, knobs)
            .prefer("a tile is less than twice as large as the sequence", |[consumers, keys]| {
                (keys as usize) < 2 * job.chains.keys.max(32)
                    && (consumers as usize - 1) * WGMMA_M < job.chains.queries
            })
            .require("scores and accumulators fit in registers", |setting| {
                let tiling = job.tiling(setting);
                tiling.registers() <= tiling.register_split().map_or(255, |(_, consumer)| consumer)
            })
            .require("the pipelines fit in shared memory", |setting| job.tiling(setting).stages().is_some())
    }

    fn cost(job: &Job<'_>, setting: [u32; 2]) -> f64 {
        job.tiling(setting).cycles()
    }

    fn generalize(job: &mut Job<'_>, _: &mut [u32; 2]) {
        job.chains.is_general = true;
    }

    fn range_reports(_: &Job<'_>, [consumers, _]: [u32; 2]) -> usize {
        4 * consumers as usize
    }

    fn build(job: &Job<'_>, setting: [u32; 2]) -> Result<Program> {
        let (Job { chains, query, key, value, half, .. }, tiling) = (job, job.tiling(setting));
        let [query_stages, stages] = tiling.stages().expect("the setting has been checked");
        let (producer_registers, consumer_registers) = tiling.register_split().unwrap_or_default();
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        let mma = |columns, is_values| {
            let mut members = Definitions::default();
            let types = [*half; 2];
            members.line(Wgmma {
                types,
                columns,
                declares_floats: true,
                a_in_registers: is_values,
                b_is_transposed: is_values,
            });
            members
        };
        definitions
            .int("CONSUMERS", tiling.consumers)
            .int("KEYS", tiling.keys)
            .int("DEPTH", key.padded())
            .int("WIDTH", value.padded())
            .int("QUERY_STAGES", query_stages)
            .int("STAGES", stages)
            .int("THREADS", tiling.threads())
            .int("OCCUPANCY", tiling.occupancy())
            .int("PRODUCER_REGISTERS", producer_registers)
            .int("CONSUMER_REGISTERS", consumer_registers)
            .int("PREFETCHED_PAIRS", if job.mask_words > 0 { tiling.prefetched_pairs() } else { 0 })
            .int("MASK_BYTES", tiling.mask_bytes())
            .flag("HAS_SCORE_CHAIN", chains.score_scale().is_none())
            .flag("QUERIES_SHARE_MASKS", job.queries_share_masks())
            .flag("GUARDS_NAN", chains.guards_nan())
            .alias("Half", type_name(*half))
            .structure("ScoreMma", &mma(tiling.keys, false))
            .structure("ValueMma", &mma(value.padded(), true));

        for (input, rows) in [(query, tiling.queries()), (key, tiling.keys), (value, tiling.keys)] {
            input.append(rows, &mut arguments);
        }
        chains.emit(Stage::Scores, &mut definitions, &mut arguments)?;
        chains.emit(Stage::Result, &mut definitions, &mut arguments)?;
        let scan = tiling.mask_scan();
        let visible = if scan.is_some() {
            Address::Nowhere
        } else {
            chains.visibility([tiling.queries(), tiling.keys])?
        };
        let (heads, query_tiles) =
            (chains.heads.iter().product::<usize>(), chains.queries.div_ceil(tiling.queries()));
        let skips_tiles = scan.is_some() || !matches!(visible, Address::Nowhere);
        let is_by_length =
            skips_tiles && 2 * (key.operand.desc.len() + value.operand.desc.len()) <= CACHED_BYTES;
        arguments.divisor(if is_by_length { heads } else { query_tiles });
        for extent in chains.heads.iter().rev().chain([&1; HEAD_AXES]).take(HEAD_AXES) {
            arguments.divisor(*extent);
        }
        if let Some(scan) = &scan {
            scan.emit_table(&mut definitions, &mut arguments);
        }
        let tiles =
            [usize::from(is_by_length), query_tiles, chains.keys.div_ceil(tiling.keys), tiling.work_tiles()];
        arguments.pointer(visible).value(tiles.map(|count| count as u32));
        arguments
            .value([chains.queries as u32, chains.keys as u32])
            .value(chains.score_scale().unwrap_or(1.0) * LOG2_E);
        Ok(Program {
            file: "attention/attention_wgmma",
            implementation: format!("attention_wgmma:{}x{}", tiling.queries(), tiling.keys),
            definitions,
            arguments,
            blocks: tiling.blocks(),
            threads: tiling.threads(),
            shared_bytes: tiling.shared_bytes([query_stages, stages]),
            prepass: scan.map(|scan| Box::new(scan.program())),
        })
    }
}
