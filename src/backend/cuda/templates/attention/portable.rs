//! csrc/cuda/attention/attention.cu.

use super::chains::{Chains, Stage};
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::type_name;
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::cuda::templates::Template;
use crate::backend::{Knob, Space};
use crate::codegen::Axis;
use crate::error::Result;
use crate::op::{self, Op, Operand, PostOp, Problem, Unary};
use crate::tensor::DType;

/// The rows and columns of an MMA tile.
const MMA_SIDE: usize = 16;
/// The 16-bit elements of one copy, which also pad each row in shared memory.
const VECTOR: usize = 8;
/// The registers that the scores and the result's accumulators may take together.
const ACCUMULATOR_REGISTERS: usize = 152;

pub(in crate::backend::cuda::templates) struct Attention;

/// The 16-bit type in which operands of these types are multiplied. Both f16 and bf16 hold 8-bit integers exactly.
fn half_for(operands: [DType; 2]) -> DType {
    if operands.iter().all(|dtype| *dtype == DType::F16 || dtype.is_int8()) {
        DType::F16
    } else {
        DType::BF16
    }
}

/// How many numbers of the type `half` add up to any one of `dtype`.
fn terms(dtype: DType, half: DType) -> usize {
    match dtype {
        DType::F32 => 3,
        DType::F16 if half != dtype => 2,
        _ => 1,
    }
}

/// The query, the key or the value, with a row for each position.
struct Input<'a> {
    source: Source<'a>,
    half: DType,
}

impl<'a> Input<'a> {
    /// Axes count from the end, as they broadcast: 1 is the last.
    fn new(operand: &'a Operand, head_axes: usize, [position, feature]: [usize; 2], half: DType) -> Self {
        let desc = &operand.desc;
        let axis = |back| desc.rank().checked_sub(back).map_or(Axis::NONE, |axis| Axis::of(desc, axis));
        let rows = (3..3 + head_axes).rev().chain([position]).map(axis).collect();
        Self { source: Source::new(operand, rows, axis(feature)), half }
    }

    fn terms(&self) -> usize {
        terms(self.source.operand.dtype(), self.half)
    }

    fn padded_size(&self) -> usize {
        self.source.columns().max(1).next_multiple_of(MMA_SIDE)
    }

    fn row_bytes(&self) -> usize {
        self.terms() * (self.padded_size() + VECTOR) * self.half.size()
    }

    fn scale(&self) -> f32 {
        self.source.operand.scale().fixed().expect("the check allows only fixed scales")
    }

    fn emit(&self, name: &str, definitions: &mut Definitions, arguments: &mut Arguments) {
        let (source, role) = (&self.source, name.to_uppercase());
        let is_whole_vectors = source.vector() == VECTOR && source.columns().is_multiple_of(VECTOR);
        source.emit(&format!("{name}Source"), definitions, arguments);
        definitions
            .int(&format!("{role}_TERMS"), self.terms())
            .flag(&format!("{role}_IS_COPY"), source.operand.dtype() == self.half && is_whole_vectors);
    }
}

pub(in crate::backend::cuda::templates) struct Job<'a> {
    chains: Chains,
    query: Input<'a>,
    key: Input<'a>,
    value: Input<'a>,
    /// A type that holds each probability once its chain is done, and the size of an 8-bit one's step.
    probability: (DType, f32),
    /// The result's axes before its last two, and at least one.
    heads: Vec<Axis>,
    target: Target,
}

impl Job<'_> {
    fn blocks_in_head(&self, warps: usize) -> usize {
        self.chains.queries.div_ceil(warps * MMA_SIDE)
    }

    fn blocks(&self, warps: usize) -> usize {
        self.heads.iter().map(|axis| axis.extent).product::<usize>() * self.blocks_in_head(warps)
    }

    /// The results reuse the operands' shared memory.
    fn shared_bytes(&self, warps: usize, keys: usize) -> usize {
        let tiles = warps * MMA_SIDE * self.query.row_bytes()
            + keys * (self.key.row_bytes() + self.value.row_bytes());
        tiles.max(warps * MMA_SIDE * (self.value.padded_size() + VECTOR) * size_of::<f32>())
    }

    fn accumulator_registers(&self, keys: usize) -> usize {
        (keys + self.value.padded_size()) / 2
    }

    fn is_one_tile(&self, keys: usize) -> bool {
        // The loop over tiles needs at least one key.
        self.chains.keys == 0 || (!self.chains.is_general && self.chains.keys <= keys)
    }

    fn fits_registers(&self, keys: usize) -> bool {
        // Accumulators that outlive a tile leave less room for the next one.
        let carried = if self.is_one_tile(keys) { 0 } else { keys / 4 };
        self.accumulator_registers(keys) + carried <= ACCUMULATOR_REGISTERS
    }
}

impl Template<2> for Attention {
    const NAME: &'static str = "attention";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Op::Attention(attention @ op::Attention { query, key, value, .. }) = problem.op() else {
            return Ok(None);
        };
        let probability = match (attention.one_pass(), attention.probabilities.last()) {
            (Some(chain), _) => (chain.rounding.unwrap_or(DType::F32), 1.0),
            (_, Some(&PostOp::Unary(Unary::Requantize(dtype, quant), _))) => (dtype, quant.scale),
            (_, Some(&PostOp::Unary(Unary::Narrow(dtype), _))) => (dtype, 1.0),
            _ => (DType::F32, 1.0),
        };
        let score_half = half_for([query.dtype(), key.dtype()]);
        let value_half = half_for([probability.0, value.dtype()]);
        let (chains, matrix) = (Chains::new(problem, attention, value_half)?, attention.matrix()?);
        let mut heads: Vec<_> = (0..chains.heads.len()).map(|axis| Axis::of(&matrix, axis)).collect();
        heads.resize(heads.len().max(1), Axis::NONE);
        Ok(Some(Job {
            chains,
            query: Input::new(query, heads.len(), [2, 1], score_half),
            key: Input::new(key, heads.len(), [1, 2], score_half),
            value: Input::new(value, heads.len(), [2, 1], value_half),
            probability,
            heads,
            target: *target,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 2> {
        let knobs = [Knob::new("warps", &[2, 4, 8]), Knob::new("keys", &[16, 32, 64, 96, 128, 176, 224])];
        Space::new(Self::NAME, knobs)
            .prefer("a tile is less than twice as long as the sequence", |[_, keys]| {
                keys as usize == MMA_SIDE || (keys as usize) < 2 * job.chains.keys
            })
            .require("scores and accumulators fit in registers", |[_, keys]| {
                job.fits_registers(keys as usize)
            })
            .require("the tiles fit in shared memory", |[warps, keys]| {
                job.shared_bytes(warps as usize, keys as usize) <= job.target.shared_bytes
            })
    }

    /// A multiprocessor runs four warps at full speed, and more gain only by filling their waits.
    fn cost(job: &Job<'_>, [warps, keys]: [u32; 2]) -> f64 {
        const KEYS_IN_A_WAIT: usize = 48;
        let (warps, keys, target) = (warps as usize, keys as usize, &job.target);
        let tiles = job.chains.keys.max(1).div_ceil(keys);
        let products = if job.chains.one_pass.is_some() { 2 * tiles } else { 3 * tiles - 1 };
        let of_a_warp = (products * (keys + KEYS_IN_A_WAIT)) as f64 * (1.0 + 1.0 / warps as f64);
        let registers = job.accumulator_registers(keys) + 48;
        let resident = target.resident_blocks(32 * warps, registers, job.shared_bytes(warps, keys));
        let blocks = job.blocks(warps).div_ceil(target.multiprocessors).max(1);
        let active = (blocks.min(resident) * warps) as f64;
        (blocks * warps) as f64 * of_a_warp / active.min(2.0 * active.sqrt())
    }

    fn generalize(job: &mut Job<'_>, setting: &mut [u32; 2]) {
        job.chains.is_general = true;
        let fits = |keys: &&u32| {
            job.fits_registers(**keys as usize)
                && job.shared_bytes(4, **keys as usize) <= job.target.shared_bytes
        };
        // Split operands take registers that a mask of unknown alignment needs, so they get smaller tiles.
        let tiles: &[u32] = if job.query.terms() == 1 { &[128, 64, 32] } else { &[96, 64, 32] };
        *setting = [4, *tiles.iter().find(fits).unwrap_or(&16)];
    }

    fn build(job: &Job<'_>, [warps, keys]: [u32; 2]) -> Result<Program> {
        let (Job { query, key, value, .. }, warps, keys) = (job, warps as usize, keys as usize);
        let (probability_type, probability_step) = job.probability;
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions
            .int("THREADS", 32 * warps)
            .int("KEYS", keys)
            .int("DEPTH", key.padded_size())
            .int("WIDTH", value.padded_size())
            .int("AXES", job.heads.len() + 1)
            .int("PROBABILITY_TERMS", terms(probability_type, value.half))
            .flag("IS_ONE_PASS", job.chains.one_pass.is_some())
            .flag("GUARDS_NAN", job.chains.guards_nan())
            .flag("IS_ONE_TILE", job.is_one_tile(keys))
            .flag(
                "TILES_ARE_WHOLE",
                !job.chains.is_general && job.chains.keys > 0 && job.chains.keys.is_multiple_of(keys),
            )
            .flag("SCORES_ARE_SCALED", [query, key].iter().any(|each| each.source.operand.dtype().is_int8()))
            .flag("PROBABILITIES_ARE_STEPS", probability_type.is_int8())
            .alias("ScoreHalf", type_name(key.half))
            .alias("ValueHalf", type_name(value.half));
        for stage in [Stage::Scores, Stage::Probabilities, Stage::Result] {
            job.chains.emit(stage, &mut definitions, &mut arguments)?;
        }
        for (name, input) in [("Query", query), ("Key", key), ("Value", value)] {
            input.emit(name, &mut definitions, &mut arguments);
        }
        arguments.extents(&job.heads).divisor(job.blocks_in_head(warps));
        arguments.pointer(job.chains.visibility([warps * MMA_SIDE, keys])?);
        arguments
            .value([job.chains.queries, job.chains.keys, key.source.columns()].map(|count| count as u32));
        let [score_scale, score_offset] = job.chains.epilogue(Stage::Scores)?.first_affine();
        let [probability_scale, probability_offset] =
            job.chains.epilogue(Stage::Probabilities)?.first_affine();
        let score_scale = f64::from(query.scale()) * f64::from(key.scale()) * score_scale;
        arguments.value(
            [score_scale, score_offset, probability_scale, probability_offset].map(|number| number as f32),
        );
        arguments.value([probability_step * value.scale(), probability_step.recip()]);
        Ok(Program {
            file: "attention/attention",
            implementation: format!("attention:{}x{keys}", warps * MMA_SIDE),
            definitions,
            arguments,
            blocks: job.blocks(warps),
            threads: 32 * warps,
            shared_bytes: job.shared_bytes(warps, keys),
            prepass: None,
        })
    }
}
