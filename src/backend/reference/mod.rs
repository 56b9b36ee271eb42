//! The right answer, and how far from it the numerics let a device be.
//!
//! Every value is carried as a central one between two bounds. The central one is the reference device's result;
//! the bounds are what other devices are checked against.

mod chain;
mod device;
mod envelope;
mod gather;
mod integer;
mod product;
mod reader;
mod real;
#[cfg(test)]
mod scripted;
#[cfg(test)]
mod sequences;
mod sums;
#[cfg(test)]
mod tests;

pub(super) use device::Reference;
pub(crate) use envelope::Envelope;
pub use envelope::Mismatch;
#[cfg(test)]
pub(crate) use {
    scripted::{Act, Cue, Scripted},
    sequences::Joining,
};

use self::chain::Chain;
use self::integer::Integer;
use self::product::Product;
use self::reader::Reader;
use self::real::Real;
use crate::error::{Result, ensure};
use crate::op::{Binary, Expansion, Link, Member, Op, Problem, Ternary, Unary};
use crate::tensor::Tensor;

/// A number that is known to lie between two bounds.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Interval<T> {
    low: T,
    center: T,
    high: T,
}

impl<T: Copy> Interval<T> {
    fn exact(value: T) -> Self {
        Self { low: value, center: value, high: value }
    }

    fn map<U>(self, function: impl Fn(T) -> U) -> Interval<U> {
        Interval { low: function(self.low), center: function(self.center), high: function(self.high) }
    }
}

/// The arithmetic that a problem is computed in.
trait Value: Copy + Send + Sync {
    fn number(value: f32) -> Self;
    fn read(operand: &Reader, index: &[usize]) -> Self;
    fn unary(function: Unary, x: Self) -> Self;
    fn binary(function: Binary, a: Self, b: Self) -> Self;
    fn ternary(function: Ternary, a: Self, b: Self, c: Self) -> Self;
    /// `x != x`, which the bounds of two separate values could not decide.
    fn is_nan(self) -> Self {
        Self::number(0.0)
    }
    fn sum(terms: impl Iterator<Item = Self>) -> Self;
    /// The little-endian bytes of the element that `dst` stores for it.
    fn stored(self, dst: &reader::Encoding, index: &[usize]) -> Interval<[u8; 8]>;
}

/// The result, in the layout of the problem's destination. The inputs may have any layout.
pub(crate) fn evaluate(problem: &Problem, inputs: &[Tensor]) -> Result<Tensor> {
    let inputs: Vec<_> = inputs.iter().map(Envelope::exact).collect();
    envelope(problem, &inputs, None)?.center().to_layout(problem.dst().desc)
}

/// Every result that the numerics allow for any inputs within `inputs`, which may have any layout.
pub(crate) fn envelope(
    problem: &Problem,
    inputs: &[Envelope],
    destination_before: Option<&Tensor>,
) -> Result<Envelope> {
    let expected = problem.inputs();
    ensure!(inputs.len() == expected.len(), "{} inputs were given for {}", inputs.len(), expected.len());
    let given = inputs.iter().map(Envelope::center).zip(expected);
    for (tensor, desc) in given.chain(destination_before.map(|before| (before, &problem.dst().desc))) {
        let fits = tensor.dtype() == desc.dtype() && tensor.dims() == desc.dims();
        ensure!(fits, "{} was given for {desc}", tensor.desc());
    }
    if problem.dst().desc.is_empty() {
        return Ok(Envelope::exact(&Tensor::zeros(problem.dst().desc)?));
    }
    if let Some(Expansion { sequence, parts }) = problem.expand_gate()? {
        let part = |at: usize| inputs[parts[at].input].rearranged(|whole| parts[at].of(whole));
        return one_by_one(&sequence.members, part, destination_before);
    }
    if let Op::Attention(attention) = problem.op() {
        let input = |position: usize| Ok(inputs[position].clone());
        return one_by_one(&attention.stages(problem)?.members, input, destination_before);
    }

    let chain = Chain::new(problem, inputs, destination_before)?;
    match Product::new(problem, inputs)? {
        Some(product) if problem.yields_sums() => chain.after(|index| product.integer(index)),
        Some(product) => chain.after(|index| product.real(index)),
        None if problem.computes_in_integers() => chain.after(gather::values::<Integer>(problem, inputs)?),
        None => chain.after(gather::values::<Real>(problem, inputs)?),
    }
}

/// The last of several problems, each given all the latitude of those before it.
fn one_by_one(
    members: &[Member],
    input: impl Fn(usize) -> Result<Envelope>,
    before: Option<&Tensor>,
) -> Result<Envelope> {
    let mut results: Vec<Envelope> = Vec::new();
    for Member { problem, reads } in members {
        let read = |link: &Link| match *link {
            Link::Input(position) => input(position),
            Link::Result(member) => Ok(results[member].clone()),
        };
        let read = reads.iter().map(read).collect::<Result<Vec<_>>>()?;
        results.push(envelope(problem, &read, before.filter(|_| problem.reads_destination()))?);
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
        let inputs: Vec<_> = inputs.iter().map(Envelope::exact).collect();
        Ok(envelope(self, &inputs, destination_before)?.check(result))
    }
}
