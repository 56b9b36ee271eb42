//! csrc/cuda/attention/attention.cu.

use super::chains::{Chains, Stage};
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{VECTOR_BYTES, type_name};
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::cuda::templates::Template;
use crate::backend::{Knob, Space};
use crate::codegen::Axis;
use crate::error::Result;
use crate::op::{self, Op, Operand, PostOp, Problem, Sequence, Unary};
use crate::tensor::{DType, Quant, TensorDesc};

/// The rows and columns of an MMA tile.
const MMA_SIDE: usize = 16;
/// The bytes that one instruction sums over.
const MMA_K: usize = 32;
/// The floats that pad each row of the result in shared memory.
const RESULT_PADDING: usize = 8;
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

/// The 8-bit type whose values are the probabilities' distances from their zero point, if the chain ends by quantizing.
fn probability_bytes(chain: &[PostOp]) -> Option<DType> {
    match *chain.last()? {
        PostOp::Unary(Unary::Requantize(dtype, Quant { zero_point: 0, .. }), _) => Some(dtype),
        PostOp::Unary(Unary::Requantize(DType::S8, Quant { zero_point: -128, .. }), _) => Some(DType::U8),
        _ => None,
    }
}

/// Whether positions lie closer together in memory than features, as they do in an attention across channels.
fn is_transposed(desc: &TensorDesc, positions: Axis, features: Axis) -> bool {
    positions.stride(desc) == 1 && features.stride(desc) > 1
}

/// The query, the key or the value, with a row for each position.
struct Input<'a> {
    source: Source<'a>,
    /// The type in which it is multiplied.
    held: DType,
}

impl<'a> Input<'a> {
    /// Axes count from the end, as they broadcast: 1 is the last.
    fn new(operand: &'a Operand, head_axes: usize, [position, feature]: [usize; 2], held: DType) -> Self {
        let desc = &operand.desc;
        let axis = |back| desc.rank().checked_sub(back).map_or(Axis::NONE, |axis| Axis::of(desc, axis));
        let rows = (3..3 + head_axes).rev().chain([position]).map(axis).collect();
        Self { source: Source::new(operand, rows, axis(feature)), held }
    }

    fn stored(&self) -> DType {
        self.source.operand.dtype()
    }

    fn is_whole_vectors(&self) -> bool {
        let (vector, columns) = (VECTOR_BYTES / self.stored().size(), self.source.columns());
        self.source.vector() == vector && columns.is_multiple_of(vector)
    }

    /// Whether the 8-bit tensor cores can take it, which needs `cp.async` to copy it.
    fn is_bytes(&self) -> bool {
        self.stored().is_int8() && self.is_whole_vectors()
    }

    fn is_copy(&self) -> bool {
        self.stored() == self.held && self.is_whole_vectors()
    }

    fn is_transposed(&self) -> bool {
        let Source { operand, indexer, .. } = &self.source;
        is_transposed(&operand.desc, indexer.rows[indexer.rows.len() - 1], indexer.columns)
    }

    fn terms(&self) -> usize {
        terms(self.stored(), self.held)
    }

    /// The features that the scores sum over, with their padding.
    fn depth(&self) -> usize {
        self.source.columns().max(1).next_multiple_of(MMA_K / self.held.size())
    }

    /// The features of the result, with their padding.
    fn width(&self) -> usize {
        self.source.columns().max(1).next_multiple_of(MMA_SIDE)
    }

    fn row_bytes(&self, features: usize) -> usize {
        self.terms() * ((features * self.held.size()) | VECTOR_BYTES)
    }

    fn scale(&self) -> f32 {
        self.source.operand.scale().fixed().expect("the check allows only fixed scales")
    }

    fn emit(&self, name: &str, definitions: &mut Definitions, arguments: &mut Arguments) {
        let role = name.to_uppercase();
        self.source.emit(&format!("{name}Source"), definitions, arguments);
        definitions
            .alias(&format!("{name}Type"), type_name(self.held))
            .int(&format!("{role}_TERMS"), self.terms())
            .flag(&format!("{role}_IS_COPY"), self.is_copy())
            .flag(&format!("{role}_IS_TRANSPOSED"), self.is_transposed());
    }
}

pub(in crate::backend::cuda::templates) struct Job<'a> {
    chains: Chains,
    query: Input<'a>,
    key: Input<'a>,
    value: Input<'a>,
    /// A type that holds each probability once its chain is done, and the size of an 8-bit one's step.
    probability: (DType, f32),
    /// The type in which the probabilities are multiplied.
    held_probability: DType,
    /// The result's axes before its last two, and at least one.
    heads: Vec<Axis>,
    result_is_transposed: bool,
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
        let (depth, width) = (self.key.depth(), self.value.width());
        let tiles = warps * MMA_SIDE * self.query.row_bytes(depth)
            + keys * (self.key.row_bytes(depth) + self.value.row_bytes(width));
        tiles.max(warps * MMA_SIDE * (width + RESULT_PADDING) * size_of::<f32>())
    }

    /// The keys that one instruction of the second product sums over.
    fn key_step(&self) -> usize {
        MMA_K / self.value.held.size()
    }

    /// How many signed bytes add up to the query's negated zero point.
    fn zero_point_terms(&self) -> usize {
        match self.query.source.operand.zero_point().fixed().filter(|_| self.query.held.is_int8()) {
            None | Some(0) => 0,
            Some(-127..=128) => 1,
            Some(_) => 2,
        }
    }

    fn accumulator_registers(&self, keys: usize) -> usize {
        (keys + self.value.width()) / 2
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

/// Whether the sequence starts with an attention whose scores come from the 8-bit tensor cores.
pub(in crate::backend::cuda::templates) fn multiplies_bytes(sequence: &Sequence, target: &Target) -> bool {
    matches!(Attention::accept(&sequence.members[0].problem, target), Ok(Some(job)) if job.key.held.is_int8())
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
        let matrix = attention.matrix()?;
        let mut heads: Vec<_> = (0..matrix.rank() - 2).map(|axis| Axis::of(&matrix, axis)).collect();
        heads.resize(heads.len().max(1), Axis::NONE);
        let mut query = Input::new(query, heads.len(), [2, 1], score_half);
        let mut key = Input::new(key, heads.len(), [1, 2], score_half);
        let mut value = Input::new(value, heads.len(), [2, 1], value_half);
        if query.is_bytes() && key.is_bytes() {
            (query.held, key.held) = (query.stored(), key.stored());
        }
        let bytes = probability_bytes(&attention.probabilities).filter(|_| value.is_bytes());
        let held_probability;
        (held_probability, value.held) =
            bytes.map_or((value_half, value_half), |bytes| (bytes, value.stored()));
        let chains = Chains::new(problem, attention, held_probability)?;
        let result = &problem.dst().desc;
        let [queries, features] = [2, 1].map(|back| Axis::of(result, result.rank() - back));
        let result_is_transposed = is_transposed(result, queries, features);
        Ok(Some(Job {
            chains,
            query,
            key,
            value,
            probability,
            held_probability,
            heads,
            result_is_transposed,
            target: *target,
        }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 2> {
        let knobs =
            [Knob::new("warps", &[2, 4, 8]), Knob::new("keys", &[16, 32, 64, 96, 128, 160, 176, 224])];
        Space::new(Self::NAME, knobs)
            .prefer("a tile is less than twice as long as the sequence", |[_, keys]| {
                keys as usize == job.key_step() || (keys as usize) < 2 * job.chains.keys
            })
            .prefer("before sm_90, split operands spill in a tile of over 96 keys", |[_, keys]| {
                keys <= 96 || job.key.terms() == 1 || job.target.architecture >= 90
            })
            .prefer("a tile of keys is whole instructions", |[_, keys]| {
                (keys as usize).is_multiple_of(job.key_step())
            })
            .require("scores and accumulators fit in registers", |[_, keys]| {
                job.fits_registers(keys as usize)
            })
            .require("the tiles fit in shared memory", |[warps, keys]| {
                let keys = (keys as usize).next_multiple_of(job.key_step());
                job.shared_bytes(warps as usize, keys) <= job.target.shared_bytes
            })
    }

    /// A multiprocessor runs four warps at full speed, and more gain only by filling their waits.
    fn cost(job: &Job<'_>, [warps, keys]: [u32; 2]) -> f64 {
        const KEYS_IN_A_WAIT: usize = 48;
        let (warps, keys, target) = (warps as usize, keys as usize, &job.target);
        let tiles = job.chains.keys.max(1).div_ceil(keys);
        let products = if job.chains.one_pass.is_some() { 2 * tiles } else { 3 * tiles - 1 };
        // The warps of a block share the work of converting keys and values, which a copy does not have.
        let loading = if job.key.is_copy() && job.value.is_copy() { 0.25 } else { 1.0 };
        let of_a_warp = (products * (keys + KEYS_IN_A_WAIT)) as f64 * (1.0 + loading / warps as f64);
        let registers = job.accumulator_registers(keys) + 48;
        let resident = target.resident_blocks(32 * warps, registers, job.shared_bytes(warps, keys));
        let blocks = job.blocks(warps).div_ceil(target.multiprocessors).max(1);
        let active = (blocks.min(resident) * warps) as f64;
        // A lone block leaves its multiprocessor idle while it loads.
        let idling = if resident == 1 && blocks > 1 { 1.25 } else { 1.0 };
        idling * (blocks * warps) as f64 * of_a_warp / active.min(2.0 * active.sqrt())
    }

    fn generalize(job: &mut Job<'_>, setting: &mut [u32; 2]) {
        job.chains.is_general = true;
        let fits = |keys: &&u32| {
            job.fits_registers(**keys as usize)
                && job.shared_bytes(4, **keys as usize) <= job.target.shared_bytes
        };
        // Split operands take registers that a mask of unknown alignment needs, so they get smaller tiles.
        let tiles: &[u32] = if job.query.terms() == 1 { &[128, 64, 32] } else { &[64, 32] };
        *setting = [4, tiles.iter().find(fits).map_or(job.key_step() as u32, |keys| *keys)];
    }

    fn build(job: &Job<'_>, [warps, keys]: [u32; 2]) -> Result<Program> {
        // A stored schedule may name a tile that is whole instructions only for 16-bit floats.
        let keys = (keys as usize).next_multiple_of(job.key_step());
        let (Job { query, key, value, .. }, warps) = (job, warps as usize);
        let (probability_type, probability_step) = job.probability;
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions
            .int("THREADS", 32 * warps)
            .int("KEYS", keys)
            .int("KEYS_IN_TILE", if job.is_one_tile(keys) { job.chains.keys } else { keys })
            .int("DEPTH", key.depth())
            .int("WIDTH", value.width())
            .int("AXES", job.heads.len() + 1)
            .int("PROBABILITY_TERMS", terms(probability_type, value.held))
            .int("ZERO_POINT_TERMS", job.zero_point_terms())
            .flag("IS_ONE_PASS", job.chains.one_pass.is_some())
            .flag("RESULT_IS_TRANSPOSED", job.result_is_transposed)
            .flag("GUARDS_NAN", job.chains.guards_nan())
            .flag("IS_ONE_TILE", job.is_one_tile(keys))
            .flag(
                "TILES_ARE_WHOLE",
                !job.chains.is_general && job.chains.keys > 0 && job.chains.keys.is_multiple_of(keys),
            )
            .flag("SCORES_ARE_SCALED", [query, key].iter().any(|each| each.stored().is_int8()))
            .flag("PROBABILITIES_ARE_STEPS", probability_type.is_int8())
            .alias("ProbabilityType", type_name(job.held_probability));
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
