//! Builds a [`Graph`] from a topologically sorted ONNX graph, one node at a time.

use std::collections::HashMap;

use super::inputs::Options;
use super::node::{self, Context, Node, label};
use super::{ops, proto};
use crate::error::{Error, Result, ensure, error};
use crate::graph::{Builder, Draft, Graph, Value};
use crate::tensor::{Tensor, TensorDesc};

/// Returns the graph, and the names of the inputs that became constants.
pub(super) fn graph<'a>(
    stored: &'a proto::Graph,
    inputs: impl Iterator<Item = (&'a str, TensorDesc)>,
    options: &Options,
    context: &Context<'_>,
) -> Result<(Graph, Vec<String>)> {
    let initializers = stored.initializer.iter().map(|tensor| (tensor.name.as_str(), Slot::Stored(tensor)));
    let mut importer = Importer { builder: Builder::new(), slots: initializers.collect(), context };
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
        importer.node(node)?;
    }
    for output in &stored.output {
        let value = importer.value(&output.name)?;
        importer.builder.output(&output.name, value)?;
    }
    // A draft drops the nodes that folding replaced, and the constants that problems now hold themselves.
    let (graph, _) = Draft::new(&importer.builder.finish()?).to_graph()?;
    context.budget.spend_on_later_folding(&graph)?;
    Ok((graph, baked))
}

/// What a value name of the ONNX graph refers to.
#[derive(Clone, Copy)]
enum Slot<'a> {
    /// An initializer that nothing has read yet.
    Stored(&'a proto::Tensor),
    Ready(Value),
    /// The node's optional output at this position, which is not implemented. Reading it is an error.
    Unsupported(&'a proto::Node, usize),
}

struct Importer<'a> {
    builder: Builder,
    slots: HashMap<&'a str, Slot<'a>>,
    context: &'a Context<'a>,
}

impl<'a> Importer<'a> {
    fn value(&mut self, name: &'a str) -> Result<Value> {
        // Sorting has checked that every name is written before it is read.
        match self.slots[name] {
            Slot::Ready(value) => Ok(value),
            Slot::Stored(stored) => {
                let tensor = self.context.initializer(stored);
                let tensor = tensor.map_err(|error| error.context(format_args!("initializer {name:?}")))?;
                let value = self.builder.name(name).constant(tensor)?;
                self.slots.insert(name, Slot::Ready(value));
                Ok(value)
            }
            Slot::Unsupported(node, position) => {
                Err(error!(Unsupported, "{}: its output {position} is not supported", label(node)))
            }
        }
    }

    fn node(&mut self, stored: &'a proto::Node) -> Result<()> {
        let operands =
            stored.input.iter().map(|name| (!name.is_empty()).then(|| self.value(name)).transpose());
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let results = self.results(stored, operands).map_err(|error| at_node(&error, stored))?;
        for (position, name) in stored.output.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let slot =
                results.get(position).map_or(Slot::Unsupported(stored, position), |&at| Slot::Ready(at));
            self.slots.insert(name, slot);
        }
        Ok(())
    }

    fn results(&mut self, stored: &proto::Node, operands: Vec<Option<Value>>) -> Result<Vec<Value>> {
        let mut node = Node::new(stored, operands, self.builder.name(node::name(stored)), self.context);
        let results = (ops::find(stored).import)(&mut node)?;
        node.check_all_read()?;
        results.into_iter().map(|result| node.fold(result)).collect()
    }
}

/// Prefixes an error with the node and its operator. The builder's own prefix, which lacks the operator, is removed.
fn at_node(error: &Error, stored: &proto::Node) -> Error {
    let message = error.to_string();
    let cause = message.strip_prefix(&format!("node {:?}: ", node::name(stored))).unwrap_or(&message);
    Error::new(error.kind(), cause).context(label(stored))
}

/// The names whose elements must be known at import, each with a node that needs them.
fn needed_at_import(nodes: &[proto::Node]) -> HashMap<&str, &proto::Node> {
    let mut needed = HashMap::new();
    for node in nodes.iter().rev() {
        let operator = ops::find(node);
        let later = node.output.iter().find_map(|name| needed.get(name.as_str()).copied());
        for (position, name) in node.input.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            if position >= operator.first_known {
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
