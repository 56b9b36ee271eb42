//! What a list of problems must contain to count as covering the operators.

use std::collections::BTreeSet;

use qfuse::op::{Conv, MatMul, Op, Operand, Param, Source, Term};
use qfuse::{Problem, TensorDesc};

use crate::generate::elementwise::{FLOAT_FUNCTIONS, INTEGER_FUNCTIONS};

/// Wanted of convolutions, and again of matrix products.
const OF_PRODUCTS: &str = "src s8, src u8, src f32, src zp 0, src zp fixed, src zp input, src scale input, \
    src unaligned, src gaps, wei s8, wei u8, wei constant, wei input, wei scale fixed, wei scale per axis, \
    wei scale input, wei zp 0, wei zp fixed, wei zp per axis, wei zp input, no bias, bias f32, bias bf16, bias s32, \
    bias input, dst s8, dst u8, dst f32, dst bf16, dst f16, dst s32, dst zp fixed, dst scale input, dst gaps, \
    dst unaligned, arg s8, arg u8, arg f32, arg bf16, arg f16, arg zp fixed, arg broadcast, arg in another layout, sum";

/// Wanted of either.
const OF_EPILOGUES: &str = "relu, clip, leaky_relu, hardswish, hardsigmoid, sigmoid, tanh, silu, gelu, gelu_tanh, \
    linear, requantize, add, sub, mul, min, max, empty";

const OF_OPS: [(&str, &str); 10] = [
    ("conv", "stride, dilation, uneven padding, groups, depthwise, stem, odd channels, nhwc, nchw"),
    ("linear", "rank 2, rank 3, rank 4, M 1, K 1, N 1, odd sizes, src scale per axis, two activations"),
    (
        "pointwise",
        "src f32, src f16, src bf16, src s8, src s32, src s64, dst bool, arg broadcast, src unaligned, empty",
    ),
    ("pool", "Max, Average, AverageWithPadding"),
    ("reduce", "Mean, Sum, Max, Min"),
    ("softmax", "any"),
    ("norm", "Layer, Rms"),
    ("gather", "any"),
    ("concat", "any"),
    ("resample", "indices, weights"),
];

/// The features that none of the problems has.
pub fn missing(problems: &[Problem]) -> Vec<String> {
    let reached: BTreeSet<_> = problems
        .iter()
        .flat_map(|problem| features(problem).into_iter().map(|feature| (problem.op().name(), feature)))
        .collect();
    let mut wanted = Vec::new();
    let mut want = |ops: &[&'static str], features: &mut dyn Iterator<Item = &'static str>| {
        wanted.extend(features.map(|feature| (ops.to_vec(), feature)));
    };
    for (op, features) in [("conv", OF_PRODUCTS), ("linear", OF_PRODUCTS)].into_iter().chain(OF_OPS) {
        want(&[op], &mut features.split(", "));
    }
    want(&["conv", "linear"], &mut OF_EPILOGUES.split(", "));
    let steps = [FLOAT_FUNCTIONS, INTEGER_FUNCTIONS].into_iter().flat_map(|steps| steps.split([' ', '+']));
    want(&["pointwise"], &mut steps.filter_map(|step| step.split(':').next()));
    wanted.retain(|(ops, feature)| !ops.iter().any(|&op| reached.contains(&(op, feature.to_string()))));
    wanted.into_iter().map(|(ops, feature)| format!("{}: {feature}", ops.join(" or "))).collect()
}

fn those_that_hold<const N: usize>(candidates: [(&str, bool); N]) -> Vec<String> {
    candidates.into_iter().filter(|(_, holds)| *holds).map(|(name, _)| name.into()).collect()
}

fn features(problem: &Problem) -> Vec<String> {
    let dst = problem.dst();
    if dst.desc.is_empty() {
        return vec!["empty".into()];
    }
    let mut found = match problem.op() {
        Op::Conv(conv) => of_conv(conv),
        Op::MatMul(matmul) => of_matmul(matmul),
        Op::Pool { kind, .. } => vec![format!("{kind:?}")],
        Op::Reduce { kind, .. } => vec![format!("{kind:?}")],
        Op::Norm { kind, .. } => vec![format!("{kind:?}")],
        Op::Resample { axes, .. } => axes
            .iter()
            .flatten()
            .map(|taps| if taps.weights.is_some() { "weights" } else { "indices" }.into())
            .collect(),
        _ => vec!["any".into()],
    };
    found.extend(problem.post_op_names().into_iter().map(String::from));
    let mut operands: Vec<_> = ["src", "wei", "bias"].into_iter().zip(problem.op().operands()).collect();
    found.extend((operands.len() == 2).then(|| "no bias".into()));
    for term in problem.post_ops().iter().flat_map(|post_op| post_op.terms()) {
        let Term::Tensor(argument) = term else { continue };
        let has_shape = argument.dims() == dst.dims();
        let is_laid_out_otherwise = has_shape && argument.desc.strides() != dst.desc.strides();
        found.extend(those_that_hold([
            ("arg broadcast", !has_shape),
            ("arg in another layout", is_laid_out_otherwise),
        ]));
        operands.push(("arg", argument));
    }
    for (role, operand) in operands.into_iter().chain([("dst", dst)]) {
        found.extend(of_operand(operand).iter().map(|feature| format!("{role} {feature}")));
    }
    found
}

fn of_operand(operand: &Operand) -> Vec<String> {
    let (desc, is_input) = (operand.desc, |operand: &Operand| matches!(operand.source, Source::Input(_)));
    let is_per_axis = |tensor: &Operand| tensor.desc.len() > 1;
    let (scale, zero_point, is_quantized) =
        (operand.scale(), operand.zero_point(), operand.quantization.is_some());
    those_that_hold([
        (desc.dtype().name(), true),
        ("input", is_input(operand)),
        ("constant", !is_input(operand)),
        ("unaligned", desc.alignment() < 16),
        ("gaps", desc.span_bytes() > desc.len() * desc.dtype().size()),
        ("scale fixed", is_quantized && scale.fixed().is_some()),
        ("scale per axis", scale.tensor().is_some_and(is_per_axis)),
        ("scale input", scale.tensor().is_some_and(is_input)),
        ("zp 0", is_quantized && *zero_point == Param::Fixed(0)),
        ("zp fixed", zero_point.fixed().is_some_and(|value| value != 0)),
        ("zp per axis", zero_point.tensor().is_some_and(is_per_axis)),
        ("zp input", zero_point.tensor().is_some_and(is_input)),
    ])
}

fn of_conv(Conv { src, weights, window, groups, .. }: &Conv) -> Vec<String> {
    let [nchw, nhwc] = [TensorDesc::new, TensorDesc::channels_last]
        .map(|layout| layout(src.dtype(), src.dims()).unwrap().strides() == src.desc.strides());
    those_that_hold([
        ("stride", window.stride != [1; 2]),
        ("dilation", (0..2).any(|axis| window.dilation[axis] > 1 && window.kernel[axis] > 1)),
        ("uneven padding", window.pad_before != window.pad_after),
        ("groups", *groups > 1 && weights.dims()[1] > 1),
        ("depthwise", *groups > 1 && weights.dims()[..2] == [*groups, 1]),
        ("stem", weights.dims()[1..] == [3, 7, 7]),
        ("odd channels", weights.dims()[..2].iter().all(|channels| channels % 2 == 1)),
        ("nhwc", nhwc && !nchw),
        ("nchw", nchw && !nhwc),
    ])
}

fn of_matmul(MatMul { src, weights, .. }: &MatMul) -> Vec<String> {
    let (&[.., rows, depth], &[.., columns]) = (src.dims(), weights.dims()) else { unreachable!() };
    those_that_hold([
        (&format!("rank {}", src.desc.rank()), true),
        ("M 1", rows == 1),
        ("K 1", depth == 1),
        ("N 1", columns == 1),
        ("odd sizes", [rows, depth, columns].iter().all(|size| size % 2 == 1)),
        (
            "two activations",
            weights.desc.rank() > 2 && weights.as_constant().is_none() && weights.dtype().is_int8(),
        ),
    ])
}
