//! Cutting a problem into rounds along the leading axes of its result.

use super::{Template, program};
use crate::backend::onednn::OneDnn;
use crate::backend::onednn::program::Program;
use crate::backend::onednn::rounds::{Rounds, Series, Track};
use crate::error::Result;
use crate::op::{Attention, Op, Operand, Problem, Source, tensors_mut};
use crate::tensor::TensorDesc;

/// Enough for a round of a convolution to occupy every thread. A single image may need more.
const WORKSPACE_BYTES: usize = 16 << 20;

/// This many scores stay in a core's second-level cache.
const MOST_SCORES: usize = 32 << 10;

/// Fewer scores than this are done sooner than their primitives start.
const FEWEST_SCORES: usize = 4 << 10;

/// A round copies its keys and values, which takes this many queries to repay.
const FEWEST_QUERIES: usize = 64;

/// A convolution as rounds of a few images, if the whole needs too much workspace. All threads work on each.
pub(super) fn of_images(
    backend: &OneDnn,
    whole: &Problem,
    template: Template,
    workspace_bytes: usize,
) -> Result<Option<Rounds>> {
    let Op::Conv(conv) = whole.op() else { return Ok(None) };
    let (batch, threads) = (conv.src.dims()[0], backend.engine.threads);
    let images = (batch / workspace_bytes.div_ceil(WORKSPACE_BYTES).max(1)).max(1);
    let lower = |round: &Problem| program(backend, round, template, threads);
    Ok(series(whole, &[batch], images, lower)?.map(|series| Rounds { series, workers: threads.alone() }))
}

/// Attention as rounds of a few heads or queries. Each is one thread's, so its scores stay in that core's cache.
pub(super) fn of_queries(backend: &OneDnn, whole: &Problem, template: Template) -> Result<Option<Rounds>> {
    let Op::Attention(attention) = whole.op() else { return Ok(None) };
    let (matrix, threads) = (attention.matrix()?, backend.engine.threads);
    let Some((&keys, rows)) = matrix.dims().split_last().filter(|_| !matrix.is_empty()) else {
        return Ok(None);
    };
    let scores = (matrix.len() / threads.count()).clamp(FEWEST_SCORES, MOST_SCORES);
    let lower = |round: &Problem| program(backend, round, template, threads.alone());
    let series = series(whole, rows, (scores / keys).max(FEWEST_QUERIES), lower)?;
    Ok(series.map(|series| Rounds { series, workers: threads }))
}

/// Rounds that each take at most `most` positions of the result's leading axes `dims`, unless one would take all.
fn series(
    whole: &Problem,
    dims: &[usize],
    most: usize,
    lower: impl Fn(&Problem) -> Result<Program>,
) -> Result<Option<Vec<Series>>> {
    let positions_from = |axis: usize| dims[axis..].iter().product::<usize>();
    let Some(axis) = (0..dims.len()).rfind(|&axis| positions_from(axis) > most) else { return Ok(None) };
    let total = dims[axis];
    let length = total.div_ceil(total.div_ceil(most / positions_from(axis + 1)));
    let rest = total % length;
    let cuts = [(0, length, total / length), (total - rest, rest, 1)];
    let lower = |(first, length, count)| {
        let stationary = |position| Track { source: Source::Input(position), start: 0, strides: Vec::new() };
        let tracks = (0..whole.inputs().len()).map(stationary).collect();
        let mut cut = Cut { rank: whole.dst().desc.rank(), axis, first, length, tracks };
        let (round, labels) = cut.problem(whole)?;
        let dst = cut.track(whole.dst(), cut.rank);
        Ok(Series {
            program: lower(&round)?,
            grid: [&dims[..axis], &[count]].concat(),
            inputs: labels.into_iter().map(|label| cut.tracks[label].clone()).collect(),
            dst,
        })
    };
    cuts.into_iter().filter(|&(_, length, _)| length > 0).map(lower).collect::<Result<_>>().map(Some)
}

/// The part of the result that a round writes: one position of each axis before `axis`, and `length` of that one.
struct Cut {
    rank: usize,
    axis: usize,
    /// Where the first round starts along the axis.
    first: usize,
    length: usize,
    /// What the rounds read. While a round's problem is made, `Source::Input` counts these.
    tracks: Vec<Track>,
}

impl Cut {
    /// A round's problem, and the track of each of its inputs.
    fn problem(&mut self, whole: &Problem) -> Result<(Problem, Vec<usize>)> {
        let (mut op, mut chain, mut dst) =
            (whole.op().clone(), whole.post_ops().to_vec(), whole.dst().clone());
        let mut aligned: Vec<_> = tensors_mut(&mut chain).chain([&mut dst]).collect();
        match &mut op {
            Op::Conv(conv) => aligned.push(&mut conv.src),
            Op::Attention(Attention { query, key, value, scores, probabilities }) => {
                aligned.extend(tensors_mut(scores).chain(tensors_mut(probabilities)).chain([query]));
                [key, value].into_iter().try_for_each(|matrices| self.shorten(matrices, self.rank - 2))?;
            }
            _ => unreachable!("only convolutions and attention run in rounds"),
        }
        for operand in aligned {
            self.shorten(operand, self.rank)?;
            operand.params_mut().try_for_each(|param| self.shorten(param, self.rank))?;
        }
        Problem::with_labels(op, chain, dst)
    }

    /// The axis of `operand` that lies along one of the result's, as only the first `shared` of those can.
    fn own_axis(&self, operand: &Operand, axis: usize, shared: usize) -> Option<usize> {
        (axis + operand.desc.rank())
            .checked_sub(self.rank)
            .filter(|&own| axis < shared && operand.dims()[own] > 1)
    }

    fn track(&self, operand: &Operand, shared: usize) -> Track {
        let bytes = |own: usize| operand.desc.strides()[own] * operand.dtype().size();
        let stride = |axis| self.own_axis(operand, axis, shared).map_or(0, bytes);
        let strides = (0..self.axis).map(stride).chain([self.length * stride(self.axis)]).collect();
        Track { source: operand.source.clone(), start: self.first * stride(self.axis), strides }
    }

    /// Leaves a round's part of `operand`. A constant that differs between rounds becomes an input of theirs.
    fn shorten(&mut self, operand: &mut Operand, shared: usize) -> Result<()> {
        let mut dims = operand.dims().to_vec();
        for axis in 0..=self.axis {
            if let Some(own) = self.own_axis(operand, axis, shared) {
                dims[own] = if axis == self.axis { self.length } else { 1 };
            }
        }
        if dims != operand.dims() {
            self.tracks.push(self.track(operand, shared));
            let (dtype, strides) = (operand.dtype(), operand.desc.strides());
            // A later round may start at any element.
            operand.desc = TensorDesc::strided(dtype, &dims, strides)?.aligned_to(dtype.size());
            operand.source = Source::Input(self.tracks.len() - 1);
        }
        Ok(())
    }
}
