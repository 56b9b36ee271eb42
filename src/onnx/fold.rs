//! Constant folding at import, which makes computed shapes static, and the budget that limits it.

use std::cell::Cell;

use crate::backend::reference;
use crate::error::{Result, error};
use crate::graph::{Builder, Graph, Node, NodeKind, Value};
use crate::op::{Op, Problem};
use crate::tensor::Tensor;

/// The largest tensor that is folded at import. Shapes and indices are smaller; weights are folded later, by fusion.
const MAX_FOLDED_ELEMENTS: usize = 1 << 16;

/// The elements of computed constants and index tables that any model is allowed.
const FREE_ELEMENTS: usize = 1 << 26;

/// The further elements that a model is allowed for each one that it stores.
const ELEMENTS_PER_STORED: usize = 8;

/// Keeps an import's time and memory in proportion to the model, whatever shapes the model asks for.
pub(super) struct Budget(Cell<usize>);

impl Budget {
    pub fn new() -> Self {
        Self(Cell::new(FREE_ELEMENTS))
    }

    /// Raises the budget for a tensor that the model stores.
    pub fn earn(&self, stored_elements: usize) {
        self.0.set(self.0.get() + stored_elements * ELEMENTS_PER_STORED);
    }

    /// Charges for elements, or fails if the budget is spent. Call it before allocating or visiting them.
    pub fn spend(&self, elements: usize) -> Result<()> {
        let left = self.0.get().checked_sub(elements).ok_or_else(|| {
            error!(
                Unsupported,
                "a constant or table of {elements} elements takes the model past the limit on computed \
                 ones, which is {FREE_ELEMENTS} and {ELEMENTS_PER_STORED} for each element that it stores"
            )
        })?;
        self.0.set(left);
        Ok(())
    }

    /// Charges for the nodes that depend on no input. Fusion will fold them, however large broadcasting or padding
    /// makes them.
    pub fn spend_on_later_folding(&self, graph: &Graph) -> Result<()> {
        let mut varies = Vec::new();
        for (value, node) in graph.nodes() {
            varies.push(*node.kind() == NodeKind::Input || node.inputs().iter().any(|at| varies[at.index()]));
            if !varies[value.index()] && node.as_constant().is_none() {
                self.spend(node.desc().len())
                    .map_err(|error| error.context(format_args!("node {:?}", node.name())))?;
            }
        }
        Ok(())
    }
}

/// A constant in place of `value` if it can be computed now, and otherwise `value` itself.
///
/// A dequantized constant stays as it is, however small: it may be the weights of an integer product.
pub(super) fn value(graph: &mut Builder, value: Value, budget: &Budget) -> Result<Value> {
    let node = graph.node(value)?;
    let dequantizes =
        |problem: &Problem| problem.op().operands().iter().any(|src| src.quantization.is_some());
    if node.problem().is_some_and(dequantizes) {
        return Ok(value);
    }
    match known(node, budget)? {
        Some(tensor) if node.as_constant().is_none() => graph.constant(tensor),
        _ => Ok(value),
    }
}

/// The tensor of a constant, or of a small computation on constants.
pub(super) fn known(node: &Node, budget: &Budget) -> Result<Option<Tensor>> {
    if let Some(tensor) = node.as_constant() {
        // A broadcast has more elements than it stores and a strided slice has fewer, so charge for the larger.
        budget.spend(tensor.desc().len().max(tensor.bytes().len() / tensor.dtype().size()))?;
        return Ok(Some(tensor.clone()));
    }
    let problem = node.problem().filter(|problem| problem.inputs().is_empty());
    let Some((problem, work)) = problem.zip(problem.and_then(work)) else { return Ok(None) };
    budget.spend(work)?;
    reference::evaluate(problem, &[]).map(Some)
}

/// The size of a problem's largest tensor, if it is small enough to fold and takes time linear in that size.
fn work(problem: &Problem) -> Option<usize> {
    let is_linear = match problem.op() {
        Op::Pointwise { .. } | Op::Reduce { .. } | Op::Gather { .. } | Op::Concat { .. } => true,
        Op::Resample { axes, .. } => axes.iter().flatten().all(|taps| taps.weights.is_none()),
        _ => false,
    };
    let largest =
        problem.op().operands().into_iter().chain([problem.dst()]).map(|each| each.desc.len()).max();
    largest.filter(|&elements| is_linear && elements <= MAX_FOLDED_ELEMENTS)
}
