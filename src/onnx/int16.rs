//! Lets 16-bit integers through, where they only go from a quantize or a constant to a dequantize.
//!
//! A graph holds them as whole numbers in `f32` (see [`Int16`]). So this pass turns such constants into floats, and tells
//! each quantize and dequantize the type that they had.

use super::node::Node;
use super::proto;
use super::stored_types::{self, STORED_TYPE};
use crate::error::Result;
use crate::graph::Int16;

const FLOAT: i32 = 1;

fn from_code(code: i64) -> Option<Int16> {
    match code {
        4 => Some(Int16::Unsigned),
        5 => Some(Int16::Signed),
        _ => None,
    }
}

/// The 16-bit type that a quantize writes or a dequantize reads, if it has one.
pub(super) fn stored_type(node: &Node) -> Result<Option<Int16>> {
    Ok(node.int(STORED_TYPE)?.and_then(from_code))
}

/// Rewrites a sorted graph. If it has any other use for 16-bit integers it stays as it is, and is refused for their type.
pub(super) fn hold_in_floats(graph: &mut proto::Graph) {
    stored_types::replace(graph, |code| from_code(code).is_some(), &["DequantizeLinear"], to_floats);
}

fn to_floats(tensor: &mut proto::Tensor) {
    let is_readable = !tensor.is_external && tensor.raw_data.len().is_multiple_of(2);
    let Some(dtype) = from_code(tensor.data_type.into()).filter(|_| is_readable) else { return };
    let value = |bits: u16| if dtype == Int16::Signed { f32::from(bits as i16) } else { f32::from(bits) };
    tensor.float_data = match std::mem::take(&mut tensor.raw_data) {
        raw if raw.is_empty() => tensor.int32_data.drain(..).map(|word| value(word as u16)).collect(),
        raw => raw.chunks_exact(2).map(|pair| value(u16::from_le_bytes([pair[0], pair[1]]))).collect(),
    };
    tensor.data_type = FLOAT;
}
