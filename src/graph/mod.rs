//! Networks as graphs of problems.
//!
//! Shapes are static and every node gives one value, so a [`Value`] names both. A node is an input, a constant,
//! a [`Problem`](crate::Problem) or a view. A quantize is a pointwise problem with a quantized result and a float
//! convolution is a convolution problem, so a graph has the same form before and after fusion.

mod builder;
mod computation;
mod draft;
mod evaluate;
mod layers;
mod node;
mod patch;
mod print;
mod verify;
mod view;

pub use builder::Builder;
pub use computation::Computation;
pub(crate) use draft::Draft;
pub use draft::NodeRef;
pub use node::{Node, NodeKind, Value};
pub use patch::Patch;
pub(crate) use patch::{Edit, Meaning};
pub use view::ViewOp;

/// A network: nodes in an order that they can run in, and the named values that go in and come out.
///
/// `graph[value]` is the node that gives a value.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    nodes: Vec<Node>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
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

    /// The same inputs and outputs, with another node in each place.
    pub(crate) fn with_nodes(&self, nodes: Vec<Node>) -> crate::Result<Self> {
        let graph = Self { nodes, inputs: self.inputs.clone(), outputs: self.outputs.clone() };
        graph.verify()?;
        Ok(graph)
    }
}

impl std::ops::Index<Value> for Graph {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }
}
