//! Has a matrix product of floats read constant 8-bit weights from before their dequantize, so that they stay 8-bit.
//!
//! This is a pass and not a rule, because its result is the graph that fused steps are verified against: such a product may
//! round each weight to its source's type, or leave that rounding out.

use super::factors::{is_float_cast, moves};
use super::pattern::dequantized;
use crate::error::Result;
use crate::graph::{Graph, Int16, Node, Value, ViewOp};
use crate::op::{MatMul, Op, Operand, Source};

/// Returns the graph with such products rewritten. Its values keep their numbers.
pub(super) fn keep_weights_quantized(graph: &Graph) -> Result<Graph> {
    let rewritten = Vec::from_iter(graph.nodes().map(|(_, node)| rewritten(graph, node)));
    if rewritten.iter().all(Option::is_none) {
        return Ok(graph.clone());
    }
    graph.with_nodes(
        graph.nodes().zip(rewritten).map(|((_, old), new)| new.unwrap_or_else(|| old.clone())).collect(),
    )
}

fn rewritten(graph: &Graph, node: &Node) -> Option<Node> {
    matches!(node.problem()?.op(), Op::MatMul(_)).then_some(())?;
    let mut computation = node.computation()?;
    let Op::MatMul(MatMul { src, weights, .. }) = &mut computation.op else { return None };
    (!is_dequantized(graph, Value::read_by(src)?)).then_some(())?;
    *weights = stored_weights(graph, Value::read_by(weights)?)?;
    computation.op.quantized_weights()?;
    Node::compute(node.name(), computation).ok()
}

/// Whether a value only moves or rounds the elements of a dequantize, so that its product can sum integers.
fn is_dequantized(graph: &Graph, value: Value) -> bool {
    let source = |node: &&Node| {
        let passes = node.as_view().is_some() || is_float_cast(node) || node.problem().is_some_and(moves);
        node.inputs().first().filter(|_| passes).map(|&input| &graph[input])
    };
    std::iter::successors(Some(&graph[value]), source).any(|node| {
        let reads_bytes = |op: &Op| op.product().is_none() && op.operands()[0].quantization.is_some();
        node.problem().is_some_and(|problem| reads_bytes(problem.op()))
            || Int16::dequantized_by(graph, node).is_some()
    })
}

/// The quantized constant that a matrix is dequantized from. It may then have been transposed, and cast to other floats.
fn stored_weights(graph: &Graph, mut value: Value) -> Option<Operand> {
    let mut is_transposed = false;
    loop {
        let node = &graph[value];
        (node.dims().len() == 2).then_some(())?;
        match node.as_view() {
            Some(ViewOp::Transpose(order)) => is_transposed ^= order[0] == 1,
            _ if is_float_cast(node) => {}
            _ => break,
        }
        value = *node.inputs().first()?;
    }
    let dequantize = &graph[value];
    let mut weights =
        dequantize.problem().and_then(dequantized).filter(|_| dequantize.inputs().is_empty())?.clone();
    let transpose = |operand: &mut Operand| {
        operand.desc = operand.desc.permuted(&[1, 0]).ok()?;
        operand.source = Source::Constant(operand.as_constant()?.viewed_as(operand.desc).ok()?);
        Some(())
    };
    if is_transposed {
        transpose(&mut weights)?;
        weights.params_mut().try_for_each(transpose)?;
    }
    Some(weights)
}
