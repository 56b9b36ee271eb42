//! Lets 4-bit integers through, where they only go from a quantize or a constant to something that gives their values.
//!
//! A graph holds them in 8 bits, except for the weights that [`weight_only`](super::weight_only) keeps packed.

use std::ops::RangeInclusive;

use super::node::Node;
use super::proto;
use super::stored_types::{self, STORED_TYPE};
use crate::error::Result;
use crate::op::Packing;
use crate::tensor::DType;

const UINT4: i64 = 21;
const INT4: i64 = 22;

/// The `TensorProto.DataType` and the type of the bytes that hold a 4-bit type.
fn holder(code: i64) -> Option<(i32, DType)> {
    match code {
        UINT4 => Some((2, DType::U8)),
        INT4 => Some((3, DType::S8)),
        _ => None,
    }
}

/// If the node writes or reads 4-bit integers, the type that holds them and their range.
pub(super) fn stored_type(node: &Node) -> Result<Option<(DType, RangeInclusive<i32>)>> {
    let dtype = node.int(STORED_TYPE)?.and_then(holder).map(|(_, dtype)| dtype);
    Ok(dtype.map(|dtype| (dtype, Packing { bits: 4, block: None }.levels(dtype))))
}

/// Rewrites a sorted graph. If it has any other use for 4-bit integers it stays as it is, and is refused for their type.
pub(super) fn hold_in_bytes(graph: &mut proto::Graph) {
    let readers = ["DequantizeLinear", "GatherBlockQuantized", "Cast"];
    stored_types::replace(
        graph,
        |code| holder(code).is_some(),
        &readers,
        |tensor| {
            if let Some((code, _)) = holder(tensor.data_type.into()) {
                (tensor.data_type, tensor.has_4_bits) = (code, true);
            }
        },
    );
}
