//! Finds out which nodes of a graph the importer takes, for an engine that runs the others itself.
//!
//! Each node is imported on trial, at sample shapes. The results of a node that is refused become further inputs.

use std::collections::{HashMap, HashSet};

use super::external::Folder;
use super::fold::Budget;
use super::inputs::{Dim, Input};
use super::node::{Context, Initializers};
use super::{import, model, ops, proto, support};
use crate::error::{Error, ErrorKind, Result, error};
use crate::graph::{Builder, Node, Value};
use crate::op::{Op, Operand};
use crate::tensor::TensorDesc;

/// The lengths that are tried for the open dimensions after an input's first, which is 1.
const SAMPLE_LENGTHS: [usize; 3] = [64, 224, 1];

/// What a supported node does with quantized values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// It holds a convolution or a matrix product.
    Product {
        has_quantized_weights: bool,
    },
    /// Its result is dequantized integers, perhaps reshaped or cast.
    Dequantize,
    Other,
}

/// For each node of a sorted graph, its role or why it is not supported.
///
/// `declared` has the type and shape of every value, as far as they are known.
pub(crate) fn probe(
    mut graph: proto::Graph,
    opsets: &[proto::OperatorSet],
    declared: &HashMap<String, proto::ValueInfo>,
) -> Vec<Result<Role>> {
    let opset = match ops::opset(opsets, &[], &graph.node) {
        Ok(opset) => opset,
        Err(error) => return vec![Err(error); graph.node.len()],
    };
    model::rewrite(&mut graph);
    let initializers = Initializers::default();
    let verdicts_at = |length| {
        let (folder, budget, has_shape_constants) = (Folder::of(None), Budget::new(), false.into());
        let context = Context { opset, folder, budget, initializers: &initializers, has_shape_constants };
        let mut trial = Trial::new(&graph, declared, context, length);
        Vec::from_iter(graph.node.iter().map(|node| trial.node(node)))
    };
    let mut verdicts = verdicts_at(SAMPLE_LENGTHS[0]);
    for length in &SAMPLE_LENGTHS[1..] {
        if verdicts.iter().any(|verdict| verdict.as_ref().is_err_and(may_suit_other_shapes)) {
            for (verdict, other) in verdicts.iter_mut().zip(verdicts_at(*length)) {
                if verdict.is_err() && other.is_ok() {
                    *verdict = other;
                }
            }
        }
    }
    verdicts
}

fn may_suit_other_shapes(error: &Error) -> bool {
    error.kind() == ErrorKind::Invalid
}

struct Trial<'a> {
    builder: Builder,
    context: Context<'a>,
    stored: HashMap<&'a str, &'a proto::Tensor>,
    declared: &'a HashMap<String, proto::ValueInfo>,
    /// The names that the outputs depend on.
    read: HashSet<&'a str>,
    values: HashMap<&'a str, Value>,
    /// The names whose shapes depend on a sample length.
    guessed: HashSet<&'a str>,
    length: usize,
}

impl<'a> Trial<'a> {
    fn new(
        graph: &'a proto::Graph,
        declared: &'a HashMap<String, proto::ValueInfo>,
        context: Context<'a>,
        length: usize,
    ) -> Self {
        let mut read = HashSet::from_iter(graph.output.iter().map(|output| output.name.as_str()));
        for node in graph.node.iter().rev() {
            if node.output.iter().any(|name| read.contains(name.as_str())) {
                read.extend(node.input.iter().map(String::as_str).filter(|name| !name.is_empty()));
            }
        }
        Self {
            builder: Builder::new(),
            context,
            stored: graph.initializer.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect(),
            declared,
            read,
            values: HashMap::new(),
            guessed: HashSet::new(),
            length,
        }
    }

    fn node(&mut self, node: &'a proto::Node) -> Result<Role> {
        // An import leaves out an unused node, such as the dequantize of weights that stay packed.
        if !node.output.iter().any(|name| self.read.contains(name.as_str())) {
            return Ok(Role::Other);
        }
        if ops::lookup(node).is_none() {
            return Err(error!(Unsupported, "the operator {} is not supported", support::full_name(node)));
        }
        let operand = |name: &'a String| (!name.is_empty()).then(|| self.value(name)).transpose();
        let operands: Vec<_> = node.input.iter().map(operand).collect::<Result<_>>()?;
        let (operands, results) = match self.import(node, &operands) {
            Ok(results) => (operands, results),
            Err(error) if may_suit_other_shapes(&error) => {
                self.import_reshaped(node, &operands).ok_or(error)?
            }
            Err(error) => return Err(error),
        };
        if let Some(at) = (results.len()..node.output.len()).find(|&at| self.read.contains(&*node.output[at]))
        {
            return Err(error!(Unsupported, "its output {at} is not supported"));
        }
        let names = node.output.iter().map(String::as_str);
        self.values.extend(names.clone().zip(results.iter().copied()));
        if node.input.iter().any(|name| self.guessed.contains(name.as_str())) {
            self.guessed.extend(names);
        }
        Ok(self.role(&operands, results))
    }

    /// A name that no supported node has written is an initializer, or else an input.
    fn value(&mut self, name: &'a str) -> Result<Value> {
        if let Some(&value) = self.values.get(name) {
            return Ok(value);
        }
        let value = match self.stored.get(name) {
            Some(stored) => self.builder.constant(self.context.initializer(stored)?)?,
            None => {
                let Input { dtype, dims, .. } = Input::declared(&self.declared[name])?;
                let dims = dims.unwrap_or_else(|| vec![Dim::Symbol(String::new()); 4]);
                let length = |(axis, dim): (usize, &Dim)| match *dim {
                    Dim::Fixed(length) => length,
                    Dim::Symbol(_) => {
                        self.guessed.insert(name);
                        if axis == 0 { 1 } else { self.length }
                    }
                };
                let dims = Vec::from_iter(dims.iter().enumerate().map(length));
                self.builder.input(name, dtype, &dims)?
            }
        };
        self.values.insert(name, value);
        Ok(value)
    }

    fn import(&mut self, node: &proto::Node, operands: &[Option<Value>]) -> Result<Vec<Value>> {
        import::results(node, operands.to_vec(), &mut self.builder, None, &self.context)
    }

    /// Looks for a shape of one guessed operand that suits the others, as a convolution's source must suit its weights.
    /// Gives the operands that were imported, and the results.
    fn import_reshaped(
        &mut self,
        node: &proto::Node,
        operands: &[Option<Value>],
    ) -> Option<(Vec<Option<Value>>, Vec<Value>)> {
        let descs = Vec::from_iter(operands.iter().flatten().map(|&value| *self.built(value).desc()));
        for (position, (name, operand)) in node.input.iter().zip(operands).enumerate() {
            let is_guessed =
                |&value: &Value| self.guessed.contains(&**name) && self.builder.depends_on_input(value);
            let Some(own) = operand.filter(is_guessed).map(|value| *self.built(value).desc()) else {
                continue;
            };
            for dims in other_shapes(&own, &descs) {
                let mut operands = operands.to_vec();
                operands[position] = Some(self.builder.input(name, own.dtype(), &dims).ok()?);
                if let Ok(results) = self.import(node, &operands) {
                    return Some((operands, results));
                }
            }
        }
        None
    }

    /// Looks through what the import has added between a node's operands and its results.
    fn role(&self, operands: &[Option<Value>], results: Vec<Value>) -> Role {
        let is_dequantized = results.first().is_some_and(|&result| self.is_dequantized(result));
        let mut role = if is_dequantized { Role::Dequantize } else { Role::Other };
        let (mut seen, mut pending) =
            (HashSet::<Value>::from_iter(operands.iter().flatten().copied()), results);
        while let Some(value) = pending.pop() {
            if !seen.insert(value) {
                continue;
            }
            let node = self.built(value);
            if let Some((_, weights, _)) = node.problem().and_then(|problem| problem.op().product()) {
                if weights.dtype().is_int8() || self.reads_quantized(node, weights) {
                    return Role::Product { has_quantized_weights: true };
                }
                role = Role::Product { has_quantized_weights: false };
            }
            pending.extend(node.inputs());
        }
        role
    }

    fn reads_quantized(&self, node: &Node, operand: &Operand) -> bool {
        operand.quantization.is_some()
            || node.input_of(operand).is_some_and(|value| self.is_dequantized(value))
    }

    fn is_dequantized(&self, mut value: Value) -> bool {
        while self.built(value).dtype().is_float() {
            let node = self.built(value);
            let source = match node.problem().map(|problem| (problem.op(), problem.post_ops())) {
                Some((Op::Pointwise { src }, [])) if src.quantization.is_some() => return true,
                Some((Op::Pointwise { src } | Op::Resample { src, .. }, [])) => node.input_of(src),
                Some(_) => None,
                None => node.inputs().first().copied(),
            };
            let Some(source) = source else { break };
            value = source;
        }
        false
    }

    fn built(&self, value: Value) -> &Node {
        self.builder.node(value).expect("a trial has only one graph")
    }
}

/// The shape of each operand, and `own` with one of their lengths along one axis.
fn other_shapes(own: &TensorDesc, operands: &[TensorDesc]) -> Vec<Vec<usize>> {
    let mut shapes = Vec::from_iter(operands.iter().map(|desc| desc.dims().to_vec()));
    for &length in operands.iter().filter(|&desc| desc != own).flat_map(TensorDesc::dims) {
        for axis in 0..own.rank() {
            let mut dims = own.dims().to_vec();
            dims[axis] = length;
            shapes.extend(Some(dims).filter(|dims| !shapes.contains(dims)));
        }
    }
    shapes
}
