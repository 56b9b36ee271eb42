//! Turns a graph with local functions and `If` nodes into one flat list of nodes.
//!
//! A call is replaced by the function's body. An `If` is replaced by both of its branches, since its condition may depend
//! on shapes that are bound later. As in a dataflow graph, each value enters a branch through a `Switch`, and each result
//! leaves through a `Merge`. An import then skips whatever follows the switches of the branch that is not taken.

use std::collections::{HashMap, HashSet};

use prost::Message;

use super::node::{self, label};
use super::proto::{Attribute, Function, Graph, Node};
use crate::error::{Result, ensure, error};

/// The domain of `Switch` and `Merge`.
pub(super) const DOMAIN: &str = "qfuse.control_flow";

/// The deepest nesting of calls and branches.
const MAX_DEPTH: usize = 32;

/// The bytes that any model's calls may expand to. Each function's own size is allowed on top, twice.
const FREE_BYTES: usize = 1 << 28;

/// Roughly the memory of a decoded node, beyond its encoded size.
const NODE_BYTES: usize = 512;

pub(super) fn flatten(graph: &mut Graph, functions: &[Function]) -> Result<()> {
    let mut flattener = Flattener {
        functions: functions.iter().map(|each| ([&*each.domain, &each.name, &each.overload], each)).collect(),
        scopes: 0,
        bytes_left: FREE_BYTES + 2 * functions.iter().map(Message::encoded_len).sum::<usize>(),
    };
    flattener.flatten(graph, 0)
}

struct Flattener<'a> {
    functions: HashMap<[&'a str; 3], &'a Function>,
    /// The number of bodies and branches so far, which makes their local names unique.
    scopes: usize,
    bytes_left: usize,
}

impl Flattener<'_> {
    fn flatten(&mut self, graph: &mut Graph, depth: usize) -> Result<()> {
        ensure!(
            depth <= MAX_DEPTH,
            "functions or branches are recursive, or nested past the limit of {MAX_DEPTH}"
        );
        for node in std::mem::take(&mut graph.node) {
            let context = (depth == 0).then(|| label(&node));
            let added = match self.functions.get(&[&*node.domain, &node.op_type, &node.overload]).copied() {
                Some(function) => self.call(&node, function, graph, depth),
                None if node.op_type == "If" && node.is_standard() => self.branches(node, graph, depth),
                None => {
                    graph.node.push(node);
                    Ok(())
                }
            };
            added.map_err(|error| context.into_iter().fold(error, |error, label| error.context(label)))?;
        }
        Ok(())
    }

    fn call(&mut self, call: &Node, function: &Function, graph: &mut Graph, depth: usize) -> Result<()> {
        ensure!(
            call.input.len() <= function.input.len() && call.output.len() <= function.output.len(),
            "a call has more inputs or outputs than its function"
        );
        self.spend(function.encoded_len() + (function.node.len() + 1) * NODE_BYTES)?;
        let mut body = Graph { node: function.node.clone(), ..Graph::default() };
        self.bind_attributes(&mut body, &[&call.attribute, &function.defaults])?;
        self.flatten(&mut body, depth + 1)?;

        let scope = self.new_scope();
        let given = call.input.iter().map(String::as_str).chain(std::iter::repeat(""));
        let arguments: HashMap<_, _> = function.input.iter().map(String::as_str).zip(given).collect();
        let rename =
            |name: &str| arguments.get(name).map_or_else(|| format!("{name}{scope}"), |&given| given.into());
        append(graph, body, node::name(call), rename);
        for (local, result) in
            function.output.iter().zip(&call.output).filter(|(_, result)| !result.is_empty())
        {
            graph.node.push(Node {
                op_type: "Identity".into(),
                input: vec![rename(local)],
                output: vec![result.clone()],
                ..Node::default()
            });
        }
        Ok(())
    }

    /// Replaces each reference to a function's attribute by the first of that name in `given`, or else drops it.
    fn bind_attributes(&mut self, body: &mut Graph, given: &[&[Attribute]; 2]) -> Result<()> {
        for node in &mut body.node {
            for mut own in std::mem::take(&mut node.attribute) {
                if own.reference.is_empty() {
                    own.graph.as_deref_mut().map_or(Ok(()), |branch| self.bind_attributes(branch, given))?;
                    node.attribute.push(own);
                } else if let Some(value) =
                    given.iter().copied().flatten().find(|each| each.name == own.reference)
                {
                    self.spend(value.encoded_len())?;
                    node.attribute.push(Attribute { name: own.name, ..value.clone() });
                }
            }
        }
        Ok(())
    }

    fn branches(&mut self, mut choice: Node, graph: &mut Graph, depth: usize) -> Result<()> {
        ensure!(choice.input.len() == 1, "an If has one input, not {}", choice.input.len());
        let (name, condition) = (node::name(&choice).to_owned(), choice.input.remove(0));
        let mut merged = vec![Vec::new(); choice.output.len()];
        for (attribute, is_then) in [("then_branch", true), ("else_branch", false)] {
            let branch = choice
                .attribute
                .iter_mut()
                .find(|each| each.name == attribute)
                .and_then(|each| each.graph.take());
            let mut branch =
                *branch.ok_or_else(|| error!(Invalid, "the attribute {attribute:?} is missing"))?;
            ensure!(
                branch.output.len() == merged.len(),
                "its {attribute} has {} outputs",
                branch.output.len()
            );
            self.flatten(&mut branch, depth + 1)?;

            let scope = self.new_scope();
            let rename = |name: &str| format!("{name}{scope}");
            for outer in captured(&branch) {
                let side = Attribute::of_int("then", is_then.into());
                let switch =
                    control_node("Switch", &name, vec![outer.into(), condition.clone()], rename(outer));
                graph.node.push(Node { attribute: vec![side], ..switch });
            }
            merged.iter_mut().zip(&branch.output).for_each(|(both, result)| both.push(rename(&result.name)));
            append(graph, branch, &name, rename);
        }
        for (mut operands, result) in merged.into_iter().zip(choice.output) {
            operands.push(condition.clone());
            graph.node.push(control_node("Merge", &name, operands, result));
        }
        Ok(())
    }

    /// The suffix for the local names of one more body or branch.
    fn new_scope(&mut self) -> String {
        self.scopes += 1;
        format!("@{}", self.scopes)
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        let left = self.bytes_left.checked_sub(bytes);
        self.bytes_left = left
            .ok_or_else(|| error!(Unsupported, "calls expand past the limit of {} MiB", FREE_BYTES >> 20))?;
        Ok(())
    }
}

/// The names that a flat branch reads from the graphs around it, each once.
fn captured(branch: &Graph) -> Vec<&str> {
    let written = branch.node.iter().flat_map(|node| &node.output);
    let mut seen: HashSet<_> = written.chain(branch.initializer.iter().map(|tensor| &tensor.name)).collect();
    let read =
        branch.node.iter().flat_map(|node| &node.input).chain(branch.output.iter().map(|info| &info.name));
    read.filter(|&name| !name.is_empty() && seen.insert(name)).map(String::as_str).collect()
}

/// Moves the nodes and initializers of `inner`, which belongs to the node named `owner`, to the end of `graph`.
fn append(graph: &mut Graph, inner: Graph, owner: &str, rename: impl Fn(&str) -> String) {
    for mut node in inner.node {
        node.name = format!("{owner}/{}", node::name(&node));
        for name in node.input.iter_mut().chain(&mut node.output).filter(|name| !name.is_empty()) {
            *name = rename(name);
        }
        graph.node.push(node);
    }
    for mut tensor in inner.initializer {
        tensor.name = rename(&tensor.name);
        graph.initializer.push(tensor);
    }
}

fn control_node(op_type: &str, name: &str, input: Vec<String>, output: String) -> Node {
    let (op_type, domain) = (op_type.into(), DOMAIN.into());
    Node { name: name.into(), op_type, domain, input, output: vec![output], ..Node::default() }
}
