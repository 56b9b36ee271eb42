//! Problems whose operands are the same for each sample of a batch, as position encodings that were expanded to it are.

use super::evaluate;
use crate::error::Result;
use crate::op::{Problem, Sample, is_independent};
use crate::tensor::{Tensor, TensorDesc};

const FIRST: Sample = Sample { axis: 0, range: 0..1 };

/// The problem for the first sample, if every sample has that result.
pub(crate) fn repeated_sample(problem: &Problem, inputs: &[Tensor]) -> Option<Problem> {
    let (dst, given) = (&problem.dst().desc, || inputs.iter().chain(problem.constants()).map(Tensor::desc));
    let is_batch = matches!(dst.dims().first(), Some(2..)) && !dst.is_empty() && is_independent(problem, 0);
    if !is_batch || !given().any(TensorDesc::repeats_over_batch) {
        return None;
    }
    let first = FIRST.of_problem(problem).ok()?;
    let parts = first.inputs().iter().chain(first.constants().map(Tensor::desc));
    let repeats =
        given().zip(parts).all(|(whole, part)| whole.dims() == part.dims() || whole.repeats_over_batch());
    repeats.then_some(first)
}

/// As [`evaluate`], but a result that is the same for each sample is computed once, and broadcast.
pub(crate) fn evaluate_constant(problem: &Problem, inputs: &[Tensor]) -> Result<Tensor> {
    let Some(first) = repeated_sample(problem, inputs) else { return evaluate(problem, inputs) };
    let inputs = inputs.iter().zip(first.inputs()).map(|(whole, part)| FIRST.of_tensor(whole, part.dims()));
    let result = evaluate(&first, &inputs.collect::<Result<Vec<_>>>()?)?;
    result.viewed_as(result.desc().broadcast_to(problem.dst().dims())?)
}
