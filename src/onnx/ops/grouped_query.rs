//! ONNX Runtime's `GroupQueryAttention` and `RotaryEmbedding`.

use super::arithmetic::{chain, convert};
use super::attention::{Scoring, attend, merge_heads, rotate, split_heads};
use super::constant::{positions, with_positions};
use super::index::padded_at_end;
use crate::error::{Result, ensure, error, supported};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::op::Term::{Earlier, Previous, Scalar};
use crate::op::{Binary, CachedAttention, Op, PostOp, Rotary, Term, Ternary, step};
use crate::tensor::{DType, TensorDesc};

/// An attribute of an attention that has taken over rotations: the features that those turned in a head, or 0 for all.
pub(in crate::onnx) const ROTATED_FEATURES: &str = "__rotated_features";

/// What both forms of `GroupQueryAttention` read from the node.
struct Layer {
    /// The new queries, keys and values, each `[batch, heads, sequence, size]`.
    operands: [Value; 3],
    /// `seqlens_k` as `[batch]`: each sequence's length after this run, less 1.
    last_rows: Value,
    /// The cosines and the sines, if the queries and keys are rotated.
    tables: Option<[Value; 2]>,
    position_ids: Option<Value>,
    interleaved: bool,
    scale: Option<f32>,
    softcap: f32,
    /// How many keys a query sees, its own included.
    window: Option<usize>,
}

impl Layer {
    fn read(node: &mut Node) -> Result<Self> {
        node.ignore(&["qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon", "kv_cache_bit_width"]);
        node.choice("k_quant_type", &[("NONE", ())])?;
        node.choice("v_quant_type", &[("NONE", ())])?;
        for name in ["smooth_softmax", "qk_output", "sliding_window_cache"] {
            supported!(node.int(name)?.is_none_or(|value| value <= 0), "{name} is not supported");
        }
        supported!(node.int("causal")? != Some(0), "only causal attention is supported");
        let extras = ["head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"];
        for (position, name) in (11..).zip(extras) {
            supported!(node.optional(position).is_none(), "the input {name} is not supported");
        }

        let (heads, shared) = (node.required_int("num_heads")?, node.required_int("kv_num_heads")?);
        ensure!(
            shared > 0 && heads > 0 && heads % shared == 0,
            "{heads} heads of queries do not share {shared} heads of keys"
        );
        let operands = if node.optional(1).is_some() || node.optional(2).is_some() {
            let [query, key, value] = [(0, heads), (1, shared), (2, shared)]
                .map(|(position, count)| split_heads(node, node.floats(position)?, count));
            [query?, key?, value?]
        } else {
            let all = split_heads(node, node.floats(0)?, heads.saturating_add(shared.saturating_mul(2)))?;
            let (heads, shared) = (heads as usize, shared as usize);
            let mut part = |start, count| node.graph.slice(all, 1, start, count, 1);
            [part(0, heads)?, part(heads, shared)?, part(heads + shared, shared)?]
        };
        node.check_same_type(operands.into_iter().chain(node.optional(3)).chain(node.optional(4)))?;
        let [batch, _, sequence, size] = node.dims_of_rank(operands[0])?;
        ensure!(
            operands[1..].iter().all(|&each| node.dims(each) == [batch, shared as usize, sequence, size]),
            "the query, the key and the value must have one batch size, length and head size"
        );
        let last_rows = node.operand(5)?;
        ensure!(node.dtype(last_rows) == DType::S32, "seqlens_k is {}, not s32", node.dtype(last_rows));
        let is_rotated = node.flag("do_rotary")?;
        Ok(Self {
            operands,
            last_rows: node.graph.reshape(last_rows, &[batch]).map_err(|error| error.context("seqlens_k"))?,
            tables: if is_rotated { Some([node.floats(7)?, node.floats(8)?]) } else { None },
            position_ids: node.optional(9),
            interleaved: node.flag("rotary_interleaved")?,
            scale: node.optional_float("scale")?.filter(|&scale| scale != 0.0),
            softcap: node.float("softcap", 0.0)?,
            window: node.int("local_window_size")?.filter(|&keys| keys > 0).map(|keys| keys as usize),
        })
    }
}

/// `GroupQueryAttention` with its cache as inputs and outputs. The present is as long as `total_sequence_length` or as the
/// past, whichever is more, and each sequence's new rows follow its own past ones.
pub(super) fn attention(node: &mut Node) -> Result<Vec<Value>> {
    let layer = Layer::read(node)?;
    let ([mut query, mut key, value], pasts) = (layer.operands, [node.optional(3), node.optional(4)]);
    let [batch, _, sequence, _] = node.dims_of_rank(query)?;
    let held = pasts[0].map_or(Ok(0), |past| node.dims_of_rank::<4>(past).map(|dims| dims[2]))?;
    let total = node.known_integer(6)?;
    let total = usize::try_from(total).ok().filter(|&total| total >= sequence).ok_or_else(|| {
        error!(Invalid, "total_sequence_length is {total}, which is less than the {sequence} new tokens")
    })?;
    let (keys, is_first_prompt) = (total.max(held), total == sequence);

    // The row of each sequence's first new token, and those of all its new tokens.
    let first_row = past_lengths(node, layer.last_rows, sequence, held.min(keys - sequence))?;
    let rows = with_positions(node, Binary::Add, first_row, [sequence, 0], DType::S64)?;
    if let Some(tables) = layer.tables {
        let ids = match layer.position_ids {
            Some(ids) if is_first_prompt => {
                let flat = node.graph.reshape(ids, &[1, node.desc(ids).len()])?;
                let first = node.graph.slice(flat, 1, 0, 1, 1)?;
                with_positions(node, Binary::Add, first, [sequence, 0], DType::S64)?
            }
            ids => ids.unwrap_or(rows),
        };
        query = rotate_at(node, query, tables, ids, layer.interleaved)?;
        key = rotate_at(node, key, tables, ids, layer.interleaved)?;
    }
    let [key, value] = [(pasts[0], key), (pasts[1], value)].map(|(past, new)| match is_first_prompt {
        true if keys == sequence => Ok(new),
        _ => present(node, past, new, first_row, keys),
    });
    let (key, value) = (key?, value?);

    let bias = node.optional(10).map(|bias| padded_at_end(node, bias, 3, keys, 0.0));
    let mut masks = Vec::from_iter(bias.transpose()?);
    let is_triangular = is_first_prompt && layer.window.is_none();
    if !is_triangular {
        let rows = node.graph.reshape(rows, &[batch, 1, sequence, 1])?;
        masks.push(visible_keys(node, rows, keys, layer.window)?);
    }
    let scoring = Scoring {
        scale: layer.scale,
        softcap: layer.softcap,
        masks,
        hidden_score: f32::NEG_INFINITY,
        causal_offset: is_triangular.then_some(0),
    };
    let (result, _) = attend(node, [query, key, value], &scoring)?;
    Ok(vec![merge_heads(node, result)?, key, value])
}

/// Each sequence's length before this run, as `s64[batch, 1]`. One that is above `most` is an error when the model runs.
fn past_lengths(node: &mut Node, last_rows: Value, sequence: usize, most: usize) -> Result<Value> {
    // A padded prompt is shorter than `sequence`, and has no past.
    let last_rows = node.graph.reshape(last_rows, &[node.desc(last_rows).len(), 1])?;
    let padded_last_row = positions(node, sequence.saturating_sub(1)..sequence.max(1), 0)?;
    let steps = [step(Binary::Sub, node.graph.operand(padded_last_row)?), step(Binary::Max, 0.0)];
    let last_rows = convert(node, last_rows, DType::S64)?;
    let lengths = chain(node, last_rows, steps)?;
    // Looking a length up among the allowed ones checks it on the device.
    let allowed = positions(node, 0..most + 1, 0)?;
    node.graph.gather(allowed, lengths, 0)
}

/// `keys` rows for each head: the past's before `first_row`, then the new ones, then zeros.
fn present(node: &mut Node, past: Option<Value>, new: Value, first_row: Value, keys: usize) -> Result<Value> {
    let [batch, heads, sequence, size] = node.dims_of_rank(new)?;
    let joined = past.map_or(Ok(new), |past| node.graph.concat(&[past, new], 2))?;
    let held = node.dims(joined)[2] - sequence;
    let first_row = node.graph.reshape(first_row, &[batch, 1, 1, 1])?;
    let [own, first_new, count] = [0..keys, held..held + 1, sequence..sequence + 1].map(|range| {
        let values = positions(node, range, 1)?;
        node.graph.operand(values).map(Term::from)
    });
    let (own, first_new, count) = (own?, first_new?, count?);
    let mut for_each_row = |steps: &[PostOp], dtype| {
        let op = Op::Pointwise { src: node.graph.operand(first_row)? };
        let past_first_row = PostOp::Binary(Binary::Sub, [own.clone(), Previous]);
        let dst = TensorDesc::new(dtype, &[batch, 1, keys, 1])?;
        node.graph.compute(op, [&[past_first_row], steps].concat(), dst.into())
    };
    let is_filled = for_each_row(&[step(Binary::Lt, count.clone())], DType::Bool)?;
    let sources = for_each_row(
        &[
            // The rows after the new ones read the first of those, and are then cleared.
            step(Binary::Lt, count),
            step(Binary::Mul, Earlier(1)),
            step(Binary::Add, first_new),
            PostOp::Binary(Binary::Lt, [Earlier(1), Scalar(0.0)]),
            PostOp::Ternary(Ternary::Where, [Previous, own.clone(), Earlier(4)]),
        ],
        DType::S64,
    )?;
    let op = Op::Gather { src: node.graph.operand(joined)?, indices: node.graph.operand(sources)?, axis: 2 };
    let clear =
        PostOp::Ternary(Ternary::Where, [node.graph.operand(is_filled)?.into(), Previous, Scalar(0.0)]);
    node.graph.compute(op, vec![clear], TensorDesc::new(node.dtype(new), &[batch, heads, keys, size])?.into())
}

/// Whether the queries at `rows`, whose last axis is 1 long, see each of the keys.
fn visible_keys(node: &mut Node, rows: Value, keys: usize, window: Option<usize>) -> Result<Value> {
    let distances = with_positions(node, Binary::Sub, rows, [keys, 0], DType::S64)?;
    let mut steps = vec![step(Binary::Ge, 0.0)];
    if let Some(window) = window {
        steps.push(PostOp::Binary(Binary::Lt, [Earlier(0), Scalar(window as f32)]));
        steps.push(step(Binary::And, Earlier(1)));
    }
    let dst = node.desc(distances).with_dtype(DType::Bool);
    node.graph.compute(Op::Pointwise { src: node.graph.operand(distances)? }, steps, dst.into())
}

/// `GroupQueryAttention` for one token, which appends to its past in place and so has no present.
pub(super) fn in_place(node: &mut Node) -> Result<Value> {
    let layer = Layer::read(node)?;
    let [batch, heads, sequence, size] = node.dims_of_rank(layer.operands[0])?;
    supported!(sequence == 1, "only one token at a time is appended in place, not {sequence}");
    let [query, key, value] = layer.operands.map(|each| {
        let token = node.graph.reshape(each, &[batch, node.dims(each)[1], size])?;
        node.graph.operand(token)
    });
    let mut rotary = None;
    if let Some([cos, sin]) = layer.tables {
        if let Some(features) = node.int(ROTATED_FEATURES)? {
            let ([_, angles], features) =
                (node.dims_of_rank(cos)?, if features == 0 { size as i64 } else { features });
            supported!(features == 2 * angles as i64, "a table has {angles} angles for {features} features");
        }
        let ids = layer.position_ids.unwrap_or(layer.last_rows);
        let ids = node.graph.reshape(ids, &[node.desc(ids).len()])?;
        let [cos, sin, positions] = [cos, sin, ids].map(|each| node.graph.operand(each));
        rotary = Some(Rotary { cos: cos?, sin: sin?, positions: positions?, interleaved: layer.interleaved });
    }
    let attention = CachedAttention {
        query: query?,
        key: key?,
        value: value?,
        past_key: node.graph.operand(node.operand(3)?)?,
        past_value: node.graph.operand(node.operand(4)?)?,
        lengths: node.graph.operand(layer.last_rows)?,
        rotary,
        scale: layer.scale.unwrap_or((size as f32).sqrt().recip()),
        softcap: (layer.softcap > 0.0).then_some(layer.softcap),
        window: layer.window,
        appends: true,
    };
    let dst = attention.query.desc;
    let result = node.graph.compute(Op::CachedAttention(Box::new(attention)), Vec::new(), dst.into())?;
    node.graph.reshape(result, &[batch, 1, heads * size])
}

/// `RotaryEmbedding`. A single position is that of every sequence's first token.
pub(super) fn rotary_embedding(node: &mut Node) -> Result<Value> {
    // ONNX Runtime's kernels do not read `scale` either.
    node.ignore(&["scale", "num_heads", "rotary_embedding_dim"]);
    supported!(!node.flag("is_packed_batching")?, "is_packed_batching is not supported");
    let (x, mut ids, tables) = (node.floats(0)?, node.operand(1)?, [node.floats(2)?, node.floats(3)?]);
    let ([_, angles], is_merged) = (node.dims_of_rank(tables[0])?, node.rank(x) == 3);
    let rotated = node.int("rotary_embedding_dim")?.filter(|&count| count != 0);
    let heads = match node.int("num_heads")?.filter(|&count| count != 0) {
        _ if !is_merged => x,
        Some(count) => split_heads(node, x, count)?,
        None => split_heads(node, x, node.dims(x)[2].checked_div(2 * angles).unwrap_or(0) as i64)?,
    };
    let [_, _, sequence, size] = node.dims_of_rank(heads)?;
    if node.rank(ids) < 2 {
        let first = node.graph.reshape(ids, &[1, 1])?;
        ids = with_positions(node, Binary::Add, first, [sequence, 0], DType::S64)?;
    }
    let rotated = rotated.unwrap_or(size as i64);
    ensure!(rotated == 2 * angles as i64, "a table has {angles} angles for {rotated} features");
    let result = rotate_at(node, heads, tables, ids, node.flag("interleaved")?)?;
    if is_merged { merge_heads(node, result) } else { Ok(result) }
}

/// Rotates as many features of each head as the tables have angles for. `ids` are `[batch or 1, sequence]`.
fn rotate_at(node: &mut Node, x: Value, tables: [Value; 2], ids: Value, interleaved: bool) -> Result<Value> {
    let [_, angles] = node.dims_of_rank(tables[0])?;
    let rows = [node.graph.gather(tables[0], ids, 0)?, node.graph.gather(tables[1], ids, 0)?];
    rotate(node, x, rows, 2 * angles, interleaved)
}
