//! Refuses a model with one message that lists every operator and every type in it that is not supported.

use std::collections::{BTreeMap, HashSet};

use super::{ops, proto, tensors};
use crate::error::{Result, error};

/// Only what the outputs need counts, so the graph must be sorted.
pub(super) fn refuse_unsupported(graph: &proto::Graph) -> Result<()> {
    let unknown = graph.node.iter().filter(|node| ops::lookup(node).is_none());
    let operators = counted(unknown.map(full_name), "nodes");
    let types = counted(declared_types(graph).filter_map(tensors::unsupported_name), "tensors");
    let clause = |kind: &str, entries: Vec<String>| match &entries[..] {
        [] => None,
        [only] => Some(format!("the {kind} {only} is not supported")),
        several => Some(format!("these {kind}s are not supported: {}", several.join(", "))),
    };
    let clauses: Vec<_> = clause("operator", operators).into_iter().chain(clause("type", types)).collect();
    if clauses.is_empty() { Ok(()) } else { Err(error!(Unsupported, "{}", clauses.join("; "))) }
}

/// Each name once, in order, with its count if that is above 1.
fn counted(names: impl Iterator<Item = String>, unit: &str) -> Vec<String> {
    let mut counts = BTreeMap::<String, usize>::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    let entry = |(name, count)| if count == 1 { name } else { format!("{name} ({count} {unit})") };
    counts.into_iter().map(entry).collect()
}

pub(super) fn full_name(node: &proto::Node) -> String {
    let domain = if node.is_standard() { String::new() } else { format!("{}.", node.domain) };
    format!("{}{}", domain.escape_debug(), node.op_type.escape_debug())
}

/// The type of each input, of each constant that is read, and of each result whose type an attribute gives.
fn declared_types(graph: &proto::Graph) -> impl Iterator<Item = i64> {
    let read =
        graph.node.iter().flat_map(|node| &node.input).chain(graph.output.iter().map(|info| &info.name));
    let (read, stored): (HashSet<_>, HashSet<_>) =
        (read.collect(), graph.initializer.iter().map(|tensor| &tensor.name).collect());
    let inputs = graph.input.iter().filter(move |info| !stored.contains(&info.name));
    let inputs = inputs.filter_map(|info| Some(info.value_type.as_ref()?.tensor.as_ref()?.elem_type));
    let attributes = graph.node.iter().flat_map(|node| &node.attribute);
    let constants = graph.initializer.iter().filter(move |tensor| read.contains(&tensor.name));
    let constants = constants.chain(attributes.clone().filter_map(|each| each.tensor.as_deref()));
    // The type 0 asks for an operator's default.
    let named =
        attributes.filter(|each| matches!(&*each.name, "to" | "dtype" | "output_dtype") && each.int != 0);
    inputs.chain(constants.map(|tensor| tensor.data_type)).map(i64::from).chain(named.map(|each| each.int))
}
