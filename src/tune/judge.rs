//! Decides whether a candidate's results are right, for a small part of what the whole reference would cost.
//!
//! The first candidate is checked against the reference, on its first and last rows if it is large, and becomes the
//! baseline. A later one is right if it has the baseline's bytes. Where it has not, the reference is asked about both.

use rayon::prelude::*;

use super::slab::{Slab, independent_axis};
use crate::backend::reference::{self, IntervalTensor, Mismatch};
use crate::error::Result;
use crate::op::{Link, Op, Problem, Sequence};
use crate::tensor::Tensor;

/// What a slab may cost the reference, in terms of a product.
const SLAB_COST: usize = 1 << 29;
/// What one step of a chain costs it, in the same terms.
const STEP_COST: usize = 128;

pub(crate) enum Verdict {
    Right,
    Wrong(Mismatch),
    /// This one is right, and is the baseline from now on. Those that passed before shared a fault.
    EarlierWrong(Mismatch),
}

/// Random operands for one kernel, and what is known of its results: those that it keeps, and then the last.
pub(crate) struct Judge {
    work: Sequence,
    pub inputs: Vec<Tensor>,
    pub destination_before: Tensor,
    /// The axis that slabs are cut along, its length and their thickness, unless the reference can afford it all.
    cut: Option<(usize, usize, usize)>,
    expected: Vec<(Option<Slab>, Vec<IntervalTensor>)>,
    baseline: Option<Vec<Tensor>>,
}

impl Judge {
    pub(crate) fn new(work: Sequence) -> Result<Self> {
        Self::affording(work, SLAB_COST)
    }

    fn affording(work: Sequence, slab_cost: usize) -> Result<Self> {
        let slabs = work.problems().map(cost).fold(0, usize::saturating_add).div_ceil(slab_cost);
        let cut = independent_axis(&work).filter(|_| slabs > 2);
        Ok(Self {
            inputs: random_inputs(&work)?,
            destination_before: Tensor::random(work.last().dst().desc, 1)?,
            cut: cut.map(|(axis, length)| (axis, length, (length / slabs).max(1))),
            expected: Vec::new(),
            baseline: None,
            work,
        })
    }

    pub(crate) fn judge(&mut self, results: Vec<Tensor>) -> Result<Verdict> {
        let baseline = self.baseline.clone();
        if baseline.as_ref() == Some(&results) {
            return Ok(Verdict::Right);
        }
        let mut slabs = vec![None];
        if let Some((axis, length, thickness)) = self.cut {
            let pairs = baseline.iter().flatten().zip(&results);
            let disputed = pairs.filter_map(|(a, b)| differing_positions(a, b, axis)).flatten();
            let around = |position: usize| {
                let start = (position / thickness * thickness).min(length - thickness);
                Some(Slab { axis, range: start..start + thickness })
            };
            slabs = [0, length - 1].into_iter().chain(disputed).map(around).collect();
        }
        if let Some(mismatch) = self.mismatch(&slabs, &results)? {
            return Ok(Verdict::Wrong(mismatch));
        }
        let fault = baseline.map(|baseline| self.mismatch(&slabs, &baseline)).transpose()?;
        if !matches!(fault, Some(None)) {
            self.baseline = Some(results);
        }
        Ok(fault.flatten().map_or(Verdict::Right, Verdict::EarlierWrong))
    }

    fn mismatch(&mut self, slabs: &[Option<Slab>], results: &[Tensor]) -> Result<Option<Mismatch>> {
        for slab in slabs {
            let known = self.expected.iter().position(|(known, _)| known == slab);
            if known.is_none() {
                self.expected.push((slab.clone(), self.intervals(slab.as_ref())?));
            }
            let (_, intervals) = &self.expected[known.unwrap_or(self.expected.len() - 1)];
            for (allowed, result) in intervals.iter().zip(results) {
                if let Err(mismatch) = allowed.check(&part(slab.as_ref(), result, allowed.center().dims())?) {
                    return Ok(Some(mismatch));
                }
            }
        }
        Ok(None)
    }

    fn intervals(&self, slab: Option<&Slab>) -> Result<Vec<IntervalTensor>> {
        let mut results: Vec<IntervalTensor> = Vec::new();
        for member in &self.work.members {
            let problem = slab.map_or(Ok(member.problem.clone()), |slab| slab.of_problem(&member.problem))?;
            let inputs = member.reads.iter().zip(problem.inputs()).map(|(link, desc)| match *link {
                Link::Input(position) => {
                    Ok(IntervalTensor::exact(&part(slab, &self.inputs[position], desc.dims())?))
                }
                Link::Result(member) => Ok(results[member].clone()),
            });
            let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
            let before = problem
                .reads_destination()
                .then(|| part(slab, &self.destination_before, problem.dst().dims()));
            results.push(reference::intervals(&problem, &inputs, before.transpose()?.as_ref())?);
        }
        let stored = self.work.kept.iter().copied().chain([results.len() - 1]);
        Ok(stored.map(|member| results[member].clone()).collect())
    }
}

fn part(slab: Option<&Slab>, tensor: &Tensor, dims: &[usize]) -> Result<Tensor> {
    slab.map_or(Ok(tensor.clone()), |slab| slab.fitted(tensor, dims))
}

fn cost(problem: &Problem) -> usize {
    let (results, read) = (problem.dst().desc.len(), problem.op().operands()[0].desc.len());
    let chain = results.max(read).saturating_mul(STEP_COST * (2 + problem.post_ops().len()));
    let depth = match problem.op().ungated() {
        Op::Conv(conv) => conv.weights.dims()[1..].iter().product(),
        Op::MatMul(matmul) => matmul.src.dims()[matmul.src.desc.rank() - 1],
        _ => 0,
    };
    chain.saturating_add(results.saturating_mul(depth))
}

/// Each input has the values that suit a member that reads it.
fn random_inputs(work: &Sequence) -> Result<Vec<Tensor>> {
    let mut inputs = vec![None; work.inputs.len()];
    for (seed, member) in (0..).zip(&work.members) {
        for (link, tensor) in member.reads.iter().zip(member.problem.random_inputs(seed)?) {
            if let Link::Input(position) = *link {
                inputs[position] = Some(tensor);
            }
        }
    }
    Ok(inputs.into_iter().flatten().collect())
}

/// The positions along `axis` of the first and the last byte in which two tensors of one layout differ.
fn differing_positions(a: &Tensor, b: &Tensor, axis: usize) -> Option<[usize; 2]> {
    let (desc, pairs) = (a.desc(), a.bytes().par_iter().zip(b.bytes()));
    let ends = [pairs.clone().position_first(|(a, b)| a != b)?, pairs.position_last(|(a, b)| a != b)?];
    let stride = desc.strides()[axis];
    let outer_strides =
        desc.memory_order().into_iter().map(|axis| desc.strides()[axis]).filter(|&s| s > stride);
    Some(
        ends.map(|byte| {
            outer_strides.clone().fold(byte / desc.dtype().size(), |at, outer| at % outer) / stride
        }),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A judge that can afford one row at a time, and the reference's whole result.
    fn frugal(text: &str) -> Result<(Judge, Tensor)> {
        let problem: Problem = text.parse()?;
        let judge = Judge::affording(Sequence::of(&problem), 1)?;
        let inputs: Vec<_> = judge.inputs.iter().map(IntervalTensor::exact).collect();
        let whole = reference::intervals(&problem, &inputs, Some(&judge.destination_before))?;
        assert!(judge.cut.is_some(), "{text}");
        Ok((judge, whole.center().to_layout(problem.dst().desc)?))
    }

    fn spoiled(result: &Tensor, element: usize) -> Tensor {
        let (mut wrong, size) = (result.clone(), result.dtype().size());
        wrong.bytes_mut()[(element + 1) * size - 1] ^= 0x40;
        wrong
    }

    #[test]
    fn a_fault_between_the_sampled_rows_is_found_whichever_comes_first() -> Result<()> {
        for text in [
            "conv mb5ic5oc5ih5kh5ph2 u8:s8 add+relu",
            "linear 7x7:7x7 s8:f32 sum src.scale=per:0 src.scale.data=input",
            "linear 1x5x8:8x5 s8:s8 mul arg0.shape=5",
            "linear 5x3x4:5x4x3 s8:s8 wei.data=input",
            "linear 7x4:4x3 s8:s8 add dst.layout=ba arg0.data=const",
            "pool mb5ic3ih4kh2 s8",
            "reduce 3x7:1x7 f32",
            "softmax 3x7 f32 axis=0",
            "concat 2x7:3x7 f32",
            "silu_and_mul 5x7 bf16",
        ] {
            let (mut judge, right) = frugal(text)?;
            let wrong = spoiled(&right, right.desc().len() / 2);
            assert!(matches!(judge.judge(vec![spoiled(&right, 0)])?, Verdict::Wrong(_)), "{text}");
            assert!(matches!(judge.judge(vec![wrong.clone()])?, Verdict::Right), "{text}: it is not sampled");
            assert!(matches!(judge.judge(vec![right.clone()])?, Verdict::EarlierWrong(_)), "{text}");
            assert!(matches!(judge.judge(vec![wrong])?, Verdict::Wrong(_)), "{text}");
            assert!(matches!(judge.judge(vec![right])?, Verdict::Right), "{text}");
        }
        Ok(())
    }

    #[test]
    fn a_difference_within_the_numerics_is_no_fault() -> Result<()> {
        let (mut judge, right) = frugal("linear 5x64:64x3 f32")?;
        let mut last_place = right.clone();
        last_place.bytes_mut()[7 * 4] ^= 1;
        for result in [right, last_place] {
            assert!(matches!(judge.judge(vec![result])?, Verdict::Right));
        }
        Ok(())
    }
}
