//! Constant folding at import, which makes computed shapes static, and the budget that limits it.

use std::cell::Cell;
use std::collections::HashMap;

use crate::backend::reference;
use crate::error::{Result, error};
use crate::graph::{Builder, Graph, Node, NodeKind, Value};
use crate::op::{Op, Problem};
use crate::tensor::Tensor;

/// The largest tensor that is folded as soon as it is imported. Shapes are smaller. A larger one is computed when an
/// operator needs its elements, or else by fusion.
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

/// A constant in place of `value` if it is a small computation on constants, and otherwise `value` itself.
///
/// A dequantized constant stays as it is, however small: it may be the weights of an integer product.
pub(super) fn value(graph: &mut Builder, value: Value, budget: &Budget) -> Result<Value> {
    if graph.node(value)?.as_constant().is_some() {
        // This charges for a constant that an operator has made by broadcasting.
        return Evaluator::new(graph, budget).known(value).map(|_| value);
    }
    let is_cheap = |problem: &Problem| {
        let is_plain = problem.op().operands().iter().all(|src| src.quantization.is_none());
        is_plain && problem.inputs().is_empty() && terms(problem) == 1 && work(problem) <= MAX_FOLDED_ELEMENTS
    };
    let Some(problem) = graph.node(value)?.problem().filter(|&problem| is_cheap(problem)) else {
        return Ok(value);
    };
    budget.spend(work(problem))?;
    let tensor = reference::evaluate(problem, &[])?;
    graph.constant(tensor)
}

/// Computes, on demand and with the reference, any value that depends on no input.
pub(super) struct Evaluator<'a> {
    graph: &'a Builder,
    budget: &'a Budget,
    computed: HashMap<Value, Tensor>,
}

impl<'a> Evaluator<'a> {
    pub fn new(graph: &'a Builder, budget: &'a Budget) -> Self {
        Self { graph, budget, computed: HashMap::new() }
    }

    /// The tensor of a value, or `None` if it depends on an input.
    pub fn known(&mut self, value: Value) -> Result<Option<Tensor>> {
        if self.graph.depends_on_input(value) {
            return Ok(None);
        }
        // The stack is explicit because a chain may be very long.
        let mut pending = vec![value];
        while let Some(next) = pending.pop() {
            let node = self.graph.node(next)?;
            if let Some(&missing) = node.inputs().iter().find(|input| !self.computed.contains_key(input)) {
                pending.extend([next, missing]);
            } else if !self.computed.contains_key(&next) {
                self.computed.insert(next, self.compute(node)?);
            }
        }
        Ok(self.computed.get(&value).cloned())
    }

    fn compute(&self, node: &Node) -> Result<Tensor> {
        let inputs: Vec<_> = node.inputs().iter().map(|input| self.computed[input].clone()).collect();
        // A broadcast has more elements than it stores and a strided slice has fewer, so charge for the larger.
        let stored = node.as_constant().map_or(0, |tensor| tensor.bytes().len() / tensor.dtype().size());
        self.budget.spend(node.problem().map_or(node.desc().len().max(stored), work))?;
        match node.kind() {
            NodeKind::Constant(tensor) => Ok(tensor.clone()),
            NodeKind::View(view) => view.apply(&inputs[0]),
            NodeKind::Compute(problem) => reference::evaluate(problem, &inputs),
            NodeKind::Input => unreachable!("nothing here depends on an input"),
        }
    }
}

/// The terms that are summed or compared for each element of a result, where their number is not in the tensors' sizes.
fn terms(problem: &Problem) -> usize {
    match problem.op() {
        Op::Conv(conv) => conv.weights.dims()[1..].iter().product(),
        Op::MatMul(matmul) => matmul.src.dims()[matmul.src.desc.rank() - 1],
        Op::Pool { window, .. } => window.taps(),
        Op::Resample { axes, .. } => {
            axes.iter().flatten().map(|taps| taps.indices.dims()[1]).fold(1, usize::saturating_mul)
        }
        _ => 1,
    }
}

/// The elements that evaluating a problem visits.
fn work(problem: &Problem) -> usize {
    let read = problem.op().operands().into_iter().map(|operand| operand.desc.len());
    read.fold(problem.dst().desc.len().saturating_mul(terms(problem)), usize::max)
}
