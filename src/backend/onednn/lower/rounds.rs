//! A convolution of many images as rounds of a few, so that its scratch memory does not grow with the batch.

use std::iter;

use crate::backend::onednn::program::Rounds;
use crate::error::Result;
use crate::op::{Op, Operand, PostOp, Problem, Term};
use crate::tensor::TensorDesc;

/// Enough for a round to occupy every thread. A single image may need more.
const WORKSPACE_BYTES: usize = 16 << 20;

/// The problem of one round, if the whole needs too much workspace and can be divided.
pub(super) fn divide(whole: &Problem, workspace_bytes: usize) -> Result<Option<(Problem, Rounds)>> {
    let Op::Conv(mut conv) = whole.op().clone() else { return Ok(None) };
    let (batch, fewest) = (conv.src.dims()[0], workspace_bytes.div_ceil(WORKSPACE_BYTES));
    // Equal rounds share one set of primitives and packed weights.
    let count = (fewest.max(1)..batch).find(|count| batch % count == 0).unwrap_or(batch);
    if count <= 1 {
        return Ok(None);
    }

    let (mut chain, mut dst) = (whole.post_ops().to_vec(), whole.dst().clone());
    let terms = chain.iter_mut().flat_map(PostOp::terms_mut).filter_map(Term::tensor_mut);
    for operand in terms.chain([&mut conv.src, &mut dst]) {
        if iter::once(&*operand)
            .chain(operand.params())
            .any(|at| is_per_image(at) && at.as_constant().is_some())
        {
            return Ok(None);
        }
        shorten(operand, count)?;
        operand.params_mut().try_for_each(|param| shorten(param, count))?;
    }
    let round = Problem::new(Op::Conv(conv), chain, dst)?;

    let advance = |(whole, part): (&TensorDesc, &TensorDesc)| match whole.dims() == part.dims() {
        true => 0,
        false => part.dims()[0] * part.strides()[0] * part.dtype().size(),
    };
    let inputs = whole.inputs().iter().zip(round.inputs()).map(advance).collect();
    let rounds = Rounds { count, inputs, dst: advance((&whole.dst().desc, &round.dst().desc)) };
    Ok(Some((round, rounds)))
}

fn is_per_image(operand: &Operand) -> bool {
    operand.desc.rank() == 4 && operand.dims()[0] > 1
}

fn shorten(operand: &mut Operand, rounds: usize) -> Result<()> {
    if is_per_image(operand) {
        let (desc, mut dims) = (operand.desc, operand.dims().to_vec());
        dims[0] /= rounds;
        // A later round may start at any element.
        operand.desc =
            TensorDesc::strided(desc.dtype(), &dims, desc.strides())?.aligned_to(desc.dtype().size());
    }
    Ok(())
}
