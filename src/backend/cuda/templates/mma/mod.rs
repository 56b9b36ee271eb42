//! csrc/cuda/mma/: the template of last resort, which takes every integer product and most float ones, on every GPU.

mod job;
mod operand;
mod tiling;

use self::job::Job;
use self::operand::{MmaOperand, Role, Shape};
use self::tiling::Tiling;
use super::Template;
use super::product::{Product, column_table};
use super::shuffle::Shuffles;
use super::upsampled_addend::Convolves;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::{Epilogue, Varying};
use crate::backend::cuda::program::{Arguments, Deferred, Definitions, Program};
use crate::backend::{Knob, Space};
use crate::error::Result;
use crate::op::{Op, Problem};

const TILE_SIDES: &[u32] = &[16, 32, 64, 128, 256];

/// A thread may have 255, and the estimate is rough.
const MAX_REGISTERS: usize = 248;

/// The chain is unrolled over a thread's accumulators, and a longer kernel is slow to compile.
const MAX_EPILOGUE_INSTRUCTIONS: usize = 2048;

pub(super) struct Mma;

impl Template<5> for Mma {
    const NAME: &'static str = "mma";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let can_repeat = matches!(problem.op(), Op::MatMul(_));
        let Some(mut product) = Product::of(problem, can_repeat)? else { return Ok(None) };
        product.epilogue.tabulate(0);
        let (shape, is_centred) =
            (Shape::of(&product), product.split.is_some() || product.constant_weights().is_ok());
        let source = MmaOperand::in_place(&product, Role::Source)?;
        let weights = match product.weights.as_constant() {
            Some(weights) => MmaOperand::packed(
                &product,
                shape.depth,
                if is_centred { product.types()[1] } else { weights.dtype() },
            )?,
            None => MmaOperand::in_place(&product, Role::Weights)?,
        };
        Ok(Some(Job { product, target: *target, shape, source, weights, is_centred }))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 5> {
        let knobs = [
            Knob::new("tile_m", TILE_SIDES),
            Knob::new("tile_n", TILE_SIDES),
            Knob::new("tile_k", &[32, 64, 128, 256]),
            Knob::new("warps", &[1, 2, 4, 8]),
            Knob::new("stages", &[2, 3, 4, 6]),
        ];
        let holds =
            |rule: fn(&Job<'_>, Tiling<'_>) -> bool| move |setting| rule(job, Tiling::new(job, setting));
        Space::new(Self::NAME, knobs)
            .require("a warp has 16 to 64 rows and columns", holds(|_, tiling| tiling.divides_among_warps()))
            .require(
                "the stages fit in shared memory",
                holds(|job, tiling| {
                    tiling.shared_bytes() + job.product.epilogue.table_bytes() <= job.target.shared_bytes
                }),
            )
            .require(
                "a thread copies from at most 8 lines of each operand",
                holds(|_, tiling| tiling.passes().iter().all(|&passes| passes <= 8)),
            )
            .require(
                "a thread's values fit in its registers",
                holds(|_, tiling| tiling.registers() <= MAX_REGISTERS),
            )
            .require(
                "a long chain has few accumulators in each thread",
                holds(|job, tiling| {
                    tiling.accumulators()
                        <= (MAX_EPILOGUE_INSTRUCTIONS / job.product.epilogue.instructions()).max(8)
                }),
            )
    }

    fn cost(job: &Job<'_>, setting: [u32; 5]) -> f64 {
        Tiling::new(job, setting).cycles()
    }

    fn generalize(job: &mut Job<'_>, _: &mut [u32; 5]) {
        job.product.epilogue.generalize(Varying::RowAlignment);
    }

    fn build(job: &Job<'_>, setting: [u32; 5]) -> Result<Program> {
        let (tiling, product, shape) = (Tiling::new(job, setting), &job.product, job.shape);
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions
            .int("TILE_M", tiling.m)
            .int("TILE_N", tiling.n)
            .int("TILE_K", tiling.k)
            .int("STAGES", tiling.stages)
            .int("THREADS", tiling.threads())
            .int("WARP_M", tiling.warp_m)
            .int("WARP_N", tiling.warp_n)
            .int("THREAD_COLUMNS", tiling.thread_columns())
            .int("WIDTH", tiling.width())
            .int("FETCHED_ROWS", tiling.fetched_rows())
            .flag("IS_FLOAT", product.split.is_some())
            .flag("SPLITS_COLUMNS", job.splits_columns())
            .flag("HAS_CORRECTIONS", job.corrected_zero_point().is_some())
            .flag("SUMS_ROWS", job.sums_rows())
            .flag("SUMS_COLUMNS", job.sums_columns())
            .flag("HAS_CONSTANT_WEIGHTS", product.weights.as_constant().is_some())
            .include("mma/operand.cuh");

        let (weights, corrections, scales) = job.weights_and_columns()?;
        product.epilogue.emit(&mut definitions, &mut arguments);
        job.source.emit("Source", product.factor_address(), &mut definitions, &mut arguments);
        job.weights.emit("Weights", weights, &mut definitions, &mut arguments);
        let ([row_tiles, column_tiles], table_length) =
            (tiling.tiles(), product.epilogue.columns() + tiling.n);
        arguments
            .pointer(column_table(&scales, table_length)?)
            .pointer(column_table(&product.offsets, table_length)?)
            .pointer(column_table(&corrections, table_length)?)
            .value(shape.rows as u64)
            .value(shape.columns as u64)
            .divisor(column_tiles)
            .divisor(row_tiles)
            .defer(Deferred::Direction);
        Ok(Program {
            file: "mma/mma",
            implementation: format!(
                "mma:{}x{}x{}:w{}s{}",
                tiling.m, tiling.n, tiling.k, tiling.warps, tiling.stages
            ),
            definitions,
            arguments,
            blocks: tiling.blocks(),
            threads: tiling.threads(),
            shared_bytes: tiling.shared_bytes(),
            prepass: product.prepass(),
        })
    }
}

impl Convolves<5> for Mma {
    fn epilogue_mut<'a>(job: &'a mut Job<'_>) -> &'a mut Epilogue {
        &mut job.product.epilogue
    }
}

impl Shuffles<5> for Mma {
    const NEEDS_VECTORS: bool = false;

    fn epilogue<'a>(job: &'a Job<'_>) -> &'a Epilogue {
        &job.product.epilogue
    }
}
