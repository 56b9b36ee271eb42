//! Rewrites a decoder to take one token, and to append its keys and values to the past in place.

use std::collections::{HashMap, HashSet};

use super::ops::{IN_PLACE_DOMAIN, ROTATED_FEATURES};
use super::proto::{self, Attribute};
use super::{flatten, order};

pub(super) const MASK: &str = "attention_mask";

/// The positions of `GroupQueryAttention`'s operands.
pub(super) const PASTS: [usize; 2] = [3, 4];
const TOTAL_LENGTH: usize = 6;
const TABLES: usize = 7;
const BIAS: usize = 10;

/// A decoder's graph for one token.
pub(super) struct Rewritten {
    /// It lacks the outputs that continue the caches.
    pub graph: proto::Graph,
    /// The inputs that must be padded with zeros to the cache's capacity, since they otherwise grow with each token.
    pub masks: Vec<String>,
    /// The original's conditions that depend on how long the sequence is. The graph's last inputs stand for them.
    pub conditions: Vec<String>,
}

type Writers<'a> = HashMap<&'a str, &'a proto::Node>;

/// The name of the output that continues an input, if that is named as a part of a cache is.
pub(super) fn present_name(input: &str) -> Option<String> {
    let rest = input.strip_prefix("past_key_values").or_else(|| input.strip_prefix("past"))?;
    Some(format!("present{rest}"))
}

/// It is `None` unless each cache is read only by a `GroupQueryAttention`, and masks are only summed.
pub(super) fn rewrite(original: &proto::Graph, caches: &[&str]) -> Option<Rewritten> {
    let writers: Writers = original
        .node
        .iter()
        .flat_map(|node| node.output.iter().map(move |name| (name.as_str(), node)))
        .collect();
    let (mut graph, mut lengths, mut presents) = (original.clone(), Vec::new(), HashSet::new());
    for node in graph.node.iter_mut().filter(|node| is_microsoft(node, "GroupQueryAttention")) {
        node.input.resize(node.input.len().max(BIAS + 1), String::new());
        for (position, present) in PASTS.into_iter().zip(1..) {
            let (past, present) = (&node.input[position], node.output.get(present)?);
            (caches.contains(&past.as_str()) && present_name(past)? == *present).then_some(())?;
            presents.insert(present.clone());
        }
        node.input[BIAS].is_empty().then_some(())?;
        lengths.push(std::mem::take(&mut node.input[TOTAL_LENGTH]));
        node.output.truncate(1);
        node.domain = IN_PLACE_DOMAIN.into();
        absorb_rotations(node, &writers);
    }
    // The total length comes from the shapes of whatever grows.
    let lengths = sources(lengths, &writers);
    let is_mask = |name: &&String| {
        lengths.contains(*name)
            && !caches.contains(&name.as_str())
            && !original.initializer.iter().any(|stored| stored.name == **name)
    };
    let mut masks = Vec::from_iter(original.input.iter().map(|input| &input.name).filter(is_mask).cloned());
    let conditions = detach_conditions(&mut graph, |condition| {
        let grows = |name: &String| masks.contains(name) || caches.contains(&name.as_str());
        sources(vec![condition.into()], &writers).iter().any(grows)
    });

    graph.output.retain(|output| !presents.contains(&output.name));
    // Sorting drops the nodes that only gave the total length or a condition, and fails if anything else reads a present.
    order::sort(&mut graph).ok()?;
    let has_one_reader = |cache: &&str| readers(&graph, cache).count() == 1;
    (presents.len() == caches.len() && caches.iter().all(has_one_reader)).then_some(())?;
    masks.retain(|mask| readers(&graph, mask).next().is_some());
    masks.iter().all(|mask| is_only_summed(&graph, mask)).then_some(Rewritten { graph, masks, conditions })
}

/// These names, and all that they are computed from.
fn sources(mut names: Vec<String>, writers: &Writers<'_>) -> HashSet<String> {
    let mut found = HashSet::new();
    while let Some(name) = names.pop() {
        if found.insert(name.clone()) {
            names.extend(writers.get(name.as_str()).iter().flat_map(|node| &node.input).cloned());
        }
    }
    found
}

/// Replaces each condition of an `If` that `varies` by a new input, and returns those conditions.
///
/// LongRoPE chooses its tables so, by the mask's length, which padding would falsify.
fn detach_conditions(graph: &mut proto::Graph, varies: impl Fn(&str) -> bool) -> Vec<String> {
    let mut conditions = Vec::new();
    let choices = graph.node.iter_mut().filter(|node| node.domain == flatten::DOMAIN);
    for condition in choices.filter_map(|node| node.input.last_mut()).filter(|condition| varies(condition)) {
        let name = format!("{condition} (for this length)");
        if !conditions.contains(condition) {
            conditions.push(condition.clone());
            graph.input.push(proto::ValueInfo { name: name.clone(), value_type: None });
        }
        *condition = name;
    }
    conditions
}

pub(super) fn is_microsoft(node: &proto::Node, op_type: &str) -> bool {
    node.domain == "com.microsoft" && node.op_type == op_type
}

fn readers<'a>(graph: &'a proto::Graph, name: &'a str) -> impl Iterator<Item = &'a proto::Node> {
    graph.node.iter().filter(move |node| node.input.iter().any(|input| input == name))
}

/// An integer attribute whose default is 0.
fn integer(node: &proto::Node, name: &str) -> i64 {
    node.int(name).unwrap_or(0)
}

/// Whether zeros at its end would change nothing.
fn is_only_summed(graph: &proto::Graph, name: &str) -> bool {
    let is_sum =
        |node: &proto::Node| node.op_type == "ReduceSum" && integer(node, "noop_with_empty_axes") == 0;
    let is_summed_cast = |node: &proto::Node| {
        node.op_type == "Cast" && node.output.iter().all(|cast| readers(graph, cast).all(is_sum))
    };
    readers(graph, name).all(|node| is_sum(node) || is_summed_cast(node))
}

/// If the query and the key come from alike `RotaryEmbedding`s of the attention's own heads, makes it rotate them itself.
fn absorb_rotations(attention: &mut proto::Node, writers: &Writers<'_>) {
    let rotation = |position: usize, heads: &str| {
        let node = writers.get(attention.input[position].as_str())?;
        let features = match integer(node, "num_heads") {
            0 => 0,
            own => (own == integer(attention, heads)).then(|| integer(node, "rotary_embedding_dim"))?,
        };
        let is_plain = node.input.len() == 4 && integer(node, "is_packed_batching") == 0;
        (is_microsoft(node, "RotaryEmbedding") && is_plain)
            .then(|| (&node.input, [features, integer(node, "interleaved")]))
    };
    let (Some((query, settings)), Some((key, same))) =
        (rotation(0, "num_heads"), rotation(1, "kv_num_heads"))
    else {
        return;
    };
    if query[1..] != key[1..] || settings != same || integer(attention, "do_rotary") != 0 {
        return;
    }
    attention.input[..2].clone_from_slice(&[query[0].clone(), key[0].clone()]);
    attention.input[TABLES..BIAS].clone_from_slice(&[2, 3, 1].map(|position| query[position].clone()));
    let [features, interleaved] = settings;
    for (name, value) in [("do_rotary", 1), ("rotary_interleaved", interleaved), (ROTATED_FEATURES, features)]
    {
        attention.attribute.retain(|attribute| attribute.name != name);
        attention.attribute.push(Attribute::of_int(name, value));
    }
}
