//! Follows an integer type that graphs lack from its constants and quantizes to its readers, so that another can hold it.

use std::collections::HashMap;

use super::proto::{self, Attribute};

/// The attribute that tells a node the type that it wrote or read in the model. It holds a `TensorProto.DataType`.
pub(super) const STORED_TYPE: &str = "__stored_type";

/// Marks the quantizes and the `readers` that have such a type, and calls `convert` on every constant. The graph must be
/// sorted. Nothing changes if such a value is an output, or is read by an operator whose result could differ.
pub(super) fn replace(
    graph: &mut proto::Graph,
    is_replaced: fn(i64) -> bool,
    readers: &[&str],
    convert: impl Fn(&mut proto::Tensor),
) {
    let Some(marks) = marks(graph, is_replaced, readers) else { return };
    for (position, code) in marks {
        let attributes = &mut graph.node[position].attribute;
        attributes.retain(|each| each.name != "output_dtype" || !is_replaced(each.int));
        attributes.push(Attribute::of_int(STORED_TYPE, code));
    }
    graph.tensors_mut().for_each(convert);
}

/// The position and the type of each node to mark.
fn marks(graph: &proto::Graph, is_replaced: fn(i64) -> bool, readers: &[&str]) -> Option<Vec<(usize, i64)>> {
    let is_replaced = |code: &i64| is_replaced(*code);
    let initializers = graph.initializer.iter().map(|tensor| (tensor.name.as_str(), tensor.data_type.into()));
    let mut types: HashMap<&str, i64> = initializers.filter(|(_, code)| is_replaced(code)).collect();
    let mut marks = Vec::new();
    for (position, node) in graph.node.iter().enumerate() {
        let operand = |at: usize| types.get(node.input.get(at)?.as_str()).copied();
        let attribute = |name: &str| node.attribute.iter().find(|each| each.name == name);
        let written = match node.op_type.as_str() {
            "QuantizeLinear" if operand(0).is_none() => {
                let code = operand(2).or(attribute("output_dtype").map(|each| each.int).filter(is_replaced));
                marks.extend(code.map(|code| (position, code)));
                code
            }
            reader if readers.contains(&reader) => {
                marks.extend(operand(0).map(|code| (position, code)));
                None
            }
            "Constant" | "ConstantOfShape" => {
                let tensor = attribute("value").and_then(|each| each.tensor.as_ref());
                tensor.map(|tensor| tensor.data_type.into()).filter(is_replaced)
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
