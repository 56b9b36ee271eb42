//! Constant folding at import, which makes computed shapes static, and the budget that limits it.

use std::cell::Cell;
use std::collections::HashMap;

use crate::backend::reference;
use crate::error::{Result, error};
use crate::graph::{Builder, Graph, Node, NodeKind, Value, ViewOp};
use crate::op::{Op, Operand, Problem};
use crate::tensor::Tensor;

/// The largest tensor that is folded as soon as it is imported. Shapes are smaller. A larger one is computed when an
/// operator needs its elements, or else by fusion.
const MAX_FOLDED_ELEMENTS: usize = 1 << 16;

/// The longest path from a constant to its reader that is followed: a dequantize and a few views.
const MAX_UNFOLDED_STEPS: usize = 6;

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

    /// Charges for a tensor. One that repeats over the batch counts as one sample, unless it exceeds `FREE_ELEMENTS`.
    fn spend_on(&self, tensor: &Tensor) -> Result<()> {
        let (desc, stored) = (tensor.desc(), tensor.bytes().len() / tensor.dtype().size());
        let samples =
            if desc.repeats_over_batch() && desc.len() <= FREE_ELEMENTS { desc.dims()[0] } else { 1 };
        // A broadcast has more elements than it stores and a strided slice has fewer, so charge for the larger.
        self.spend(stored.max(desc.len() / samples))
    }

    /// Charges for the nodes that depend on no input. Fusion will fold them, however large broadcasting or padding
    /// makes them. A constant that repeats is charged in full where a product packs it, or the model gives it out.
    pub fn spend_on_later_folding(&self, graph: &Graph) -> Result<()> {
        let mut varies = Vec::new();
        for (value, node) in graph.nodes() {
            varies.push(*node.kind() == NodeKind::Input || node.inputs().iter().any(|at| varies[at.index()]));
            let mut elements = packed_repeats(graph, node);
            if !varies[value.index()] && node.as_constant().is_none() {
                elements += repeated_sample(node).map_or(node.desc().len(), |first| first.dst().desc.len());
            }
            self.spend(elements).map_err(|error| error.context(format_args!("node {:?}", node.name())))?;
        }
        graph.outputs().iter().try_for_each(|port| self.spend(len_if_repeated(&graph[port.value])))
    }
}

/// The problem for one sample, if the node computes the same for each from its own constants.
fn repeated_sample(node: &Node) -> Option<Problem> {
    reference::repeated_sample(node.problem().filter(|_| node.inputs().is_empty())?, &[])
}

/// All the elements of a node that is, or will be folded to, a constant that repeats over the batch. Otherwise 0.
fn len_if_repeated(node: &Node) -> usize {
    let is_repeated = node.as_constant().is_some_and(|tensor| tensor.desc().repeats_over_batch());
    if is_repeated || repeated_sample(node).is_some() { node.desc().len() } else { 0 }
}

/// The elements of a product's factors that are constants which repeat over the batch.
fn packed_repeats(graph: &Graph, node: &Node) -> usize {
    let product = node.problem().map(Problem::op).filter(|op| op.product().is_some());
    let len = |operand: &Operand| match operand.as_constant() {
        Some(tensor) if tensor.desc().repeats_over_batch() => tensor.desc().len(),
        _ => node.input_of(operand).map_or(0, |input| len_if_repeated(&graph[input])),
    };
    product.into_iter().flat_map(Op::operands).map(len).sum()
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
    if is_dequantize || !repeats(graph, node, MAX_UNFOLDED_STEPS) {
        return Ok(None);
    }
    let mut evaluator = Evaluator::new(graph, budget);
    let inputs = node.inputs().iter().filter_map(|&input| evaluator.known(input).transpose());
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    reference::repeated_sample(problem, &inputs).map(|_| evaluate(problem, &inputs, budget)).transpose()
}

/// Whether the node looks the same for each sample, going by the shapes of at most `steps` nodes before it.
fn repeats(graph: &Builder, node: &Node, steps: usize) -> bool {
    let (Some(&batch @ 2..), Some(steps)) = (node.dims().first(), steps.checked_sub(1)) else { return false };
    let has_batch = |dims: &[usize]| dims.len() == node.dims().len() && dims[0] == batch;
    let inputs = node.inputs().iter().filter_map(|&input| graph.node(input).ok());
    match node.kind() {
        NodeKind::Input => false,
        NodeKind::Constant(tensor) => tensor.desc().repeats_over_batch(),
        NodeKind::View(view) => inputs.take(1).all(|source| match view {
            ViewOp::Expand(_) if !has_batch(source.dims()) => true,
            ViewOp::Transpose(order) if order[0] != 0 => false,
            _ => source.dims().first() == Some(&batch) && repeats(graph, source, steps),
        }),
        NodeKind::Compute(problem) => {
            let constants = problem.constants().filter(|each| has_batch(each.dims()));
            let inputs = inputs.filter(|input| has_batch(input.dims()));
            let mut batched = constants
                .map(|each| each.desc().repeats_over_batch())
                .chain(inputs.map(|input| repeats(graph, input, steps)));
            batched.next() == Some(true) && batched.all(|repeats| repeats)
        }
    }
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
