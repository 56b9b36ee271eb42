//! Attention, which is defined as the three problems that it joins.

use super::{Link, MatMul, Member, Op, Operand, PostOp, Problem, Sequence, Source, Term, tensors_mut};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, TensorDesc};

/// The most features in a head. Up to here, `f32` holds every sum of 8-bit products exactly.
const MAX_HEAD_SIZE: usize = 256;

/// Labels the read of the stage before, among the positions of a problem's inputs.
const STAGE_BEFORE: usize = usize::MAX;

/// `probabilities(softmax(scores(query * key))) * value`, with the softmax along the keys.
///
/// The three factors are floats, or 8-bit with one fixed scale and zero point. When the query and the key are both
/// 8-bit, their sums are exact integers. Scores and probabilities are `f32`, unless their chains round them.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// `[.., queries, size]`.
    pub query: Operand,
    /// `[.., size, keys]`, whose leading axes broadcast with the query's. Strides say whether it is transposed.
    pub key: Operand,
    /// `[.., keys, value size]`, whose leading axes broadcast to the scores'.
    pub value: Operand,
    /// The chain before the softmax: a scale, a mask, a rounding. Its tensors broadcast to `[.., queries, keys]`.
    pub scores: Vec<PostOp>,
    /// The chain after the softmax.
    pub probabilities: Vec<PostOp>,
}

impl Attention {
    /// The query, the key, the value, and then the tensors of both chains.
    pub(super) fn operands(&self) -> Vec<&Operand> {
        let terms = self.scores.iter().chain(&self.probabilities).flat_map(PostOp::terms);
        [&self.query, &self.key, &self.value].into_iter().chain(terms.filter_map(Term::tensor)).collect()
    }

    pub(super) fn operands_mut(&mut self) -> Vec<&mut Operand> {
        let chained = tensors_mut(&mut self.scores).chain(tensors_mut(&mut self.probabilities));
        [&mut self.query, &mut self.key, &mut self.value].into_iter().chain(chained).collect()
    }

    /// The product that the scores start as.
    pub(crate) fn comparison(&self) -> MatMul {
        MatMul { src: self.query.clone(), weights: self.key.clone(), bias: None }
    }

    /// The product that the result starts as.
    pub(crate) fn weighing(&self, probabilities: Operand) -> MatMul {
        MatMul { src: probabilities, weights: self.value.clone(), bias: None }
    }

    /// The scores or the probabilities, were they stored.
    pub(crate) fn matrix(&self) -> Result<TensorDesc> {
        TensorDesc::new(DType::F32, &self.comparison().result_dims()?)
    }

    /// The shape of the result, if the factors fit each other.
    pub(crate) fn result_dims(&self) -> Result<Vec<usize>> {
        let matrix = self.matrix()?;
        let (dims, last) = (self.weighing(matrix.into()).result_dims()?, matrix.rank() - 1);
        ensure!(
            dims[..dims.len() - 1] == matrix.dims()[..last],
            "the value {:?} has more matrices than the scores {:?}",
            self.value.dims(),
            matrix.dims()
        );
        Ok(dims)
    }

    /// The scores, the probabilities and the result of `problem`, as a problem each.
    pub(crate) fn stages(&self, problem: &Problem) -> Result<Sequence> {
        let matrix = self.matrix()?;
        let before = Operand { source: Source::Input(STAGE_BEFORE), ..matrix.into() };
        let softmax = Op::Softmax { src: before.clone(), axis: matrix.rank() - 1 };
        let parts = [
            ("scores", Op::MatMul(self.comparison()), &self.scores[..], matrix.into()),
            ("probabilities", softmax, &self.probabilities, matrix.into()),
            ("result", Op::MatMul(self.weighing(before)), problem.post_ops(), problem.dst().clone()),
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

    /// Refuses what is unsound, once the shapes are known to fit.
    pub(super) fn check(&self, problem: &Problem) -> Result<()> {
        for (name, factor) in [("query", &self.query), ("key", &self.key), ("value", &self.value)] {
            let dtype = factor.dtype();
            ensure!(dtype.is_float() || dtype.is_int8(), "the {name} is {dtype}, neither a float nor 8-bit");
            if factor.fixed_quant().is_none() {
                return Err(error!(Unsupported, "the {name} must have one fixed scale and zero point"));
            }
        }
        let size = [&self.query, &self.value].map(|each| each.dims()[each.desc.rank() - 1]);
        let size = size[0].max(size[1]);
        if size > MAX_HEAD_SIZE {
            return Err(error!(Unsupported, "a head has {size} features; the limit is {MAX_HEAD_SIZE}"));
        }
        let stages = self.stages(problem)?;
        ensure!(
            !stages.problems().take(2).any(Problem::reads_destination),
            "only the last chain can read the destination"
        );
        Ok(())
    }
}
