//! The classification losses, which a model exported with its labels computes beside its logits.

use super::arithmetic::{combine, convert, select_between};
use super::constant::number;
use super::normalize::log_softmax_along;
use super::reduce::over;
use super::shape::{with_axes, without_axes};
use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::op::{Binary, Reduction, Unary};
use crate::tensor::{DType, Tensor};

pub(super) fn softmax_cross_entropy(node: &mut Node) -> Result<Vec<Value>> {
    let log_probabilities = log_softmax_along(node, node.floats(0)?, 1)?;
    Ok(vec![negative_log_likelihood(node, log_probabilities)?, log_probabilities])
}

/// The labels and the classes' weights are operands 1 and 2.
pub(super) fn negative_log_likelihood(node: &mut Node, log_probabilities: Value) -> Result<Value> {
    let (mut labels, dims) = (convert(node, node.operand(1)?, DType::S64)?, node.dims(log_probabilities));
    let fits = dims.len() >= 2 && node.dims(labels) == [&dims[..1], &dims[2..]].concat();
    ensure!(fits, "the labels {:?} do not fit the scores {dims:?}", node.dims(labels));
    let mut counts = number(node, DType::Bool, 1.0)?;
    if let Some(ignored) = node.int("ignore_index")? {
        let (ignored, first) =
            (node.graph.constant(Tensor::new(&[], &[ignored])?)?, number(node, DType::S64, 0.0)?);
        counts = combine(node, Binary::Ne, labels, ignored)?;
        labels = select_between(node, counts, labels, first)?;
    }
    let weights = match node.optional(2) {
        Some(weights) => node.graph.gather(weights, labels, 0)?,
        None => number(node, DType::F32, 1.0)?,
    };
    let indices = with_axes(node, labels, &[1])?;
    let picked = node.graph.gather_elements(log_probabilities, indices, 1)?;
    let picked = without_axes(node, picked, &[1])?;
    let [picked, weights] = [convert(node, picked, DType::F32)?, convert(node, weights, DType::F32)?];
    let (surprise, zero) = (node.graph.unary(Unary::Neg, picked)?, number(node, DType::F32, 0.0)?);
    let losses = combine(node, Binary::Mul, surprise, weights)?;
    let losses = select_between(node, counts, losses, zero)?;

    let total = |node: &mut Node, terms: Value| {
        let terms = node.graph.expand(terms, &node.dims(labels))?;
        let sum = over(node, Reduction::Sum, terms, &Vec::from_iter(0..node.rank(terms)))?;
        node.graph.reshape(sum, &[])
    };
    let reductions = [("mean", Some(Reduction::Mean)), ("sum", Some(Reduction::Sum)), ("none", None)];
    let result = match node.choice("reduction", &reductions)? {
        None => losses,
        Some(Reduction::Sum) => total(node, losses)?,
        Some(_) => {
            let weights = select_between(node, counts, weights, zero)?;
            let (loss, weight) = (total(node, losses)?, total(node, weights)?);
            combine(node, Binary::Div, loss, weight)?
        }
    };
    convert(node, result, node.dtype(log_probabilities))
}
