//! Reads one of the runtime's graphs into the messages that the importer takes.

use std::collections::{HashMap, HashSet};
use std::ptr;

use prost::bytes::Bytes;

use super::api::{check, get, list, ort, tensor_bytes, text, type_and_shape};
use super::onnxruntime_sys::*;
use crate::error::Result;
use crate::onnx::Model;
use crate::onnx::proto::{self, AttributeKind};

/// ONNX's code for strings, whose tensors have no plain bytes.
const STRING: i32 = 8;

#[derive(Default)]
pub(super) struct Graph {
    /// Each follows those that it reads. The values that its subgraphs read are among its inputs.
    pub nodes: Vec<proto::Node>,
    /// Each node's identifier. The runtime numbers a file's nodes in their order there.
    ids: Vec<usize>,
    /// Why a node is not on offer, by its position.
    pub withheld: HashMap<usize, String>,
    pub constants: HashMap<String, proto::Tensor>,
    /// The type and shape of every value, as far as the runtime has inferred them.
    pub declared: HashMap<String, proto::ValueInfo>,
    pub outputs: HashSet<String>,
    pub opsets: Vec<proto::OperatorSet>,
}

impl Graph {
    /// Also gives the runtime's handle of each node.
    ///
    /// # Safety
    /// The constants borrow the runtime's memory, so they must not outlive `graph`.
    pub unsafe fn read(graph: *const OrtGraph) -> Result<(Self, Vec<*const OrtNode>)> {
        let count = get!(Graph_GetNumOperatorSets(graph))?;
        let (mut domains, mut versions) = (vec![ptr::null(); count], vec![0; count]);
        check(ort!(Graph_GetOperatorSets(graph, domains.as_mut_ptr(), versions.as_mut_ptr(), count)))?;
        let opset = |(domain, version)| proto::OperatorSet { domain: text(domain), version };
        let mut read =
            Self { opsets: domains.into_iter().zip(versions).map(opset).collect(), ..Self::default() };
        let handles = list!(Graph_GetNumNodes, Graph_GetNodes, graph)?;
        handles.iter().try_for_each(|&node| read.add_node(node))?;
        Ok((read, handles))
    }

    /// These nodes as a graph of their own, with the constants that they read.
    pub fn extract(&self, nodes: &[usize], inputs: &[String], outputs: &[String]) -> proto::Graph {
        let node = Vec::from_iter(nodes.iter().map(|&at| self.nodes[at].clone()));
        let mut seen = HashSet::new();
        let read = node.iter().flat_map(|node| &node.input).filter(|&name| seen.insert(name));
        let initializer = read.filter_map(|name| self.constants.get(name).cloned()).collect();
        let [input, output] =
            [inputs, outputs].map(|names| names.iter().map(|name| self.declared[name].clone()).collect());
        proto::Graph { node, initializer, input, output, ..Default::default() }
    }

    /// Opens [these nodes](Self::extract) as a model, whose constants are still borrowed.
    ///
    /// They get the file's order back. It decides between equally good fusions, which may round a tie differently.
    pub fn model(&self, nodes: &[usize], inputs: &[String], outputs: &[String]) -> Result<Model> {
        let mut nodes = nodes.to_vec();
        nodes.sort_by_key(|&at| self.ids[at]);
        let graph = Some(self.extract(&nodes, inputs, outputs));
        Model::from_decoded(proto::Model { graph, opset_import: self.opsets.clone(), ..Default::default() })
    }

    unsafe fn add_node(&mut self, node: *const OrtNode) -> Result<()> {
        let mut inputs = list!(Node_GetNumInputs, Node_GetInputs, node)?;
        inputs.extend(list!(Node_GetNumImplicitInputs, Node_GetImplicitInputs, node)?);
        let outputs = list!(Node_GetNumOutputs, Node_GetOutputs, node)?;
        let mut read = proto::Node {
            name: text(get!(Node_GetName(node))?),
            op_type: text(get!(Node_GetOperatorType(node))?),
            domain: text(get!(Node_GetDomain(node))?),
            input: inputs.into_iter().map(|value| self.add_value(value)).collect::<Result<_>>()?,
            output: outputs.into_iter().map(|value| self.add_value(value)).collect::<Result<_>>()?,
            ..Default::default()
        };
        let (position, owner) = (self.nodes.len(), text(get!(Node_GetEpName(node))?));
        for handle in list!(Node_GetNumAttributes, Node_GetAttributes, node)? {
            read.attribute.push(attribute(handle)?);
            if get!(OpAttr_GetType(handle))? == ORT_OP_ATTR_GRAPH {
                self.withheld
                    .insert(position, "the runtime runs control flow, and offers its subgraphs apart".into());
            }
        }
        if !owner.is_empty() {
            self.withheld.insert(position, format!("{owner} already has it"));
        }
        self.ids.push(get!(Node_GetId(node))?);
        self.nodes.push(read);
        Ok(())
    }

    /// Gives the value's name. An operand that is left out is null, and has the empty name.
    unsafe fn add_value(&mut self, value: *const OrtValueInfo) -> Result<String> {
        let name = value_name(value)?;
        if name.is_empty() || self.declared.contains_key(&name) {
            return Ok(name);
        }
        let value_type = Some(proto::Type { tensor: tensor_type(value)? });
        self.declared.insert(name.clone(), proto::ValueInfo { name: name.clone(), value_type });
        if get!(ValueInfo_IsGraphOutput(value))? {
            self.outputs.insert(name.clone());
        }
        if get!(ValueInfo_IsConstantInitializer(value))? {
            let tensor = borrowed_tensor(get!(ValueInfo_GetInitializerValue(value))?)?;
            self.constants.insert(name.clone(), proto::Tensor { name: name.clone(), ..tensor });
        }
        Ok(name)
    }
}

pub(super) unsafe fn value_name(value: *const OrtValueInfo) -> Result<String> {
    if value.is_null() { Ok(String::new()) } else { Ok(text(get!(GetValueInfoName(value))?)) }
}

/// `None` unless the value is known to be a tensor.
unsafe fn tensor_type(value: *const OrtValueInfo) -> Result<Option<proto::TensorType>> {
    let known = get!(GetValueInfoTypeInfo(value)).ok().filter(|info| !info.is_null());
    let info = known.map(|info| get!(CastTypeInfoToTensorInfo(info))).transpose()?;
    let Some(info) = info.filter(|info| !info.is_null()) else { return Ok(None) };
    let rank = get!(GetDimensionsCount(info))?;
    let (mut lengths, mut symbols) = (vec![0; rank], vec![ptr::null(); rank]);
    check(ort!(GetDimensions(info, lengths.as_mut_ptr(), rank)))?;
    check(ort!(GetSymbolicDimensions(info, symbols.as_mut_ptr(), rank)))?;
    let dimension = |(length, symbol)| proto::Dimension { value: Some(length), param: text(symbol) };
    let shape = proto::Shape { dim: lengths.into_iter().zip(symbols).map(dimension).collect() };
    let shape = ort!(TensorTypeAndShape_HasShape(info)).then_some(shape);
    Ok(Some(proto::TensorType { elem_type: get!(GetTensorElementType(info))?, shape }))
}

unsafe fn borrowed_tensor(value: *const OrtValue) -> Result<proto::Tensor> {
    let (data_type, dims) = type_and_shape(value)?;
    let raw_data =
        if data_type == STRING { Bytes::new() } else { Bytes::from_static(&*tensor_bytes(value)?) };
    Ok(proto::Tensor { dims: dims.to_vec(), data_type, raw_data, ..Default::default() })
}

/// One of a kind that the importer never reads keeps only its name.
unsafe fn attribute(handle: *const OrtOpAttr) -> Result<proto::Attribute> {
    let mut read = proto::Attribute { name: text(get!(OpAttr_GetName(handle))?), ..Default::default() };
    let kind = get!(OpAttr_GetType(handle))?;
    read.kind = match kind {
        ORT_OP_ATTR_INT => {
            get!(ReadOpAttr(handle, kind, (&raw mut read.int).cast(), size_of::<i64>()))?;
            AttributeKind::Int
        }
        ORT_OP_ATTR_FLOAT => {
            get!(ReadOpAttr(handle, kind, (&raw mut read.float).cast(), size_of::<f32>()))?;
            AttributeKind::Float
        }
        ORT_OP_ATTR_INTS => {
            read.ints = elements(handle, kind)?;
            AttributeKind::Ints
        }
        ORT_OP_ATTR_FLOATS => {
            read.floats = elements(handle, kind)?;
            AttributeKind::Floats
        }
        ORT_OP_ATTR_STRING => {
            read.string = elements(handle, kind)?;
            AttributeKind::String
        }
        ORT_OP_ATTR_TENSOR => {
            let value = get!(OpAttr_GetTensorAttributeAsOrtValue(handle))?;
            let copy =
                |tensor: proto::Tensor| proto::Tensor { raw_data: tensor.raw_data.to_vec().into(), ..tensor };
            let tensor = borrowed_tensor(value).map(copy);
            ort!(ReleaseValue(value));
            read.tensor = Some(Box::new(tensor?));
            AttributeKind::Tensor
        }
        _ => return Ok(read),
    } as i32;
    Ok(read)
}

unsafe fn elements<T: Clone + Default>(handle: *const OrtOpAttr, kind: OrtOpAttrType) -> Result<Vec<T>> {
    // A read into no memory fails, and tells how much is needed.
    let mut bytes = 0;
    let _ = check(ort!(ReadOpAttr(handle, kind, ptr::null_mut(), 0, &mut bytes)));
    let mut elements = vec![T::default(); bytes / size_of::<T>()];
    if bytes > 0 {
        get!(ReadOpAttr(handle, kind, elements.as_mut_ptr().cast(), size_of_val(&elements[..])))?;
    }
    Ok(elements)
}
