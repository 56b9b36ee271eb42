//! weight_only.cu, for sm_80 and later.

use super::format::{STEP_K, WEIGHT_TILE_N};
use super::job::{FEW_ROWS, HasWeights, Job, VECTOR};
use crate::backend::cuda::Target;
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::templates::Template;
use crate::backend::{Knob, Space};
use crate::error::Result;
use crate::op::Normalization;

const KNOBS: usize = 5;

/// The vectors of the source that a thread holds, unless a chunk of one round, or a norm's row, takes more.
const HELD_VECTORS: usize = 4;

/// The registers that a thread needs for addresses, counters and one fragment.
const WORKING_REGISTERS: usize = 40;

type Rule = (&'static str, fn(&Shape<'_>) -> bool);

/// What a configuration must satisfy. Each rule may rely on those before it.
const RULES: [Rule; 3] = [
    ("each warp has 16, 32 or 64 columns", |s| {
        s.split_k <= s.warps && (16..=64).contains(&(s.tile_n * s.split_k / s.warps))
    }),
    ("a thread's accumulators and operands fit in its registers", |s| s.occupancy() > 0),
    ("the stages fit in shared memory", |s| s.shared_bytes() <= s.job.target.shared_bytes),
];

/// A kernel that breaks one of these is right, but slow.
const PREFERENCES: [Rule; 5] = [
    ("a norm joins a few rows, as does a dual GEMM on Hopper", |s| {
        s.job.rows() <= FEW_ROWS
            || (s.job.norm.is_none() && (s.job.dual.is_none() || !s.job.target.has_wgmma))
    }),
    ("a few rows are one tile, and more rows fill most of theirs", |s| {
        let rows = s.job.rows().next_power_of_two();
        s.tile_m <= rows && s.tile_m >= rows.min(if rows <= 32 { FEW_ROWS } else { 16 })
    }),
    ("most warps have a step of K", |s| s.split_k < 2 * s.job.steps()),
    ("no stage is unused", |s| s.max_stages == 2 || s.max_stages < 2 * s.own_steps()),
    ("a tile is no wider than it takes to cover the columns", |s| {
        s.tile_n <= s.job.columns().next_power_of_two().max(64)
    }),
];

pub(in crate::backend::cuda::templates) struct WeightOnly;

/// A job with its knobs set. weight_only.cu explains them, and the constants that the methods are named for.
struct Shape<'a> {
    job: &'a Job<'a>,
    tile_m: usize,
    tile_n: usize,
    warps: usize,
    split_k: usize,
    max_stages: usize,
}

impl<'a> Shape<'a> {
    fn new(job: &'a Job<'a>, setting: [u32; KNOBS]) -> Self {
        let [tile_m, tile_n, warps, split_k, max_stages] = setting.map(|value| value as usize);
        Self { job, tile_m, tile_n, warps, split_k, max_stages }
    }

    fn threads(&self) -> usize {
        32 * self.warps
    }

    fn blocks(&self) -> usize {
        self.job.grid(self.tile_m, self.tile_n).iter().product()
    }

    /// The most steps that one warp takes.
    fn own_steps(&self) -> usize {
        self.job.steps().div_ceil(self.split_k)
    }

    fn stages(&self) -> usize {
        self.max_stages.min(self.own_steps())
    }

    /// A warp's tiles of weights in one step.
    fn tiles(&self) -> usize {
        self.job.layers().count() * self.tile_n * self.split_k / self.warps / WEIGHT_TILE_N
    }

    fn lines(&self) -> usize {
        self.tile_m * self.job.main.format.terms()
    }

    fn line_tiles(&self) -> usize {
        self.lines().div_ceil(8)
    }

    fn rounds(&self) -> usize {
        let fitting = HELD_VECTORS * VECTOR * self.threads() / (self.tile_m * self.split_k * STEP_K);
        if self.job.norm.is_some() { self.own_steps() } else { fitting.clamp(1, self.own_steps()) }
    }

    fn chunk_k(&self) -> usize {
        self.rounds() * self.split_k * STEP_K
    }

    fn chunks(&self) -> usize {
        self.own_steps().div_ceil(self.rounds())
    }

    fn held(&self) -> usize {
        (self.tile_m * self.chunk_k()).div_ceil(VECTOR * self.threads())
    }

    fn width(&self) -> usize {
        (self.tile_m * self.tile_n / self.threads()).clamp(1, 4)
    }

    fn registers(&self) -> usize {
        let (job, format) = (self.job, self.job.main.format);
        let accumulators = 4 * self.line_tiles() * self.tiles();
        let group_sums = usize::from(format.has_scales) * accumulators;
        let operands = 4 * self.line_tiles() * (1 + usize::from(format.has_offsets())) + 6 * self.tiles();
        let gains = job.norm.as_ref().map_or(0, |norm| norm.epilogue.fetched_words(VECTOR));
        let held = self.held() * (job.source().fetched_words(VECTOR) + gains + 2);
        let fetched: usize = job.layers().map(|layer| layer.epilogue.fetched_words(self.width())).sum();
        // ptxas loads the next operands early, which takes as many registers again.
        let multiplying = accumulators + group_sums + 2 * operands;
        WORKING_REGISTERS
            + fetched
            + if self.chunks() > 1 { multiplying + held } else { multiplying.max(held) }
    }

    /// The blocks that a multiprocessor's registers must hold. Room for a second lets the next kernel start early.
    fn occupancy(&self) -> usize {
        if self.registers() > 248 { 0 } else { (65_536 / (self.threads() * self.registers())).min(4) }
    }

    fn shared_bytes(&self) -> usize {
        let source = self.chunks().min(2) * self.lines() * (2 * self.chunk_k() + 16);
        let stage = self.job.main.format.step_bytes(self.tiles() * WEIGHT_TILE_N);
        let sums = self.job.layers().count() * self.split_k * self.lines() * (self.tile_n + 4) * 4;
        sums.max(source.max(4 * self.threads()) + self.warps * self.stages() * stage)
    }

    /// A rough count of cycles: the longer of what a multiprocessor issues, and of what its blocks wait for.
    fn cycles(&self) -> f64 {
        let (job, format) = (self.job, self.job.main.format);
        let per_multiprocessor = self.blocks().div_ceil(job.target.multiprocessors);
        let resident = job.target.resident_blocks(self.threads(), self.registers(), self.shared_bytes());
        let fragment = format.widening_instructions() + 12 * self.line_tiles();
        let step = 8 * (self.tiles() * fragment + 4 * self.line_tiles()) + 40;
        let staging = self.chunks() * self.held() * 20 * format.terms() + 100;
        let issued = (step * job.steps() / self.split_k + staging) * self.warps / 4;
        let loads = self.own_steps().div_ceil(self.stages()).max(self.chunks());
        let latency = 2500 + (self.own_steps() * (5 * step / 4 + 75)).max(350 * loads);
        let waiting = (per_multiprocessor.div_ceil(resident) * latency) as f64;
        if resident > per_multiprocessor {
            // Blocks that start early take whatever room there is, so spare room spreads them unevenly.
            (3.0 * (per_multiprocessor as f64 + 0.75) * issued as f64).hypot(waiting)
        } else {
            // Without spare room the next kernel cannot start early, which matters most to a short one.
            ((per_multiprocessor * issued) as f64).hypot(waiting) + 2750.0
        }
    }

    fn define_block(&self, definitions: &mut Definitions) {
        self.job.main.format.define(definitions);
        definitions
            .int("TILE_M", self.tile_m)
            .int("TILE_N", self.tile_n)
            .int("THREADS", self.threads())
            .int("OCCUPANCY", self.occupancy())
            .int("SPLIT_K", self.split_k)
            .int("STEPS", self.job.steps())
            .int("STAGES", self.stages())
            .int("ROUNDS", self.rounds())
            .int("WIDTH", self.width())
            .int("SHARED_BYTES", self.shared_bytes())
            .line(format_args!("#define HAS_NORM {}", self.job.norm.iter().count()))
            .line(format_args!("#define HAS_DUAL {}", self.job.dual.iter().count()));
        if let Some(load) = self.job.main.epilogue.forwarded() {
            definitions.int("FORWARDED", load);
        }
    }
}

/// A `SourceParams` of source_loader.cuh.
fn emit_source(job: &Job<'_>, definitions: &mut Definitions, arguments: &mut Arguments) {
    let source = job.source();
    source.emit("Source", definitions.int("AXES", source.indexer.rows.len()), arguments);
    arguments.extents(&source.indexer.rows).value([job.rows(), source.columns()].map(|count| count as u32));
    if let Some(norm) = &job.norm {
        definitions
            .flag("SUBTRACTS_MEAN", norm.kind == Normalization::Layer)
            .flag("STORES_NORM", job.sequence.is_some_and(|sequence| sequence.kept.contains(&0)));
        norm.epilogue.emit_as("Norm", false, definitions, arguments);
        arguments.value([norm.epsilon, 1.0 / source.columns() as f32]);
    }
}

impl<W: HasWeights> Template<KNOBS, W> for WeightOnly {
    const NAME: &'static str = "weight_only";
    const READS_PACKED_WEIGHTS: bool = true;
    type Job<'a> = Job<'a>;

    fn accept<'a>(work: &'a W, target: &Target) -> Result<Option<Job<'a>>> {
        work.job(target)
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, KNOBS> {
        let knobs = [
            Knob::new("tile_m", &[1, 2, 4, 8, 16, 32, 64]),
            Knob::new("tile_n", &[16, 32, 64, 128, 256]),
            Knob::new("warps", &[4, 8, 16]),
            Knob::new("split_k", &[1, 2, 4, 8, 16]),
            Knob::new("stages", &[2, 4, 8]),
        ];
        let on_setting = |holds: fn(&Shape<'_>) -> bool| move |setting| holds(&Shape::new(job, setting));
        let space = Space::new("weight_only", knobs);
        let space =
            RULES.into_iter().fold(space, |space, (rule, holds)| space.require(rule, on_setting(holds)));
        PREFERENCES.into_iter().fold(space, |space, (rule, holds)| space.prefer(rule, on_setting(holds)))
    }

    fn cost(job: &Job<'_>, setting: [u32; KNOBS]) -> f64 {
        Shape::new(job, setting).cycles()
    }

    fn generalize(job: &mut Job<'_>, _: &mut [u32; KNOBS]) {
        job.generalize();
    }

    fn build(job: &Job<'_>, setting: [u32; KNOBS]) -> Result<Program> {
        let shape = Shape::new(job, setting);
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        shape.define_block(&mut definitions);
        job.of_member(0, &mut arguments, |arguments| emit_source(job, &mut definitions, arguments));
        let layers = job.dual.iter().map(|dual| ("Dual", dual)).chain([("Main", &job.main)]);
        for (member, (name, layer)) in (job.norm.iter().count()..).zip(layers) {
            job.of_member(member, &mut arguments, |arguments| {
                layer.emit(name, &job.target, &mut definitions, arguments)
            })?;
        }
        arguments.value(job.grid(shape.tile_m, shape.tile_n).map(|tiles| tiles as u32));
        Ok(Program {
            file: "weight_only/weight_only",
            implementation: format!("weight_only:{}x{}", shape.tile_m, shape.tile_n),
            definitions,
            arguments,
            blocks: shape.blocks(),
            threads: shape.threads(),
            shared_bytes: shape.shared_bytes(),
            prepass: None,
        })
    }
}
