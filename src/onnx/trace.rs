//! Compiles a model once for all input shapes, and binds a new shape without importing or fusing it again.
//!
//! The model is imported and compiled at two sample shapes, which gives a [`SymbolicGraph`]. Samples alone cannot show
//! that it is right for a third shape: a `Slice` may be clamped there, or a `Conv` padded otherwise. So, as in a tracing
//! JIT, binding checks *guards*. A guard imports one node by itself at the new shape, which both checks that the node
//! becomes what it did in the samples and gives the new lengths. Nodes that repeat from layer to layer share a guard, so
//! their number does not grow with the model's depth.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use super::import::{self, Resolved};
use super::node::Context;
use super::{ops, proto};
use crate::error::Result;
use crate::graph::{Assignment, Graph, Known, Length, SymbolicGraph, Variables};
use crate::tensor::{DType, Tensor, TensorDesc};

pub(crate) struct Trace {
    variables: Variables,
    /// The shape of each input of the compiled graph that the model declares.
    inputs: Vec<Vec<Length>>,
    /// The value of each of its other inputs, which are tensors that depend only on shapes, such as positions.
    derived: Vec<Known>,
    /// Each comes after those that give its operands' variables their values.
    guards: Vec<Guard>,
    compiled: SymbolicGraph,
}

struct Guard {
    /// A position in the model's nodes.
    node: usize,
    operands: Vec<Option<Operand>>,
    expected: SymbolicGraph,
    /// Whether it gives a variable its value. The others only check.
    assigns: bool,
}

#[derive(Clone, PartialEq)]
enum Operand {
    Activation(DType, Vec<Length>),
    Constant(Known),
}

/// A compiled graph for one set of input shapes.
pub(crate) struct Bound {
    pub graph: Graph,
    /// The values of the graph's last inputs, which the model does not declare.
    pub derived: Vec<Tensor>,
}

impl Trace {
    /// `import(sample, lifted)` imports the model at sample 0 or 1, and `compile` rewrites such a graph. The result is
    /// `None` if the samples differ in more than their lengths.
    pub(super) fn new<'a>(
        stored: &'a proto::Graph,
        context: &Context<'_>,
        import: impl Fn(usize, &import::Lifted<'a>) -> Result<import::Outcome<'a>>,
        compile: impl Fn(&Graph) -> Result<Graph>,
    ) -> Result<Option<Self>> {
        let plain = [import(0, &Default::default())?, import(1, &Default::default())?];
        let lifted = lifted(stored, [&plain[0].values, &plain[1].values]);
        let is_plain = lifted.reads.is_empty() && !plain[0].has_shape_constants;
        let [a, b] = if is_plain { plain } else { [import(0, &lifted)?, import(1, &lifted)?] };

        let mut variables = Variables::default();
        let declared = a.graph.inputs().len() - a.derived.len();
        let inputs = a.graph.inputs().iter().zip(b.graph.inputs()).take(declared);
        let inputs =
            inputs.map(|(x, y)| shape(&mut variables, [a.graph[x.value].desc(), b.graph[y.value].desc()]));
        let inputs = inputs.collect();

        let mut guards = Vec::<Guard>::new();
        for (position, node) in stored.node.iter().enumerate() {
            let samples = [a.operands_of(node, &lifted)?, b.operands_of(node, &lifted)?];
            if samples[0] == samples[1] {
                continue;
            }
            let Some(operands) = symbolic_operands(&samples, &mut variables) else { return Ok(None) };
            if guards.iter().any(|guard| guard.covers(&stored.node[guard.node], node, &operands)) {
                continue;
            }
            let graphs =
                [import::alone(node, &samples[0], context)?, import::alone(node, &samples[1], context)?];
            let known = variables.count();
            let expected = SymbolicGraph::new(graphs, &mut variables, |all, pair| Some(all.length(pair)));
            let Some(expected) = expected else { return Ok(None) };
            guards.push(Guard { node: position, operands, expected, assigns: variables.count() > known });
        }
        let derived = a.derived.iter().zip(&b.derived).map(|pair| variables.tensor(pair.into())).collect();
        let graphs = [compile(&a.graph)?, compile(&b.graph)?];
        let compiled = SymbolicGraph::new(graphs, &mut variables, |all, pair| all.express(pair));
        Ok(compiled.map(|compiled| Self { variables, inputs, derived, guards, compiled }))
    }

    /// Gives the graph for these inputs to `then`, while the guards that only check are still running. The result is
    /// `None` if a guard fails. The model must then be imported for these inputs, which also explains any error.
    pub(super) fn bind<'a, T: Send>(
        &self,
        stored: &proto::Graph,
        context: impl Fn() -> Context<'a> + Sync,
        inputs: &[TensorDesc],
        then: impl Fn(Bound) -> T + Sync,
    ) -> Option<T> {
        let mut assignment = self.variables.unassigned();
        let mut inputs = self.inputs.iter().zip(inputs);
        inputs.all(|(lengths, desc)| assignment.unify(lengths, desc.dims())).then_some(())?;
        // The guards whose operands are known are checked in parallel, which makes those of further guards known. It
        // returns those that never became ready, or `None` if one fails.
        let check_all = |mut waiting: Vec<_>, assignment: &mut Assignment| loop {
            let ready =
                Vec::from_iter(waiting.extract_if(.., |guard: &mut &Guard| guard.is_ready(assignment)));
            if ready.is_empty() {
                return Some(waiting);
            }
            let check =
                |guard: &&Guard| guard.check(&stored.node[guard.node], &context(), assignment.clone());
            let found: Vec<_> = ready.par_iter().map(check).collect::<Option<_>>()?;
            found.into_iter().all(|own| assignment.merge(own)).then_some(())?;
        };
        // One task of the pool does it all, since each hand-over from another thread would have to wake the pool.
        rayon::scope(|_| {
            let (assigning, mut others) = self.guards.iter().partition::<Vec<_>, _>(|guard| guard.assigns);
            others.extend(check_all(assigning, &mut assignment)?);
            let early = assignment.clone();
            let (result, left) =
                rayon::join(|| self.bound(&early).map(&then), || check_all(others, &mut assignment));
            left?.is_empty().then_some(())?;
            // A guard that became no node at this shape leaves its variables to a later one.
            result.or_else(|| self.bound(&assignment).map(&then))
        })
    }

    fn bound(&self, assignment: &Assignment) -> Option<Bound> {
        let derived = self.derived.iter().map(|known| assignment.tensor(known)?.to_row_major().ok());
        Some(Bound { derived: derived.collect::<Option<_>>()?, graph: self.compiled.bind(assignment)? })
    }
}

impl Guard {
    fn is_ready(&self, assignment: &Assignment) -> bool {
        self.operands.iter().flatten().all(|operand| match operand {
            Operand::Constant(known) => assignment.tensor(known).is_some(),
            Operand::Activation(_, lengths) => {
                lengths.iter().all(|&length| assignment.length(length).is_some())
            }
        })
    }

    /// If it holds, the assignment with the values that the node gives.
    fn check(
        &self,
        node: &proto::Node,
        context: &Context<'_>,
        mut assignment: Assignment,
    ) -> Option<Assignment> {
        let bind = |operand: &Operand| match operand {
            Operand::Constant(known) => assignment.tensor(known).cloned().map(Resolved::Constant),
            Operand::Activation(dtype, lengths) => {
                let dims: Vec<_> =
                    lengths.iter().map(|&length| assignment.length(length)).collect::<Option<_>>()?;
                TensorDesc::new(*dtype, &dims).ok().map(Resolved::Activation)
            }
        };
        let operands = self
            .operands
            .iter()
            .map(|operand| operand.as_ref().map_or(Some(None), |each| bind(each).map(Some)));
        let graph = operands
            .collect::<Option<Vec<_>>>()
            .and_then(|operands| import::alone(node, &operands, context).ok());
        self.expected.unify(&graph?, &mut assignment).then_some(assignment)
    }

    /// Whether `node` treats shapes as this guard's `own` node does. The values of weights have no bearing on that.
    fn covers(&self, own: &proto::Node, node: &proto::Node, operands: &[Option<Operand>]) -> bool {
        let is_alike = |(position, pair): (usize, (&Option<Operand>, &Option<Operand>))| match pair {
            (Some(Operand::Constant(Known::Fixed(a))), Some(Operand::Constant(Known::Fixed(b))))
                if a != b =>
            {
                let is_weights = (a.dtype().is_float() || a.dtype().is_int8())
                    && operands
                        .iter()
                        .flatten()
                        .all(|each| !matches!(each, Operand::Constant(Known::Variable(_))))
                    && !ops::find(node).known.contains(&position);
                is_weights && (a.dtype(), a.dims()) == (b.dtype(), b.dims())
            }
            (a, b) => a == b,
        };
        (&own.op_type, &own.domain, &own.attribute) == (&node.op_type, &node.domain, &node.attribute)
            && own.output.iter().map(String::is_empty).eq(node.output.iter().map(String::is_empty))
            && self.operands.len() == operands.len()
            && self.operands.iter().zip(operands).enumerate().all(is_alike)
    }
}

fn shape(variables: &mut Variables, [a, b]: [&TensorDesc; 2]) -> Vec<Length> {
    a.dims().iter().zip(b.dims()).map(|(&a, &b)| variables.length([a, b])).collect()
}

fn symbolic_operands(
    samples: &[Vec<Option<Resolved>>; 2],
    variables: &mut Variables,
) -> Option<Vec<Option<Operand>>> {
    let operand = |pair| match pair {
        (&None, &None) => Some(None),
        (Some(Resolved::Constant(a)), Some(Resolved::Constant(b))) => {
            Some(Some(Operand::Constant(variables.tensor([a, b]))))
        }
        (Some(Resolved::Activation(a)), Some(Resolved::Activation(b))) if a.rank() == b.rank() => {
            Some(Some(Operand::Activation(a.dtype(), shape(variables, [a, b]))))
        }
        _ => None,
    };
    samples[0].iter().zip(&samples[1]).map(operand).collect()
}

/// Finds the reads of constants that depend on the shapes, and that are data rather than part of a shape's arithmetic.
/// As inputs of the graph, they leave its structure and its weights the same for every shape.
fn lifted<'a>(stored: &'a proto::Graph, [a, b]: [&HashMap<&str, Resolved>; 2]) -> import::Lifted<'a> {
    let is_constant =
        |name: &str| [a, b].iter().all(|values| matches!(values.get(name), Some(Resolved::Constant(_))));
    let varies = |name: &str| is_constant(name) && a[name] != b[name];
    let outputs = stored.output.iter().map(|output| output.name.as_str()).filter(|name| varies(name));
    let mut lifted =
        import::Lifted { reads: outputs.map(|name| (None, name)).collect(), shape_constants: true };
    let mut needed = HashSet::new();
    for node in stored.node.iter().rev() {
        let operator = ops::find(node);
        let folds = node
            .output
            .iter()
            .any(|name| needed.contains(name.as_str()) || is_constant(name) && !varies(name));
        for (position, name) in node.input.iter().enumerate().take(operator.first_unread) {
            if folds || operator.known.contains(&position) {
                needed.insert(name.as_str());
            } else if varies(name) {
                lifted.reads.insert((node.output.first().map(String::as_str), name));
            }
        }
    }
    lifted
}
