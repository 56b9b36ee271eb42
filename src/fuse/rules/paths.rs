//! Short paths through the graph, for rules whose patterns have no fixed length.

use crate::graph::{NodeRef, ViewOp};

/// A rule that follows a path stops after this many nodes, so that its time does not grow with the graph.
const LONGEST_PATH: usize = 8;

/// The node, its first producer, that one's first producer, and so on.
pub(super) fn upstream(node: NodeRef<'_>) -> impl Iterator<Item = NodeRef<'_>> {
    std::iter::successors(Some(node), |node| node.producers().next()).take(LONGEST_PATH)
}

/// The node, its first reader, that one's first reader, and so on.
pub(super) fn downstream(node: NodeRef<'_>) -> impl Iterator<Item = NodeRef<'_>> {
    std::iter::successors(Some(node), |node| node.readers().next()).take(LONGEST_PATH)
}

pub(super) fn is_reshape(node: NodeRef<'_>) -> bool {
    matches!(node.as_view(), Some(ViewOp::Reshape(_)))
}

/// The nearest node upstream that is no reshape, which may be this one.
pub(super) fn behind_reshapes(node: NodeRef<'_>) -> Option<NodeRef<'_>> {
    upstream(node).find(|&node| !is_reshape(node))
}

/// Whether one node reads it, and the caller does not.
pub(super) fn is_private(node: NodeRef<'_>) -> bool {
    node.readers().len() == 1 && !node.is_output()
}
