//! Changes to a graph, described as values, and their application to a [`Draft`].

use std::sync::Arc;

use super::{Computation, Draft, Node, NodeKind, NodeRef, Provenance, Value, ViewOp};
use crate::error::{Result, ensure, error};
use crate::tensor::Tensor;

/// A change to a graph that keeps the value of every node it touches. Making one changes nothing.
#[derive(Clone, Debug)]
pub struct Patch {
    /// The target nodes, and what becomes of each.
    edits: Vec<(Value, Edit)>,
    /// New nodes for the targets to read. Their values count up from [`NodeRef::next_value`].
    added: Vec<(Node, Provenance)>,
    /// Cached tensors that the new nodes were made from. They stay cached for as long as the result of fusion lives.
    pub(crate) cached: Vec<Arc<Tensor>>,
    /// Nodes whose work has moved into a target.
    pub(crate) absorbed: Vec<Value>,
    /// Targets that were equal to another node, each with that node.
    pub(crate) duplicates: Vec<(Value, Value)>,
}

#[derive(Clone, Debug)]
enum Edit {
    /// The target becomes this node.
    Replace(Box<Node>),
    /// The target's readers read this value instead.
    Bypass(Value),
}

impl Patch {
    pub(crate) fn empty() -> Self {
        Self {
            edits: Vec::new(),
            added: Vec::new(),
            cached: Vec::new(),
            absorbed: Vec::new(),
            duplicates: Vec::new(),
        }
    }

    /// Puts a node of the same type and shape in the place of `target`.
    pub fn replace(target: NodeRef<'_>, node: Node) -> Self {
        Self::empty().replacing(target, node)
    }

    /// Has `target` compute its value another way.
    pub fn recompute(target: NodeRef<'_>, computation: Computation) -> Result<Self> {
        Ok(Self::replace(target, Node::compute(target.name(), computation)?))
    }

    /// Removes a `target` whose value equals that of `source`, a node upstream of it. Its readers read `source`.
    pub fn bypass(target: NodeRef<'_>, source: NodeRef<'_>) -> Self {
        Self { edits: vec![(target.value(), Edit::Bypass(source.value()))], ..Self::empty() }
    }

    /// Removes the first of each pair of equal nodes, and gives its readers to the second.
    pub(crate) fn deduplicate(duplicates: Vec<(Value, Value)>) -> Self {
        let edits = duplicates.iter().map(|&(duplicate, kept)| (duplicate, Edit::Bypass(kept))).collect();
        Self { edits, duplicates, ..Self::empty() }
    }

    /// Declares that the target now does the work of `node` too. The patch is declined if anything else reads `node`.
    #[must_use]
    pub fn absorbing(mut self, node: NodeRef<'_>) -> Self {
        self.absorbed.push(node.value());
        self
    }

    /// Adds a node, whose value is [`NodeRef::next_value`].
    pub(crate) fn adding(mut self, node: Node, provenance: Provenance) -> Self {
        self.added.push((node, provenance));
        self
    }

    /// Adds one of several nodes to the graph that `anchor` is in, and returns its value.
    pub(crate) fn add(&mut self, anchor: NodeRef<'_>, node: Node, provenance: Provenance) -> Value {
        self.added.push((node, provenance));
        Value(anchor.next_value().0 + self.added.len() - 1)
    }

    /// Replaces `target` by a new node that is seen through `views`, in order.
    pub(crate) fn replacing_by_views(
        mut self,
        target: NodeRef<'_>,
        mut node: Node,
        views: &[ViewOp],
    ) -> Result<Self> {
        for (position, view) in views.iter().enumerate() {
            let own = Value(target.next_value().0 + self.added.len());
            let viewed = if position + 1 == views.len() { target.value() } else { Value(own.0 + 1) };
            let next = Node::view(target.name(), view.clone(), own, &node.desc)?;
            self.added
                .push((std::mem::replace(&mut node, next), Provenance::BehindView(viewed, view.clone())));
        }
        Ok(self.replacing(target, node))
    }

    /// Replaces one more node.
    pub(crate) fn replacing(mut self, target: NodeRef<'_>, node: Node) -> Self {
        self.edits.push((target.value(), Edit::Replace(Box::new(node))));
        self
    }

    /// The nodes that it replaces or removes.
    pub(crate) fn targets(&self) -> impl Iterator<Item = Value> {
        self.edits.iter().map(|(target, _)| *target)
    }

    /// Applies all of the patch, or none if it is invalid. Returns the nodes whose neighbours changed, upstream first.
    pub(crate) fn apply(self, draft: &mut Draft) -> Result<Vec<Value>> {
        self.edits.iter().try_for_each(|(target, edit)| self.check(draft, *target, edit))?;
        let (mut changed, mut unread) = (Vec::new(), Vec::new());
        for (node, provenance) in self.added {
            changed.push(draft.next_value());
            draft.push(node, Some(provenance));
        }
        for (target, edit) in self.edits {
            match edit {
                Edit::Replace(node) => {
                    changed.push(target);
                    changed
                        .extend(draft.get(target).into_iter().flat_map(NodeRef::readers).map(NodeRef::value));
                    unread.extend(draft.put(target, *node));
                }
                Edit::Bypass(source) => {
                    changed.extend(draft.redirect(target, source));
                    unread.push(target);
                }
            }
        }
        // A value that is down to one reader may now fuse with it.
        for survivor in draft.release(unread).into_iter().filter_map(|value| draft.get(value)) {
            changed.extend(
                survivor.readers().next().filter(|_| survivor.readers().len() == 1).map(NodeRef::value),
            );
        }
        Ok(changed)
    }

    fn check(&self, draft: &Draft, target: Value, edit: &Edit) -> Result<()> {
        let find = |value: Value| match value.0.checked_sub(draft.next_value().0) {
            Some(position) => self.added.get(position).map(|(node, _)| node),
            None => draft.get(value).map(NodeRef::node),
        };
        let (new, sources) = match edit {
            Edit::Replace(node) => (Some(&**node), node.inputs.as_slice()),
            Edit::Bypass(source) => (None, std::slice::from_ref(source)),
        };
        let old =
            find(target).filter(|_| sources.iter().all(|&value| value != target && find(value).is_some()));
        let old = old.ok_or_else(|| error!(Invalid, "it names a value that is not in the graph"))?;
        ensure!(old.kind != NodeKind::Input, "it replaces an input");
        let node = |value| find(value).unwrap_or(old);
        let desc = new.unwrap_or_else(|| node(sources[0])).desc;
        ensure!(desc.same_layout(&old.desc), "it turns {} into {desc}", old.desc);
        self.added.iter().map(|(node, _)| node).chain(new).try_for_each(|each| each.verify(node))
    }
}
