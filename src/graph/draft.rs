//! A graph while it is being rewritten.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Graph, Node, NodeKind, Port, Value, ViewOp};
use crate::error::{Result, ensure};
use crate::op::Operand;
use crate::tensor::{Quant, Tensor};

/// An editable graph. Each edit takes time in proportion to the edges that it touches.
///
/// Nodes keep their values, an added node gets the next unused one, and a node is removed once nothing reads it.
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
    /// `None` for a node of the original graph.
    provenance: Option<Provenance>,
}

/// How the value of a node that a patch added relates to older values.
#[derive(Clone, Debug)]
pub(crate) enum Provenance {
    /// It is this value, quantized.
    Quantized(Value, Quant),
    /// Applying the view to it gives this value.
    BehindView(Value, ViewOp),
    /// It is a view of this value, added for one reader. Applying the given view to it gives that value back.
    ViewOf(Value, ViewOp),
    /// It is these products side by side. The joined weights stay cached for as long as the `Arc` is held.
    Concatenated(Vec<Value>, Arc<Tensor>),
}

/// A node of a graph that is being rewritten, with access to its producers and readers.
#[derive(Clone, Copy)]
pub struct NodeRef<'g> {
    draft: &'g Draft,
    value: Value,
}

impl Draft {
    pub fn new(graph: &Graph) -> Self {
        let mut draft =
            Self { slots: Vec::new(), inputs: graph.inputs.clone(), outputs: graph.outputs.clone() };
        graph.nodes.iter().for_each(|node| draft.push(node.clone(), None));
        for (position, port) in graph.outputs.iter().enumerate() {
            draft.slots[port.value.0].outputs.push(position);
        }
        draft.release(graph.nodes().map(|(value, _)| value).collect());
        draft
    }

    /// The node, unless it has been removed.
    pub fn get(&self, value: Value) -> Option<NodeRef<'_>> {
        self.slots.get(value.0)?.is_live.then_some(NodeRef { draft: self, value })
    }

    /// The nodes that remain, oldest first.
    pub fn nodes(&self) -> impl Iterator<Item = NodeRef<'_>> {
        (0..self.slots.len()).filter_map(|index| self.get(Value(index)))
    }

    /// The provenance of a node that a patch added, even if it has since been removed.
    pub fn provenance(&self, value: Value) -> Option<&Provenance> {
        self.slots[value.0].provenance.as_ref()
    }

    /// The value that the next added node will have.
    pub fn next_value(&self) -> Value {
        Value(self.slots.len())
    }

    pub(super) fn push(&mut self, node: Node, provenance: Option<Provenance>) {
        let value = Value(self.slots.len());
        for input in &node.inputs {
            self.slots[input.0].readers.insert(value);
        }
        self.slots.push(Slot {
            node,
            is_live: true,
            readers: BTreeSet::new(),
            outputs: Vec::new(),
            provenance,
        });
    }

    /// Swaps a node for another, unchecked, and returns what the old one read.
    pub(super) fn put(&mut self, value: Value, node: Node) -> Vec<Value> {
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
    pub(super) fn redirect(&mut self, from: Value, to: Value) -> BTreeSet<Value> {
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

    /// Removes the candidates that nothing reads, then whatever only they read. Returns the visited nodes that stay.
    pub(super) fn release(&mut self, mut candidates: Vec<Value>) -> Vec<Value> {
        let mut survivors = Vec::new();
        while let Some(value) = candidates.pop() {
            let slot = &mut self.slots[value.0];
            if !slot.readers.is_empty() || !slot.outputs.is_empty() || slot.node.kind == NodeKind::Input {
                survivors.push(value);
            } else if std::mem::take(&mut slot.is_live) {
                let tombstone =
                    Node { name: String::new(), kind: NodeKind::Input, inputs: Vec::new(), ..slot.node };
                candidates.extend(self.put(value, tombstone));
            }
        }
        survivors
    }

    /// The verified graph in topological order, and for each of its nodes the value that it has in the draft.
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

    /// Whether a patch added it as the concatenation of several products.
    pub(crate) fn is_concatenation(self) -> bool {
        matches!(self.slot().provenance, Some(Provenance::Concatenated(..)))
    }

    /// Whether a patch added it as a view of an older value.
    pub(crate) fn is_added_view(self) -> bool {
        matches!(self.slot().provenance, Some(Provenance::ViewOf(..)))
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
