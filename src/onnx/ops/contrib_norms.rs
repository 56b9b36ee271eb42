//! The layer norms that ONNX Runtime's optimizer fuses with the residual or the embeddings before them.

use super::constant::positions;
use super::contrib_products::plus;
use super::normalize::scaled_norm;
use super::quantize::Parameters;
use super::reduce::over;
use crate::error::{Result, ensure, supported};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::op::{Binary, Normalization, Op, Reduction, step};
use crate::tensor::{DType, Tensor, TensorDesc};

const DEFAULT_EPSILON: f32 = 1e-12;

/// `SkipLayerNormalization`, or with `Rms` its simplified form, which has no `beta`. The last output is the norm's input.
pub(super) fn skip(node: &mut Node, kind: Normalization) -> Result<Vec<Value>> {
    let gives_statistics = node.outputs().iter().take(3).skip(1).any(|name| !name.is_empty());
    supported!(!gives_statistics, "the outputs mean and inv_std_var are not supported");
    let (beta, bias) = match kind {
        Normalization::Rms => (None, node.optional(3)),
        _ => (node.optional(3), node.optional(4)),
    };
    // The bias comes first, so that it can join the product before it.
    let biased = plus(node, node.floats(0)?, bias)?;
    let sum = plus(node, biased, Some(node.operand(1)?))?;
    Ok(vec![norm(node, kind, sum, node.operand(2)?, beta)?, sum, sum, sum])
}

fn norm(node: &mut Node, kind: Normalization, x: Value, gamma: Value, beta: Option<Value>) -> Result<Value> {
    ensure!(node.rank(x) > 0, "a scalar has no rows");
    node.check_same_type([x, gamma].into_iter().chain(beta))?;
    scaled_norm(node, kind, x, node.rank(x) - 1, (gamma, beta), node.float("epsilon", DEFAULT_EPSILON)?)
}

/// `EmbedLayerNormalization`. The outputs are the result, each sequence's length, and the norm's input.
pub(super) fn embed(node: &mut Node) -> Result<Vec<Value>> {
    node.ignore(&["mask_index_type"]);
    embedded(node, node.optional(8), |_, values, _| Ok(values))
}

/// `QEmbedLayerNormalization`. Its three tables, `gamma` and `beta` are 8-bit.
pub(super) fn embed_quantized(node: &mut Node) -> Result<Vec<Value>> {
    embedded(node, None, |node, values, position| {
        let (scale, zero_point) = (node.floats(position + 6)?, node.optional(position + 11));
        Parameters { scale, zero_point, axis: -1 }.dequantize(node, values)
    })
}

/// `real` gives the real values of elements that were taken from the operand at a position.
fn embedded(
    node: &mut Node,
    position_ids: Option<Value>,
    real: impl Fn(&mut Node, Value, usize) -> Result<Value>,
) -> Result<Vec<Value>> {
    let lookup = |node: &mut Node, table: usize, ids: Value| {
        let rows = node.graph.gather(node.operand(table)?, uncast(node, ids)?, 0)?;
        real(node, rows, table)
    };
    let [batch, sequence] = node.dims_of_rank(node.operand(0)?)?;
    // This comes first, so that the norm is next to the step that reads it.
    let lengths = lengths(node, batch)?;
    let words = lookup(node, 2, node.operand(0)?)?;
    let [longest, _] = node.dims_of_rank(node.operand(3)?)?;
    ensure!(position_ids.is_some() || sequence <= longest, "{sequence} tokens have only {longest} positions");
    let position_ids = position_ids.map_or_else(|| positions(node, 0..sequence, 0), Ok)?;
    let places = lookup(node, 3, position_ids)?;
    let segments = node.optional(1).map(|ids| lookup(node, 4, ids)).transpose()?;
    let sum = plus(node, words, Some(places))?;
    let sum = plus(node, sum, segments)?;
    let (gamma, beta) = (real(node, node.operand(5)?, 5)?, real(node, node.operand(6)?, 6)?);
    Ok(vec![norm(node, Normalization::Layer, sum, gamma, Some(beta))?, lengths, sum])
}

/// The number of ones in each row of the mask, or zeros without a mask.
fn lengths(node: &mut Node, batch: usize) -> Result<Value> {
    let Some(mask) = node.optional(7) else {
        return node.graph.constant(Tensor::zeros(TensorDesc::new(DType::S32, &[batch])?)?);
    };
    let ones = TensorDesc::new(DType::S32, &node.dims(mask))?;
    let op = Op::Pointwise { src: node.graph.operand(uncast(node, mask)?)? };
    let ones = node.graph.compute(op, vec![step(Binary::Eq, 1.0)], ones.into())?;
    let counts = over(node, Reduction::Sum, ones, &[1])?;
    node.graph.reshape(counts, &[batch])
}

/// The optimizer casts `s64` ids and masks to `s32` for its own kernel. This gives them from before that cast.
fn uncast(node: &Node, value: Value) -> Result<Value> {
    let producer = node.graph.node(value)?;
    let is_cast = producer.problem().is_some_and(|problem| {
        matches!(problem.op(), Op::Pointwise { src } if src.dtype() == DType::S64 && src.dims() == producer.dims())
            && problem.post_ops().is_empty()
            && producer.dtype() == DType::S32
    });
    Ok(producer.inputs().first().copied().filter(|_| is_cast).unwrap_or(value))
}
