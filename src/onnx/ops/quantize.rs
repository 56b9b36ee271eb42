//! `QuantizeLinear`, `DequantizeLinear` and `DynamicQuantizeLinear`.

use super::arithmetic::{chain, convert};
use super::index::lookup;
use super::shape::with_axes;
use crate::error::{Result, ensure, supported};
use crate::graph::Value;
use crate::onnx::node::{self, Node};
use crate::onnx::{int4, int16, tensors};
use crate::op::{Binary, Quantization, step};
use crate::tensor::DType;

/// The scales and zero points of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Parameters {
    pub scale: Value,
    pub zero_point: Option<Value>,
    /// The axis of per-axis parameters. It is ignored for a single value, where exporters may write an invalid one.
    pub axis: i64,
}

impl Parameters {
    /// The operand at `position` and the one after it.
    pub fn at(node: &Node, position: usize, axis: i64) -> Result<Self> {
        Ok(Self { scale: node.floats(position)?, zero_point: node.optional(position + 1), axis })
    }

    fn values(self) -> impl Iterator<Item = Value> {
        [self.scale].into_iter().chain(self.zero_point)
    }

    fn is_per_tensor(self, node: &Node) -> bool {
        self.values().all(|value| node.desc(value).len() == 1)
    }

    fn quantization(self, node: &mut Node, x: Value) -> Result<Quantization> {
        node.context.budget.spend(self.values().map(|value| node.desc(value).len()).sum())?;
        let axis = if self.is_per_tensor(node) { 0 } else { node::axis(self.axis, node.rank(x))? };
        let scale = convert(node, self.scale, DType::F32)?;
        node.graph.quantization(node.rank(x), axis, scale, self.zero_point)
    }

    /// The real values of `x`, as `f32`.
    pub fn dequantize(self, node: &mut Node, x: Value) -> Result<Value> {
        node.check_same_type([x].into_iter().chain(self.zero_point))?;
        let quantization = self.quantization(node, x)?;
        match int16::stored_type(node)? {
            Some(_) => node.graph.dequantize_wide(x, quantization),
            None => node.graph.dequantize(x, quantization),
        }
    }

    /// Rounds `x` to the zero point's type, or to `default` without a zero point.
    pub fn quantize(self, node: &mut Node, x: Value, default: DType) -> Result<Value> {
        if let Some(dtype) = int16::stored_type(node)? {
            let quantization = self.quantization(node, x)?;
            return node.graph.quantize_wide(x, dtype, quantization);
        }
        if let Some((dtype, levels)) = int4::stored_type(node)? {
            let quantization = self.quantization(node, x)?;
            let wide = node.graph.quantize(x, dtype, quantization)?;
            return chain(
                node,
                wide,
                [step(Binary::Max, *levels.start() as f32), step(Binary::Min, *levels.end() as f32)],
            );
        }
        let dtype = self.zero_point.map_or(default, |zero_point| node.dtype(zero_point));
        supported!(dtype.is_int8(), "quantizing to {dtype} is not supported");
        let quantization = self.quantization(node, x)?;
        node.graph.quantize(x, dtype, quantization)
    }
}

pub(super) fn quantize_linear(node: &mut Node) -> Result<Value> {
    // The division is always in `f32`, and `saturate` concerns only the 8-bit floats.
    node.ignore(&["precision", "saturate"]);
    let asked = output_type(node)?;
    let result =
        in_blocks(node, |parameters, node, x| parameters.quantize(node, x, asked.unwrap_or(DType::U8)))?;
    ensure!(
        asked.is_none_or(|asked| asked == node.dtype(result)),
        "output_dtype is not the zero point's type"
    );
    Ok(result)
}

pub(super) fn dequantize_linear(node: &mut Node) -> Result<Value> {
    let dtype = output_type(node)?.unwrap_or(node.dtype(node.floats(1)?));
    ensure!(dtype.is_float(), "output_dtype is {dtype}, not a float");
    let real = in_blocks(node, Parameters::dequantize)?;
    node.graph.cast(real, dtype)
}

fn output_type(node: &Node) -> Result<Option<DType>> {
    node.int("output_dtype")?.filter(|&code| code != 0).map(tensors::dtype).transpose()
}

/// Gives each block of `block_size` elements an axis of its own, along which the parameters broadcast.
fn in_blocks(
    node: &mut Node,
    apply: impl FnOnce(Parameters, &mut Node, Value) -> Result<Value>,
) -> Result<Value> {
    let (x, parameters) = (node.operand(0)?, Parameters::at(node, 1, node.int("axis")?.unwrap_or(1))?);
    let block = tensors::lengths(&[node.int("block_size")?.unwrap_or(0)])?[0];
    if block == 0 || parameters.is_per_tensor(node) {
        return apply(parameters, node, x);
    }
    let (axis, dims) = (node::axis(parameters.axis, node.rank(x))?, node.dims(x));
    let block = block.min(dims[axis]).max(1);
    ensure!(parameters.values().all(|value| node.rank(value) == dims.len()), "its inputs differ in rank");
    if dims[axis] % block != 0 {
        // The last block is shorter, so each element gets parameters of its own.
        let mut repeat = |value: Value| {
            let blocks = node.dims(value)[axis];
            ensure!(blocks == dims[axis].div_ceil(block), "{blocks} blocks of {block} do not fit {dims:?}");
            lookup(node, value, axis, dims[axis], |at| (at / block) as i64)
        };
        let (scale, zero_point) = (repeat(parameters.scale)?, parameters.zero_point.map(repeat).transpose()?);
        return apply(Parameters { scale, zero_point, ..parameters }, node, x);
    }
    let blocks =
        node.graph.reshape(x, &[&dims[..axis], &[dims[axis] / block, block], &dims[axis + 1..]].concat())?;
    let scale = with_axes(node, parameters.scale, &[axis + 1])?;
    let zero_point = parameters.zero_point.map(|value| with_axes(node, value, &[axis + 1])).transpose()?;
    let result = apply(Parameters { scale, zero_point, ..parameters }, node, blocks)?;
    node.graph.reshape(result, &dims)
}

/// Returns the quantized elements, the scale and the zero point. ONNX wants the last two as scalars.
pub(super) fn dynamic(node: &mut Node) -> Result<Vec<Value>> {
    let [stored, scale, zero_point] = node.graph.quantize_dynamically(node.floats(0)?)?;
    Ok(vec![stored, node.graph.reshape(scale, &[])?, node.graph.reshape(zero_point, &[])?])
}
