//! Holds a rewritten graph to the one that was written, on the reference.

use super::Fused;
use crate::backend::reference::{self, Envelope};
use crate::error::{Result, error};
use crate::graph::{Graph, Node, NodeKind, Value};
use crate::tensor::Tensor;

impl Fused {
    /// Runs the rewritten graph on the reference and gives its outputs, which is how to test a rule.
    ///
    /// It fails, and names the place, if a node or an output is outside what the numerics allow the original.
    /// The mixed float mode adds roundings between nodes, so there only the nodes are held to it.
    pub fn check(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let outputs = self.graph.evaluate(inputs.iter().cloned(), |value, node, read| {
            let exact: Vec<_> = read.iter().map(Envelope::exact).collect();
            let result = envelope(node, &exact)?.center().clone();
            let verdict = self.allowed(value, &read)?.check(&result);
            verdict.map(|()| result).map_err(|mismatch| error!(Invalid, "node {:?}: {mismatch}", node.name()))
        })?;
        if self.is_mixed {
            return Ok(outputs);
        }
        let ports = self.graph.outputs().iter().zip(&outputs);
        for ((port, result), allowed) in ports.zip(envelopes(&self.original, inputs)?) {
            allowed
                .check(result)
                .map_err(|mismatch| error!(Invalid, "output {:?}: {mismatch}", port.name))?;
        }
        Ok(outputs)
    }

    /// All that the numerics allow for a node of the rewritten graph, going by the original nodes that it replaced.
    pub(crate) fn allowed(&self, value: Value, inputs: &[Tensor]) -> Result<Envelope> {
        self.allowed_within(value, inputs.iter().map(Envelope::exact).collect())
    }

    /// As [`allowed`](Self::allowed), for inputs that have some latitude of their own.
    pub(crate) fn allowed_within(&self, value: Value, inputs: Vec<Envelope>) -> Result<Envelope> {
        let original = self.as_written(value)?;
        Ok(original.evaluate(inputs.into_iter(), |_, node, read| envelope(node, &read))?.swap_remove(0))
    }
}

fn envelopes(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Envelope>> {
    graph.evaluate(inputs.iter().map(Envelope::exact), |_, node, read| envelope(node, &read))
}

fn envelope(node: &Node, read: &[Envelope]) -> Result<Envelope> {
    match node.kind() {
        NodeKind::Compute(problem) => reference::envelope(problem, read, None),
        NodeKind::View(view) => read[0].rearranged(|tensor| view.apply(tensor)),
        NodeKind::Constant(tensor) => Ok(Envelope::exact(tensor)),
        NodeKind::Input => unreachable!("an input is given"),
    }
}
