//! Lets 16-bit integers through, where they only go from a quantize or a constant to a dequantize.
//!
//! A graph holds them as whole numbers in `f32` (see [`Int16`]). So this pass turns such constants into floats, and tells
//! each quantize and dequantize the type that they had.

use std::collections::HashMap;

use super::node::Node;
use super::proto::{self, AttributeKind};
use crate::error::Result;
use crate::graph::Int16;

/// The attribute that this pass adds. It holds a `TensorProto.DataType`.
const STORED_TYPE: &str = "__stored_type";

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
    let Some(marks) = conversions(graph) else { return };
    for (position, code) in marks {
        let attributes = &mut graph.node[position].attribute;
        attributes.retain(|each| each.name != "output_dtype" || from_code(each.int).is_none());
        let (name, kind) = (STORED_TYPE.to_owned(), AttributeKind::Int as i32);
        attributes.push(proto::Attribute { name, kind, int: code, ..Default::default() });
    }
    let attributes = graph.node.iter_mut().flat_map(|node| &mut node.attribute);
    let tensors =
        graph.initializer.iter_mut().chain(attributes.filter_map(|each| each.tensor.as_deref_mut()));
    tensors.for_each(to_floats);
}

/// The position and the 16-bit type of each quantize and dequantize that has one. `None` if such a value is an output, or
/// is read by an operator whose result would differ in floats.
fn conversions(graph: &proto::Graph) -> Option<Vec<(usize, i64)>> {
    let is_wide = |code: &i64| from_code(*code).is_some();
    let initializers = graph.initializer.iter().map(|tensor| (tensor.name.as_str(), tensor.data_type.into()));
    let mut types: HashMap<&str, i64> = initializers.filter(|(_, code)| is_wide(code)).collect();
    let mut marks = Vec::new();
    for (position, node) in graph.node.iter().enumerate() {
        let operand = |at: usize| types.get(node.input.get(at)?.as_str()).copied();
        let attribute = |name: &str| node.attribute.iter().find(|each| each.name == name);
        let written = match node.op_type.as_str() {
            "QuantizeLinear" if operand(0).is_none() => {
                let code = operand(2).or(attribute("output_dtype").map(|each| each.int).filter(is_wide));
                marks.extend(code.map(|code| (position, code)));
                code
            }
            "DequantizeLinear" => {
                marks.extend(operand(0).map(|code| (position, code)));
                None
            }
            "Constant" | "ConstantOfShape" => {
                let tensor = attribute("value").and_then(|each| each.tensor.as_ref());
                tensor.map(|tensor| tensor.data_type.into()).filter(is_wide)
            }
            "Clip" | "Concat" | "DepthToSpace" | "Expand" | "Flatten" | "Gather" | "Identity" | "MaxPool"
            | "Pad" | "Reshape" | "Slice" | "SpaceToDepth" | "Split" | "Squeeze" | "Tile" | "Transpose"
            | "Unsqueeze" => operand(0),
            "Shape" | "Size" => None,
            _ if (0..node.input.len()).any(|at| operand(at).is_some()) => return None,
            _ => None,
        };
        types.extend(
            node.output.iter().filter(|name| !name.is_empty()).filter_map(|name| Some((&**name, written?))),
        );
    }
    graph.output.iter().all(|output| !types.contains_key(output.name.as_str())).then_some(marks)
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
