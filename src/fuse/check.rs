//! Holds a rewritten graph to the one that was written, on the reference.

use super::Fused;
use crate::backend::reference::{self, Envelope, Mismatch};
use crate::error::{Result, error};
use crate::graph::{Graph, Node, NodeKind, Value};
use crate::op::{Op, Problem};
use crate::tensor::{DType, Tensor};

impl Fused {
    /// Runs the rewritten graph on the reference and gives its outputs, which is how to test a rule.
    ///
    /// It fails, and names the place, if a node or an output is outside what the numerics allow the original.
    /// The mixed float mode adds roundings between nodes, so there only the nodes are held to it.
    pub fn check(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let outputs = self.graph.evaluate(inputs.iter().cloned(), |value, node, read| {
            let exact: Vec<_> = read.iter().map(Envelope::exact).collect();
            let result = envelope(node, &exact)?.center().clone();
            let Expected { allowed, overflow } = self.expected(value, exact)?;
            let verdict = overflow.and_then(|()| allowed.check(&result));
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

    /// What the numerics allow for a node of the rewritten graph, going by the original nodes that it replaced.
    pub(crate) fn expected(&self, value: Value, inputs: Vec<Envelope>) -> Result<Expected> {
        let (node, written) = (&self.graph[value], &self.original[self.origin(value).value]);
        let is_narrowed = node.problem().is_some()
            && written.dtype() == DType::F32
            && node.dtype().is_float()
            && node.dtype() != DType::F32;
        let original = self.as_written_to(value, if is_narrowed { DType::F32 } else { node.dtype() })?;
        let result =
            original.evaluate(inputs.into_iter(), |_, node, read| envelope(node, &read))?.swap_remove(0);
        if !is_narrowed {
            return Ok(Expected { allowed: result, overflow: Ok(()) });
        }
        let src = node.desc().with_dtype(DType::F32).into();
        let cast = Problem::new(Op::Pointwise { src }, Vec::new(), (*node.desc()).into())?;
        let allowed = reference::envelope(&cast, std::slice::from_ref(&result), None)?;
        Ok(Expected { overflow: result.check_narrowing(allowed.center()), allowed })
    }
}

/// What the original nodes say about one node of the rewritten graph.
pub(crate) struct Expected {
    /// The results that a device may store.
    pub allowed: Envelope,
    /// An error if the original's result is finite where the narrowed type makes it infinite. No device is then right.
    pub overflow: Result<(), Mismatch>,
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
