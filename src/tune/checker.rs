//! Checks the output of each configuration of a kernel, at a fraction of the cost of running the reference on all of it.
//!
//! The first output is compared with the reference (its first and last rows, if it is large) and becomes the baseline.
//! A later output passes if it has the same bytes. If not, both are compared with the reference where they differ.

use std::collections::HashMap;

use rayon::prelude::*;

use crate::backend::reference::{self, IntervalTensor, Mismatch};
use crate::error::Result;
use crate::op::{Link, Problem, Sample, Sequence, independent_axis};
use crate::plan::cost::operations;
use crate::tensor::Tensor;

/// The most work that the reference does for one sample, in multiply-adds.
const SAMPLE_COST: usize = 1 << 29;
/// The cost of one post-op on one element in the reference, in multiply-adds.
const STEP_COST: usize = 128;

pub(super) enum Verdict {
    Correct,
    Wrong(Mismatch),
    /// This output is correct and becomes the baseline. The old baseline is wrong, and so is all that matched it.
    EarlierWrong(Mismatch),
}

/// Random operands for one kernel, and the reference's results for the samples that have been needed so far.
pub(super) struct Checker {
    /// What the kernel runs, and that without the shuffle which may end it.
    whole: Sequence,
    sequence: Sequence,
    pub inputs: Vec<Tensor>,
    pub destination_before: Tensor,
    /// The sampled axis, its length and a sample's size, or `None` if the kernel is small enough to check whole.
    sampling: Option<(usize, usize, usize)>,
    expected: HashMap<Option<Sample>, Vec<IntervalTensor>>,
    baseline: Option<Vec<Tensor>>,
}

impl Checker {
    pub(super) fn new(sequence: Sequence) -> Result<Self> {
        Self::with_sample_cost(sequence, SAMPLE_COST)
    }

    fn with_sample_cost(whole: Sequence, sample_cost: usize) -> Result<Self> {
        let mut sequence = whole.clone();
        sequence.members.pop_if(|_| whole.shuffle().is_some());
        let samples = sequence.problems().map(cost).fold(0, usize::saturating_add).div_ceil(sample_cost);
        let sampling = independent_axis(&sequence).filter(|_| samples > 2);
        Ok(Self {
            inputs: random_inputs(&sequence)?,
            destination_before: Tensor::random(whole.last().dst().desc, 1)?,
            sampling: sampling.map(|(axis, length)| (axis, length, (length / samples).max(1))),
            expected: HashMap::new(),
            baseline: None,
            whole,
            sequence,
        })
    }

    /// `results` are the kernel's kept intermediate results, followed by its last one.
    pub(super) fn check(&mut self, results: Vec<Tensor>) -> Result<Verdict> {
        let results: Vec<_> =
            results.into_iter().map(|result| self.whole.unshuffled(result)).collect::<Result<_>>()?;
        let baseline = self.baseline.clone();
        if baseline.as_ref() == Some(&results) {
            return Ok(Verdict::Correct);
        }
        let mut samples = vec![None];
        if let Some((axis, length, size)) = self.sampling {
            let pairs = baseline.iter().flatten().zip(&results);
            let differing = pairs.filter_map(|(a, b)| differing_positions(a, b, axis)).flatten();
            let around = |position: usize| {
                let start = (position / size * size).min(length - size);
                Some(Sample { axis, range: start..start + size })
            };
            samples = [0, length - 1].into_iter().chain(differing).map(around).collect();
        }
        if let Some(mismatch) = self.mismatch(&samples, &results)? {
            return Ok(Verdict::Wrong(mismatch));
        }
        let fault = baseline.map(|baseline| self.mismatch(&samples, &baseline)).transpose()?;
        if !matches!(fault, Some(None)) {
            self.baseline = Some(results);
        }
        Ok(fault.flatten().map_or(Verdict::Correct, Verdict::EarlierWrong))
    }

    fn mismatch(&mut self, samples: &[Option<Sample>], results: &[Tensor]) -> Result<Option<Mismatch>> {
        for sample in samples {
            if !self.expected.contains_key(sample) {
                self.expected.insert(sample.clone(), self.intervals(sample.as_ref())?);
            }
            for (allowed, result) in self.expected[sample].iter().zip(results) {
                if let Err(mismatch) = allowed.check(&part(sample.as_ref(), result, allowed.center().dims())?)
                {
                    return Ok(Some(mismatch));
                }
            }
        }
        Ok(None)
    }

    fn intervals(&self, sample: Option<&Sample>) -> Result<Vec<IntervalTensor>> {
        let mut results: Vec<IntervalTensor> = Vec::new();
        for member in &self.sequence.members {
            let problem =
                sample.map_or(Ok(member.problem.clone()), |sample| sample.of_problem(&member.problem))?;
            let inputs = member.reads.iter().zip(problem.inputs()).map(|(link, desc)| match *link {
                Link::Input(position) => {
                    Ok(IntervalTensor::exact(&part(sample, &self.inputs[position], desc.dims())?))
                }
                Link::Result(member) => Ok(results[member].clone()),
            });
            let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
            let before = problem
                .reads_destination()
                .then(|| part(sample, &self.destination_before, problem.dst().dims()));
            results.push(reference::intervals(&problem, &inputs, before.transpose()?.as_ref())?);
        }
        let stored = self.sequence.kept.iter().copied().chain([results.len() - 1]);
        Ok(stored.map(|member| results[member].clone()).collect())
    }
}

fn part(sample: Option<&Sample>, tensor: &Tensor, dims: &[usize]) -> Result<Tensor> {
    sample.map_or(Ok(tensor.clone()), |sample| sample.of_tensor(tensor, dims))
}

fn cost(problem: &Problem) -> usize {
    let (results, read) = (problem.dst().desc.len(), problem.op().operands()[0].desc.len());
    let chain = results.max(read).saturating_mul(STEP_COST * (2 + problem.post_ops().len()));
    chain.saturating_add((operations(problem) / 2.0) as usize)
}

/// Draws each input from the distribution that suits a problem that reads it.
fn random_inputs(sequence: &Sequence) -> Result<Vec<Tensor>> {
    let mut inputs = vec![None; sequence.inputs.len()];
    for (seed, member) in (0..).zip(&sequence.members) {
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

    /// A checker whose samples are single rows, and the reference's whole result.
    fn sampling_one_row(text: &str) -> Result<(Checker, Tensor)> {
        let problem: Problem = text.parse()?;
        let checker = Checker::with_sample_cost(Sequence::of(&problem), 1)?;
        let inputs: Vec<_> = checker.inputs.iter().map(IntervalTensor::exact).collect();
        let whole = reference::intervals(&problem, &inputs, Some(&checker.destination_before))?;
        assert!(checker.sampling.is_some(), "{text}");
        Ok((checker, whole.center().to_layout(problem.dst().desc)?))
    }

    fn corrupted(result: &Tensor, element: usize) -> Tensor {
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
            let (mut checker, right) = sampling_one_row(text)?;
            let wrong = corrupted(&right, right.desc().len() / 2);
            assert!(matches!(checker.check(vec![corrupted(&right, 0)])?, Verdict::Wrong(_)), "{text}");
            assert!(
                matches!(checker.check(vec![wrong.clone()])?, Verdict::Correct),
                "{text}: it is not sampled"
            );
            assert!(matches!(checker.check(vec![right.clone()])?, Verdict::EarlierWrong(_)), "{text}");
            assert!(matches!(checker.check(vec![wrong])?, Verdict::Wrong(_)), "{text}");
            assert!(matches!(checker.check(vec![right])?, Verdict::Correct), "{text}");
        }
        Ok(())
    }

    #[test]
    fn a_difference_within_the_numerics_is_no_fault() -> Result<()> {
        let (mut checker, right) = sampling_one_row("linear 5x64:64x3 f32")?;
        let mut last_place = right.clone();
        last_place.bytes_mut()[7 * 4] ^= 1;
        for result in [right, last_place] {
            assert!(matches!(checker.check(vec![result])?, Verdict::Correct));
        }
        Ok(())
    }
}
