//! Constant folding at import, which makes computed shapes static, and the budget that limits it.

use std::cell::Cell;
use std::collections::HashMap;

use crate::backend::reference;
use crate::error::{Result, error};
use crate::graph::{Builder, Graph, Node, NodeKind, Value, ViewOp};
use crate::op::{Op, Problem};
use crate::tensor::Tensor;

/// The largest tensor that is folded as soon as it is imported. Shapes are smaller. A larger one is computed when an
/// operator needs its elements, or else by fusion.
const MAX_FOLDED_ELEMENTS: usize = 1 << 16;

/// The most nodes that are searched for the constant that a value comes from.
const MAX_UNFOLDED_STEPS: usize = 8;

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

    /// Charges for a tensor. One that repeats over the batch counts as one sample, if a free budget could hold it all.
    fn spend_on(&self, tensor: &Tensor) -> Result<()> {
        let (desc, stored) = (tensor.desc(), tensor.bytes().len() / tensor.dtype().size());
        let samples =
            if desc.repeats_over_batch() && desc.len() <= FREE_ELEMENTS { desc.dims()[0] } else { 1 };
        // A broadcast has more elements than it stores and a strided slice has fewer, so charge for the larger.
        self.spend(stored.max(desc.len() / samples))
    }

    /// Charges for the nodes that depend on no input. Fusion will fold them, however large broadcasting or padding
    /// makes them.
    pub fn spend_on_later_folding(&self, graph: &Graph) -> Result<()> {
        let mut varies = Vec::new();
        for (value, node) in graph.nodes() {
            varies.push(*node.kind() == NodeKind::Input || node.inputs().iter().any(|at| varies[at.index()]));
            if !varies[value.index()] && node.as_constant().is_none() {
                let sample = node.problem().filter(|_| node.inputs().is_empty());
                let sample = sample.and_then(|problem| reference::repeated_sample(problem, &[]));
                self.spend(sample.map_or(node.desc().len(), |first| first.dst().desc.len()))
                    .map_err(|error| error.context(format_args!("node {:?}", node.name())))?;
            }
        }
        Ok(())
    }
}

/// A constant in place of `value` if it is a small computation on constants, or one that is the same for each sample of
/// a batch. Otherwise it is `value` itself.
///
/// A dequantized constant stays as it is, however small: it may be the weights of an integer product.
pub(super) fn value(graph: &mut Builder, value: Value, budget: &Budget) -> Result<Value> {
    if graph.node(value)?.as_constant().is_some() {
        // This charges for a constant that an operator has made by broadcasting.
        return Evaluator::new(graph, budget).known(value).map(|_| value);
    }
    if let Some(tensor) = same_for_each_sample(graph, value, budget)? {
        return graph.constant(tensor);
    }
    let is_cheap = |problem: &Problem| {
        let is_plain = problem.op().operands().iter().all(|src| src.quantization.is_none());
        is_plain && problem.inputs().is_empty() && terms(problem) == 1 && work(problem) <= MAX_FOLDED_ELEMENTS
    };
    let Some(problem) = graph.node(value)?.problem().filter(|&problem| is_cheap(problem)) else {
        return Ok(value);
    };
    let tensor = evaluate(problem, &[], budget)?;
    graph.constant(tensor)
}

/// The tensor of a value that is computed from constants which were expanded to the batch, as position encodings are.
fn same_for_each_sample(graph: &Builder, value: Value, budget: &Budget) -> Result<Option<Tensor>> {
    let node = graph.node(value)?;
    let Some(problem) = node.problem().filter(|_| !graph.depends_on_input(value)) else { return Ok(None) };
    let is_dequantize = matches!(problem.op(), Op::Pointwise { src } if src.quantization.is_some());
    let has_repeats = |node: &Node| {
        matches!(node.as_view(), Some(ViewOp::Expand(_)))
            || node
                .problem()
                .is_some_and(|problem| problem.constants().any(|each| each.desc().repeats_over_batch()))
    };
    // Between a constant and its reader lie at most a dequantize and a few views.
    let comes_from_repeats = |&input: &Value| {
        let producers =
            std::iter::successors(graph.node(input).ok(), |node| graph.node(*node.inputs().first()?).ok());
        producers.take(MAX_UNFOLDED_STEPS).any(has_repeats)
    };
    if is_dequantize || !(has_repeats(node) || node.inputs().iter().any(comes_from_repeats)) {
        return Ok(None);
    }
    let mut evaluator = Evaluator::new(graph, budget);
    let inputs = node.inputs().iter().filter_map(|&input| evaluator.known(input).transpose());
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    reference::repeated_sample(problem, &inputs).map(|_| evaluate(problem, &inputs, budget)).transpose()
}

fn evaluate(problem: &Problem, inputs: &[Tensor], budget: &Budget) -> Result<Tensor> {
    budget.spend(work(reference::repeated_sample(problem, inputs).as_ref().unwrap_or(problem)))?;
    reference::evaluate_constant(problem, inputs)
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
        match node.kind() {
            NodeKind::Constant(tensor) => self.budget.spend_on(tensor).map(|()| tensor.clone()),
            NodeKind::View(view) => {
                let viewed = view.apply(&inputs[0])?;
                self.budget.spend_on(&viewed).map(|()| viewed)
            }
            NodeKind::Compute(problem) => evaluate(problem, &inputs, self.budget),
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
