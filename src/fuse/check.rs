//! Checks a rewritten graph against the original, on the reference.

use super::Fused;
use crate::backend::reference::{self, IntervalTensor, Mismatch};
use crate::error::{Result, error};
use crate::graph::{Graph, Node, NodeKind, Value};
use crate::op::{Op, Problem};
use crate::tensor::{DType, Tensor};

impl Fused {
    /// Runs the rewritten graph on the reference and returns its outputs. Use it to test a rule.
    ///
    /// The error names the first node or output that is outside the bounds of the original. Narrow floats add roundings
    /// between nodes, so with them the outputs are not checked end to end.
    pub fn check(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let outputs = self.graph.evaluate(inputs.iter().cloned(), |value, node, read| {
            let exact: Vec<_> = read.iter().map(IntervalTensor::exact).collect();
            let result = node_intervals(node, &exact)?.center().clone();
            let Expected { allowed, overflow } = self.expected(value, exact)?;
            let verdict = overflow.and_then(|()| allowed.check(&result));
            verdict.map(|()| result).map_err(|mismatch| error!(Invalid, "node {:?}: {mismatch}", node.name()))
        })?;
        if self.float == DType::F32 {
            let allowed =
                output_intervals(&self.original, inputs.iter().map(IntervalTensor::exact).collect())?;
            for ((port, result), allowed) in self.graph.outputs().iter().zip(&outputs).zip(allowed) {
                allowed.check(result).map_err(|wrong| error!(Invalid, "output {:?}: {wrong}", port.name))?;
            }
        }
        Ok(outputs)
    }

    /// Evaluates the original nodes that a rewritten node replaced, on that node's inputs.
    pub(crate) fn expected(&self, value: Value, inputs: Vec<IntervalTensor>) -> Result<Expected> {
        let (node, written) = (&self.graph[value], self.original[self.origin(value).value].dtype());
        let is_narrowed = node.problem().is_some() && written == DType::F32 && node.dtype() == self.float;
        let original = self.as_written_to(value, if is_narrowed { written } else { node.dtype() })?;
        // A device may round an attention's probabilities, the source of its last product, before it normalizes them.
        let half = match node.problem().map(Problem::op) {
            Some(Op::Attention(attention)) => attention.one_pass().and_then(|chain| chain.rounding),
            _ => None,
        };
        let is_product = |node: &Node| node.problem().is_some_and(|problem| problem.op().product().is_some());
        let last_product = original.nodes().rfind(|(_, node)| is_product(node)).map(|(value, _)| value);
        let mut results = original.evaluate(inputs.into_iter(), |value, node, mut read| {
            if let Some(half) = half.filter(|_| Some(value) == last_product) {
                read[0] = read[0].rounded_unnormalized(half)?;
            }
            node_intervals(node, &read)
        })?;
        let result = results.swap_remove(0);
        if result.center().dtype() == node.dtype() {
            return Ok(Expected { allowed: result, overflow: Ok(()) });
        }
        let src = node.desc().with_dtype(DType::F32).into();
        let cast = Problem::new(Op::Pointwise { src }, Vec::new(), (*node.desc()).into())?;
        let allowed = reference::intervals(&cast, std::slice::from_ref(&result), None)?;
        Ok(Expected { overflow: result.check_narrowing(allowed.center()), allowed })
    }
}

/// The reference's verdict on one node of the rewritten graph.
pub(crate) struct Expected {
    /// The results that a device may store.
    pub allowed: IntervalTensor,
    /// An error if narrowing turns a finite result into infinity, in which case every device is wrong.
    pub overflow: Result<(), Mismatch>,
}

fn output_intervals(graph: &Graph, inputs: Vec<IntervalTensor>) -> Result<Vec<IntervalTensor>> {
    graph.evaluate(inputs.into_iter(), |_, node, read| node_intervals(node, &read))
}

fn node_intervals(node: &Node, read: &[IntervalTensor]) -> Result<IntervalTensor> {
    match node.kind() {
        NodeKind::Compute(problem) => reference::intervals(problem, read, None),
        NodeKind::View(view) => read[0].rearranged(|tensor| view.apply(tensor)),
        NodeKind::Constant(tensor) => Ok(IntervalTensor::exact(tensor)),
        NodeKind::Input => unreachable!("an input is given"),
    }
}
