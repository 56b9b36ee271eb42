//! Cases whose results can be worked out on paper, each of which has caught out some engine, and the refusals.

use qfuse::op::{Binary, Conv, MatMul, Op, Operand, Param, PostOp, Quantization, Term, Window};
use qfuse::{Bounds, DType, Device, DeviceKind, Element, Problem, Quant, Result, Tensor, TensorDesc};

use crate::trial::Trial;
use crate::{open, portable, suits_tensor_cores};

struct Case {
    name: &'static str,
    problem: Problem,
    inputs: Vec<Tensor>,
    /// In logical order.
    expected: Vec<f64>,
}

fn tensor<T: Element>(dims: &[usize], elements: &[T]) -> Tensor {
    Tensor::new(dims, elements).unwrap()
}

fn filled<T: Element>(dims: &[usize], element: T) -> Tensor {
    tensor(dims, &vec![element; dims.iter().product()])
}

fn plain(dtype: DType, dims: &[usize]) -> Operand {
    TensorDesc::new(dtype, dims).unwrap().into()
}

fn image(dtype: DType, dims: &[usize]) -> Operand {
    TensorDesc::channels_last(dtype, dims).unwrap().into()
}

fn linear(src: Operand, weights: Operand, bias: Option<Operand>) -> Op {
    Op::MatMul(MatMul { src, weights, bias })
}

fn padding_is_a_real_zero() -> Result<Case> {
    let weights: Vec<i8> = (0..2 * 16 * 9).map(|at| (at * 37) as i8).collect();
    let conv = Conv {
        src: image(DType::U8, &[1, 16, 4, 4]).quantized(Quant::new(0.5, 128)),
        weights: tensor(&[2, 16, 3, 3], &weights).into(),
        bias: Some(tensor(&[2], &[1.5_f32, -2.0]).into()),
        window: Window { pad_before: [1; 2], pad_after: [1; 2], ..Window::new([3; 2]) },
        groups: 1,
    };
    Ok(Case {
        name: "an image of its zero point gives the bias everywhere",
        problem: Problem::new(Op::Conv(conv), vec![], image(DType::F32, &[1, 2, 4, 4]))?,
        inputs: vec![filled(&[1, 16, 4, 4], 128_u8)],
        expected: [[1.5; 16], [-2.0; 16]].concat(),
    })
}

fn sums_do_not_saturate() -> Result<Case> {
    let op = linear(plain(DType::U8, &[1, 64]), filled(&[64, 1], 127_i8).into(), None);
    Ok(Case {
        name: "64 products of 255 and 127",
        problem: Problem::new(op, vec![], plain(DType::S32, &[1, 1]))?,
        inputs: vec![filled(&[1, 64], 255_u8)],
        expected: vec![2_072_640.0],
    })
}

fn residual_keeps_its_sign() -> Result<Case> {
    let op = linear(plain(DType::U8, &[1, 1]), tensor(&[1, 4], &[10_i8, 10, 10, 100]).into(), None);
    let residual = plain(DType::S8, &[1, 4]).quantized(Quant::new(2.0, 0));
    let add = PostOp::Binary(Binary::Add, [Term::Previous, residual.into()]);
    Ok(Case {
        name: "a negative s8 residual into a u8 result",
        problem: Problem::new(op, vec![add], plain(DType::U8, &[1, 4]).quantized(Quant::new(1.0, 3)))?,
        inputs: vec![filled(&[1, 1], 10_u8), tensor(&[1, 4], &[-1_i8, -40, -128, -128])],
        expected: vec![101.0, 23.0, 0.0, 255.0],
    })
}

fn grouped_channels_have_their_own_scales() -> Result<Case> {
    let scales = Operand::constant(tensor(&[8, 1, 1, 1], &[1_f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]));
    let quantization = Quantization { scale: scales.into(), zero_point: Param::Fixed(0) };
    let conv = Conv {
        src: image(DType::S8, &[1, 8, 1, 1]),
        weights: Operand::constant(filled(&[8, 2, 1, 1], 1_i8)).quantized(quantization),
        bias: None,
        window: Window::new([1; 2]),
        groups: 4,
    };
    Ok(Case {
        name: "4 groups with a different scale in each channel",
        problem: Problem::new(Op::Conv(conv), vec![], image(DType::F32, &[1, 8, 1, 1]))?,
        inputs: vec![tensor(&[1, 8, 1, 1], &[1_i8, 2, 3, 4, 5, 6, 7, 8])],
        expected: vec![3.0, 6.0, 21.0, 28.0, 55.0, 66.0, 105.0, 120.0],
    })
}

fn smaller_than_any_tile() -> Result<Case> {
    let weights = tensor(&[3, 5], &[1_i8, 0, 0, 1, -128, 0, 1, 0, 1, 127, 0, 0, 1, 1, 2]);
    let src = plain(DType::S8, &[1, 3]).quantized(Quant::new(0.5, 1));
    let op = linear(src, weights.into(), Some(tensor(&[5], &[0_i32, 0, 0, 100, -1]).into()));
    Ok(Case {
        name: "a 1x3 input into 5 outputs",
        problem: Problem::new(op, vec![], plain(DType::F32, &[1, 5]))?,
        inputs: vec![tensor(&[1, 3], &[2_i8, -1, 4])],
        expected: vec![0.5, -1.0, 1.5, 51.0, -188.5],
    })
}

fn ties_go_to_even() -> Result<Case> {
    let op = linear(plain(DType::S8, &[1, 1]), tensor(&[1, 6], &[1_i8, 3, 5, 7, -1, -3]).into(), None);
    Ok(Case {
        name: "exact ties go to the even neighbour",
        problem: Problem::new(op, vec![], plain(DType::S8, &[1, 6]).quantized(Quant::new(2.0, 0)))?,
        inputs: vec![filled(&[1, 1], 1_i8)],
        expected: vec![0.0, 2.0, 2.0, 4.0, 0.0, -2.0],
    })
}

fn nan_is_the_zero_point() -> Result<Case> {
    Ok(Case {
        name: "NaN quantizes to the zero point, and infinities saturate",
        problem: "pointwise 4 f32:s8 dst.scale=0.5 dst.zp=10".parse()?,
        inputs: vec![tensor(&[4], &[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1.0])],
        expected: vec![10.0, 127.0, -128.0, 12.0],
    })
}

/// Runs the cases that `takes` picks.
fn run(device: &Device, bounds: &Bounds, takes: fn(&Problem) -> bool) {
    let cases = [
        padding_is_a_real_zero(),
        sums_do_not_saturate(),
        residual_keeps_its_sign(),
        grouped_channels_have_their_own_scales(),
        smaller_than_any_tile(),
        ties_go_to_even(),
        nan_is_the_zero_point(),
    ];
    let failures =
        cases.into_iter().map(Result::unwrap).filter(|case| takes(&case.problem)).filter_map(|case| {
            let trial = Trial { problem: case.problem, inputs: case.inputs, before: None };
            let configs = device.configurations(&trial.problem, bounds);
            let prepared = configs.and_then(|configs| device.prepare_with(&trial.problem, &configs[0]));
            let result = prepared.map_err(Into::into).and_then(|prepared| trial.run(device, &prepared));
            match result.map(|result| result.values().collect::<Vec<_>>()) {
                Ok(found) if found == case.expected => None,
                found => Some(format!("{}: {found:?}, not {:?}", case.name, case.expected)),
            }
        });
    let failures: Vec<_> = failures.collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn run_all(kind: DeviceKind) {
    run(&open(kind), &Bounds::default(), |_| true);
}

#[test]
fn reference() {
    run_all(DeviceKind::Reference);
}

#[test]
fn cpu() {
    run_all(DeviceKind::Cpu);
}

#[test]
#[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
fn intel() {
    run_all(DeviceKind::Intel);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda() {
    run_all(DeviceKind::Cuda);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_portable() {
    run(&open(DeviceKind::Cuda), &portable(), suits_tensor_cores);
}

/// No back end ever sees these, so they are refused on all.
#[test]
fn unsound_problems_are_refused_when_they_are_described() {
    for (text, cause) in [
        ("linear 4x8:9x4 s8", "has 8 features, but the weights [9, 4] take 9"),
        ("conv mb1ic4oc4ih8oh8kh3ph0 s8 pad_after=0x0", "[1, 4, 8, 8], but the operands give [1, 4, 6, 6]"),
        ("linear 4x8:8x4 s8 add arg0.shape=3", "the shape [3] does not broadcast to [4, 4]"),
        ("linear 4x8:8x4 s8 dst.scale=0", "result: the scale is 0.0"),
        ("linear 4x8:8x4 s8:s8 > relu 4x4 s8", "one by one"),
        ("linear 4x8:8x4 s8 dst.scale=inf", "result: a scale is inf"),
        ("linear 4x8:8x4 s8 dst.scale=NaN", "result: a scale is NaN"),
        ("linear 4294967296x4294967296:4294967296x1 s8", "overflows"),
        (
            "linear 1x65794:65794x1 u8:s32 src.zp=0 wei.data=input",
            "a sum of 65794 products of up to 32640 could leave 32 bits",
        ),
    ] {
        let error = text.parse::<Problem>().unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
    "linear 1x65793:65793x1 u8:s32 src.zp=0".parse::<Problem>().unwrap();
}

#[test]
#[ignore = "needs a Vulkan driver"]
fn vulkan() {
    run_all(DeviceKind::Vulkan);
}
