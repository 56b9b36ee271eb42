//! Cuts a problem into chunks along the leading axes of its result, to bound its workspace or to reuse kernels.

use std::ops::Range;
use std::sync::Arc;

use super::problem::program;
use super::rows;
use super::template::Template;
use crate::backend::onednn::api::Threads;
use crate::backend::onednn::chunks::{Chunk, Chunks, Lowered};
use crate::backend::onednn::context::{ChunkKey, OneDnn};
use crate::backend::{Kernel, Specialization};
use crate::error::Result;
use crate::op::{Attention, Conv, MatMul, Op, Operand, Problem, Source, tensors_mut};
use crate::tensor::{Tensor, TensorDesc};

/// The workspace of a convolution's chunk, which is then large enough to occupy every thread. One image may need more.
pub(super) const WORKSPACE_BYTES: usize = 16 << 20;

/// This many attention scores stay in a core's L2 cache.
const MOST_SCORES: usize = 32 << 10;

/// With fewer scores than this, starting the primitives would take longer than their work.
const FEWEST_SCORES: usize = 4 << 10;

/// Each chunk packs the keys and values again, which takes this many queries to repay.
const FEWEST_QUERIES: usize = 64;

/// Lowers a problem to one program, or on the processor to chunks if it is attention, a large convolution, or the
/// general form of a linear layer.
pub(in super::super) fn problem(
    backend: &OneDnn,
    whole: &Problem,
    template: Template,
    specialization: Specialization,
) -> Result<Box<dyn Kernel>> {
    let (threads, alone) = (backend.engine.threads, backend.engine.threads.alone());
    let may_cut = template != Template::Single && !backend.engine.is_asynchronous;
    // One thread runs each chunk of heads or queries, so that its scores stay in that core's cache.
    if let Op::Attention(attention) = whole.op()
        && let matrix = attention.matrix()?
        && let Some((&keys, rows)) = matrix.dims().split_last().filter(|_| may_cut && !matrix.is_empty())
    {
        let scores = (matrix.len() / threads.count()).clamp(FEWEST_SCORES, MOST_SCORES);
        let lower = |chunk| shared_program(backend, chunk, template, alone);
        if let Some(chunks) = cut(whole, rows, (scores / keys).max(FEWEST_QUERIES), threads, lower)? {
            return Ok(Box::new(chunks));
        }
    }
    // All the threads work on each chunk of rows or images.
    let lower = |chunk| shared_program(backend, chunk, template, threads);
    if may_cut
        && specialization == Specialization::General
        && let Some(flat) = rows::with_one_row_axis(whole)
    {
        let axis = flat.dst().desc.rank() - 2;
        let runs = rows::cover(flat.dst().dims()[axis]).map(|rows| (rows, 1));
        return Ok(Box::new(cut_along(&flat, axis, runs, alone, lower)?));
    }
    let uncut = program(backend, whole, template, threads)?;
    if may_cut && let Op::Conv(conv) = whole.op() {
        let batch = conv.src.dims()[0];
        let images = (batch / uncut.workspace_bytes.div_ceil(WORKSPACE_BYTES).max(1)).max(1);
        if let Some(chunks) = cut(whole, &[batch], images, alone, lower)? {
            return Ok(Box::new(chunks));
        }
    }
    Ok(Box::new(uncut))
}

/// Chunks that each cover at most `most` positions of the result's leading axes `dims`, unless one would cover all.
fn cut(
    whole: &Problem,
    dims: &[usize],
    most: usize,
    workers: Threads,
    lower: impl Fn(Problem) -> Result<Arc<Lowered>>,
) -> Result<Option<Chunks>> {
    let positions_from = |axis: usize| dims[axis..].iter().product::<usize>();
    let Some(axis) = (0..dims.len()).rfind(|&axis| positions_from(axis) > most) else { return Ok(None) };
    let total = dims[axis];
    let length = total.div_ceil(total.div_ceil(most / positions_from(axis + 1)));
    let runs = [(0..length, total / length), (total - total % length..total, 1)];
    cut_along(whole, axis, runs.into_iter().filter(|(first, _)| !first.is_empty()), workers, lower).map(Some)
}

/// Each of the `runs` is the positions of one chunk along `axis`, and the number of such chunks that lie side by side.
fn cut_along(
    whole: &Problem,
    axis: usize,
    runs: impl Iterator<Item = (Range<usize>, usize)>,
    workers: Threads,
    lower: impl Fn(Problem) -> Result<Arc<Lowered>>,
) -> Result<Chunks> {
    let (mut chunks, mut bytes_per_worker) = (Vec::new(), 0);
    for (positions, count) in runs {
        let (first, length) = (positions.start, positions.len());
        let grid = [&whole.dst().dims()[..axis], &[count]].concat();
        let uncut = |position| (Source::Input(position), vec![0; grid.iter().product()]);
        let inputs = (0..whole.inputs().len()).map(uncut).collect();
        let mut cut = Cut { rank: whole.dst().desc.rank(), axis, first, length, grid, inputs };
        let (problem, labels) = cut.problem(whole)?;
        let lowered = lower(problem)?;
        bytes_per_worker = lowered.program.workspace_bytes.max(bytes_per_worker);
        for (index, dst_offset) in cut.offsets(whole.dst(), cut.rank)?.into_iter().enumerate() {
            let input = |&label: &usize| (cut.inputs[label].0.clone(), cut.inputs[label].1[index]);
            chunks.push(Chunk {
                lowered: Arc::clone(&lowered),
                inputs: labels.iter().map(input).collect(),
                dst_offset,
            });
        }
    }
    Ok(Chunks { chunks, workers, bytes_per_worker })
}

/// Lowers a chunk, unless a live kernel has the same one, as those of other layers and other shapes often do.
fn shared_program(
    backend: &OneDnn,
    problem: Problem,
    template: Template,
    threads: Threads,
) -> Result<Arc<Lowered>> {
    let constants = problem.op().operands().into_iter().filter_map(Operand::as_constant);
    let key = ChunkKey {
        constants: constants.map(Tensor::identity).collect(),
        tensors: [problem.inputs(), &[problem.dst().desc]].concat(),
        template: template.name(),
        threads: threads.count(),
    };
    let lower =
        || Ok(Lowered { program: program(backend, &problem, template, threads)?, problem: problem.clone() });
    let live = backend.chunks.get_or_make(key, lower)?;
    if live.problem.has_same_parts(&problem) { Ok(live) } else { lower().map(Arc::new) }
}

/// Chunks of one shape. Each covers one position of every axis of the result before `axis`, and `length` of that axis.
struct Cut {
    /// The rank of the result.
    rank: usize,
    axis: usize,
    /// Where the first chunk starts along the axis.
    first: usize,
    length: usize,
    /// The number of chunks along each axis up to `axis`.
    grid: Vec<usize>,
    /// Each tensor that the chunks read, with the byte offset of every chunk in it.
    inputs: Vec<(Source, Vec<usize>)>,
}

impl Cut {
    /// A chunk's problem, and the position in `inputs` of each of its inputs.
    fn problem(&mut self, whole: &Problem) -> Result<(Problem, Vec<usize>)> {
        let (mut op, mut chain, mut dst) =
            (whole.op().clone(), whole.post_ops().to_vec(), whole.dst().clone());
        let mut aligned: Vec<_> = tensors_mut(&mut chain).chain([&mut dst]).collect();
        match &mut op {
            Op::Conv(Conv { src, .. }) | Op::MatMul(MatMul { src, .. }) => aligned.push(src),
            Op::Attention(Attention { query, key, value, scores, probabilities }) => {
                aligned.extend(tensors_mut(scores).chain(tensors_mut(probabilities)).chain([query]));
                [key, value].into_iter().try_for_each(|matrices| self.shorten(matrices, self.rank - 2))?;
            }
            _ => unreachable!("only products and attention run in chunks"),
        }
        for operand in aligned {
            self.shorten(operand, self.rank)?;
            operand.params_mut().try_for_each(|param| self.shorten(param, self.rank))?;
        }
        Problem::with_labels(op, chain, dst)
    }

    /// The axis of `operand` that varies along an axis of the result. It shares only the result's first `shared` axes.
    fn own_axis(&self, operand: &Operand, axis: usize, shared: usize) -> Option<usize> {
        (axis + operand.desc.rank())
            .checked_sub(self.rank)
            .filter(|&own| axis < shared && operand.dims()[own] > 1)
    }

    /// The byte offset of each chunk in `operand`.
    fn offsets(&self, operand: &Operand, shared: usize) -> Result<Vec<usize>> {
        let stride = |axis| self.own_axis(operand, axis, shared).map_or(0, |own| operand.desc.strides()[own]);
        let strides = Vec::from_iter((0..self.axis).map(stride).chain([self.length * stride(self.axis)]));
        let starts = TensorDesc::strided(operand.dtype(), &self.grid, &strides)?.offsets();
        Ok(starts.map(|start| (self.first * stride(self.axis) + start) * operand.dtype().size()).collect())
    }

    /// Shrinks `operand` to a chunk's shape. A constant that differs between chunks becomes an input of their program.
    fn shorten(&mut self, operand: &mut Operand, shared: usize) -> Result<()> {
        let mut dims = operand.dims().to_vec();
        for axis in 0..=self.axis {
            if let Some(own) = self.own_axis(operand, axis, shared) {
                dims[own] = if axis == self.axis { self.length } else { 1 };
            }
        }
        if dims != operand.dims() {
            self.inputs.push((operand.source.clone(), self.offsets(operand, shared)?));
            let (dtype, strides) = (operand.dtype(), operand.desc.strides());
            // A later chunk may start at any element.
            operand.desc = TensorDesc::strided(dtype, &dims, strides)?.aligned_to(dtype.size());
            operand.source = Source::Input(self.inputs.len() - 1);
        }
        Ok(())
    }
}
