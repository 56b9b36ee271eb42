//! Makes one token append in place in a decoder that concatenates its past, as PyTorch's and Optimum's exports do.
//!
//! Such a model has no operator that names its cache, so the rewrite works on the fused graph. Each attention over
//! `concat(past, new)` that hides no key becomes a [`CachedAttention`].

use std::collections::{BTreeMap, HashMap, HashSet};

use super::in_place::{MASK, present_name};
use super::inputs::{self, Input, Options};
use crate::error::{Error, Result, error, supported};
use crate::fuse::Fuser;
use crate::graph::{Builder, Computation, Draft, Graph, NodeKind, Port, Value, ViewOp};
use crate::op::{Attention, Binary, CachedAttention, Op, Operand, PostOp, Term, Ternary, tensors};
use crate::tensor::{DType, Tensor, TensorDesc};

/// The input that the rewritten model takes last: how many tokens each sequence has in the cache.
pub(super) const CACHED_TOKENS: &str = "(cached tokens)";

/// The shortest past that the rewritten model is known to be right for.
pub(super) const SHORTEST_PAST: usize = 2;

/// The graph for one token whose mask is all ones. The shapes of `pasts` give the cache's capacity.
///
/// The model is imported at the shortest and at the longest past. Unless both give the same graph, it depends on the
/// length in some other way, as through a sliding window, and is unsupported.
pub(super) fn import(
    inputs: &[Input],
    pasts: &[String],
    options: &Options,
    import_as_written: impl Fn(&Options) -> Result<Graph>,
) -> Result<Graph> {
    let descs =
        BTreeMap::from_iter(inputs.iter().map(|input| &input.name).zip(inputs::bind(inputs, options)?.0));
    let at_length = |length: usize| {
        let mut sample = Options::default();
        for (&name, desc) in &descs {
            let mut dims = desc.dims().to_vec();
            match &mut dims[..] {
                [_, _, rows, _] if pasts.contains(name) => *rows = length,
                [_, total] if name == MASK => *total = length + 1,
                _ => {
                    sample.values.extend(options.values.get(name).map(|value| (name.clone(), value.clone())))
                }
            }
            sample.shapes.insert(name.clone(), dims);
        }
        let fused = Fuser::new().fuse(&with_mask_of_ones(&import_as_written(&sample)?)?)?;
        Result::Ok((appending(fused.graph(), pasts, &descs)?, fused))
    };
    // A sample that the model refuses says nothing about the caller's inputs.
    let at_length = |length| at_length(length).map_err(|error: Error| error!(Unsupported, "{error}"));
    // While the first fusion lives, the second shares the weights that it has made.
    let (short, _fused) = at_length(SHORTEST_PAST)?;
    let (long, _) = at_length(descs[&pasts[0]].dims()[2].max(SHORTEST_PAST + 2) - 1)?;
    supported!(short == long, "a token's work depends on the length of its past");
    Ok(short)
}

/// A copy in which the mask's readers read a constant, so that fusion folds the arithmetic on it.
fn with_mask_of_ones(graph: &Graph) -> Result<Graph> {
    let (mut builder, mut values) = (Builder::new(), Vec::<Value>::new());
    for (_, node) in graph.nodes() {
        let copy = match node.kind() {
            NodeKind::Input => builder.input(node.name(), node.dtype(), node.dims())?,
            _ => builder.copy(node, node.inputs().iter().map(|input| values[input.index()]).collect()),
        };
        values.push(match node.kind() {
            NodeKind::Input if node.name() == MASK => {
                builder.constant(Tensor::from_values(*node.desc(), std::iter::repeat(1.0))?)?
            }
            _ => copy,
        });
    }
    graph.outputs().iter().try_for_each(|port| builder.output(&port.name, values[port.value.index()]))?;
    builder.finish()
}

/// A copy that appends to its pasts and has no presents. Its inputs are as `descs` say.
fn appending(graph: &Graph, pasts: &[String], descs: &BTreeMap<&String, TensorDesc>) -> Result<Graph> {
    let (mut builder, mut ports) = (Builder::new(), HashMap::new());
    for Port { name, .. } in graph.inputs() {
        ports.insert(name.as_str(), builder.input(name, descs[name].dtype(), descs[name].dims())?);
    }
    let lengths = builder.operand(ports[CACHED_TOKENS])?;
    let mut unmatched = HashSet::<&str>::from_iter(pasts.iter().map(String::as_str));
    // Whatever is made from a past, other than by a match, has no copy.
    let mut copies = Vec::<Option<Value>>::new();
    for (value, node) in graph.nodes() {
        let copy = if *node.kind() == NodeKind::Input {
            Some(ports[node.name()]).filter(|_| pasts.iter().all(|past| past != node.name()))
        } else if let Some(found) = Match::find(graph, value) {
            let caches = found.pasts.map(|past| unmatched.take(graph[past].name()).map(|name| ports[name]));
            let [Some(keys), Some(values)] = caches else { return Err(unmatched_cache()) };
            Some(found.build(builder.name(node.name()), [keys, values], lengths.clone(), &copies)?)
        } else {
            let inputs = node.inputs().iter().map(|input| copies[input.index()]).collect::<Option<_>>();
            inputs.map(|inputs| builder.copy(node, inputs))
        };
        copies.push(copy);
    }
    let presents = HashSet::<_>::from_iter(pasts.iter().filter_map(|past| present_name(past)));
    for Port { name, value } in graph.outputs().iter().filter(|port| !presents.contains(&port.name)) {
        builder.output(name, copies[value.index()].ok_or_else(unmatched_cache)?)?;
    }
    if !unmatched.is_empty() {
        return Err(unmatched_cache());
    }
    // A draft drops the nodes that nothing reads, among them those whose shapes hold the sample's length.
    Ok(Draft::new(&builder.finish()?).to_graph()?.0)
}

fn unmatched_cache() -> Error {
    error!(Unsupported, "a cache is read otherwise than by one attention that hides no key")
}

/// An attention of one token over its whole past and itself.
struct Match {
    /// The token's query, key and value.
    token: [Value; 3],
    /// The inputs that hold the past keys and values.
    pasts: [Value; 2],
    scale: f32,
    /// The attention, with its last chain and its result.
    computation: Computation,
}

impl Match {
    fn find(graph: &Graph, value: Value) -> Option<Self> {
        let computation = graph[value].computation()?;
        let Op::Attention(attention) = &computation.op else { return None };
        let Attention { query, key, value, scores, .. } = attention;
        let matrix = attention.matrix().ok()?;
        let queries = &matrix.dims()[..matrix.rank() - 1];
        let [past_key, key] = concatenation(graph, key, queries, true)?;
        let [past_value, value] = concatenation(graph, value, queries, false)?;
        let is_plain = attention.one_pass()?.rounding.is_none()
            && query.dims().starts_with(queries)
            && graph[past_key].desc().same_layout(graph[past_value].desc());
        let (token, scale) = ([floats(query)?, key, value], only_scale(scores)?);
        is_plain.then_some(Self { token, pasts: [past_key, past_value], scale, computation })
    }

    /// Adds the attention to the graph that holds the `copies` of the matched graph's values.
    fn build(
        self,
        builder: &mut Builder,
        caches: [Value; 2],
        lengths: Operand,
        copies: &[Option<Value>],
    ) -> Result<Value> {
        let (past_key, past_value) = (builder.operand(caches[0])?, builder.operand(caches[1])?);
        let (batch, size) = (past_key.dims()[0], past_key.dims()[3]);
        let [query, key, value] = self.token.map(|own| {
            let own = copies[own.index()].ok_or_else(unmatched_cache)?;
            let heads = builder.node(own)?.desc().len() / (batch * size).max(1);
            builder.reshape(own, &[batch, heads, size]).and_then(|own| builder.operand(own))
        });
        let attention = CachedAttention {
            query: query?,
            key: key?,
            value: value?,
            past_key,
            past_value,
            lengths,
            rotary: None,
            scale: self.scale,
            softcap: None,
            window: None,
            appends: true,
        };
        let dst = attention.query.desc.with_dtype(DType::F32);
        let result = builder.compute(Op::CachedAttention(Box::new(attention)), Vec::new(), dst.into())?;
        let result = builder.reshape(result, self.computation.dst.dims())?;

        let last = self.computation;
        let reads_tensors = last.dst.params().next().is_some() || tensors(&last.post_ops).next().is_some();
        supported!(!reads_tensors, "a cached attention's chain reads no tensor");
        builder.compute(Op::Pointwise { src: builder.operand(result)? }, last.post_ops, last.dst)
    }
}

/// The value that an operand reads, if it holds floats.
fn floats(operand: &Operand) -> Option<Value> {
    Value::read_by(operand).filter(|_| operand.dtype().is_float() && operand.quantization.is_none())
}

/// The past and the token's row, if a factor of an attention is a view of the present that they make.
///
/// `queries` is the shape of the scores without their last axis. Each query must meet the head of its own group.
fn concatenation(
    graph: &Graph,
    factor: &Operand,
    queries: &[usize],
    is_transposed: bool,
) -> Option<[Value; 2]> {
    let (mut present, mut views) = (floats(factor)?, Vec::new());
    while let Some(view) = graph[present].as_view() {
        views.push(view);
        present = graph[present].inputs()[0];
    }
    let Computation { op: Op::Concat { sources, axis: 2 }, post_ops, dst } = graph[present].computation()?
    else {
        return None;
    };
    let ([past, new], &[batch, heads, length, size]) = (&sources[..], dst.dims()) else { return None };
    let output = Port { name: present_name(graph[floats(past)?].name())?, value: present };
    let is_present = post_ops.is_empty()
        && *graph[floats(past)?].kind() == NodeKind::Input
        && (past.dtype(), new.dims()[2]) == (dst.dtype(), 1)
        && graph.outputs().contains(&output);

    let seen =
        |desc: TensorDesc, view: &ViewOp| view.layout(&desc).and_then(|(seen, at)| (at == 0).then_some(seen));
    let layout = views.into_iter().rev().try_fold(dst.desc, seen)?;
    let (matrix, strides) =
        if is_transposed { ([size, length], [1, size]) } else { ([length, size], [size, 1]) };
    let leading = queries.len() - 1;
    let layout = layout.broadcast_to(&[&queries[..leading], &matrix].concat()).ok()?;
    let starts =
        TensorDesc::strided(dst.dtype(), queries, &[&layout.strides()[..leading], &[0]].concat()).ok()?;
    let group = starts.len().checked_div(batch * heads).filter(|&group| group > 0)?;
    let is_grouped = layout.strides()[leading..] == strides
        && starts.offsets().enumerate().all(|(query, start)| start == query / group * length * size);
    (is_present && is_grouped).then_some([floats(past)?, floats(new)?])
}

/// The factor of the scores, if their chain does nothing else.
fn only_scale(scores: &[PostOp]) -> Option<f32> {
    use Term::{Previous, Scalar};
    let scale = scores.iter().try_fold(1.0, |scale, step| match (step.applied_to_previous(), step) {
        (Some((Binary::Mul, Scalar(by))), _) => Some(scale * by),
        (Some((Binary::Div, Scalar(by))), _) => Some(scale / by),
        (Some((Binary::Add, bias)), _) => bias.is_all(0.0).then_some(scale),
        (_, PostOp::Ternary(Ternary::Where, [is_shown, Previous, _])) => {
            is_shown.is_all(1.0).then_some(scale)
        }
        (_, PostOp::Ternary(Ternary::Where, [is_hidden, _, Previous])) => {
            is_hidden.is_all(0.0).then_some(scale)
        }
        _ => None,
    });
    scale.filter(|&scale| scale > 0.0)
}
