//! The shapes and limits of [`Attention`], and the three problems that define its result.

use super::{
    Attention, Binary, Link, MatMul, Member, Op, Operand, PostOp, Problem, Sequence, Source, Term, Ternary,
    Unary,
};
use crate::error::{Result, ensure, supported};
use crate::tensor::{DType, TensorDesc};

/// The most features in a head. Up to here, `f32` holds every sum of 8-bit products exactly.
pub(super) const MAX_HEAD_SIZE: usize = 256;

/// The input label that stands for the previous stage's result.
const STAGE_BEFORE: usize = usize::MAX;

/// A chain on the probabilities that a kernel may apply without normalizing them first, and so in one pass over the keys.
#[derive(Clone, Copy, Default)]
pub(crate) struct OnePass {
    /// The 16-bit float that the probabilities are rounded to.
    pub rounding: Option<DType>,
    /// Whether NaN is replaced by 0, as PyTorch does for rows that are masked whole.
    pub guards_nan: bool,
}

impl Attention {
    /// `None` if the chain needs normalized probabilities, as a quantize does.
    pub(crate) fn one_pass(&self) -> Option<OnePass> {
        use Term::{Earlier, Previous, Scalar};
        let (mut found, mut rest) = (OnePass::default(), &self.probabilities[..]);
        loop {
            rest = match rest {
                [] => return Some(found),
                [PostOp::Unary(Unary::Narrow(half), Previous), rest @ ..] => {
                    (found.rounding.get_or_insert(*half) == half).then_some(rest)?
                }
                [
                    PostOp::Binary(Binary::Ne, [Previous, Previous]),
                    PostOp::Ternary(Ternary::Where, [Previous, Scalar(0.0), Earlier(tested)]),
                    after @ ..,
                ] if *tested == self.probabilities.len() - rest.len() => {
                    found.guards_nan = true;
                    after
                }
                _ => return None,
            };
        }
    }

    /// The product of the query and the key.
    pub(crate) fn score_product(&self) -> MatMul {
        MatMul { src: self.query.clone(), weights: self.key.clone(), bias: None }
    }

    /// The product of the probabilities and the value.
    pub(crate) fn value_product(&self, probabilities: Operand) -> MatMul {
        MatMul { src: probabilities, weights: self.value.clone(), bias: None }
    }

    /// The type and shape of the score matrix, which the probabilities share.
    pub(crate) fn matrix(&self) -> Result<TensorDesc> {
        TensorDesc::new(DType::F32, &self.score_product().result_dims()?)
    }

    /// The shape of the result, if the factors fit each other.
    pub(crate) fn result_dims(&self) -> Result<Vec<usize>> {
        let matrix = self.matrix()?;
        let (dims, last) = (self.value_product(matrix.into()).result_dims()?, matrix.rank() - 1);
        ensure!(
            dims[..dims.len() - 1] == matrix.dims()[..last],
            "the value {:?} has more matrices than the scores {:?}",
            self.value.dims(),
            matrix.dims()
        );
        Ok(dims)
    }

    /// The scores, the probabilities and the result of `problem`, as three separate problems.
    pub(crate) fn stages(&self, problem: &Problem) -> Result<Sequence> {
        let matrix = self.matrix()?;
        let before = Operand { source: Source::Input(STAGE_BEFORE), ..matrix.into() };
        let softmax = Op::Softmax { src: before.clone(), axis: matrix.rank() - 1 };
        let parts = [
            ("scores", Op::MatMul(self.score_product()), &self.scores[..], matrix.into()),
            ("probabilities", softmax, &self.probabilities, matrix.into()),
            ("result", Op::MatMul(self.value_product(before)), problem.post_ops(), problem.dst().clone()),
        ];
        let members = parts.into_iter().enumerate().map(|(stage, (name, op, chain, dst))| {
            let (problem, labels) =
                Problem::with_labels(op, chain.to_vec(), dst).map_err(|error| error.context(name))?;
            let link =
                |label| if label == STAGE_BEFORE { Link::Result(stage - 1) } else { Link::Input(label) };
            Ok(Member { problem, reads: labels.into_iter().map(link).collect() })
        });
        let members = members.collect::<Result<_>>()?;
        Ok(Sequence { members, inputs: problem.inputs().to_vec(), kept: Vec::new() })
    }

    /// Checks the types and limits. The shapes must have been checked already.
    pub(super) fn check(&self, problem: &Problem) -> Result<()> {
        for (name, factor) in [("query", &self.query), ("key", &self.key), ("value", &self.value)] {
            let dtype = factor.dtype();
            ensure!(dtype.is_float() || dtype.is_int8(), "the {name} is {dtype}, neither a float nor 8-bit");
            supported!(factor.fixed_quant().is_some(), "the {name} must have one fixed scale and zero point");
        }
        let size = [&self.query, &self.value].map(|each| each.dims()[each.desc.rank() - 1]);
        let size = size[0].max(size[1]);
        supported!(size <= MAX_HEAD_SIZE, "a head has {size} features; the limit is {MAX_HEAD_SIZE}");
        let stages = self.stages(problem)?;
        ensure!(
            !stages.problems().take(2).any(Problem::reads_destination),
            "only the last chain can read the destination"
        );
        Ok(())
    }
}
