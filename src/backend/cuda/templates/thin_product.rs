//! csrc/cuda/thin_product.cu.

use super::Template;
use super::product::{Product, column_table};
use crate::backend::cuda::Target;
use crate::backend::cuda::epilogue::Varying;
use crate::backend::cuda::program::{Arguments, Definitions, Program};
use crate::backend::cuda::source::Source;
use crate::backend::{Knob, Space};
use crate::codegen::Axis;
use crate::error::Result;
use crate::op::{MatMul, Op, Problem};

/// With more terms or more columns, the tensor cores are faster.
const MAX_SIDE: usize = 15;

/// The most registers for the sums and the loads of a thread's rows.
const MAX_REGISTERS: usize = 96;

pub(super) struct ThinProduct;

pub(super) struct Job<'a> {
    product: Product<'a>,
    source: Source<'a>,
    weights: Source<'a>,
    /// The result's batch axes, unless all its matrices share their weights.
    batch: Vec<Axis>,
    multiprocessors: usize,
}

impl Job<'_> {
    fn products(&self) -> usize {
        self.batch.iter().map(|axis| axis.extent).product()
    }

    /// The rows of one product.
    fn rows(&self) -> usize {
        self.product.epilogue.rows() / self.products()
    }

    /// A block has one for each row of a small product, and at least one for each weight.
    fn threads(&self) -> usize {
        let rows = if self.products() > 1 { self.rows() } else { usize::MAX };
        rows.clamp(32, 256).next_power_of_two().max(self.loaded() * self.width())
    }

    fn blocks_in_product(&self, rows: u32) -> usize {
        self.rows().div_ceil(self.threads() * rows as usize)
    }

    fn loaded(&self) -> usize {
        self.source.columns().next_power_of_two()
    }

    fn width(&self) -> usize {
        self.weights.columns().next_power_of_two()
    }
}

impl Template<1> for ThinProduct {
    const NAME: &'static str = "thin_product";
    type Job<'a> = Job<'a>;

    fn accept<'a>(problem: &'a Problem, target: &Target) -> Result<Option<Job<'a>>> {
        let Op::MatMul(MatMul { src, weights, .. }) = problem.op() else { return Ok(None) };
        let (dst, last) = (&problem.dst().desc, problem.dst().desc.rank() - 1);
        let is_thin = weights.dims().iter().rev().take(2).all(|side| (1..=MAX_SIDE).contains(side));
        if !is_thin
            || problem.op().has_packed_weights()
            || src.dims().split_last().map(|(_, rows)| rows) != Some(&dst.dims()[..last])
        {
            return Ok(None);
        }
        let Some(product) = Product::with_split(problem, None)? else { return Ok(None) };
        // Axes count from the end, as they broadcast: 1 is the last.
        let axis = |back| {
            weights.desc.rank().checked_sub(back).map_or(Axis::NONE, |axis| Axis::of(&weights.desc, axis))
        };
        let (batch, mut weight_rows): (_, Vec<_>) = match weights.desc.is_one_matrix() {
            true => (vec![Axis::NONE], vec![Axis::NONE]),
            false => (3..=last + 1).rev().map(|back| (Axis::of(dst, last + 1 - back), axis(back))).unzip(),
        };
        weight_rows.push(axis(2));
        let (source, weights) = (Source::along(src, last), Source::new(weights, weight_rows, axis(1)));
        let job = Job { product, source, weights, batch, multiprocessors: target.multiprocessors };
        Ok((!job.product.epilogue.is_huge()).then_some(job))
    }

    fn space<'a>(job: &'a Job<'_>) -> Space<'a, 1> {
        Space::new(Self::NAME, [Knob::new("rows", &[1, 2, 4])])
            .require("a thread's rows fit in its registers", |[rows]| {
                let of_row = job.width() + job.source.fetched_words(job.loaded());
                rows as usize * of_row + job.product.epilogue.fetched_words(job.width()) <= MAX_REGISTERS
            })
            .prefer("a product has rows for a warp", |_| job.products() == 1 || job.rows() >= 32)
    }

    /// More rows share the work on the weights, as long as blocks are full and fill the GPU.
    fn cost(job: &Job<'_>, [rows]: [u32; 1]) -> f64 {
        let blocks = (job.products() * job.blocks_in_product(rows)).max(8 * job.multiprocessors);
        blocks as f64 * (f64::from(rows) + 0.5)
    }

    fn generalize(job: &mut Job<'_>, _: &mut [u32; 1]) {
        job.product.epilogue.generalize(Varying::RowAlignment);
    }

    fn build(job: &Job<'_>, [rows]: [u32; 1]) -> Result<Program> {
        let Job { product, source, weights, batch, .. } = job;
        let (mut definitions, mut arguments) = (Definitions::default(), Arguments::default());
        definitions
            .int("THREADS", job.threads())
            .flag("IS_FLOAT", !product.problem.op().is_integer_product())
            .int("ROWS", rows)
            .int("DEPTH", source.columns())
            .int("COLUMNS", weights.columns())
            .int("LOADED", job.loaded())
            .int("WIDTH", job.width())
            .int("AXES", source.indexer.rows.len())
            .int("BATCH_AXES", batch.len());
        product.epilogue.emit(&mut definitions, &mut arguments);
        source.emit("Source", &mut definitions, &mut arguments);
        weights.emit("Weights", &mut definitions, &mut arguments);
        arguments.extents(&source.indexer.rows).extents(batch).divisor(job.blocks_in_product(rows));
        arguments.pointer(column_table(&product.scales, job.width())?);
        arguments.pointer(column_table(&product.offsets, job.width())?).value(job.rows() as u32);
        Ok(Program {
            file: "thin_product",
            implementation: format!("thin_product:{rows}"),
            definitions,
            arguments,
            blocks: job.products() * job.blocks_in_product(rows),
            threads: job.threads(),
            shared_bytes: (source.columns() + 2) * job.width() * size_of::<f32>(),
            prepass: None,
        })
    }
}
