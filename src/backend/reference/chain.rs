//! Applies a problem's post-ops to each element, and stores the result.

use super::IntervalTensor;
use super::reader::{Arithmetic, Encoding, Reader};
use crate::error::{Result, error};
use crate::op::{Binary, Operand, PostOp, Problem, Term};
use crate::tensor::Tensor;

/// A [`Term`], resolved to the data that it reads.
enum Argument {
    /// The value after this many steps.
    Step(usize),
    Number(f32),
    Tensor(Box<Reader>),
}

pub(super) struct Chain<'a> {
    problem: &'a Problem,
    /// The arguments of each post-op.
    arguments: Vec<Vec<Argument>>,
    dst: Encoding,
}

impl<'a> Chain<'a> {
    pub(super) fn new(
        problem: &'a Problem,
        inputs: &[IntervalTensor],
        before: Option<&Tensor>,
    ) -> Result<Self> {
        let tensor = |operand: &Operand| Argument::Tensor(Box::new(Reader::new(operand, inputs)));
        let argument = |step: usize, term: &Term| match term {
            Term::Previous => Ok(Argument::Step(step)),
            Term::Earlier(steps) => Ok(Argument::Step(*steps)),
            Term::Scalar(value) => Ok(Argument::Number(*value)),
            Term::Tensor(operand) => Ok(tensor(operand)),
            Term::Destination(quant) => before
                .map(|before| tensor(&Operand::constant(before.clone()).quantized(*quant)))
                .ok_or_else(|| error!(Invalid, "the problem reads its destination, which was not given")),
        };
        let steps = problem.post_ops().iter().enumerate();
        let arguments = steps
            .map(|(step, post_op)| post_op.terms().iter().map(|term| argument(step, term)).collect())
            .collect::<Result<_>>()?;
        Ok(Self { problem, arguments, dst: Encoding::new(problem.dst(), inputs) })
    }

    /// Applies the chain after the operation, whose value at each index is given by `first`.
    pub(super) fn after<V: Arithmetic>(
        &self,
        first: impl Fn(&[usize]) -> V + Sync,
    ) -> Result<IntervalTensor> {
        IntervalTensor::tabulate(self.dst.dtype, self.problem.dst().dims(), |values: &mut Vec<V>, index| {
            values.clear();
            values.push(first(index));
            for (post_op, arguments) in self.problem.post_ops().iter().zip(&self.arguments) {
                let term = |position: usize| match &arguments[position] {
                    Argument::Step(steps) => values[*steps],
                    Argument::Number(value) => V::number(*value),
                    Argument::Tensor(reader) => V::read(reader, index),
                };
                let compares_with_itself =
                    matches!(arguments[..], [Argument::Step(a), Argument::Step(b)] if a == b);
                values.push(match *post_op {
                    PostOp::Unary(function, _) => V::unary(function, term(0)),
                    PostOp::Binary(Binary::Ne, _) if compares_with_itself => term(0).is_nan(),
                    PostOp::Binary(function, _) => V::binary(function, term(0), term(1)),
                    PostOp::Ternary(function, _) => V::ternary(function, term(0), term(1), term(2)),
                });
            }
            values[values.len() - 1].stored(&self.dst, index)
        })
    }
}
