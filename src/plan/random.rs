//! Seeded inputs that a graph can run on.

use crate::error::Result;
use crate::graph::Graph;
use crate::tensor::{DType, Tensor};

/// Seeded values for each of a graph's inputs. Indices lie inside their table, and masks are 0 or 1.
pub fn inputs(graph: &Graph, seed: u64) -> Result<Vec<Tensor>> {
    let (mut random, limits) = (fastrand::Rng::with_seed(seed), limits(graph));
    let input = |port: &crate::graph::Port| match (*graph[port.value].desc(), limits[port.value.index()]) {
        (desc, Some(limit)) if matches!(desc.dtype(), DType::S32 | DType::S64) => {
            Tensor::from_values(desc, std::iter::repeat_with(|| random.usize(..limit.max(1)) as f64))
        }
        (desc, _) => Tensor::random(desc, random.u64(..)),
    };
    graph.inputs().iter().map(input).collect()
}

/// An exclusive upper bound for each integer value, propagated backwards from its uses. Indices stay below the length of
/// their axis. Integers that are converted to floats or booleans are taken to be a mask, and stay below 2.
fn limits(graph: &Graph) -> Vec<Option<usize>> {
    let mut limits = vec![None; graph.nodes().len()];
    for (value, node) in graph.nodes().rev() {
        let own = limits[value.index()];
        let mut bound = |input: Option<crate::graph::Value>, limit: Option<usize>| {
            if let Some(slot) = input.map(|input| &mut limits[input.index()]) {
                *slot = slot.iter().copied().chain(limit).min();
            }
        };
        let Some(problem) = node.problem() else {
            bound(node.inputs().first().copied(), own);
            continue;
        };
        let stays_integer = problem.computes_in_integers() && node.dtype() != DType::Bool;
        let mut read = problem.op().operands();
        if let Some((indices, length)) = problem.op().indices() {
            read.retain(|&operand| operand != indices);
            bound(node.input_of(indices), Some(length));
        }
        for operand in read.into_iter().chain(problem.chain_operands()).filter(|each| each.is_plain_integer())
        {
            bound(node.input_of(operand), if stays_integer { own } else { Some(2) });
        }
    }
    limits
}
