//! Builds a [`Graph`] from a topologically sorted ONNX graph, one node at a time.

use std::collections::{HashMap, HashSet};

use super::fold::{Budget, Evaluator};
use super::inputs::Options;
use super::node::{self, Context, Derived, Node, label};
use super::{flatten, ops, proto};
use crate::error::{Error, Result, ensure, error};
use crate::graph::{Builder, Draft, Graph, Value};
use crate::tensor::{Tensor, TensorDesc};

/// What the importer knows of a value.
#[derive(Clone, PartialEq)]
pub(super) enum Resolved {
    Constant(Tensor),
    Activation(TensorDesc),
}

/// The constants that become further graph inputs.
#[derive(Default)]
pub(super) struct Lifted<'a> {
    /// Each is the reading node's first output, or `None` for an output of the model, and the constant's name.
    pub reads: HashSet<(Option<&'a str>, &'a str)>,
    /// Whether [shape constants](Node::shape_constant) do too.
    pub shape_constants: bool,
}

pub(super) struct Outcome<'a> {
    pub graph: Graph,
    /// The names of the inputs that became constants.
    pub baked: Vec<String>,
    /// The values of the lifted constants, which are the graph's last inputs.
    pub derived: Vec<Tensor>,
    /// Whether any node has added a [shape constant](Node::shape_constant).
    pub has_shape_constants: bool,
    pub values: HashMap<&'a str, Resolved>,
}

impl Outcome<'_> {
    /// What a node of the model was given, for [`alone`].
    pub fn operands_of(&self, node: &proto::Node, lifted: &Lifted<'_>) -> Result<Vec<Option<Resolved>>> {
        let operand = |name: &String| match self.values.get(name.as_str()) {
            Some(Resolved::Constant(tensor)) if is_lifted(lifted, Some(node), name) => {
                Ok(Some(Resolved::Activation(TensorDesc::new(tensor.dtype(), tensor.dims())?)))
            }
            resolved => Ok(resolved.cloned()),
        };
        node.input.iter().map(operand).collect()
    }
}

fn is_lifted(lifted: &Lifted<'_>, reader: Option<&proto::Node>, name: &str) -> bool {
    lifted.reads.contains(&(reader.and_then(|node| node.output.first()).map(String::as_str), name))
}

pub(super) fn graph<'a>(
    stored: &'a proto::Graph,
    inputs: impl Iterator<Item = (&'a str, TensorDesc)>,
    options: &Options,
    lifted: &Lifted<'_>,
    context: &Context<'_>,
) -> Result<Outcome<'a>> {
    let initializers = stored.initializer.iter().map(|tensor| (tensor.name.as_str(), Slot::Stored(tensor)));
    let mut importer =
        Importer { builder: Builder::new(), slots: initializers.collect(), derived: Vec::new() };
    let (needed, mut baked) = (needed_at_import(&stored.node), Vec::new());
    for (name, desc) in inputs {
        let value = if let Some(reader) = needed.get(name) {
            baked.push(name.to_owned());
            let tensor = baked_value(options.values.get(name), desc, reader)
                .map_err(|error| error.context(format_args!("input {name:?}")))?;
            context.budget.earn(desc.len());
            importer.builder.name(name).constant(tensor)?
        } else {
            importer.builder.input(name, desc.dtype(), desc.dims())?
        };
        importer.slots.insert(name, Slot::Ready(value));
    }
    for node in &stored.node {
        importer.node(node, lifted, context)?;
    }
    for output in &stored.output {
        let value = importer.value(&output.name, is_lifted(lifted, None, &output.name), context)?;
        importer.builder.output(&output.name, value)?;
    }
    let values = importer.resolved(|name| needed.contains_key(name))?;
    let graph = without_dead_nodes(importer.builder)?;
    context.budget.spend_on_later_folding(&graph)?;
    let derived = importer.derived.into_iter().map(|each| each.tensor).collect();
    Ok(Outcome { graph, baked, derived, has_shape_constants: context.has_shape_constants.get(), values })
}

/// Imports one node as a graph of its own, with an input for each activation and an output for each result.
/// Each shape constant is both: an input in the computation, and an output that gives its elements.
pub(super) fn alone(
    stored: &proto::Node,
    operands: &[Option<Resolved>],
    context: &Context<'_>,
) -> Result<Graph> {
    let mut builder = Builder::new();
    builder.name(node::name(stored));
    let add = |(position, operand): (usize, &Option<Resolved>)| match operand {
        Some(Resolved::Constant(tensor)) => builder.constant(tensor.clone()).map(Some),
        Some(Resolved::Activation(desc)) => {
            builder.input(position.to_string(), desc.dtype(), desc.dims()).map(Some)
        }
        None => Ok(None),
    };
    let operands = operands.iter().enumerate().map(add).collect::<Result<_>>()?;
    let mut derived = Vec::new();
    let mut outputs = results(stored, operands, &mut builder, Some(&mut derived), context)?;
    for Derived { tensor, .. } in derived {
        outputs.push(builder.constant(tensor)?);
    }
    for (position, output) in outputs.into_iter().enumerate() {
        builder.output(position.to_string(), output)?;
    }
    without_dead_nodes(builder)
}

/// Drops the nodes that folding replaced, and the constants that problems now hold themselves.
fn without_dead_nodes(builder: Builder) -> Result<Graph> {
    Ok(Draft::new(&builder.finish()?).to_graph()?.0)
}

/// What a value name of the ONNX graph refers to.
#[derive(Clone, Copy)]
enum Slot<'a> {
    /// An initializer that nothing has read yet.
    Stored(&'a proto::Tensor),
    Ready(Value),
    /// The node's optional output at this position, which is not implemented. Reading it is an error.
    Unsupported(&'a proto::Node, usize),
    /// A value of a branch that is not taken.
    Skipped,
}

struct Importer<'a> {
    builder: Builder,
    slots: HashMap<&'a str, Slot<'a>>,
    derived: Vec<Derived>,
}

impl<'a> Importer<'a> {
    fn value(&mut self, name: &'a str, is_lifted: bool, context: &Context<'_>) -> Result<Value> {
        // Sorting has checked that every name is written before it is read.
        match self.slots[name] {
            Slot::Ready(value) if is_lifted => self.lift(name, value),
            Slot::Ready(value) => Ok(value),
            Slot::Stored(stored) => {
                let tensor = context.initializer(stored);
                let tensor = tensor.map_err(|error| error.context(format_args!("initializer {name:?}")))?;
                let value = self.builder.name(name).constant(tensor)?;
                self.slots.insert(name, Slot::Ready(value));
                Ok(value)
            }
            Slot::Unsupported(node, position) => {
                Err(error!(Unsupported, "{}: its output {position} is not supported", label(node)))
            }
            Slot::Skipped => Err(error!(Invalid, "{name:?} belongs to a branch that is not taken")),
        }
    }

    fn lift(&mut self, name: &'a str, value: Value) -> Result<Value> {
        if let Some(same) = self.derived.iter().find(|each| each.name.as_deref() == Some(name)) {
            return Ok(same.input);
        }
        // It is no longer a constant if something that it is computed from was lifted.
        let Some(tensor) = self.builder.node(value)?.as_constant().cloned() else { return Ok(value) };
        let input = self.builder.input(name, tensor.dtype(), tensor.dims())?;
        self.derived.push(Derived { name: Some(name.to_owned()), input, tensor });
        Ok(input)
    }

    /// What is known of each name. One that `is_needed` at import is computed, even if it was not folded.
    fn resolved(&self, is_needed: impl Fn(&str) -> bool) -> Result<HashMap<&'a str, Resolved>> {
        let ready = self.slots.iter().filter_map(|(&name, slot)| match *slot {
            Slot::Ready(value) => Some((name, value)),
            _ => None,
        });
        let budget = Budget::new();
        let mut evaluator = Evaluator::new(&self.builder, &budget);
        let resolve = |(name, value)| {
            let node = self.builder.node(value)?;
            let tensor = match node.as_constant() {
                None if is_needed(name) => evaluator.known(value)?,
                constant => constant.cloned(),
            };
            Ok((name, tensor.map_or(Resolved::Activation(*node.desc()), Resolved::Constant)))
        };
        ready.map(resolve).collect()
    }

    fn node(&mut self, stored: &'a proto::Node, lifted: &Lifted<'_>, context: &Context<'_>) -> Result<()> {
        let is_control_flow = stored.domain == flatten::DOMAIN;
        let is_skipped = |name: &String| matches!(self.slots.get(name.as_str()), Some(Slot::Skipped));
        if !is_control_flow && stored.input.iter().any(is_skipped) {
            let outputs = stored.output.iter().filter(|name| !name.is_empty());
            self.slots.extend(outputs.map(|name| (name.as_str(), Slot::Skipped)));
            return Ok(());
        }
        let names: Vec<_> = stored
            .input
            .iter()
            .map(|name| Some(name).filter(|name| !name.is_empty() && !is_skipped(name)))
            .collect();
        let mut value = |name: &'a String| self.value(name, is_lifted(lifted, Some(stored), name), context);
        let operands =
            names.into_iter().map(|name| name.map(&mut value).transpose()).collect::<Result<_>>()?;
        let derived = lifted.shape_constants.then_some(&mut self.derived);
        let results = results(stored, operands, &mut self.builder, derived, context)
            .map_err(|error| at_node(&error, stored))?;
        for (position, name) in stored.output.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let absent = if is_control_flow { Slot::Skipped } else { Slot::Unsupported(stored, position) };
            let slot = results.get(position).map_or(absent, |&at| Slot::Ready(at));
            self.slots.insert(name, slot);
        }
        Ok(())
    }
}

pub(super) fn results(
    stored: &proto::Node,
    operands: Vec<Option<Value>>,
    builder: &mut Builder,
    derived: Option<&mut Vec<Derived>>,
    context: &Context<'_>,
) -> Result<Vec<Value>> {
    let mut node = Node::new(stored, operands, builder.name(node::name(stored)), derived, context);
    let results = (ops::find(stored).import)(&mut node)?;
    node.check_all_read()?;
    results.into_iter().map(|result| node.fold(result)).collect()
}

/// Prefixes an error with the node and its operator. The builder's own prefix, which lacks the operator, is removed.
fn at_node(error: &Error, stored: &proto::Node) -> Error {
    let message = error.to_string();
    let cause = message.strip_prefix(&format!("node {:?}: ", node::name(stored))).unwrap_or(&message);
    Error::new(error.kind(), cause).context(label(stored))
}

/// The names whose elements must be known at import, each with a node that needs them.
pub(super) fn needed_at_import(nodes: &[proto::Node]) -> HashMap<&str, &proto::Node> {
    let mut needed = HashMap::new();
    for node in nodes.iter().rev() {
        let operator = ops::find(node);
        let later = node.output.iter().find_map(|name| needed.get(name.as_str()).copied());
        for (position, name) in node.input.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            if operator.known.contains(&position) {
                needed.insert(name.as_str(), node);
            } else if let Some(later) = later.filter(|_| position < operator.first_unread) {
                needed.insert(name.as_str(), later);
            }
        }
    }
    needed
}

fn baked_value(given: Option<&Tensor>, desc: TensorDesc, reader: &proto::Node) -> Result<Tensor> {
    let rule = "which must be given when the model is loaded";
    let tensor = given.ok_or_else(|| error!(Invalid, "{} depends on its value, {rule}", label(reader)))?;
    ensure!(tensor.dtype() == desc.dtype(), "its value is {}, but the model expects {desc}", tensor.desc());
    Ok(tensor.clone())
}
