//! The result of fusion, and the map from its nodes back to the original graph.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use crate::error::{Result, ensure};
use crate::graph::{Builder, Computation, Graph, Node, NodeKind, Value, ViewOp};
use crate::op::{Op, Operand, Problem, Unary};
use crate::tensor::{DType, Quant, Tensor, TensorDesc};

/// A rewritten graph, with what was left unfused and where each node came from.
#[derive(Clone, Debug)]
pub struct Fused {
    pub(super) graph: Graph,
    pub(super) declined: Vec<Declined>,
    pub(super) original: Graph,
    /// One for each node of `graph`.
    pub(super) origins: Vec<Origin>,
    /// Maps each original node that was removed as a duplicate to the equal node that was kept.
    pub(super) duplicates: HashMap<Value, Value>,
    /// For each merged projection, the slices that hold the original products, and the joined weights. Holding the
    /// weights lets another shape of the same model reuse them.
    pub(super) concatenations: HashMap<Value, (Vec<Value>, Arc<Tensor>)>,
    /// Slices of weights. Holding them lets another shape of the same model reuse them.
    pub(super) _cached: Vec<Arc<Tensor>>,
    /// The type that `F32` activations are stored in.
    pub(super) float: DType,
    pub(super) attempts: usize,
}

/// A fusion that was not made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Declined {
    /// The name of the node that stayed as it was.
    pub node: String,
    /// The name of the rule that matched it.
    pub rule: String,
    /// Why the rule was not applied.
    pub reason: String,
}

/// The original value that a value of the fused graph holds.
///
/// Their types differ where a quantization moved, where `S8` and `U8` were swapped, and where floats were narrowed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Origin {
    /// A value of [`Fused::original`].
    pub value: Value,
    /// If set, the fused value is the original one quantized this way; a swap of `S8` and `U8` has a scale of 1.
    /// Otherwise it is the original one, cast.
    pub quant: Option<Quant>,
    /// The reshapes, transposes and expansions that turn the fused value into the original one, in order.
    pub views: Vec<ViewOp>,
}

impl Fused {
    /// The rewritten graph. Its inputs and outputs have the original's names, order, types and shapes.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The graph as written, except that a 16-bit model's squares and their sums are `F32`, that products read
    /// dequantized factors from before a rounding to a 16-bit float, that they read 16-bit integers byte by byte, and
    /// that a linear layer of floats reads constant 8-bit weights from before their dequantize.
    pub fn original(&self) -> &Graph {
        &self.original
    }

    /// The fusions that were not made, each with its reason.
    pub fn declined(&self) -> &[Declined] {
        &self.declined
    }

    /// How many times a rule was tried on a node. Unlike a time, this measure of the fuser's work is deterministic.
    pub fn attempts(&self) -> usize {
        self.attempts
    }

    /// What a value of the rewritten graph holds. Merged projections report the first; each slice has its own origin.
    pub fn origin(&self, value: Value) -> &Origin {
        &self.origins[value.index()]
    }

    /// The original nodes that a node of the rewritten graph stands for, in their order.
    ///
    /// These are all the nodes between the origins of its inputs and its own, so several may share a dequantize.
    pub fn replaced(&self, value: Value) -> Vec<Value> {
        let given: BTreeSet<_> =
            self.graph[value].inputs().iter().map(|&input| self.origin(input).value).collect();
        let parts = if self.is_part(value) { Vec::new() } else { self.parts(value) };
        let mut stack: Vec<_> = parts.iter().map(|&part| self.origin(part).value).collect();
        let mut found = BTreeSet::new();
        while let Some(next) = stack.pop() {
            if !given.contains(&next) && found.insert(next) {
                stack.extend(self.original_inputs(next));
            }
        }
        found.into_iter().collect()
    }

    /// The [`replaced`](Self::replaced) nodes as a graph of their own, to check a rewritten node against.
    ///
    /// Its inputs are the node's, in order, and its one output is the node's value, all in the types that the
    /// rewritten graph stores them in: where an [`Origin`] differs, a conversion is part of this graph.
    pub fn as_written(&self, value: Value) -> Result<Graph> {
        self.as_written_to(value, self.graph[value].dtype())
    }

    /// As [`as_written`](Self::as_written), with the result stored as `dtype`.
    pub(super) fn as_written_to(&self, value: Value, dtype: DType) -> Result<Graph> {
        let (node, mut builder) = (&self.graph[value], Builder::new());
        if self.is_part(value) {
            let whole = self.graph[node.inputs()[0]].desc();
            let whole = builder.input("0", whole.dtype(), whole.dims())?;
            let part = builder.copy(node, vec![whole]);
            builder.output(node.name(), part)?;
            return builder.finish();
        }
        let mut copies = BTreeMap::new();
        for (position, &input) in node.inputs().iter().enumerate() {
            let (stored, origin) = (self.graph[input].desc(), self.origin(input));
            let given = builder.input(position.to_string(), stored.dtype(), stored.dims())?;
            let written = self.decode(&mut builder, given, origin)?;
            // If two inputs hold the same original value, prefer the one that needed no conversion.
            if written == given || !copies.contains_key(&origin.value) {
                copies.insert(origin.value, written);
            }
        }
        let originals = self.replaced(value);
        let is_product =
            |each: &&Value| self.original[**each].problem().is_some_and(|it| it.op().product().is_some());
        // Narrow floats also round an attention's probabilities, which are the source of its second product.
        let reads_narrowed = originals.iter().rfind(is_product).filter(|_| self.narrows_probabilities(value));
        for &original in &originals {
            let replaced = &self.original[original];
            ensure!(
                *replaced.kind() != NodeKind::Input,
                "node {:?} no longer depends on the input {:?}",
                node.name(),
                replaced.name()
            );
            let mut inputs: Vec<_> = self.original_inputs(original).map(|input| copies[&input]).collect();
            if reads_narrowed == Some(&original) {
                let (wide, narrow) = (builder.node(inputs[0])?.dtype(), builder.cast(inputs[0], self.float)?);
                inputs[0] = builder.cast(narrow, wide)?;
            }
            let copy = match self.narrowed_weight_only(value, replaced) {
                Some(mut product) => {
                    // Its source is its first input. Reading that as the kernel does allows for the same roundings of weights.
                    inputs[0] = builder.cast(inputs[0], self.float)?;
                    product.op.operands_mut()[0].desc = *builder.node(inputs[0])?.desc();
                    builder.copy(&Node::compute(replaced.name(), product)?, inputs)
                }
                None => builder.copy(replaced, inputs),
            };
            copies.insert(original, copy);
        }
        let mut results = Vec::new();
        for part in self.parts(value) {
            let origin = self.origin(part);
            results.push(encode(
                &mut builder,
                copies[&origin.value],
                origin,
                &self.graph[part].desc().with_dtype(dtype),
            )?);
        }
        let result =
            if let [only] = results[..] { only } else { builder.concat(&results, node.desc().rank() - 1)? };
        builder.output(node.name(), result)?;
        builder.finish()
    }

    /// The graph before and after fusion, side by side, in Graphviz's language.
    pub fn to_dot(&self) -> String {
        let cluster = |name: &str, graph: &Graph| {
            format!("subgraph cluster_{name} {{\n  label=\"{name}\";\n{}}}\n", graph.dot_statements(name))
        };
        format!("digraph {{\n{}{}}}\n", cluster("before", &self.original), cluster("after", &self.graph))
    }

    /// Adds the nodes that recover the original value from the `stored` one of the rewritten graph.
    fn decode(&self, builder: &mut Builder, stored: Value, origin: &Origin) -> Result<Value> {
        let viewed = origin.views.iter().try_fold(stored, |value, view| builder.view(value, view.clone()))?;
        let src = with_quant(builder.operand(viewed)?, origin.quant);
        convert(builder, viewed, src, (*self.original[origin.value].desc()).into())
    }

    /// The slices of `value` if it is a merged projection, and otherwise `value` itself.
    pub(super) fn parts(&self, value: Value) -> Vec<Value> {
        self.concatenations.get(&value).map_or_else(|| vec![value], |(parts, _)| parts.clone())
    }

    fn narrows_probabilities(&self, value: Value) -> bool {
        let Some(Op::Attention(attention)) = self.graph[value].problem().map(Problem::op) else {
            return false;
        };
        attention.probabilities.last() == Some(&Unary::Narrow(self.float).into())
    }

    /// The computation of an `original` weight-only product of `F32`, if the node that replaced it reads narrowed floats.
    fn narrowed_weight_only(&self, value: Value, original: &Node) -> Option<Computation> {
        let source_type = |node: &Node| {
            let op = node.problem()?.op();
            op.quantized_weights().and(node.input_of(op.operands()[0])).map(|_| op.operands()[0].dtype())
        };
        let is_narrowed =
            source_type(original)? == DType::F32 && source_type(&self.graph[value])? != DType::F32;
        original.computation().filter(|_| is_narrowed)
    }

    fn is_part(&self, value: Value) -> bool {
        self.graph[value].inputs().first().is_some_and(|whole| self.concatenations.contains_key(whole))
    }

    fn original_inputs(&self, value: Value) -> impl Iterator<Item = Value> {
        self.original[value].inputs().iter().map(|input| *self.duplicates.get(input).unwrap_or(input))
    }
}

fn with_quant(operand: Operand, quant: Option<Quant>) -> Operand {
    Operand { quantization: quant.map(Into::into), ..operand }
}

/// The inverse of [`Fused::decode`]: adds the nodes that turn the `written` original value into the stored `desc`.
fn encode(builder: &mut Builder, written: Value, origin: &Origin, desc: &TensorDesc) -> Result<Value> {
    let (mut dims, mut inverses) = (*desc, Vec::new());
    for view in &origin.views {
        if let ViewOp::Expand(_) = view {
            // An expansion is undone by taking the first of its repeats.
            let cut = |(axis, &len): (usize, &usize)| ViewOp::Slice { axis, start: 0, len, step: 1 };
            inverses.extend(dims.dims().iter().enumerate().map(cut));
        }
        inverses.extend(view.inverse(dims.dims()));
        dims = TensorDesc::new(desc.dtype(), &view.result_dims(&dims)?)?;
    }
    let unviewed = inverses.into_iter().try_rfold(written, |value, view| builder.view(value, view))?;
    convert(builder, unviewed, builder.operand(unviewed)?, with_quant((*desc).into(), origin.quant))
}

/// Converts `value`, read as `src`, to the type and quantization of `dst`.
fn convert(builder: &mut Builder, value: Value, src: Operand, dst: Operand) -> Result<Value> {
    if src.dtype() == dst.dtype() && src.quantization == dst.quantization {
        return Ok(value);
    }
    builder.compute(Op::Pointwise { src }, Vec::new(), dst)
}

impl fmt::Display for Declined {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.node, self.reason)
    }
}
