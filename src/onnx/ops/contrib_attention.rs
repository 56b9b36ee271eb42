//! ONNX Runtime's attention operators, as the projections, products and softmax that they replaced.

use super::attention::{Scoring, attend, merge_heads, split_heads};
use super::constant::positions;
use super::contrib_products::{Factor, plus, scaled_product};
use super::product;
use super::shape::{with_axes, without_axes};
use crate::error::{Result, ensure, error, supported};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::onnx::tensors::lengths;
use crate::op::Term::{Earlier, Previous, Scalar};
use crate::op::{Binary, Op, PostOp, Ternary, step};
use crate::tensor::{DType, TensorDesc};

/// `Attention`, which includes the projection to queries, keys and values.
pub(super) fn attention(node: &mut Node) -> Result<Vec<Value>> {
    let projected = product::matmul(node, node.floats(0)?, node.floats(1)?)?;
    let projected = plus(node, projected, node.optional(2))?;
    self_attention(node, projected, [node.optional(3), node.optional(5)], node.optional(4))
}

/// `QAttention`. Only its projection is in integers.
pub(super) fn quantized(node: &mut Node) -> Result<Vec<Value>> {
    let factors = [Factor::at(node, [0, 3, 6])?, Factor::at(node, [1, 4, 7])?];
    let projected = scaled_product(node, factors, node.optional(2))?;
    self_attention(node, projected, [node.optional(5), None], node.optional(8))
}

/// `projected` holds the queries, keys and values side by side. `past` and the second output hold the keys and the
/// values, stacked along a first axis.
fn self_attention(
    node: &mut Node,
    projected: Value,
    masks: [Option<Value>; 2],
    past: Option<Value>,
) -> Result<Vec<Value>> {
    node.ignore(&["rotary_embedding_dim"]);
    for name in ["do_rotary", "past_present_share_buffer"] {
        supported!(!node.flag(name)?, "{name} is not supported");
    }
    let [.., width] = node.dims_of_rank::<3>(projected)?;
    let widths = node.ints("qkv_hidden_sizes")?.map_or(Ok(vec![width / 3; 3]), lengths)?;
    let [query, key, value] = in_three(node, projected, 2, &widths)?.map(|part| heads(node, part));
    let mut pasts = [None; 2];
    if let Some(past) = past {
        ensure!(node.dims_of_rank::<5>(past)?[0] == 2, "the past does not hold keys and values");
        pasts = [Some(member(node, past, 0, 0)?), Some(member(node, past, 0, 1)?)];
    }
    let mut results = attend_with_past(node, [query?, key?, value?], masks, pasts)?;
    let present = results.split_off(1);
    if node.outputs().get(1).is_some_and(|name| !name.is_empty()) {
        let stacked = [with_axes(node, present[0], &[0])?, with_axes(node, present[1], &[0])?];
        results.push(node.graph.concat(&stacked, 0)?);
    }
    Ok(results)
}

/// `MultiHeadAttention`. The keys and values may be packed with the queries or with each other, or be split into heads.
pub(super) fn multi_head(node: &mut Node) -> Result<Vec<Value>> {
    let (query, key, value) = (node.floats(0)?, node.optional(1), node.optional(2));
    let mut operands = match (key, value) {
        (Some(key), Some(value)) => [query, key, value],
        (Some(both), None) => [query, unpacked(node, both, 0, 2)?, unpacked(node, both, 1, 2)?],
        _ => [unpacked(node, query, 0, 3)?, unpacked(node, query, 1, 3)?, unpacked(node, query, 2, 3)?],
    };
    let mut biases = [None; 3];
    if let Some(bias) = node.optional(3) {
        let ([.., width], [all]) = (node.dims_of_rank::<3>(operands[0])?, node.dims_of_rank(bias)?);
        biases = in_three(node, bias, 0, &[width, width, all.saturating_sub(2 * width)])?.map(Some);
    }
    // Keys and values that come in heads are a cache, to which the bias has been added.
    for (operand, bias) in operands.iter_mut().zip(biases) {
        if node.rank(*operand) != 4 {
            let biased = plus(node, *operand, bias)?;
            *operand = heads(node, biased)?;
        }
    }
    attend_with_past(
        node,
        operands,
        [node.optional(4), node.optional(5)],
        [node.optional(6), node.optional(7)],
    )
}

/// Returns the result with its heads merged, then the keys and the values after their pasts.
fn attend_with_past(
    node: &mut Node,
    mut operands: [Value; 3],
    [mask, bias]: [Option<Value>; 2],
    pasts: [Option<Value>; 2],
) -> Result<Vec<Value>> {
    node.check_same_type(operands.into_iter().chain(pasts.into_iter().flatten()).chain(bias))?;
    let ([batch, _, queries, _], [.., new_keys, _]) =
        (node.dims_of_rank(operands[0])?, node.dims_of_rank::<4>(operands[1])?);
    for (operand, past) in operands[1..].iter_mut().zip(pasts) {
        *operand = past.map_or(Ok(*operand), |past| node.graph.concat(&[past, *operand], 2))?;
    }
    let (keys, hidden_score) = (node.dims(operands[1])[2], node.float("mask_filter_value", -10_000.0)?);
    let mask = mask.map(|mask| additive_mask(node, mask, [batch, keys], hidden_score)).transpose()?;
    let is_causal = node.flag("unidirectional")? && queries > 1;
    supported!(!is_causal || queries == new_keys, "unidirectional needs as many new keys as queries");
    let scoring = Scoring {
        scale: node.optional_float("scale")?.filter(|&scale| scale != 0.0),
        softcap: 0.0,
        masks: bias.into_iter().chain(mask).collect(),
        hidden_score,
        causal_offset: is_causal.then_some(keys - new_keys),
    };
    let (result, _) = attend(node, operands, &scoring)?;
    Ok(vec![merge_heads(node, result)?, operands[1], operands[2]])
}

/// What is added to the scores: 0 for a key that is seen, and `hidden` for the others.
///
/// The model's mask is positive for each key that is seen, or has each sequence's end, perhaps followed by each one's
/// start. Every layer computes the same nodes from it, and the fuser merges them.
fn additive_mask(node: &mut Node, mask: Value, [batch, keys]: [usize; 2], hidden: f32) -> Result<Value> {
    ensure!(!node.dtype(mask).is_float(), "the mask is {}, not integers", node.dtype(mask));
    let (src, mut steps, dims) = match node.dims(mask)[..] {
        [count] if count == batch || count == 2 * batch => {
            let own = positions(node, 0..keys, 0)?;
            let (own, bounds) = (node.graph.operand(own)?, node.graph.reshape(mask, &[count, 1])?);
            let ends = if count > batch { node.graph.slice(bounds, 0, 0, batch, 1)? } else { bounds };
            let mut steps = vec![step(Binary::Gt, own.clone())];
            if count > batch {
                let starts = node.graph.slice(bounds, 0, batch, batch, 1)?;
                let has_begun = PostOp::Binary(Binary::Le, [node.graph.operand(starts)?.into(), own.into()]);
                steps.extend([has_begun, step(Binary::And, Earlier(1))]);
            }
            (ends, steps, vec![batch, keys])
        }
        [_, _] | [_, _, _] => (mask, vec![step(Binary::Gt, 0.0)], node.dims(mask)),
        ref other => return Err(error!(Unsupported, "a mask of the shape {other:?} is not supported")),
    };
    steps.push(PostOp::Ternary(Ternary::Where, [Previous, Scalar(0.0), Scalar(hidden)]));
    let (op, dst) = (Op::Pointwise { src: node.graph.operand(src)? }, TensorDesc::new(DType::F32, &dims)?);
    let addends = node.graph.compute(op, steps, dst.into())?;
    let addends = node.fold(addends)?;
    with_axes(node, addends, if dims.len() == 2 { &[1, 2] } else { &[1] })
}

fn heads(node: &mut Node, x: Value) -> Result<Value> {
    split_heads(node, x, node.required_int("num_heads")?)
}

/// Cuts an axis into the parts for the queries, the keys and the values.
fn in_three(node: &mut Node, x: Value, axis: usize, widths: &[usize]) -> Result<[Value; 3]> {
    let (length, total) = (node.dims(x)[axis], widths.iter().copied().fold(0, usize::saturating_add));
    let (&[queries, keys, values], true) = (widths, total == length) else {
        return Err(error!(
            Invalid,
            "{length} features do not split into queries, keys and values of {widths:?}"
        ));
    };
    let mut part = |start, width| node.graph.slice(x, axis, start, width, 1);
    Ok([part(0, queries)?, part(queries, keys)?, part(queries + keys, values)?])
}

/// One of the `count` tensors in `[batch, sequence, heads, count, size]`, as `[batch, sequence, heads * size]`.
fn unpacked(node: &mut Node, packed: Value, index: usize, count: usize) -> Result<Value> {
    let [batch, sequence, heads, held, size] = node.dims_of_rank(packed)?;
    ensure!(held == count, "a packed input holds {held} tensors, not {count}");
    let part = member(node, packed, 3, index)?;
    node.graph.reshape(part, &[batch, sequence, heads * size])
}

/// The tensor at one position of an axis, without that axis.
fn member(node: &mut Node, x: Value, axis: usize, index: usize) -> Result<Value> {
    let part = node.graph.slice(x, axis, index, 1, 1)?;
    without_axes(node, part, &[axis])
}
