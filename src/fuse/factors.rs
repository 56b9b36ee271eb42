//! Rewrites the products whose factors are 8-bit integers at heart, but do not come straight from an 8-bit dequantize.
//! Afterwards they do, so the rules make integer products of them.
//!
//! - A factor that was dequantized and then rounded to `F16` or `BF16` is read from before that rounding.
//! - A factor of 16-bit integers is split into its two bytes, and the product becomes a sum of two.
//!
//! This is a pass and not a rule, because its result is the graph that fused steps are verified against.

use std::collections::HashMap;

use super::pattern::{converted, dequantized, selects};
use crate::error::Result;
use crate::graph::{Builder, Computation, Draft, Graph, Int16, Node, NodeKind, Value};
use crate::op::{Binary, Op, Operand, Problem, Unary};
use crate::tensor::{DType, Quant};

/// Returns the graph with such products rewritten. Its values keep their numbers only if there are none.
pub(super) fn expose_integers(graph: &Graph) -> Result<Graph> {
    let is_hidden = |node: &Node| {
        let follows_dequantize = |&input: &Value| graph[input].problem().and_then(dequantized).is_some();
        (is_float_cast(node) && node.inputs().iter().any(follows_dequantize))
            || Int16::dequantized_by(graph, node).is_some()
    };
    if !graph.nodes().any(|(_, node)| is_hidden(node)) {
        return Ok(graph.clone());
    }
    let mut pass = Pass { builder: Builder::new(), copies: Vec::new(), bytes: HashMap::new() };
    for (_, node) in graph.nodes() {
        pass.builder.name(node.name());
        let copy = pass.node(graph, node)?;
        pass.copies.push(copy);
    }
    for port in graph.outputs() {
        pass.builder.output(&port.name, pass.copies[port.value.index()].value)?;
    }
    Ok(Draft::new(&pass.builder.finish()?).to_graph()?.0)
}

/// What a value of the old graph has become.
#[derive(Clone)]
struct Copied {
    value: Value,
    /// `F32` values whose sum is `value` before any 16-bit rounding. Each is a dequantize of 8-bit integers, or moves or
    /// selects the elements of one. There are none if the value is not of that kind.
    parts: Vec<Value>,
    /// The type and the quantization of those integers, if every element is one of their 256 real values.
    levels: Option<(DType, Quant)>,
}

impl Copied {
    fn plain(value: Value) -> Self {
        Self { value, parts: Vec::new(), levels: None }
    }
}

struct Pass {
    builder: Builder,
    /// One for each node of the old graph so far.
    copies: Vec<Copied>,
    /// The two bytes of each tensor of 16-bit integers that has been split.
    bytes: HashMap<Value, [Value; 2]>,
}

impl Pass {
    fn node(&mut self, graph: &Graph, node: &Node) -> Result<Copied> {
        if *node.kind() == NodeKind::Input {
            return self.builder.input(node.name(), node.dtype(), node.dims()).map(Copied::plain);
        }
        let inputs: Vec<_> = node.inputs().iter().map(|input| self.copies[input.index()].clone()).collect();
        let value = self.builder.copy(node, inputs.iter().map(|input| input.value).collect());
        if let Some(src) = node.problem().and_then(dequantized) {
            let levels = src.fixed_quant().map(|quant| (src.dtype(), quant));
            return Ok(Copied { value, parts: vec![value], levels });
        }
        if let Some((dtype, quant)) = Int16::dequantized_by(graph, node) {
            let parts = self.dequantized_bytes(inputs[0].value, dtype, quant)?;
            return Ok(Copied { parts, ..Copied::plain(value) });
        }
        let rewritten = match (node.problem(), inputs.first()) {
            (_, None) => None,
            (_, Some(source)) if is_float_cast(node) => Some(Copied { value, ..source.clone() }),
            (Some(problem), _) if problem.op().product().is_some() => self.product(node)?.map(Copied::plain),
            (Some(problem), Some(source)) if !moves(problem) => {
                self.quantize(node, source).map(Copied::plain)
            }
            _ => self.moved(node, value, &inputs)?,
        };
        Ok(rewritten.unwrap_or(Copied::plain(value)))
    }

    fn dequantized_bytes(&mut self, stored: Value, dtype: Int16, quant: Quant) -> Result<Vec<Value>> {
        let bytes = match self.bytes.get(&stored) {
            Some(&bytes) => bytes,
            None => self.builder.split_bytes(stored, dtype)?,
        };
        self.bytes.insert(stored, bytes);
        let pairs = bytes.into_iter().zip(dtype.quants_of_bytes(quant));
        pairs.map(|(byte, quant)| self.builder.dequantize(byte, quant)).collect()
    }

    /// Applies a view, a selection or a gather to the parts of its sources. A rounding commutes with those, so it moves
    /// below them, and they can then work on the integers.
    fn moved(&mut self, node: &Node, copy: Value, inputs: &[Copied]) -> Result<Option<Copied>> {
        let is_float = |input: &&Copied| self.builder.node(input.value).is_ok_and(|it| it.dtype().is_float());
        let sources: Vec<_> = inputs.iter().filter(is_float).collect();
        let parts = match node.as_view() {
            _ if sources.is_empty() => return Ok(None),
            _ if sources.iter().all(|source| source.parts == [source.value]) => vec![copy],
            Some(view) => {
                let viewed = sources[0].parts.iter().map(|&part| self.builder.view(part, view.clone()));
                viewed.collect::<Result<_>>()?
            }
            None if sources.iter().all(|source| source.parts.len() == 1) => {
                let mut computation = self.reading(node, |source| source.parts.first().copied())?;
                computation.dst = node.desc().with_dtype(DType::F32).into();
                vec![self.compute(computation)?]
            }
            None => return Ok(None),
        };
        let value = match parts[..] {
            [part] if sources.iter().all(|source| self.is_rounded_once(source, node.dtype())) => {
                self.builder.cast(part, node.dtype())?
            }
            _ => copy,
        };
        let adds_values = node.problem().is_some_and(|problem| match problem.op() {
            Op::Resample { fill, .. } => *fill != 0.0,
            op => matches!(op, Op::Concat { .. }),
        });
        Ok(Some(Copied { value, parts, levels: sources[0].levels.filter(|_| !adds_values) }))
    }

    /// Whether the value is its only part, cast to `dtype`.
    fn is_rounded_once(&self, source: &Copied, dtype: DType) -> bool {
        let is_cast =
            |node: &Node| is_float_cast(node) && node.dtype() == dtype && node.inputs() == source.parts;
        self.builder.node(source.value).is_ok_and(is_cast)
    }

    /// Has a quantize read from before a 16-bit rounding, if that changes its result for none of the 256 values.
    fn quantize(&mut self, node: &Node, source: &Copied) -> Option<Value> {
        let (problem, (dtype, quant)) = (node.problem()?, source.levels?);
        let (src, dst) = (converted(problem)?, problem.dst());
        let target = dst.quantization.as_ref().and(dst.fixed_quant())?;
        let is_unchanged = dtype.range()?.map(|stored| quant.dequantize(stored as i32)).all(|real| {
            target.quantize(Unary::Narrow(src.dtype()).apply(real), dst.dtype())
                == target.quantize(real, dst.dtype())
        });
        if !is_unchanged || !self.is_rounded_once(source, src.dtype()) {
            return None;
        }
        self.builder.quantize(source.parts[0], dst.dtype(), target).ok()
    }

    /// The product of the factors' parts, if both have parts and at most one has two.
    fn product(&mut self, node: &Node) -> Result<Option<Value>> {
        let mut product = self.reading(node, |_| None)?;
        let Some((src, weights, _)) = node.problem().and_then(|problem| problem.op().product()) else {
            return Ok(None);
        };
        let parts = |factor| node.input_of(factor).map(|input| self.copies[input.index()].parts.clone());
        match (parts(src).as_deref(), parts(weights).as_deref()) {
            (Some(&[src]), Some(&[weights])) => self.multiply(product, [src, weights]).map(Some),
            _ if !product.post_ops.is_empty() || !node.dtype().is_float() => Ok(None),
            (Some(src @ &[_, _]), Some(weights @ &[_])) | (Some(src @ &[_]), Some(weights @ &[_, _])) => {
                product.dst = node.desc().with_dtype(DType::F32).into();
                let mut without_bias = product.clone();
                without_bias.op.product_mut().into_iter().for_each(|(_, _, bias)| *bias = None);
                let high = self.multiply(without_bias, [src[0], weights[0]])?;
                let low = self.multiply(product, [src[src.len() - 1], weights[weights.len() - 1]])?;
                let sum = self.builder.binary(Binary::Add, low, high)?;
                self.builder.cast(sum, node.dtype()).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn multiply(&mut self, mut product: Computation, factors: [Value; 2]) -> Result<Value> {
        for (operand, factor) in product.op.operands_mut().into_iter().zip(factors) {
            *operand = self.builder.operand(factor)?;
        }
        self.compute(product)
    }

    /// The node's computation on values of the new graph: those that `choose` gives, and otherwise its inputs' copies.
    fn reading(&self, node: &Node, choose: impl Fn(&Copied) -> Option<Value>) -> Result<Computation> {
        let mut computation = node.computation().expect("only a view has no computation");
        let mut outcome = Ok(());
        computation.for_each_read(|read| {
            let Some(copy) = Value::read_by(read).map(|old| &self.copies[old.index()]) else { return };
            match self.builder.operand(choose(copy).unwrap_or(copy.value)) {
                Ok(new) => *read = Operand { quantization: read.quantization.take(), ..new },
                Err(error) => outcome = Err(error),
            }
        });
        outcome.map(|()| computation)
    }

    fn compute(&mut self, Computation { op, post_ops, dst }: Computation) -> Result<Value> {
        self.builder.compute(op, post_ops, dst)
    }
}

pub(super) fn is_float_cast(node: &Node) -> bool {
    node.dtype().is_float() && node.problem().and_then(converted).is_some_and(|src| src.dtype().is_float())
}

/// Whether the problem only copies floats that it is given at run time.
pub(super) fn moves(problem: &Problem) -> bool {
    let sources = match problem.op() {
        Op::Gather { src, .. } if problem.post_ops().is_empty() => vec![src],
        op if selects(problem) => op.operands(),
        _ => return false,
    };
    let dtype = problem.dst().dtype();
    dtype.is_float() && sources.iter().all(|src| src.dtype() == dtype && src.as_constant().is_none())
}
