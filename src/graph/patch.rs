//! Edits as values.

use super::{Computation, Node, NodeRef, Value, ViewOp};
use crate::error::Result;
use crate::tensor::Quant;

/// A change to one node of a graph, which keeps that node's value. Making one changes nothing.
#[derive(Clone, Debug)]
pub struct Patch {
    pub(crate) target: Value,
    pub(crate) edit: Edit,
    /// A node that is added before the target, and what it holds.
    pub(crate) added: Option<(Node, Meaning)>,
    /// Nodes whose work has moved into the target.
    pub(crate) absorbed: Vec<Value>,
}

#[derive(Clone, Debug)]
pub(crate) enum Edit {
    /// The target becomes this node.
    Replace(Box<Node>),
    /// The target's readers read this value, which the target is computed from.
    Bypass(Value),
    /// Of each pair of equal nodes, the first gives way to the second. The target stays.
    Merge(Vec<(Value, Value)>),
}

/// What an added node holds.
#[derive(Clone, Debug)]
pub(crate) enum Meaning {
    /// This value, quantized.
    Quantized(Value, Quant),
    /// What this view turns into this value.
    BehindView(Value, ViewOp),
}

impl Patch {
    /// Puts a node of the same type and shape in the place of `target`.
    pub fn replace(target: NodeRef<'_>, node: Node) -> Self {
        Self::new(target, Edit::Replace(Box::new(node)))
    }

    /// Has `target` compute its value another way.
    pub fn recompute(target: NodeRef<'_>, computation: Computation) -> Result<Self> {
        Ok(Self::replace(target, Node::compute(target.name(), computation)?))
    }

    /// Removes `target`, which changes nothing: its readers read `source`, a node that it is computed from.
    pub fn bypass(target: NodeRef<'_>, source: NodeRef<'_>) -> Self {
        Self::new(target, Edit::Bypass(source.value()))
    }

    /// Says that the target now does the work of `node` too, so that the patch is declined if anything else needs
    /// that node's value.
    #[must_use]
    pub fn absorbing(mut self, node: NodeRef<'_>) -> Self {
        self.absorbed.push(node.value());
        self
    }

    /// Adds a node, whose value is [`NodeRef::next_value`].
    #[must_use]
    pub(crate) fn adding(self, node: Node, meaning: Meaning) -> Self {
        Self { added: Some((node, meaning)), ..self }
    }

    pub(crate) fn new(target: NodeRef<'_>, edit: Edit) -> Self {
        Self { target: target.value(), edit, added: None, absorbed: Vec::new() }
    }
}
