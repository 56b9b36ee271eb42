//! An attention's three chains, as both kernels apply them.

use super::visibility::visible_tiles;
use crate::backend::cuda::epilogue::{Epilogue, Varying};
use crate::backend::cuda::program::{Address, Arguments, Definitions};
use crate::codegen::Chain;
use crate::error::{Result, supported};
use crate::op::{Attention, Binary, OnePass, Operand, PostOp, Problem, Sequence, Term, Unary};
use crate::tensor::{DType, Tensor};

/// The most neighbouring keys whose masks a lane loads at once.
const KEYS_OF_A_LANE: usize = 4;

/// The three stages, in the order of [`Attention::stages`].
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Scores,
    Probabilities,
    Result,
}

pub(super) struct Chains {
    stages: Sequence,
    /// The scores' axes before the queries and the keys.
    pub heads: Vec<usize>,
    pub queries: usize,
    pub keys: usize,
    /// `None` if the probabilities must be normalized before their chain.
    pub one_pass: Option<OnePass>,
    /// Whether the code must serve any number of queries and keys.
    pub is_general: bool,
}

impl Chains {
    /// `held` is the type in which the probabilities meet the values.
    pub(super) fn new(problem: &Problem, attention: &Attention, held: DType) -> Result<Self> {
        let matrix = attention.matrix()?;
        let &[ref heads @ .., queries, keys] = matrix.dims() else { unreachable!("matrices have 2 axes") };
        let rows = heads.iter().product::<usize>() * queries;
        supported!(keys.max(rows) < 1 << 30, "it takes fewer than 2^30 keys, and as few queries in all");

        let (one_pass, mut attention) = (attention.one_pass(), attention.clone());
        if let Some(OnePass { rounding, .. }) = one_pass {
            attention.probabilities = rounding.map(|half| Unary::Narrow(half).into()).into_iter().collect();
        }
        // Converting the probabilities to an MMA operand is this same rounding.
        match attention.probabilities.pop() {
            Some(PostOp::Unary(Unary::Requantize(_, quant), term)) if held.is_int8() => {
                attention
                    .probabilities
                    .push(PostOp::Binary(Binary::Mul, [term, Term::Scalar(quant.scale.recip())]));
            }
            last => attention.probabilities.extend(last.filter(|last| *last != Unary::Narrow(held).into())),
        }
        // A division would take more instructions than the whole softmax.
        for post_op in &mut attention.scores {
            if let PostOp::Binary(function @ Binary::Div, [_, Term::Scalar(divisor)]) = post_op
                && divisor.recip().is_normal()
            {
                (*function, *divisor) = (Binary::Mul, divisor.recip());
            }
        }
        Ok(Self {
            stages: attention.stages(problem)?,
            heads: heads.to_vec(),
            queries,
            keys,
            one_pass,
            is_general: false,
        })
    }

    /// Whether a row with no finite sum of exponentials gives zeros. With no keys at all, the result is an empty sum.
    pub(super) fn guards_nan(&self) -> bool {
        self.one_pass.is_some_and(|chain| chain.guards_nan) || self.keys == 0
    }

    /// A table of the [`visible_tiles`] for tiles of these many queries and keys, or a null pointer.
    pub(super) fn visibility(&self, tile: [usize; 2]) -> Result<Address> {
        Ok(match self.one_pass.and_then(|_| visible_tiles(self.problem(Stage::Scores), tile)) {
            Some(tiles) => {
                Address::Constant(Tensor::new(&[2 * tiles.len()], bytemuck::cast_slice::<_, i32>(&tiles))?)
            }
            None => Address::Nowhere,
        })
    }

    pub(super) fn problem(&self, stage: Stage) -> &Problem {
        &self.stages.members[stage as usize].problem
    }

    /// Where one stage's operand lies among the tensors of the whole attention.
    pub(super) fn address_of(&self, stage: Stage, operand: &Operand) -> Address {
        Address::of(operand).in_sequence(&self.stages, stage as usize)
    }

    /// The positive number by which the scores are multiplied, if their chain does nothing else.
    pub(super) fn score_scale(&self) -> Option<f32> {
        let factor = |post_op: &PostOp| match post_op {
            PostOp::Binary(
                Binary::Mul,
                [Term::Previous, Term::Scalar(x)] | [Term::Scalar(x), Term::Previous],
            ) => Some(*x),
            PostOp::Binary(Binary::Add, [Term::Previous, Term::Scalar(0.0)]) => Some(1.0),
            _ => None,
        };
        let scale = self.problem(Stage::Scores).post_ops().iter().map(factor).product::<Option<f32>>()?;
        (1e-9..1e3).contains(&scale).then_some(scale)
    }

    /// With a quantized query and key, the kernel scales each stage's values anyway, and NaN is often impossible.
    fn chain(&self, stage: Stage) -> Result<Chain> {
        let problem = self.problem(stage);
        if !self.problem(Stage::Scores).op().is_integer_product() {
            return Chain::after_op(problem);
        }
        match stage {
            Stage::Scores => Chain::after_scaling(problem, true),
            Stage::Probabilities if self.one_pass.is_none() => {
                Chain::after_scaling(problem, self.chain(Stage::Scores)?.never_nan)
            }
            _ => Chain::after_op(problem),
        }
    }

    pub(super) fn epilogue(&self, stage: Stage) -> Result<Epilogue> {
        let problem = self.problem(stage);
        let (chain, last_axis) = (self.chain(stage)?, problem.dst().desc.rank() - 1);
        let (mut epilogue, varying) = match stage {
            Stage::Result => (Epilogue::along(chain, last_axis), Varying::Axes),
            _ => (Epilogue::unstored(chain, last_axis), Varying::Columns),
        };
        if self.is_general {
            epilogue.generalize(varying);
        }
        Ok(epilogue)
    }

    /// Defines `Scores`, `Probabilities` or `Epilogue`, and appends one to the arguments.
    pub(super) fn emit(
        &self,
        stage: Stage,
        definitions: &mut Definitions,
        arguments: &mut Arguments,
    ) -> Result<()> {
        let (name, mut epilogue) =
            (["Scores", "Probabilities", "Epilogue"][stage as usize], self.epilogue(stage)?);
        if stage != Stage::Result && !self.is_general {
            epilogue.pad_constant_rows(KEYS_OF_A_LANE)?;
        }
        arguments.of_member(&self.stages, stage as usize, |arguments| {
            epilogue.emit_as(name, false, definitions, arguments)
        });
        Ok(())
    }
}
