//! `Attention` and `RotaryEmbedding`. Attention becomes the two products and the softmax that exporters write, which
//! the fuser joins again.

use super::arithmetic::{chain, convert};
use super::constant::{positions, with_positions};
use super::index::padded_at_end;
use super::shape::with_axes;
use crate::error::{Result, ensure, error, supported};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::op::Term::{Earlier, Previous, Scalar};
use crate::op::{Binary, MatMul, Op, PostOp, Term, Ternary, Unary, step};
use crate::tensor::{DType, Tensor, TensorDesc};

/// Views `[batch, sequence, heads * size]` as `[batch, heads, sequence, size]`.
pub(super) fn split_heads(node: &mut Node, x: Value, heads: i64) -> Result<Value> {
    let [batch, sequence, hidden] = node.dims_of_rank(x)?;
    let count = usize::try_from(heads).ok().filter(|&count| count > 0 && hidden.is_multiple_of(count));
    let count = count.ok_or_else(|| error!(Invalid, "{hidden} features do not make {heads} heads"))?;
    let split = node.graph.reshape(x, &[batch, sequence, count, hidden / count])?;
    node.graph.transpose(split, &[0, 2, 1, 3])
}

/// The inverse of [`split_heads`].
pub(super) fn merge_heads(node: &mut Node, x: Value) -> Result<Value> {
    let [batch, heads, sequence, size] = node.dims_of_rank(x)?;
    let x = node.graph.transpose(x, &[0, 2, 1, 3])?;
    node.graph.reshape(x, &[batch, sequence, heads * size])
}

/// What happens to the scores before the softmax, in the order of the fields.
pub(super) struct Scoring {
    /// `None` stands for `1 / sqrt(head size)`.
    pub scale: Option<f32>,
    /// If it is positive, a score becomes `softcap * tanh(score / softcap)`.
    pub softcap: f32,
    /// Each broadcasts to `[batch, heads, queries, keys]`. Floats are added, and `false` hides a key.
    pub masks: Vec<Value>,
    /// The score of a key that a mask of bools hides.
    pub hidden_score: f32,
    /// If given, query `i` sees only the keys up to `i + causal_offset`.
    pub causal_offset: Option<usize>,
}

/// Adds an attention over `[batch, heads, sequence, size]` operands. The keys and values may have fewer heads than the
/// queries, and each then serves that many neighbouring ones.
///
/// Returns the result, and the `f32` scores at four stages: scaled, capped, masked, and as probabilities.
pub(super) fn attend(
    node: &mut Node,
    [query, key, value]: [Value; 3],
    scoring: &Scoring,
) -> Result<(Value, [Value; 4])> {
    let [batch, heads, queries, size] = node.dims_of_rank(query)?;
    let ([_, shared_heads, keys, _], [.., value_size]) =
        (node.dims_of_rank(key)?, node.dims_of_rank::<4>(value)?);
    ensure!(
        shared_heads > 0 && heads.is_multiple_of(shared_heads),
        "{heads} heads of queries do not share {shared_heads} heads of keys"
    );
    let matrix = [batch, heads, queries, keys];
    // Grouped heads get an axis of their own, along which the keys and values broadcast.
    let grouped = |node: &mut Node, x: Value| {
        let dims = node.dims(x);
        let Some(axis) = dims.len().checked_sub(3).filter(|_| heads != shared_heads) else { return Ok(x) };
        let groups = shared_heads.min(dims[axis]).max(1);
        node.graph.reshape(x, &[&dims[..axis], &[groups, dims[axis] / groups], &dims[axis + 1..]].concat())
    };

    let key = node.graph.transpose(key, &[0, 1, 3, 2])?;
    let [query, key, value] = [grouped(node, query)?, grouped(node, key)?, grouped(node, value)?];
    let product = MatMul { src: node.graph.operand(query)?, weights: node.graph.operand(key)?, bias: None };
    let dst = TensorDesc::new(DType::F32, &product.result_dims()?)?;
    let scores = node.graph.compute(Op::MatMul(product), Vec::new(), dst.into())?;
    let scaled =
        chain(node, scores, [step(Binary::Mul, scoring.scale.unwrap_or((size as f32).sqrt().recip()))])?;
    let cap = [step(Binary::Div, scoring.softcap), Unary::Tanh.into(), step(Binary::Mul, scoring.softcap)];
    let capped = if scoring.softcap > 0.0 { chain(node, scaled, cap)? } else { scaled };

    let mut masked = capped;
    for &mask in &scoring.masks {
        node.desc(mask).broadcast_to(&matrix).map_err(|error| error.context("the mask"))?;
        let mask = grouped(node, mask)?;
        let term = Term::from(node.graph.operand(mask)?);
        let apply = match node.dtype(mask) {
            DType::Bool => PostOp::Ternary(Ternary::Where, [term, Previous, Scalar(scoring.hidden_score)]),
            _ => step(Binary::Add, term),
        };
        masked = chain(node, masked, [apply])?;
    }
    if let Some(offset) = scoring.causal_offset {
        // Comparing two vectors of positions keeps the mask's memory linear in the sequence length.
        let [own, last] = [positions(node, 0..keys, 0)?, positions(node, offset..offset + queries, 1)?];
        let is_seen =
            PostOp::Binary(Binary::Le, [node.graph.operand(own)?.into(), node.graph.operand(last)?.into()]);
        let hide = PostOp::Ternary(Ternary::Where, [Previous, Earlier(0), Scalar(f32::NEG_INFINITY)]);
        masked = chain(node, masked, [is_seen, hide])?;
    }

    let probabilities = node.graph.softmax(masked, dst.rank() - 1)?;
    let rounded = convert(node, probabilities, node.dtype(value))?;
    let result = node.graph.matmul(rounded, value, None)?;
    let mut stages = [scaled, capped, masked, probabilities];
    for stage in &mut stages {
        *stage = node.graph.reshape(*stage, &matrix)?;
    }
    Ok((node.graph.reshape(result, &[batch, heads, queries, value_size])?, stages))
}

pub(super) fn attention(node: &mut Node) -> Result<Vec<Value>> {
    // The softmax is always in `f32`.
    node.ignore(&["softmax_precision", "q_num_heads", "kv_num_heads"]);
    let (dtype, is_merged) = (node.dtype(node.floats(0)?), node.rank(node.floats(0)?) == 3);
    let mut operands = [node.floats(0)?, node.floats(1)?, node.floats(2)?];
    for (operand, heads) in operands.iter_mut().zip(["q_num_heads", "kv_num_heads", "kv_num_heads"]) {
        if is_merged {
            *operand = split_heads(node, *operand, node.required_int(heads)?)?;
        }
    }
    let [.., new_keys, _] = node.dims_of_rank::<4>(operands[1])?;
    for (operand, past) in operands[1..].iter_mut().zip([4, 5]) {
        if let Some(past) = node.optional(past) {
            node.check_same_type([past, *operand])?;
            *operand = node.graph.concat(&[past, *operand], 2)?;
        }
    }
    let keys = node.dims(operands[1])[2];
    let (is_causal, softcap) = (node.flag("is_causal")?, node.float("softcap", 0.0)?);
    let gives_scores = node.outputs().get(3).is_some_and(|name| !name.is_empty());
    // Releases of ONNX disagree on both of these.
    supported!(
        !(gives_scores && softcap > 0.0),
        "the scores as an output, with a softcap, are not supported"
    );
    supported!(!is_causal || node.optional(6).is_none(), "is_causal with nonpad_kv_seqlen is not supported");
    let scoring = Scoring {
        scale: node.optional_float("scale")?,
        softcap,
        masks: masks(node, keys)?,
        // A finite score keeps NaN out of the rows of padding, in which every key may be hidden.
        hidden_score: if gives_scores { f32::NEG_INFINITY } else { f32::MIN },
        causal_offset: is_causal.then_some(keys - new_keys),
    };
    let (result, [scaled, _, masked, probabilities]) = attend(node, operands, &scoring)?;
    let scores = match node.int("qk_matmul_output_mode")?.unwrap_or(0) {
        0 => scaled,
        1 | 2 => masked,
        3 => probabilities,
        mode => return Err(error!(Invalid, "there is no qk_matmul_output_mode {mode}")),
    };
    let result = if is_merged { merge_heads(node, result)? } else { result };
    Ok(vec![convert(node, result, dtype)?, operands[1], operands[2], node.graph.cast(scores, dtype)?])
}

/// The operands `attn_mask`, which hides the keys past its end, and `nonpad_kv_seqlen`.
fn masks(node: &mut Node, keys: usize) -> Result<Vec<Value>> {
    let mut masks = Vec::new();
    if let Some(mask) = node.optional(3) {
        let fill = if node.dtype(mask) == DType::Bool { 0.0 } else { f32::NEG_INFINITY };
        // Before opset 24 a mask only broadcasts.
        let is_short = node.context.opset >= 24 && node.dims(mask).last().is_some_and(|&own| own < keys);
        masks.push(if is_short { padded_at_end(node, mask, node.rank(mask) - 1, keys, fill)? } else { mask });
    }
    if let Some(lengths) = node.optional(6) {
        masks.push(mask_of_lengths(node, lengths, keys)?);
    }
    Ok(masks)
}

/// A mask of `[batch, 1, 1, keys]` that keeps the first `lengths[i]` keys of each sequence.
pub(super) fn mask_of_lengths(node: &mut Node, lengths: Value, keys: usize) -> Result<Value> {
    let lengths = node.graph.reshape(lengths, &[node.desc(lengths).len(), 1, 1, 1])?;
    with_positions(node, Binary::Gt, lengths, [keys, 0], DType::Bool)
}

pub(super) fn rotary_embedding(node: &mut Node) -> Result<Value> {
    node.ignore(&["num_heads"]);
    let (x, mut tables) = (node.floats(0)?, [node.floats(1)?, node.floats(2)?]);
    if let Some(ids) = node.optional(3) {
        tables = [node.graph.gather(tables[0], ids, 0)?, node.graph.gather(tables[1], ids, 0)?];
    }
    let is_merged = node.rank(x) == 3;
    let heads = if is_merged { split_heads(node, x, node.required_int("num_heads")?)? } else { x };
    let rotated = match node.int("rotary_embedding_dim")?.unwrap_or(0) {
        0 => node.dims_of_rank::<4>(heads)?[3],
        count => usize::try_from(count).map_err(|_| error!(Invalid, "it rotates {count} features"))?,
    };
    let result = rotate(node, heads, tables, rotated, node.flag("interleaved")?)?;
    if is_merged { merge_heads(node, result) } else { Ok(result) }
}

/// Rotates the first `rotated` features of each head of `[batch, heads, sequence, size]`, in one pointwise node.
///
/// The tables are the cosines and the sines, `[batch or 1, sequence, rotated / 2]`. A feature is paired with its neighbour
/// if they are `interleaved`, and otherwise with the one `rotated / 2` away.
pub(super) fn rotate(
    node: &mut Node,
    x: Value,
    tables: [Value; 2],
    rotated: usize,
    interleaved: bool,
) -> Result<Value> {
    let ([batch, heads, sequence, size], half) = (node.dims_of_rank(x)?, rotated / 2);
    ensure!(rotated <= size && rotated.is_multiple_of(2), "it cannot rotate {rotated} of {size} features");
    let (pair_axis, dims) = match interleaved {
        true => (4, [batch, heads, sequence, half, 2]),
        false => (3, [batch, heads, sequence, 2, half]),
    };
    let part = if rotated < size { node.graph.slice(x, 3, 0, rotated, 1)? } else { x };
    let pairs = node.graph.reshape(part, &dims)?;
    let [real, imaginary] = [0, 1].map(|member| {
        let member = node.graph.slice(pairs, pair_axis, member, 1, 1)?;
        node.graph.operand(member)
    });
    let [cos, sin] = tables.map(|table| {
        let [.., angles] = node.dims_of_rank::<3>(table)?;
        ensure!(angles == half, "a table has {angles} angles for {rotated} features");
        let table = with_axes(node, table, &[1, pair_axis])?;
        node.graph.operand(table).map(Term::from)
    });
    let (cos, sin) = (cos?, sin?);
    let members = TensorDesc::new(DType::Bool, if interleaved { &[2] } else { &[2, 1] })?;
    let is_real = Term::from(Tensor::from_values(members, [1.0, 0.0])?);
    let steps = vec![
        PostOp::Ternary(Ternary::Where, [is_real.clone(), cos.clone(), sin.clone()]),
        step(Binary::Mul, Earlier(0)),
        PostOp::Unary(Unary::Neg, sin),
        PostOp::Ternary(Ternary::Where, [is_real, Previous, cos]),
        step(Binary::Mul, imaginary?),
        step(Binary::Add, Earlier(2)),
    ];
    let turned = node.graph.compute(Op::Pointwise { src: real? }, steps, node.desc(pairs).into())?;
    let turned = node.graph.reshape(turned, &[batch, heads, sequence, rotated])?;
    if rotated == size {
        return Ok(turned);
    }
    let rest = node.graph.slice(x, 3, rotated, size - rotated, 1)?;
    node.graph.concat(&[turned, rest], 3)
}
