//! What holds of every graph.

use std::collections::HashMap;

use super::{Graph, Node, NodeKind, Value};
use crate::error::{Result, ensure};

impl Graph {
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
}

impl Node {
    /// Checks it against the nodes that it reads.
    pub(super) fn verify<'g>(&self, node: impl Fn(Value) -> &'g Self) -> Result<()> {
        match &self.kind {
            NodeKind::Input | NodeKind::Constant(_) => {}
            NodeKind::Compute(problem) => {
                ensure!(self.desc.is_row_major(), "its result, {}, is not row-major", self.desc);
                ensure!(!problem.reads_destination(), "a node has no destination to read before it runs");
                for (&input, read) in self.inputs.iter().zip(problem.inputs()) {
                    let Self { name, desc, .. } = node(input);
                    ensure!(desc.same_layout(read), "it reads {name:?} as {read}, but that is {desc}");
                }
            }
            NodeKind::View(view) => {
                let src = &node(self.inputs[0]).desc;
                let fits = src.dtype() == self.dtype() && view.result_dims(src)? == self.dims();
                ensure!(fits, "a {} of {src} does not give {}", view.name(), self.desc);
            }
        }
        Ok(())
    }
}
