//! The nodes that an `If` is [flattened](crate::onnx::flatten) to. One that gives no result is in a branch not taken.

use crate::error::{Result, ensure};
use crate::graph::Value;
use crate::onnx::node::Node;

/// Passes operand 0 into its branch, if the condition chooses that branch.
pub(super) fn switch(node: &mut Node) -> Result<Vec<Value>> {
    let is_taken = condition(node, 1)? == Some(node.flag("then")?);
    Ok(node.optional(0).filter(|_| is_taken).into_iter().collect())
}

/// Gives operand 0 if the condition is true, and operand 1 if it is false.
pub(super) fn merge(node: &mut Node) -> Result<Vec<Value>> {
    Ok(condition(node, 2)?.and_then(|is_true| node.optional(usize::from(!is_true))).into_iter().collect())
}

/// `None` if the whole `If` lies in a branch that is not taken.
fn condition(node: &Node, position: usize) -> Result<Option<bool>> {
    let Some(tensor) = node.known(position)? else { return Ok(None) };
    ensure!(tensor.desc().len() == 1, "the condition is {}, not one value", tensor.desc());
    Ok(Some(tensor.values().any(|value| value != 0.0)))
}
