//! The products that ONNX Runtime's optimizer fuses with their neighbours. Each is imported as the nodes that it
//! replaced, so that the model gets the plan that it had before.

use super::arithmetic::{chain, combine, convert};
use super::{activation, product};
use crate::error::{Result, ensure, error};
use crate::graph::Value;
use crate::onnx::node::Node;
use crate::onnx::proto::AttributeKind;
use crate::op::{Binary, PostOp, Unary, step};
use crate::tensor::DType;

/// An 8-bit tensor with its scales and its zero points.
#[derive(Clone, Copy)]
pub(super) struct Factor {
    stored: Value,
    scale: Value,
    zero_point: Option<Value>,
}

impl Factor {
    /// The operands at the positions of the integers, the scales and the zero points.
    pub fn at(node: &Node, [stored, scale, zero_point]: [usize; 3]) -> Result<Self> {
        Ok(Self {
            stored: node.operand(stored)?,
            scale: node.floats(scale)?,
            zero_point: node.optional(zero_point),
        })
    }
}

/// `MatMulInteger`, a cast, a multiplication by both scales and an optional bias, as the dynamic quantizer writes them.
pub(super) fn scaled_product(node: &mut Node, [a, b]: [Factor; 2], bias: Option<Value>) -> Result<Value> {
    let sums = product::integer_sums(node, [a.stored, b.stored], [a.zero_point, b.zero_point])?;
    let sums = convert(node, sums, DType::F32)?;
    let [left, right] = [a.scale, b.scale].map(|scale| convert(node, scale, DType::F32));
    let scale = combine(node, Binary::Mul, left?, right?)?;
    let scaled = chain(node, sums, [step(Binary::Mul, node.graph.operand(scale)?)])?;
    let result = convert(node, scaled, node.dtype(b.scale))?;
    plus(node, result, bias)
}

/// Adds an optional operand, which must broadcast to `x`.
pub(super) fn plus(node: &mut Node, x: Value, addend: Option<Value>) -> Result<Value> {
    let Some(addend) = addend else { return Ok(x) };
    node.desc(addend).broadcast_to(&node.dims(x))?;
    combine(node, Binary::Add, x, addend)
}

pub(super) fn matmul_integer_to_float(node: &mut Node) -> Result<Value> {
    scaled_product(node, [Factor::at(node, [0, 2, 4])?, Factor::at(node, [1, 3, 5])?], node.optional(6))
}

pub(super) fn dynamic_quantize_matmul(node: &mut Node) -> Result<Value> {
    let [stored, scale, zero_point] = node.graph.quantize_dynamically(node.floats(0)?)?;
    let (scale, zero_point) = (node.graph.reshape(scale, &[])?, node.graph.reshape(zero_point, &[])?);
    let input = Factor { stored, scale, zero_point: Some(zero_point) };
    scaled_product(node, [input, Factor::at(node, [1, 2, 3])?], node.optional(4))
}

pub(super) fn fused_matmul(node: &mut Node) -> Result<Value> {
    let (a, b) =
        (oriented(node, 0, ["transBatchA", "transA"])?, oriented(node, 1, ["transBatchB", "transB"])?);
    let product = product::matmul(node, a, b)?;
    product::times(node, product, node.float("alpha", 1.0)?)
}

/// The first flag moves axis 0 behind the batch axes, and the second then swaps the last two. A vector ignores both.
fn oriented(node: &mut Node, position: usize, [batch_flag, matrix_flag]: [&str; 2]) -> Result<Value> {
    let (x, rotates, swaps) = (node.floats(position)?, node.flag(batch_flag)?, node.flag(matrix_flag)?);
    let mut order: Vec<_> = (0..node.rank(x)).collect();
    if let rank @ 2.. = order.len() {
        order[..rank - 1].rotate_left(rotates.into());
        order[rank - 2..].rotate_left(swaps.into());
    }
    node.graph.transpose(x, &order)
}

pub(super) fn gemm_fast_gelu(node: &mut Node) -> Result<Value> {
    let product = product::matmul(node, node.floats(0)?, node.floats(1)?)?;
    let sum = plus(node, product, node.optional(2))?;
    node.graph.unary(Unary::GeluTanh, sum)
}

/// A convolution, an optional residual and an activation.
pub(super) fn fused_conv(node: &mut Node) -> Result<Value> {
    let result = product::conv(node)?;
    let sum = plus(node, result, node.optional(3))?;
    let parameters = node.attribute("activation_params", AttributeKind::Floats)?;
    activated(node, sum, parameters.map_or(&[], |each| &each.floats))
}

pub(super) fn fused_gemm(node: &mut Node) -> Result<Value> {
    let result = product::gemm(node)?;
    let names = ["activation_alpha", "activation_beta", "activation_gamma"];
    let parameters = names.map(|name| node.optional_float(name)).into_iter().filter_map(Result::transpose);
    activated(node, result, &parameters.collect::<Result<Vec<_>>>()?)
}

/// Applies the function that the attribute `activation` names.
fn activated(node: &mut Node, x: Value, parameters: &[f32]) -> Result<Value> {
    let Some(name) = node.attribute("activation", AttributeKind::String)? else { return Ok(x) };
    let name = String::from_utf8_lossy(&name.string);
    let one = |function: Unary| vec![PostOp::from(function)];
    let steps = match (&*name, parameters) {
        ("Relu", _) => one(Unary::Relu),
        ("Sigmoid", _) => one(Unary::Sigmoid),
        ("Tanh", _) => one(Unary::Tanh),
        ("HardSwish", _) => one(Unary::HardSwish),
        ("LeakyRelu", &[slope, ..]) => one(Unary::LeakyRelu { slope }),
        ("HardSigmoid", &[alpha, beta, ..]) => one(Unary::HardSigmoid { alpha, beta }),
        ("Clip", &[low, high]) => one(Unary::Clip { low: low.min(high), high }),
        ("Elu", &[alpha, ..]) => activation::exponential_below_zero(alpha, 1.0).into(),
        ("Selu", &[alpha, gamma]) => activation::exponential_below_zero(alpha, 1.0)
            .into_iter()
            .chain([step(Binary::Mul, gamma)])
            .collect(),
        _ => {
            let count = parameters.len();
            return Err(error!(
                Unsupported,
                "the activation {name:?} with {count} parameters is not supported"
            ));
        }
    };
    chain(node, x, steps)
}

/// A bias and a residual.
pub(super) fn bias_add(node: &mut Node) -> Result<Value> {
    let (x, residual) = (node.floats(0)?, node.operand(2)?);
    ensure!(node.dims(x) == node.dims(residual), "the residual does not have the shape {:?}", node.dims(x));
    let biased = plus(node, x, Some(node.operand(1)?))?;
    plus(node, biased, Some(residual))
}
