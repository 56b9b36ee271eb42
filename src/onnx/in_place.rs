//! Rewrites a decoder to take one token, and to append its keys and values to the past in place.

use std::collections::{HashMap, HashSet};

use super::ops::IN_PLACE_DOMAIN;
use super::{order, proto};

/// The positions of `GroupQueryAttention`'s operands.
const PASTS: [usize; 2] = [3, 4];
const TOTAL_LENGTH: usize = 6;
const TABLES: usize = 7;
const BIAS: usize = 10;

/// The name of the output that continues an input, if that is named as a part of a cache is.
pub(super) fn present_name(input: &str) -> Option<String> {
    let rest = input.strip_prefix("past_key_values").or_else(|| input.strip_prefix("past"))?;
    Some(format!("present{rest}"))
}

/// The graph for one token, without the outputs that continue the `caches`, and the inputs that must be padded with zeros
/// to the cache's capacity. Those are the masks, which otherwise grow with each token.
///
/// It is `None` unless each cache is read only by a `GroupQueryAttention`, and masks are only summed.
pub(super) fn rewrite(original: &proto::Graph, caches: &[&str]) -> Option<(proto::Graph, Vec<String>)> {
    let writers: HashMap<_, _> = original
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
    graph.output.retain(|output| !presents.contains(&output.name));
    // Sorting drops the nodes that only gave the total length, and fails if anything else reads a present.
    order::sort(&mut graph).ok()?;
    let has_one_reader = |cache: &&str| readers(&graph, cache).count() == 1;
    (presents.len() == caches.len() && caches.iter().all(has_one_reader)).then_some(())?;

    // The total length comes from the shapes of whatever grows.
    let mut growing = HashSet::new();
    while let Some(name) = lengths.pop() {
        if growing.insert(name.clone()) {
            lengths.extend(writers.get(name.as_str()).iter().flat_map(|node| &node.input).cloned());
        }
    }
    let masks = graph.input.iter().map(|input| &input.name).filter(|name| {
        growing.contains(*name)
            && !caches.contains(&name.as_str())
            && !graph.initializer.iter().any(|stored| stored.name == **name)
    });
    let masks = Vec::from_iter(masks.filter(|name| readers(&graph, name).next().is_some()).cloned());
    masks.iter().all(|mask| is_only_summed(&graph, mask)).then_some((graph, masks))
}

fn is_microsoft(node: &proto::Node, op_type: &str) -> bool {
    node.domain == "com.microsoft" && node.op_type == op_type
}

fn readers<'a>(graph: &'a proto::Graph, name: &'a str) -> impl Iterator<Item = &'a proto::Node> {
    graph.node.iter().filter(move |node| node.input.iter().any(|input| input == name))
}

fn integer(node: &proto::Node, name: &str) -> i64 {
    node.attribute.iter().find(|attribute| attribute.name == name).map_or(0, |attribute| attribute.int)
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

/// If the query and the key come from alike `RotaryEmbedding`s of whole heads, makes the attention rotate them itself.
fn absorb_rotations(attention: &mut proto::Node, writers: &HashMap<&str, &proto::Node>) {
    let rotation = |position: usize| {
        writers.get(attention.input[position].as_str()).filter(|node| {
            let changes_width =
                ["rotary_embedding_dim", "is_packed_batching"].map(|name| integer(node, name) != 0);
            is_microsoft(node, "RotaryEmbedding") && node.input.len() == 4 && !changes_width.contains(&true)
        })
    };
    let (Some(query), Some(key)) = (rotation(0), rotation(1)) else { return };
    let interleaved = integer(query, "interleaved");
    if query.input[1..] != key.input[1..]
        || interleaved != integer(key, "interleaved")
        || integer(attention, "do_rotary") != 0
    {
        return;
    }
    attention.input[..2].clone_from_slice(&[query.input[0].clone(), key.input[0].clone()]);
    attention.input[TABLES..BIAS].clone_from_slice(&[2, 3, 1].map(|position| query.input[position].clone()));
    for (name, int) in [("do_rotary", 1), ("rotary_interleaved", interleaved)] {
        let kind = proto::AttributeKind::Int as i32;
        attention.attribute.retain(|attribute| attribute.name != name);
        attention.attribute.push(proto::Attribute { name: name.into(), int, kind, ..Default::default() });
    }
}
