//! The table of supported operators. Each has an import function, which reads a node and adds to the graph.

mod activation;
mod arithmetic;
mod attention;
mod constant;
mod contrib_attention;
mod contrib_norms;
mod contrib_products;
mod index;
mod interpolation;
mod normalize;
mod operator_form;
mod product;
mod quantize;
mod reduce;
mod resize;
mod shape;
mod transposed;
mod window;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::node::Node;
use super::{proto, tensors};
use crate::error::{Result, error};
use crate::graph::Value;
use crate::op::{Binary, Normalization, Reduction, Unary};

/// The supported opsets. Those before 7 lack NumPy's broadcasting, and a newer one may change an operator's meaning.
const OPSETS: RangeInclusive<i64> = 7..=28;

type ImportFunction = dyn Fn(&mut Node) -> Result<Vec<Value>>;

/// How to import one kind of node.
pub(super) struct Operator {
    pub import: Box<ImportFunction>,
    /// The operands from this position on must be known at import.
    pub first_known: usize,
    /// Of the operands from this position on, only the type and the shape are read.
    pub first_unread: usize,
}

/// An operator with one output.
fn one(import: fn(&mut Node) -> Result<Value>) -> Operator {
    several(move |node| Ok(vec![import(node)?]))
}

fn several(import: impl Fn(&mut Node) -> Result<Vec<Value>> + 'static) -> Operator {
    Operator { import: Box::new(import), first_known: usize::MAX, first_unread: usize::MAX }
}

impl Operator {
    fn known_from(self, first_known: usize) -> Self {
        Self { first_known, ..self }
    }

    fn unread_from(self, first_unread: usize) -> Self {
        Self { first_unread, ..self }
    }
}

fn standard(op_type: &str) -> Option<Operator> {
    Some(match op_type {
        "Abs" => one(|node| activation::unary_of_any_type(node, Unary::Abs)),
        "Add" => one(|node| arithmetic::binary(node, Binary::Add)),
        "And" => one(|node| arithmetic::binary(node, Binary::And)),
        "Attention" => several(attention::attention),
        "AveragePool" => one(|node| window::average_pool(node, node.floats(0)?, false)),
        "BatchNormalization" => one(normalize::batch).known_from(1),
        "BitwiseAnd" => one(|node| arithmetic::binary(node, Binary::BitAnd)),
        "BitwiseNot" => one(|node| arithmetic::with_number(node, Binary::BitXor, -1.0)),
        "BitwiseOr" => one(|node| arithmetic::binary(node, Binary::BitOr)),
        "BitwiseXor" => one(|node| arithmetic::binary(node, Binary::BitXor)),
        "Cast" => one(|node| arithmetic::cast(node, tensors::dtype(node.required_int("to")?)?)),
        "CastLike" => one(|node| arithmetic::cast(node, node.dtype(node.operand(1)?))).unread_from(1),
        "Ceil" => one(|node| activation::unary(node, Unary::Ceil)),
        "Celu" => one(activation::celu),
        "Clip" => one(activation::clip),
        "Concat" => one(|node| index::concat(node, &node.all_operands()?)),
        "Constant" => one(constant::constant),
        "ConstantOfShape" => one(constant::of_shape).known_from(0),
        "Conv" => one(product::conv),
        "ConvInteger" => one(product::conv_integer),
        "ConvTranspose" => one(transposed::conv),
        "DepthToSpace" => one(shape::depth_to_space),
        "DequantizeLinear" => one(quantize::dequantize_linear),
        "Div" => one(|node| arithmetic::binary(node, Binary::Div)),
        "Dropout" => several(activation::dropout).known_from(1),
        "DynamicQuantizeLinear" => several(quantize::dynamic),
        "Elu" => one(activation::elu),
        "Equal" => one(|node| arithmetic::binary(node, Binary::Eq)),
        "Erf" => one(|node| activation::unary(node, Unary::Erf)),
        "Exp" => one(|node| activation::unary(node, Unary::Exp)),
        "Expand" => one(shape::expand).known_from(1),
        "Flatten" => one(shape::flatten),
        "Floor" => one(|node| activation::unary(node, Unary::Floor)),
        "Gather" => one(index::gather),
        "GatherElements" => one(index::gather_elements),
        "Gelu" => one(activation::gelu),
        "Gemm" => one(product::gemm),
        "GlobalAveragePool" => one(|node| reduce::over_image(node, Reduction::Mean, node.floats(0)?)),
        "GlobalMaxPool" => one(|node| reduce::over_image(node, Reduction::Max, node.operand(0)?)),
        "Greater" => one(|node| arithmetic::binary(node, Binary::Gt)),
        "GreaterOrEqual" => one(|node| arithmetic::binary(node, Binary::Ge)),
        "HardSigmoid" => one(activation::hard_sigmoid),
        "HardSwish" => one(|node| activation::unary(node, Unary::HardSwish)),
        "Identity" => one(|node| node.operand(0)),
        "InstanceNormalization" => one(normalize::instance),
        "IsNaN" => one(|node| node.graph.binary(Binary::Ne, node.floats(0)?, node.floats(0)?)),
        "LayerNormalization" => several(normalize::layer),
        "LeakyRelu" => one(|node| activation::leaky_relu(node, node.floats(0)?)),
        "Less" => one(|node| arithmetic::binary(node, Binary::Lt)),
        "LessOrEqual" => one(|node| arithmetic::binary(node, Binary::Le)),
        "Log" => one(|node| activation::unary(node, Unary::Log)),
        "LogSoftmax" => one(normalize::log_softmax),
        "MatMul" => one(|node| product::matmul(node, node.floats(0)?, node.floats(1)?)),
        "MatMulInteger" => one(product::matmul_integer),
        "Max" => one(|node| arithmetic::variadic(node, Binary::Max)),
        "MaxPool" => one(|node| window::max_pool(node, node.operand(0)?)),
        "Mean" => one(arithmetic::mean),
        "Min" => one(|node| arithmetic::variadic(node, Binary::Min)),
        "Mish" => one(activation::mish),
        "Mod" => one(arithmetic::modulo),
        "Mul" => one(|node| arithmetic::binary(node, Binary::Mul)),
        "Neg" => one(|node| activation::unary_of_any_type(node, Unary::Neg)),
        "Not" => one(|node| arithmetic::with_number(node, Binary::Eq, 0.0)),
        "Or" => one(|node| arithmetic::binary(node, Binary::Or)),
        "PRelu" => one(activation::prelu),
        "Pad" => one(index::pad).known_from(1),
        "Pow" => one(|node| node.graph.binary(Binary::Pow, node.floats(0)?, node.operand(1)?)),
        "QLinearConv" => one(operator_form::conv),
        "QLinearMatMul" => one(operator_form::matmul),
        "QuantizeLinear" => one(quantize::quantize_linear),
        "RMSNormalization" => one(normalize::rms),
        "Range" => one(constant::range).known_from(0),
        "Reciprocal" => one(activation::reciprocal),
        "ReduceL2" => one(reduce::l2).known_from(1),
        "ReduceMax" => one(|node| reduce::plain(node, Reduction::Max, node.operand(0)?)).known_from(1),
        "ReduceMean" => one(|node| reduce::plain(node, Reduction::Mean, node.floats(0)?)).known_from(1),
        "ReduceMin" => one(|node| reduce::plain(node, Reduction::Min, node.operand(0)?)).known_from(1),
        "ReduceSum" => one(|node| reduce::plain(node, Reduction::Sum, node.operand(0)?)).known_from(1),
        "ReduceSumSquare" => one(|node| reduce::sum_of_squares(node, node.operand(0)?)).known_from(1),
        "Relu" => one(|node| activation::unary_of_any_type(node, Unary::Relu)),
        "Reshape" => one(shape::reshape).known_from(1),
        "Resize" | "Upsample" => one(resize::resize).known_from(1),
        "RotaryEmbedding" => one(attention::rotary_embedding),
        "Round" => one(|node| activation::unary(node, Unary::Round)),
        "Selu" => one(activation::selu),
        "Shape" => one(constant::shape).unread_from(0),
        "Sigmoid" => one(|node| activation::unary(node, Unary::Sigmoid)),
        "Sign" => one(activation::sign),
        "SimplifiedLayerNormalization" => one(normalize::rms),
        "Size" => one(constant::size).unread_from(0),
        "Slice" => one(index::slice).known_from(1),
        "Softmax" => one(|node| normalize::softmax(node, node.floats(0)?, node.context.opset, None)),
        "Softplus" => one(activation::softplus),
        "Softsign" => one(activation::softsign),
        "SpaceToDepth" => one(shape::space_to_depth),
        "Split" => several(index::split).known_from(1),
        "Sqrt" => one(|node| activation::unary(node, Unary::Sqrt)),
        "Squeeze" => one(shape::squeeze).known_from(1),
        "Sub" => one(|node| arithmetic::binary(node, Binary::Sub)),
        "Sum" => one(|node| arithmetic::variadic(node, Binary::Add)),
        "Swish" => one(|node| activation::swish(node, 1.0)),
        "Tanh" => one(|node| activation::unary(node, Unary::Tanh)),
        "ThresholdedRelu" => one(activation::thresholded_relu),
        "Tile" => one(index::tile).known_from(1),
        "Transpose" => one(shape::transpose),
        "Unsqueeze" => one(shape::unsqueeze).known_from(1),
        "Where" => one(|node| arithmetic::select(node, node.operand(1)?, node.operand(2)?)),
        "Xor" => one(|node| arithmetic::binary(node, Binary::Ne)),
        _ => return None,
    })
}

/// The operators that ONNX Runtime's quantizer and optimizer write.
fn microsoft(op_type: &str) -> Option<Operator> {
    Some(match op_type {
        "Attention" => several(contrib_attention::attention),
        "BiasAdd" => one(contrib_products::bias_add),
        "BiasGelu" => one(|node| activation::biased(node, Unary::Gelu)),
        "DequantizeLinear" => one(quantize::dequantize_linear),
        "DynamicQuantizeMatMul" => one(contrib_products::dynamic_quantize_matmul),
        "EmbedLayerNormalization" => several(contrib_norms::embed),
        "FastGelu" => one(|node| activation::biased(node, Unary::GeluTanh)),
        "FusedConv" => one(contrib_products::fused_conv),
        "FusedGemm" => one(contrib_products::fused_gemm),
        "FusedMatMul" | "TransposeMatMul" => one(contrib_products::fused_matmul),
        "Gelu" => one(|node| activation::unary(node, Unary::Gelu)),
        "GemmFastGelu" => one(contrib_products::gemm_fast_gelu),
        "MatMulIntegerToFloat" => one(contrib_products::matmul_integer_to_float),
        "MultiHeadAttention" => several(contrib_attention::multi_head),
        "NhwcMaxPool" => one(operator_form::nhwc_max_pool),
        "QAttention" => several(contrib_attention::quantized),
        "QEmbedLayerNormalization" => several(contrib_norms::embed_quantized),
        "QGemm" => one(operator_form::gemm),
        "QLinearAdd" => one(|node| operator_form::binary(node, Binary::Add)),
        "QLinearAveragePool" => one(operator_form::average_pool),
        "QLinearConcat" => one(operator_form::concat),
        "QLinearConv" => one(operator_form::conv),
        "QLinearGlobalAveragePool" => one(operator_form::global_average_pool),
        "QLinearLeakyRelu" => one(|node| operator_form::unary(node, activation::leaky_relu)),
        "QLinearMul" => one(|node| operator_form::binary(node, Binary::Mul)),
        "QLinearReduceMean" => one(operator_form::reduce_mean),
        "QLinearSigmoid" => {
            one(|node| operator_form::unary(node, |node, x| node.graph.unary(Unary::Sigmoid, x)))
        }
        "QLinearSoftmax" => one(operator_form::softmax),
        "QLinearWhere" => one(operator_form::select),
        "QuantizeLinear" => one(quantize::quantize_linear),
        "QuickGelu" => one(|node| activation::swish(node, 1.702)),
        "SkipLayerNormalization" => several(|node| contrib_norms::skip(node, Normalization::Layer)),
        "SkipSimplifiedLayerNormalization" => several(|node| contrib_norms::skip(node, Normalization::Rms)),
        _ => return None,
    })
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn lookup(node: &proto::Node) -> Option<Operator> {
    match node.domain.as_str() {
        "com.microsoft" => microsoft(&node.op_type),
        domain => standard(&node.op_type).filter(|_| is_standard(domain)),
    }
}

fn full_name(node: &proto::Node) -> String {
    let domain = if is_standard(&node.domain) { String::new() } else { format!("{}.", node.domain) };
    format!("{}{}", domain.escape_debug(), node.op_type.escape_debug())
}

/// The operator of a node that [`refuse_unsupported`] has let through.
pub(super) fn find(node: &proto::Node) -> Operator {
    lookup(node).expect("unsupported operators are refused when a model is opened")
}

/// Fails with one message that lists every unsupported operator.
pub(super) fn refuse_unsupported(nodes: &[proto::Node]) -> Result<()> {
    let mut counts = BTreeMap::<String, usize>::new();
    for node in nodes.iter().filter(|node| lookup(node).is_none()) {
        *counts.entry(full_name(node)).or_default() += 1;
    }
    let entry = |(name, count)| if count == 1 { name } else { format!("{name} ({count} nodes)") };
    match counts.into_iter().map(entry).collect::<Vec<_>>().as_slice() {
        [] => Ok(()),
        [only] => Err(error!(Unsupported, "the operator {only} is not supported")),
        several => Err(error!(Unsupported, "these operators are not supported: {}", several.join(", "))),
    }
}

/// The version of the standard operators that a model is written in.
pub(super) fn opset(imports: &[proto::OperatorSet], nodes: &[proto::Node]) -> Result<i64> {
    let (first, last) = OPSETS.into_inner();
    match imports.iter().filter(|set| is_standard(&set.domain)).map(|set| set.version).max() {
        Some(version) if OPSETS.contains(&version) => Ok(version),
        Some(version) => Err(error!(Unsupported, "opset {version} is not supported, only {first} to {last}")),
        None if nodes.iter().any(|node| is_standard(&node.domain)) => {
            Err(error!(Invalid, "the model names no opset for ONNX's own operators; it may be cut off"))
        }
        None => Ok(last),
    }
}
