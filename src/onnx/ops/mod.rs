//! The table of supported operators. Each has an import function, which reads a node and adds to the graph.

mod activation;
mod arithmetic;
mod attention;
mod constant;
mod contrib_attention;
mod contrib_norms;
mod contrib_products;
mod control_flow;
mod einsum;
mod grouped_query;
mod index;
mod interpolation;
mod loss;
mod normalize;
mod operator_form;
mod ordered;
mod packed_gather;
mod packed_products;
mod product;
mod quantize;
mod reduce;
mod resize;
mod scatter;
mod select;
mod shape;
mod transposed;
mod trigonometry;
mod window;

use std::ops::{Range, RangeInclusive};

pub(super) use self::grouped_query::ROTATED_FEATURES;
use super::node::Node;
use super::{flatten, proto, tensors, weight_only};
use crate::error::{Result, error};
use crate::graph::Value;
use crate::op::{Binary, Normalization, Reduction, Unary};

/// The supported opsets. Those before 7 lack NumPy's broadcasting, and a newer one may change an operator's meaning.
const OPSETS: RangeInclusive<i64> = 7..=28;

/// The domain of a `GroupQueryAttention` that has been rewritten to append to its past in place.
pub(super) const IN_PLACE_DOMAIN: &str = "qfuse.in_place";

type ImportFunction = dyn Fn(&mut Node) -> Result<Vec<Value>>;

/// How to import one kind of node.
pub(super) struct Operator {
    pub import: Box<ImportFunction>,
    /// The positions of the operands that must be known at import.
    pub known: Range<usize>,
    /// Of the operands from this position on, only the type and the shape are read.
    pub first_unread: usize,
}

/// An operator with one output.
fn one(import: fn(&mut Node) -> Result<Value>) -> Operator {
    several(move |node| Ok(vec![import(node)?]))
}

fn several(import: impl Fn(&mut Node) -> Result<Vec<Value>> + 'static) -> Operator {
    Operator { import: Box::new(import), known: 0..0, first_unread: usize::MAX }
}

impl Operator {
    fn known_from(self, first: usize) -> Self {
        Self { known: first..usize::MAX, ..self }
    }

    fn known_at(self, position: usize) -> Self {
        Self { known: position..position + 1, ..self }
    }

    fn unread_from(self, first_unread: usize) -> Self {
        Self { first_unread, ..self }
    }
}

fn standard(op_type: &str) -> Option<Operator> {
    Some(match op_type {
        "Abs" => one(|node| activation::unary_of_any_type(node, Unary::Abs)),
        "Acos" => one(|node| activation::on_floats(node, trigonometry::acos())),
        "Add" => one(|node| arithmetic::binary(node, Binary::Add)),
        "And" => one(|node| arithmetic::binary(node, Binary::And)),
        "ArgMax" => one(|node| ordered::arg_extreme(node, true)),
        "ArgMin" => one(|node| ordered::arg_extreme(node, false)),
        "Asin" => one(|node| activation::on_floats(node, trigonometry::asin())),
        "Atan" => one(|node| activation::unary(node, Unary::Atan)),
        "Attention" => several(attention::attention),
        "AveragePool" => one(|node| window::average_pool(node, node.floats(0)?, false)),
        "BatchNormalization" => one(normalize::batch).known_from(1),
        "BitShift" => one(arithmetic::bit_shift),
        "BitwiseAnd" => one(|node| arithmetic::binary(node, Binary::BitAnd)),
        "BitwiseNot" => one(|node| arithmetic::with_number(node, Binary::BitXor, -1.0)),
        "BitwiseOr" => one(|node| arithmetic::binary(node, Binary::BitOr)),
        "BitwiseXor" => one(|node| arithmetic::binary(node, Binary::BitXor)),
        "Cast" => one(|node| arithmetic::cast(node, tensors::dtype(node.required_int("to")?)?)),
        "CastLike" => one(|node| arithmetic::cast(node, node.dtype(node.operand(1)?))).unread_from(1),
        "Ceil" => one(|node| activation::unary(node, Unary::Ceil)),
        "Celu" => one(activation::celu),
        "CenterCropPad" => one(select::center_crop_pad).known_from(1),
        "Clip" => one(activation::clip),
        "Compress" => one(select::compress).known_from(1),
        "Concat" => one(|node| index::concat(node, &node.all_operands()?)),
        "Constant" => one(constant::constant),
        "ConstantOfShape" => one(constant::of_shape).known_from(0),
        "Conv" => one(product::conv),
        "ConvInteger" => one(product::conv_integer),
        "ConvTranspose" => one(transposed::conv),
        "Cos" => one(|node| activation::unary(node, Unary::Cos)),
        "Cosh" => one(|node| activation::on_floats(node, trigonometry::cosh())),
        "CumSum" => one(ordered::cumsum).known_from(1),
        "DepthToSpace" => one(shape::depth_to_space),
        "DequantizeLinear" => one(quantize::dequantize_linear),
        "Div" => one(|node| arithmetic::binary(node, Binary::Div)),
        "Dropout" => several(activation::dropout).known_from(1),
        "DynamicQuantizeLinear" => several(quantize::dynamic),
        "Einsum" => one(einsum::einsum),
        "Elu" => one(activation::elu),
        "Equal" => one(|node| arithmetic::binary(node, Binary::Eq)),
        "Erf" => one(|node| activation::unary(node, Unary::Erf)),
        "Exp" => one(|node| activation::unary(node, Unary::Exp)),
        "Expand" => one(shape::expand).known_from(1),
        "EyeLike" => one(select::eye_like).unread_from(0),
        "Flatten" => one(shape::flatten),
        "Floor" => one(|node| activation::unary(node, Unary::Floor)),
        "Gather" => one(index::gather),
        "GatherElements" => one(index::gather_elements),
        "GatherND" => one(scatter::gather_nd),
        "Gelu" => one(activation::gelu),
        "Gemm" => one(product::gemm),
        "GlobalAveragePool" => one(|node| reduce::over_image(node, Reduction::Mean, node.floats(0)?)),
        "GlobalLpPool" => one(reduce::global_lp_pool),
        "GlobalMaxPool" => one(|node| reduce::over_image(node, Reduction::Max, node.operand(0)?)),
        "Greater" => one(|node| arithmetic::binary(node, Binary::Gt)),
        "GreaterOrEqual" => one(|node| arithmetic::binary(node, Binary::Ge)),
        "GroupNormalization" => one(normalize::group),
        "HardSigmoid" => one(activation::hard_sigmoid),
        "HardSwish" => one(|node| activation::unary(node, Unary::HardSwish)),
        "Hardmax" => one(|node| normalize::like_softmax(node, ordered::hardmax_along)),
        "Identity" => one(|node| node.operand(0)),
        "InstanceNormalization" => one(normalize::instance),
        "IsInf" => one(activation::is_infinite),
        "IsNaN" => one(|node| node.graph.binary(Binary::Ne, node.floats(0)?, node.floats(0)?)),
        "LRN" => one(window::local_response),
        "LayerNormalization" => several(normalize::layer),
        "LeakyRelu" => one(|node| activation::leaky_relu(node, node.floats(0)?)),
        "Less" => one(|node| arithmetic::binary(node, Binary::Lt)),
        "LessOrEqual" => one(|node| arithmetic::binary(node, Binary::Le)),
        "Log" => one(|node| activation::unary(node, Unary::Log)),
        "LogSoftmax" => one(|node| normalize::like_softmax(node, normalize::log_softmax_along)),
        "LpNormalization" => one(normalize::lp),
        "LpPool" => one(window::lp_pool),
        "MatMul" => one(|node| product::matmul(node, node.floats(0)?, node.floats(1)?)),
        "MatMulInteger" => one(product::matmul_integer),
        "Max" => one(|node| arithmetic::variadic(node, Binary::Max)),
        "MaxPool" => one(|node| window::max_pool(node, node.operand(0)?)),
        "Mean" => one(arithmetic::mean),
        "MeanVarianceNormalization" => one(normalize::mean_variance),
        "Min" => one(|node| arithmetic::variadic(node, Binary::Min)),
        "Mish" => one(activation::mish),
        "Mod" => one(arithmetic::modulo),
        "Mul" => one(|node| arithmetic::binary(node, Binary::Mul)),
        "Neg" => one(|node| activation::unary_of_any_type(node, Unary::Neg)),
        "NegativeLogLikelihoodLoss" => one(|node| loss::negative_log_likelihood(node, node.floats(0)?)),
        "NonZero" => one(select::non_zero).known_from(0),
        "Not" => one(|node| arithmetic::with_number(node, Binary::Eq, 0.0)),
        "OneHot" => one(select::one_hot).known_from(1),
        "Or" => one(|node| arithmetic::binary(node, Binary::Or)),
        "PRelu" => one(activation::prelu),
        "Pad" => one(index::pad).known_from(1),
        "Pow" => one(arithmetic::power),
        "QLinearConv" => one(operator_form::conv),
        "QLinearMatMul" => one(operator_form::matmul),
        "QuantizeLinear" => one(quantize::quantize_linear),
        "RMSNormalization" => one(normalize::rms),
        "Range" => one(constant::range).known_from(0),
        "Reciprocal" => one(activation::reciprocal),
        "ReduceL1" => one(|node| reduce::along_listed_axes(node, node.operand(0)?, reduce::l1)).known_from(1),
        "ReduceL2" => one(reduce::l2).known_from(1),
        "ReduceLogSum" => {
            one(|node| reduce::along_listed_axes(node, node.floats(0)?, reduce::log_sum)).known_from(1)
        }
        "ReduceLogSumExp" => {
            one(|node| reduce::along_listed_axes(node, node.floats(0)?, reduce::log_sum_exp)).known_from(1)
        }
        "ReduceMax" => one(|node| reduce::plain(node, Reduction::Max, node.operand(0)?)).known_from(1),
        "ReduceMean" => one(|node| reduce::plain(node, Reduction::Mean, node.floats(0)?)).known_from(1),
        "ReduceMin" => one(|node| reduce::plain(node, Reduction::Min, node.operand(0)?)).known_from(1),
        "ReduceProd" => {
            one(|node| reduce::along_listed_axes(node, node.operand(0)?, reduce::product)).known_from(1)
        }
        "ReduceSum" => one(|node| reduce::plain(node, Reduction::Sum, node.operand(0)?)).known_from(1),
        "ReduceSumSquare" => one(|node| reduce::sum_of_squares(node, node.operand(0)?)).known_from(1),
        "Relu" => one(|node| activation::unary_of_any_type(node, Unary::Relu)),
        "Reshape" => one(shape::reshape).known_from(1),
        "Resize" | "Upsample" => one(resize::resize).known_from(1),
        "ReverseSequence" => one(scatter::reverse_sequence),
        "RotaryEmbedding" => one(attention::rotary_embedding),
        "Round" => one(|node| activation::unary(node, Unary::Round)),
        "Scatter" | "ScatterElements" => one(scatter::scatter_elements),
        "ScatterND" => one(scatter::scatter_nd),
        "Selu" => one(activation::selu),
        "Shape" => one(constant::shape).unread_from(0),
        "Shrink" => one(activation::shrink),
        "Sigmoid" => one(|node| activation::unary(node, Unary::Sigmoid)),
        "Sign" => one(activation::sign),
        "SimplifiedLayerNormalization" => one(normalize::rms),
        "Sin" => one(|node| activation::unary(node, Unary::Sin)),
        "Sinh" => one(|node| activation::on_floats(node, trigonometry::sinh())),
        "Size" => one(constant::size).unread_from(0),
        "Slice" => one(index::slice).known_from(1),
        "Softmax" => one(|node| normalize::softmax(node, node.floats(0)?, node.context.opset, None)),
        "SoftmaxCrossEntropyLoss" => several(loss::softmax_cross_entropy),
        "Softplus" => one(activation::softplus),
        "Softsign" => one(activation::softsign),
        "SpaceToDepth" => one(shape::space_to_depth),
        "Split" => several(index::split).known_from(1),
        "Sqrt" => one(|node| activation::unary(node, Unary::Sqrt)),
        "Squeeze" => one(shape::squeeze).known_from(1),
        "Sub" => one(|node| arithmetic::binary(node, Binary::Sub)),
        "Sum" => one(|node| arithmetic::variadic(node, Binary::Add)),
        "Swish" => one(|node| activation::swish(node, 1.0)),
        "Tan" => one(|node| activation::on_floats(node, trigonometry::tan())),
        "Tanh" => one(|node| activation::unary(node, Unary::Tanh)),
        "TensorScatter" => one(scatter::tensor_scatter),
        "ThresholdedRelu" => one(activation::thresholded_relu),
        "Tile" => one(index::tile).known_from(1),
        "TopK" => several(ordered::top_k).known_from(1),
        "Transpose" => one(shape::transpose),
        "Trilu" => one(select::trilu),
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
        "GatherBlockQuantized" => one(packed_gather::gather_block_quantized),
        "GatherND" => one(scatter::gather_nd),
        "Gelu" => one(|node| activation::unary(node, Unary::Gelu)),
        "GemmFastGelu" => one(contrib_products::gemm_fast_gelu),
        "GroupQueryAttention" => several(grouped_query::attention).known_at(6),
        "MatMulIntegerToFloat" => one(contrib_products::matmul_integer_to_float),
        "MatMulNBits" => one(packed_products::matmul_nbits),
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
        "RotaryEmbedding" => one(grouped_query::rotary_embedding),
        "SkipLayerNormalization" => several(|node| contrib_norms::skip(node, Normalization::Layer)),
        "SkipSimplifiedLayerNormalization" => several(|node| contrib_norms::skip(node, Normalization::Rms)),
        "Trilu" => one(select::trilu),
        _ => return None,
    })
}

fn control_flow(op_type: &str) -> Option<Operator> {
    match op_type {
        "Switch" => Some(several(control_flow::switch).known_from(1)),
        "Merge" => Some(several(control_flow::merge).known_from(2)),
        _ => None,
    }
}

fn with_packed_weights(op_type: &str) -> Option<Operator> {
    match op_type {
        "Gemm" => Some(one(packed_products::gemm)),
        "MatMul" => Some(one(packed_products::matmul)),
        _ => None,
    }
}

pub(super) fn lookup(node: &proto::Node) -> Option<Operator> {
    match node.domain.as_str() {
        "com.microsoft" => microsoft(&node.op_type),
        weight_only::DOMAIN => with_packed_weights(&node.op_type),
        IN_PLACE_DOMAIN => (node.op_type == "GroupQueryAttention").then(|| one(grouped_query::in_place)),
        flatten::DOMAIN => control_flow(&node.op_type),
        _ => standard(&node.op_type).filter(|_| node.is_standard()),
    }
}

/// The operator of a node of a model that has been opened.
pub(super) fn find(node: &proto::Node) -> Operator {
    lookup(node).expect("unsupported operators are refused when a model is opened")
}

/// The version of the standard operators that a model is written in, or else that its functions are.
pub(super) fn opset(
    imports: &[proto::OperatorSet],
    functions: &[proto::Function],
    nodes: &[proto::Node],
) -> Result<i64> {
    let (first, last) = OPSETS.into_inner();
    let version = |imports: &[proto::OperatorSet]| {
        imports.iter().filter(|set| proto::is_standard(&set.domain)).map(|set| set.version).max()
    };
    match version(imports).or_else(|| functions.iter().find_map(|function| version(&function.opset_import))) {
        Some(version) if OPSETS.contains(&version) => Ok(version),
        Some(version) => Err(error!(Unsupported, "opset {version} is not supported, only {first} to {last}")),
        None if nodes.iter().any(proto::Node::is_standard) => {
            Err(error!(Invalid, "the model names no opset for ONNX's own operators; it may be cut off"))
        }
        None => Ok(last),
    }
}
