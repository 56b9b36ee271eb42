//! A graph while it is being rewritten.

use std::collections::BTreeSet;

use super::{Edit, Graph, Node, NodeKind, Patch, Port, Value};
use crate::error::{Result, ensure};
use crate::op::Operand;

/// A graph that takes patches, each in time that grows with the edges it touches.
///
/// Nodes keep their values, new ones get the next, and a node goes as soon as nothing needs it.
pub(crate) struct Draft {
    slots: Vec<Slot>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

struct Slot {
    node: Node,
    is_live: bool,
    readers: BTreeSet<Value>,
    /// Positions among the graph's outputs.
    outputs: Vec<usize>,
}

/// A node of a graph that is being rewritten, with the way to its neighbours.
#[derive(Clone, Copy)]
pub struct NodeRef<'g> {
    draft: &'g Draft,
    value: Value,
}

impl Draft {
    pub fn new(graph: &Graph) -> Self {
        let mut draft =
            Self { slots: Vec::new(), inputs: graph.inputs.clone(), outputs: graph.outputs.clone() };
        graph.nodes.iter().for_each(|node| draft.push(node.clone()));
        for (position, port) in graph.outputs.iter().enumerate() {
            draft.slots[port.value.0].outputs.push(position);
        }
        draft.release(graph.nodes().map(|(value, _)| value).collect());
        draft
    }

    /// The node, unless it has gone.
    pub fn get(&self, value: Value) -> Option<NodeRef<'_>> {
        self.slots.get(value.0)?.is_live.then_some(NodeRef { draft: self, value })
    }

    /// The nodes that remain, oldest first.
    pub fn nodes(&self) -> impl Iterator<Item = NodeRef<'_>> {
        (0..self.slots.len()).filter_map(|index| self.get(Value(index)))
    }

    /// The value that the next added node will have.
    pub fn next_value(&self) -> Value {
        Value(self.slots.len())
    }

    /// Applies a patch, or refuses it whole. Returns the nodes whose surroundings changed, upstream first.
    pub fn apply(&mut self, patch: Patch) -> Result<Vec<Value>> {
        self.check(&patch)?;
        let Patch { target, edit, added, .. } = patch;
        let mut changed = Vec::new();
        if let Some((node, _)) = added {
            changed.push(Value(self.slots.len()));
            self.push(node);
        }
        let unread = match edit {
            Edit::Replace(node) => {
                changed.push(target);
                changed.extend(&self.slots[target.0].readers);
                self.put(target, *node)
            }
            Edit::Bypass(source) => {
                changed.extend(self.redirect(target, source));
                vec![target]
            }
            Edit::Merge(pairs) => {
                changed.extend(pairs.iter().flat_map(|&(twin, kept)| self.redirect(twin, kept)));
                pairs.into_iter().map(|(twin, _)| twin).collect()
            }
        };
        // A value that is down to one reader may now fuse with it.
        for survivor in self.release(unread) {
            let readers = &self.slots[survivor.0].readers;
            changed.extend(readers.first().filter(|_| readers.len() == 1));
        }
        Ok(changed)
    }

    fn check(&self, Patch { target, edit, added, .. }: &Patch) -> Result<()> {
        let added = added.as_ref().map(|(node, _)| node);
        let find = |value: Value| {
            self.get(value).map(|node| node.node()).or(added.filter(|_| value.0 == self.slots.len()))
        };
        let (new, sources) = match edit {
            Edit::Replace(node) => (Some(&**node), node.inputs.as_slice()),
            Edit::Bypass(source) => (None, std::slice::from_ref(source)),
            Edit::Merge(_) => return Ok(()),
        };
        let exists = |value: &Value| value != target && find(*value).is_some();
        ensure!(
            self.get(*target).is_some() && sources.iter().all(exists),
            "it names a value that is not there"
        );
        let old = &self.slots[target.0].node;
        ensure!(old.kind != NodeKind::Input, "it replaces an input");
        let node = |value| find(value).unwrap_or(old);
        let desc = new.unwrap_or_else(|| node(sources[0])).desc;
        ensure!(desc.same_layout(&old.desc), "it turns {} into {desc}", old.desc);
        added.into_iter().chain(new).try_for_each(|each| each.verify(node))
    }

    fn push(&mut self, node: Node) {
        let value = Value(self.slots.len());
        for input in &node.inputs {
            self.slots[input.0].readers.insert(value);
        }
        self.slots.push(Slot { node, is_live: true, readers: BTreeSet::new(), outputs: Vec::new() });
    }

    /// Swaps a node for another, unchecked, and returns what the old one read.
    fn put(&mut self, value: Value, node: Node) -> Vec<Value> {
        let old = std::mem::replace(&mut self.slots[value.0].node, node).inputs;
        for input in &old {
            self.slots[input.0].readers.remove(&value);
        }
        for input in self.slots[value.0].node.inputs.clone() {
            self.slots[input.0].readers.insert(value);
        }
        old
    }

    /// Has everything that reads `from` read `to`, and returns those readers.
    fn redirect(&mut self, from: Value, to: Value) -> BTreeSet<Value> {
        let readers = std::mem::take(&mut self.slots[from.0].readers);
        for reader in &readers {
            let inputs = self.slots[reader.0].node.inputs.iter_mut();
            inputs.filter(|input| **input == from).for_each(|input| *input = to);
        }
        self.slots[to.0].readers.extend(&readers);
        for position in std::mem::take(&mut self.slots[from.0].outputs) {
            self.outputs[position].value = to;
            self.slots[to.0].outputs.push(position);
        }
        readers
    }

    /// Removes the candidates that nothing needs, then what only they needed. Returns those that stay.
    fn release(&mut self, mut candidates: Vec<Value>) -> Vec<Value> {
        let mut survivors = Vec::new();
        while let Some(value) = candidates.pop() {
            let slot = &mut self.slots[value.0];
            if !slot.readers.is_empty() || !slot.outputs.is_empty() || slot.node.kind == NodeKind::Input {
                survivors.push(value);
            } else if std::mem::take(&mut slot.is_live) {
                let hollow =
                    Node { name: String::new(), kind: NodeKind::Input, inputs: Vec::new(), ..slot.node };
                candidates.extend(self.put(value, hollow));
            }
        }
        survivors
    }

    /// The verified graph, and for each of its nodes the value that it has here.
    pub fn to_graph(&self) -> Result<(Graph, Vec<Value>)> {
        let (mut order, mut renamed) = (Vec::new(), vec![None; self.slots.len()]);
        let mut entered = vec![false; self.slots.len()];
        // Depth first, so that an added node comes just before its first reader and the rest keep their order.
        let mut stack: Vec<_> = self.nodes().map(|node| (node.value, false)).collect();
        stack.reverse();
        while let Some((value, inputs_are_placed)) = stack.pop() {
            let node = &self.slots[value.0].node;
            if inputs_are_placed {
                renamed[value.0] = Some(Value(order.len()));
                order.push(value);
            } else if std::mem::replace(&mut entered[value.0], true) {
                ensure!(renamed[value.0].is_some(), "node {:?} depends on itself", node.name);
            } else {
                stack.push((value, true));
                stack.extend(node.inputs.iter().rev().map(|&input| (input, false)));
            }
        }
        let rename = |value: &Value| renamed[value.0].unwrap_or(*value);
        let ports = |ports: &[Port]| {
            ports.iter().map(|port| Port { value: rename(&port.value), ..port.clone() }).collect()
        };
        let nodes = order.iter().map(|value| &self.slots[value.0].node);
        let nodes =
            nodes.map(|node| Node { inputs: node.inputs.iter().map(rename).collect(), ..node.clone() });
        let graph =
            Graph { nodes: nodes.collect(), inputs: ports(&self.inputs), outputs: ports(&self.outputs) };
        graph.verify()?;
        Ok((graph, order))
    }
}

impl<'g> NodeRef<'g> {
    /// Its value.
    pub fn value(self) -> Value {
        self.value
    }

    /// The node itself, which this also dereferences to.
    pub fn node(self) -> &'g Node {
        &self.slot().node
    }

    /// An unquantized operand that reads it.
    pub fn operand(self) -> Operand {
        self.node().operand(self.value)
    }

    /// The nodes that it reads, in the order of its inputs.
    pub fn producers(self) -> impl Iterator<Item = Self> {
        self.node().inputs.iter().map(move |&value| Self { value, ..self })
    }

    /// The node that an operand of a [`Computation`](super::Computation) reads, unless it is a constant.
    pub fn producer_of(self, operand: &Operand) -> Option<Self> {
        self.draft.get(Value::read_by(operand)?)
    }

    /// The nodes that read it, each once.
    pub fn readers(self) -> impl ExactSizeIterator<Item = Self> {
        self.slot().readers.iter().map(move |&value| Self { value, ..self })
    }

    /// Whether it is one of the graph's outputs.
    pub fn is_output(self) -> bool {
        !self.slot().outputs.is_empty()
    }

    /// The value that the node added by the next patch will have.
    pub(crate) fn next_value(self) -> Value {
        self.draft.next_value()
    }

    fn slot(self) -> &'g Slot {
        &self.draft.slots[self.value.0]
    }
}

impl std::ops::Deref for NodeRef<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        self.node()
    }
}
