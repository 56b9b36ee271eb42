use super::{Graph, Node, NodeKind, Value};
use crate::error::{Result, ensure};

impl Graph {
    /// The outputs, where `compute` gives each value but the inputs from those that its node reads. A value is
    /// dropped after its last reader.
    pub(crate) fn evaluate<T: Clone>(
        &self,
        inputs: impl ExactSizeIterator<Item = T>,
        compute: impl FnMut(Value, &Node, Vec<T>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.evaluate_in_order(self.nodes().map(|(value, _)| value), inputs, compute)
    }

    /// As [`evaluate`](Self::evaluate). `order` has every value once, and after those that its node reads.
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
