//! Evaluates a whole problem: its operation, then its chain.

use super::chain::Chain;
use super::integer::Integer;
use super::product::Product;
use super::real::Real;
use super::{IntervalTensor, Mismatch, ops};
use crate::error::{Result, ensure};
use crate::op::{Expansion, Link, Member, Op, Problem};
use crate::tensor::Tensor;

/// The result, in the layout of the problem's destination. The inputs may have any layout.
pub(crate) fn evaluate(problem: &Problem, inputs: &[Tensor]) -> Result<Tensor> {
    let inputs: Vec<_> = inputs.iter().map(IntervalTensor::exact).collect();
    intervals(problem, &inputs, None)?.center().to_layout(problem.dst().desc)
}

/// The results that the numerics allow for any inputs within the intervals of `inputs`, which may have any layout.
pub(crate) fn intervals(
    problem: &Problem,
    inputs: &[IntervalTensor],
    destination_before: Option<&Tensor>,
) -> Result<IntervalTensor> {
    let expected = problem.inputs();
    ensure!(inputs.len() == expected.len(), "{} inputs were given for {}", inputs.len(), expected.len());
    let given = inputs.iter().map(IntervalTensor::center).zip(expected);
    for (tensor, desc) in given.chain(destination_before.map(|before| (before, &problem.dst().desc))) {
        let fits = tensor.dtype() == desc.dtype() && tensor.dims() == desc.dims();
        ensure!(fits, "{} was given for {desc}", tensor.desc());
    }
    if problem.dst().desc.is_empty() {
        return Ok(IntervalTensor::exact(&Tensor::zeros(problem.dst().desc)?));
    }
    if let Some(Expansion { sequence, parts }) = problem.expand_gate()? {
        let part = |at: usize| inputs[parts[at].input].rearranged(|whole| parts[at].of(whole));
        return in_sequence(&sequence.members, part, |_, result| Ok(result), destination_before);
    }
    if let Op::Attention(attention) = problem.op() {
        let input = |position: usize| Ok(inputs[position].clone());
        let widen =
            |stage, result: IntervalTensor| match attention.one_pass().and_then(|chain| chain.rounding) {
                Some(half) if stage == 1 => result.rounded_unnormalized(half),
                _ => Ok(result),
            };
        return in_sequence(&attention.stages(problem)?.members, input, widen, destination_before);
    }

    let chain = Chain::new(problem, inputs, destination_before)?;
    match Product::new(problem, inputs)? {
        Some(product) if problem.yields_sums() => chain.after(|index| product.integer(index)),
        Some(product) => chain.after(|index| product.real(index)),
        None if problem.computes_in_integers() => chain.after(ops::values::<Integer>(problem, inputs)?),
        None => chain.after(ops::values::<Real>(problem, inputs)?),
    }
}

/// Evaluates the members in order and returns the last result. Each reads the intervals of the earlier ones, which
/// `widen` is given with their position.
fn in_sequence(
    members: &[Member],
    input: impl Fn(usize) -> Result<IntervalTensor>,
    widen: impl Fn(usize, IntervalTensor) -> Result<IntervalTensor>,
    before: Option<&Tensor>,
) -> Result<IntervalTensor> {
    let mut results: Vec<IntervalTensor> = Vec::new();
    for Member { problem, reads } in members {
        let read = |link: &Link| match *link {
            Link::Input(position) => input(position),
            Link::Result(member) => Ok(results[member].clone()),
        };
        let read = reads.iter().map(read).collect::<Result<Vec<_>>>()?;
        let result = intervals(problem, &read, before.filter(|_| problem.reads_destination()))?;
        results.push(widen(results.len(), result)?);
    }
    Ok(results.swap_remove(results.len() - 1))
}

impl Problem {
    /// Compares a device's `result` with the reference's, and gives the mismatch if there is one.
    ///
    /// An integer must be equal, unless its exact value is within `f32` error of a tie. A float must be within a
    /// few units in the last place of its largest term. `destination_before` is needed only by a problem that
    /// [reads its destination](Self::reads_destination).
    ///
    /// ```
    /// use qfuse::{Problem, Tensor};
    /// let relu: Problem = "relu 2 f32".parse()?;
    /// let inputs = [Tensor::new(&[2], &[-1_f32, 3.0])?];
    /// assert!(relu.check(&inputs, None, &Tensor::new(&[2], &[0_f32, 3.0])?)?.is_ok());
    /// assert!(relu.check(&inputs, None, &inputs[0])?.is_err());
    /// # Ok::<(), qfuse::Error>(())
    /// ```
    pub fn check(
        &self,
        inputs: &[Tensor],
        destination_before: Option<&Tensor>,
        result: &Tensor,
    ) -> Result<Result<(), Mismatch>> {
        let inputs: Vec<_> = inputs.iter().map(IntervalTensor::exact).collect();
        Ok(intervals(self, &inputs, destination_before)?.check(result))
    }
}
