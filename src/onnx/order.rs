//! The topological sort of an ONNX graph.

use std::collections::HashMap;

use super::node::label;
use super::proto::{Graph, Node};
use crate::error::{Result, ensure, error};

/// For each name, the node that writes it, or `None` for an input or an initializer.
type Writers<'a> = HashMap<&'a str, Option<usize>>;

/// Sorts the nodes so that each follows those that it reads, and drops those that no output needs.
///
/// A file that is already in order keeps that order.
pub(super) fn sort(graph: &mut Graph) -> Result<()> {
    let writers = writers(graph)?;
    let writer = |name: &str| {
        let writer = writers.get(name).copied();
        writer.ok_or_else(|| error!(Invalid, "{name:?} is not an input, an initializer or a node's output"))
    };
    let sources = |node: &Node| {
        let named = node.input.iter().filter(|name| !name.is_empty());
        let sources: Result<Vec<_>> = named.filter_map(|name| writer(name).transpose()).collect();
        sources.map_err(|error| error.context(label(node)))
    };
    let sources = graph.node.iter().map(sources).collect::<Result<Vec<_>>>()?;
    let mut order = sources_first(&sources)
        .map_err(|node| error!(Invalid, "the graph has a cycle through {}", label(&graph.node[node])))?;

    let mut needed = vec![false; graph.node.len()];
    for output in &graph.output {
        if let Some(node) = writer(&output.name).map_err(|error| error.context("output"))? {
            needed[node] = true;
        }
    }
    for &node in order.iter().rev() {
        if needed[node] {
            sources[node].iter().for_each(|&source| needed[source] = true);
        }
    }
    order.retain(|&node| needed[node]);
    graph.node = order.into_iter().map(|node| std::mem::take(&mut graph.node[node])).collect();
    Ok(())
}

fn writers(graph: &Graph) -> Result<Writers<'_>> {
    let (mut writers, mut inputs) = (Writers::new(), Writers::new());
    for name in graph.input.iter().map(|info| info.name.as_str()) {
        ensure!(inputs.insert(name, None).is_none(), "the input {name:?} is declared twice");
    }
    for name in graph.initializer.iter().map(|tensor| tensor.name.as_str()) {
        ensure!(writers.insert(name, None).is_none(), "the initializer {name:?} is given twice");
    }
    writers.extend(inputs);
    for (position, node) in graph.node.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            ensure!(
                writers.insert(name, Some(position)).is_none(),
                "{}: {name:?} is written twice",
                label(node)
            );
        }
    }
    Ok(writers)
}

/// A depth-first order, or a node on a cycle. The stack is explicit because a chain may be very long.
fn sources_first(sources: &[Vec<usize>]) -> Result<Vec<usize>, usize> {
    #[derive(Clone, Copy, PartialEq)]
    enum Visit {
        Unseen,
        Open,
        Done,
    }
    let (mut visits, mut order) = (vec![Visit::Unseen; sources.len()], Vec::new());
    let mut stack: Vec<(usize, Visit)> = (0..sources.len()).rev().map(|node| (node, Visit::Open)).collect();
    while let Some((node, next)) = stack.pop() {
        match (visits[node], next) {
            (Visit::Done, _) => continue,
            (Visit::Open, Visit::Open) => return Err(node),
            (Visit::Open, _) => order.push(node),
            (Visit::Unseen, _) => {
                stack.push((node, Visit::Done));
                stack.extend(sources[node].iter().rev().map(|&source| (source, Visit::Open)));
            }
        }
        visits[node] = next;
    }
    Ok(order)
}
