//! csrc/cuda/float_product.cu.

use super::Template;
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Epilogue;
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::{Axis, Chain};
use crate::error::Result;
use crate::op::{Conv, MatMul, Op, Operand, Problem, Window};
use crate::tensor::{DType, Tensor, TensorDesc};

const THREADS: usize = 256;
const TILE_ROWS: usize = 64;
const TILE_DEPTH: usize = 16;

pub(super) struct FloatProduct;

pub(super) struct Job<'a> {
    source: Source<'a>,
    weights: Source<'a>,
    bias: Option<&'a Operand>,
    epilogue: Epilogue,
    /// The result's axes that rows run over.
    row_axes: Vec<Axis>,
    window: Option<Window>,
    /// A convolution's groups, or the matrices that have weights of their own.
    products: usize,
    /// The rows of one product.
    rows: usize,
    columns: usize,
    multiprocessors: usize,
}

impl<'a> Job<'a> {
    fn conv(problem: &'a Problem, conv: &'a Conv, target: &Target) -> Result<Self> {
        let epilogue = Epilogue::along(Chain::after_op(problem)?, 1);
        Ok(Self {
            source: Source::image(&conv.src),
            weights: Source::image(&conv.weights),
            bias: conv.bias.as_ref(),
            row_axes: Source::image(problem.dst()).indexer.rows,
            window: Some(conv.window),
            products: conv.groups,
            rows: epilogue.rows(),
            columns: epilogue.columns() / conv.groups,
            epilogue,
            multiprocessors: target.multiprocessors,
        })
    }

    fn matmul(problem: &'a Problem, matmul: &'a MatMul, target: &Target) -> Result<Self> {
        let rank = problem.dst().desc.rank();
        // Axes count from the end, as they broadcast: 1 is the last.
        let matrices = |operand: &'a Operand, row: usize, column: usize| {
            let desc = &operand.desc;
            let axis = |back| desc.rank().checked_sub(back).map_or(Axis::NONE, |axis| Axis::of(desc, axis));
            Source::new(operand, (3..=rank).rev().chain([row]).map(axis).collect(), axis(column))
        };
        let (weights, row_axes) =
            (matrices(&matmul.weights, 1, 2), matrices(problem.dst(), 2, 1).indexer.rows);
        let shares_weights = weights.indexer.rows[..rank - 2].iter().all(|axis| axis.extent == 1);
        let (batch, rows) = row_axes.split_at(if shares_weights { 0 } else { rank - 2 });
        let [products, rows] = [batch, rows].map(|axes| axes.iter().map(|axis| axis.extent).product());
        let epilogue = Epilogue::along(Chain::after_op(problem)?, rank - 1);
        Ok(Self {
            source: matrices(&matmul.src, 2, 1),
            weights,
            bias: matmul.bias.as_ref(),
            row_axes,
            window: None,
            products,
            rows,
            columns: epilogue.columns(),
            epilogue,
            multiprocessors: target.multiprocessors,
        })
    }

    fn blocks(&self, tile_columns: usize) -> usize {
        self.products * self.rows.div_ceil(TILE_ROWS) * self.columns.div_ceil(tile_columns)
    }
}

impl Template<1> for FloatProduct {
    const NAME: &'static str = "float_product";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        match problem.op() {
            op if op.is_integer_product() => Ok(None),
            Op::Conv(conv) => Job::conv(problem, conv, target).map(Some),
            Op::MatMul(matmul) => Job::matmul(problem, matmul, target).map(Some),
            _ => Ok(None),
        }
    }

    fn space<'a>(_: &'a Job<'_>) -> Space<'a, 1> {
        Space::new(Self::NAME, [Knob::new("tile_columns", &[4, 16, 64])])
    }

    /// Loading a tile of the source costs about as much as multiplying it into 32 columns.
    fn cost(job: &Job<'_>, [tile_columns]: [u32; 1]) -> f64 {
        job.blocks(tile_columns as usize).div_ceil(job.multiprocessors) as f64 * f64::from(32 + tile_columns)
    }

    fn build(job: &Job<'_>, [tile_columns]: [u32; 1]) -> Result<Program> {
        let (Job { source, weights, epilogue, .. }, tile_columns) = (job, tile_columns as usize);
        let width = (TILE_ROWS * tile_columns / THREADS).min(4);
        let vectors_are_aligned = job.columns == epilogue.columns() || job.columns.is_multiple_of(width);
        let window = job.window.unwrap_or(Window::new([1; 2]));
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions
            .int("THREADS", THREADS)
            .int("TILE_ROWS", TILE_ROWS)
            .int("TILE_COLUMNS", tile_columns)
            .int("TILE_DEPTH", TILE_DEPTH)
            .int("WIDTH", width)
            .int("STORED", if vectors_are_aligned { width } else { 1 })
            .int("AXES", job.row_axes.len())
            .flag("IS_CONV", job.window.is_some())
            .window(&window);
        let is_huge = epilogue.is_huge() || source.is_huge() || weights.is_huge();
        epilogue.emit_as("Epilogue", is_huge, &mut definitions, &mut arguments);
        source.emit("Source", &mut definitions, &mut arguments);
        weights.emit("Weights", &mut definitions, &mut arguments);
        let zeros = Tensor::zeros(TensorDesc::new(DType::F32, &[epilogue.columns()])?)?.into();
        let bias = job.bias.unwrap_or(&zeros);
        let bias = Source::along(bias, 0);
        bias.emit("Bias", &mut definitions, &mut arguments);

        arguments.extents(&job.row_axes).divisor(job.columns.div_ceil(tile_columns)).divisor(job.products);
        arguments.divisor(weights.columns()).value(job.rows as u64).value(job.columns as u64);
        arguments.value([2, 3].map(|axis| Axis::of(&source.operand.desc, axis).extent as u32));
        let lines = TILE_ROWS + 4 + tile_columns.max(THREADS / TILE_DEPTH) + 4;
        Ok(Program {
            file: "float_product",
            implementation: format!("float_product:{TILE_ROWS}x{tile_columns}"),
            definitions,
            arguments,
            blocks: job.blocks(tile_columns),
            threads: THREADS,
            shared_bytes: TILE_DEPTH * lines * size_of::<f32>(),
            prepass: None,
        })
    }
}
