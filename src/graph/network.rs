//! The graph itself: its invariants, and its evaluation in order.

use std::collections::HashMap;

use super::{Node, NodeKind, Value};
use crate::error::{Result, ensure};

/// A network: nodes in an order that they can run in, and the named values that go in and come out.
///
/// `graph[value]` is the node that gives a value.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    pub(super) nodes: Vec<Node>,
    pub(super) inputs: Vec<Port>,
    pub(super) outputs: Vec<Port>,
}

/// An input or an output of a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// Unique among the inputs. Outputs share a name only where the same value is listed more than once.
    pub name: String,
    /// An output may be any value: also an input, a constant, a view, or the same as another output.
    pub value: Value,
}

impl Graph {
    /// Every node, each after those that it reads.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (Value, &Node)> + ExactSizeIterator {
        self.nodes.iter().enumerate().map(|(index, node)| (Value(index), node))
    }

    /// The nodes that need a kernel, in order.
    pub fn problems(&self) -> impl Iterator<Item = (Value, &crate::Problem)> {
        self.nodes().filter_map(|(value, node)| Some((value, node.problem()?)))
    }

    /// What each run is given.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// What each run gives back.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// A verified copy of the graph whose nodes are replaced by `nodes`, position by position.
    pub(crate) fn with_nodes(&self, nodes: Vec<Node>) -> Result<Self> {
        let graph = Self { nodes, inputs: self.inputs.clone(), outputs: self.outputs.clone() };
        graph.verify()?;
        Ok(graph)
    }

    /// Checks that nodes come after what they read, that types and shapes agree along every edge, and that no
    /// name stands for two inputs, or for two different outputs.
    pub fn verify(&self) -> Result<()> {
        for (value, node) in self.nodes() {
            let check = || {
                ensure!(node.inputs.iter().all(|&input| input < value), "it reads a value that comes later");
                node.verify(|input| &self[input])
            };
            check().map_err(|error| error.context(format!("node {:?}", node.name)))?;
        }
        for (side, ports) in [("input", &self.inputs), ("output", &self.outputs)] {
            let mut names = HashMap::new();
            for port in ports {
                let named = *names.entry(&port.name).or_insert(port.value);
                ensure!(named == port.value, "two {side}s are named {:?}", port.name);
                ensure!(port.value.0 < self.nodes.len(), "the {side} {:?} has no node", port.name);
            }
        }
        let given = self.nodes().filter(|(_, node)| node.kind == NodeKind::Input).map(|(value, _)| value);
        ensure!(given.eq(self.inputs.iter().map(|port| port.value)), "the input nodes are not the inputs");
        Ok(())
    }

    /// Computes the outputs, by calling `compute` on each node but the inputs with the values that it reads. A value is
    /// dropped after its last reader.
    pub(crate) fn evaluate<T: Clone>(
        &self,
        inputs: impl ExactSizeIterator<Item = T>,
        compute: impl FnMut(Value, &Node, Vec<T>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.evaluate_in_order(self.nodes().map(|(value, _)| value), inputs, compute)
    }

    /// As [`evaluate`](Self::evaluate), in another topological `order`, which lists every value once.
    pub(crate) fn evaluate_in_order<T: Clone>(
        &self,
        order: impl Iterator<Item = Value>,
        inputs: impl ExactSizeIterator<Item = T>,
        mut compute: impl FnMut(Value, &Node, Vec<T>) -> Result<T>,
    ) -> Result<Vec<T>> {
        ensure!(
            inputs.len() == self.inputs.len(),
            "{} inputs were given for {}",
            inputs.len(),
            self.inputs.len()
        );
        let outputs = self.outputs.iter().map(|port| port.value);
        let mut readers = vec![0_usize; self.nodes.len()];
        for read in self.nodes.iter().flat_map(Node::inputs).copied().chain(outputs.clone()) {
            readers[read.0] += 1;
        }
        let mut values = vec![None; readers.len()];
        for (port, input) in self.inputs.iter().zip(inputs) {
            values[port.value.0] = Some(input);
        }
        let mut read = |values: &mut [Option<T>], Value(index)| {
            readers[index] -= 1;
            let slot: &mut Option<T> = &mut values[index];
            if readers[index] == 0 { slot.take() } else { slot.clone() }.expect("nodes are in order")
        };
        for (value, node) in
            order.map(|value| (value, &self[value])).filter(|(_, node)| !matches!(node.kind, NodeKind::Input))
        {
            let operands = node.inputs.iter().map(|&input| read(&mut values, input)).collect();
            values[value.0] = Some(compute(value, node, operands)?);
        }
        Ok(outputs.map(|output| read(&mut values, output)).collect())
    }
}

impl std::ops::Index<Value> for Graph {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }
}
