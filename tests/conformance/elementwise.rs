//! The elementwise and gated operators, as a user describes them. Literal results are PyTorch 2.16's.

use approx::relative_eq;
use qfuse::graph::Builder;
use qfuse::op::{Binary, Operand, Unary};
use qfuse::plan::{Options, Plan, Runner};
use qfuse::{
    DType, Device, DeviceKind, Problem, Quant, Result, Tensor, TensorDesc, elementwise, gelu_and_mul,
    gelu_tanh_and_mul, qlinear, silu_and_mul,
};

use crate::suite::Suite;
use crate::trial::{Outcome, Trial};
use crate::{naive, open};

const INF: f32 = f32::INFINITY;
const NAN: f32 = f32::NAN;

const A: [f32; 15] = [7., -7., 7., -7., 1., 1., -1., 0., -0., -2., -1., INF, NAN, 1., -INF];
const B: [f32; 15] = [2., 2., -2., -3., 0.1, 0., 0., 0., 5., 0.5, INF, 2., 0., NAN, -INF];

#[rustfmt::skip]
const OF_A_AND_B: [(Binary, [f32; 15]); 17] = [
    (Binary::Add, [9., -5., 5., -10., 1.1, 1., -1., 0., 5., -1.5, INF, INF, NAN, NAN, -INF]),
    (Binary::Sub, [5., -9., 9., -4., 0.9, 1., -1., 0., -5., -2.5, -INF, INF, NAN, NAN, NAN]),
    (Binary::Mul, [14., -14., -14., 21., 0.1, 0., -0., 0., -0., -1., -INF, INF, NAN, NAN, INF]),
    (Binary::Div, [3.5, -3.5, -3.5, 2.333_333_3, 10., INF, -INF, NAN, -0., -4., -0., INF, NAN, NAN, NAN]),
    (Binary::Remainder, [1., 1., -1., -1., 0.099_999_99, NAN, NAN, NAN, -0., -0., INF, NAN, NAN, NAN, NAN]),
    (Binary::FloorDivide, [3., -4., -4., 2., 9., INF, -INF, NAN, -0., -4., -1., NAN, NAN, NAN, NAN]),
    (Binary::Pow, [49., 49., 0.020_408_163, -0.002_915_452, 1., 1., 1., 1., -0., NAN, 1., INF, 1., 1., 0.]),
    (Binary::Max, [7., 2., 7., -3., 1., 1., 0., 0., 5., 0.5, INF, INF, NAN, NAN, -INF]),
    (Binary::Min, [2., -7., -2., -7., 0.1, 0., -1., 0., -0., -2., -1., 2., NAN, NAN, -INF]),
    (Binary::Eq, [0., 0., 0., 0., 0., 0., 0., 1., 0., 0., 0., 0., 0., 0., 1.]),
    (Binary::Ne, [1., 1., 1., 1., 1., 1., 1., 0., 1., 1., 1., 1., 1., 1., 0.]),
    (Binary::Gt, [1., 0., 1., 0., 1., 1., 0., 0., 0., 0., 0., 1., 0., 0., 0.]),
    (Binary::Lt, [0., 1., 0., 1., 0., 0., 1., 0., 1., 1., 1., 0., 0., 0., 0.]),
    (Binary::Ge, [1., 0., 1., 0., 1., 1., 0., 1., 0., 0., 0., 1., 0., 0., 1.]),
    (Binary::Le, [0., 1., 0., 1., 0., 0., 1., 1., 1., 1., 1., 0., 0., 0., 1.]),
    (Binary::And, [1., 1., 1., 1., 1., 0., 0., 0., 0., 1., 1., 1., 0., 1., 1.]),
    (Binary::Or, [1., 1., 1., 1., 1., 1., 1., 0., 1., 1., 1., 1., 1., 1., 1.]),
];

/// Odd lengths and alignments, and gates of every kind. Each runs between poisoned margins.
const AWKWARD: [&str; 18] = [
    "add 4099 bf16 src.align=2 arg0.align=8 dst.align=4",
    "mul 33x257 f16 arg0.shape=257 arg0.align=2",
    "lt 1031 f32 src.align=4 dst.align=1",
    "where 5x3x67 s8 src.align=1 arg0.shape=5x1x67 arg1.shape=3x1",
    "lerp 7x129 f32",
    "silu_and_mul 3x1 f32",
    "silu_and_mul 2x3x131 f16 src.align=2",
    "gelu_and_mul 5x24 bf16:s8 src.strides=64x1",
    "gelu_tanh_and_mul+add+mul:x0 6x9 f32 src.layout=ba arg0.shape=9",
    "silu_and_mul+sum 4x33 s8 src.scale=per:1 src.zp=per:1 src.scale.data=input",
    "silu_and_mul 0x4 f32",
    "linear 66x32:32x160 s8:s8 silu_and_mul",
    "linear 2x9x70:70x26 u8:bf16 gelu_and_mul+add src.scale=per:1 src.scale.data=input",
    "linear 5x48:48x34 s8:f32 gelu_tanh_and_mul+sum wei.data=input wei.scale.data=input bias.data=input",
    "linear 7x32:32x2 s8:u8 silu_and_mul bias.type=s32 wei.layout=ab",
    "linear 9x64:64x48 s8:s8 narrow:bf16+silu_and_mul+add:x0",
    "linear 9x64:64x48 u8:f16 requantize+gelu_and_mul",
    "linear 6x20:20x14 f32 silu_and_mul",
];

fn list<T: qfuse::Element>(elements: &[T]) -> Result<Tensor> {
    Tensor::new(&[elements.len()], elements)
}

fn run(device: &Device, problem: Problem, inputs: &[&Tensor]) -> Outcome<Tensor> {
    let prepared = device.prepare(&problem)?;
    Trial { problem, inputs: inputs.iter().copied().cloned().collect(), before: None }.run(device, &prepared)
}

fn assert_gives(device: &Device, problem: Problem, inputs: &[&Tensor], expected: &[f32]) -> Outcome {
    let text = problem.to_string();
    let found: Vec<f32> = run(device, problem, inputs)?.values().map(|x| x as f32).collect();
    // The terms of gelu(-2) are 20 times their sum.
    let agree = |(a, b): (&f32, &f32)| relative_eq!(a, b, max_relative = 1e-5) || a.is_nan() && b.is_nan();
    assert!(
        found.len() == expected.len() && found.iter().zip(expected).all(agree),
        "{text}: {found:?}, not {expected:?}"
    );
    Ok(())
}

fn float_edges(device: &Device) -> Outcome {
    let (a, b) = (list(&A)?, list(&B)?);
    for (function, expected) in OF_A_AND_B {
        assert_gives(
            device,
            elementwise(*a.desc()).with(function, *b.desc()).finish()?,
            &[&a, &b],
            &expected,
        )?;
    }

    let start = list(&[1., 1., INF, INF, 1e8, 1., 2., 2., 2.])?;
    let end = list(&[INF, INF, 1., 1., 1., INF, 6., 6., 2.])?;
    let weight = list(&[0.25, 0.75, 0.25, 0.75, 1., 0., -2., INF, NAN])?;
    let lerp = elementwise(*start.desc()).lerp(*end.desc(), *weight.desc()).finish()?;
    assert_gives(device, lerp, &[&start, &end, &weight], &[INF, NAN, NAN, INF, 1., NAN, -6., INF, NAN])?;

    let rows = list(&[1., -2., 0., 30., -INF, NAN, 3., 2., 3., INF, -1., 1., 1., 0.])?;
    for (gate, [first, second]) in [
        (silu_and_mul(*rows.desc()), [1.462_117_2, -0.715_217_53]),
        (gelu_and_mul(*rows.desc()), [1.682_689_4, -0.136_500_3]),
        (gelu_tanh_and_mul(*rows.desc()), [1.682_384, -0.136_206_87]),
    ] {
        assert_gives(device, gate.finish()?, &[&rows], &[first, second, NAN, -30., NAN, NAN, 0.])?;
    }
    Ok(())
}

fn integer_edges(device: &Device) -> Outcome {
    let (a, b) = (list(&[7, -7, 7, i32::MIN, i32::MAX])?, list(&[2, 2, -2, 3, -i32::MAX])?);
    let (x, y) = (elementwise(*a.desc()), *b.desc());
    for (chain, expected) in [
        (x.clone().remainder(y), [1, 1, -1, 1, 0]),
        (x.clone().floor_divide(y), [3, -4, -4, -715_827_883, -1]),
        (x.clone().bitwise_and(y), [2, 0, 6, 0, 1]),
        (x.clone().bitwise_or(y), [7, -5, -1, -2_147_483_645, -1]),
        (x.clone().bitwise_xor(y), [5, -5, -7, -2_147_483_645, -2]),
        (x.sub(y), [5, -9, 9, 2_147_483_645, -2]),
    ] {
        assert_eq!(run(device, chain.finish()?, &[&a, &b])?.to_vec::<i32>()?, expected);
    }
    Ok(())
}

/// The columns are 3 and -1, then 8 and 20, and relu keeps the arithmetic on paper.
fn gated_linear_on_paper(device: &Device) -> Outcome {
    let x = Tensor::new(&[1, 2], &[1_i8, 2])?;
    let linear = qlinear(*x.desc(), Tensor::new(&[2, 4], &[1_i8, 1, 2, 0, 1, -1, 1, 5])?)
        .weight_scale(list(&[1_f32, 1., 2., 2.])?);
    let problem =
        linear.clone().gate(Unary::Relu).output_scale(0.5).output_zero_point(1).output(DType::S8)?;
    assert_gives(device, problem, &[&x], &[49., 1.])?;

    // In steps of 2.5 they are 2.5 and 0, then 7.5 and 20.
    let rounded = linear.then(Unary::Requantize(DType::S8, Quant::new(2.5, 0))).gate(Unary::Relu).finish()?;
    assert_gives(device, rounded, &[&x], &[18.75, 0.])
}

/// A linear layer, a split, silu, a multiply and a quantize, as a model holds them.
fn gated_linear_in_a_plan(device: &Device) -> Outcome {
    let (depth, half) = (128, 80);
    let mut net = Builder::new();
    let x = net.input("x", DType::S8, &[70, depth])?;
    let x = net.dequantize(x, Quant::new(0.02, 0))?;
    let mut rng = fastrand::Rng::with_seed(0);
    let weights: Vec<_> = (0..depth * 2 * half).map(|_| rng.i8(..)).collect();
    let weights = net.constant(Tensor::new(&[depth, 2 * half], &weights)?)?;
    let weights = net.dequantize(weights, Quant::new(0.0013, 0))?;
    let whole = net.matmul(x, weights, None)?;
    let (first, second) = (net.slice(whole, 1, 0, half, 1)?, net.slice(whole, 1, half, half, 1)?);
    let silu = net.unary(Unary::Silu, first)?;
    let gated = net.binary(Binary::Mul, silu, second)?;
    let y = net.quantize(gated, DType::S8, Quant::new(0.0413, -7))?;
    net.output("y", y)?;

    let mut runner = Runner::new(Plan::new(device, &net.finish()?, &Options::default())?)?;
    println!("{:?}", runner.plan());
    let findings = runner.verify(&runner.plan().random_inputs(0)?, &|_, _| {})?;
    assert!(findings.is_empty(), "{findings:#?}");
    Ok(())
}

fn conforms(suite: Suite) -> Outcome {
    float_edges(&suite.device)?;
    integer_edges(&suite.device)?;
    gated_linear_on_paper(&suite.device)?;
    gated_linear_in_a_plan(&suite.device)?;
    suite.run(&AWKWARD.map(String::from));
    Ok(())
}

#[test]
fn reference() -> Outcome {
    conforms(Suite { check: naive::check, ..Suite::new(open(DeviceKind::Reference)) })
}

#[test]
fn cpu() -> Outcome {
    conforms(Suite { explores: true, ..Suite::new(open(DeviceKind::Cpu)) })
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda() -> Outcome {
    conforms(Suite { explores: true, ..Suite::new(open(DeviceKind::Cuda)) })
}

#[test]
#[ignore = "needs a Vulkan driver"]
fn vulkan() -> Outcome {
    conforms(Suite::new(open(DeviceKind::Vulkan)))
}

/// Broadcasts a column and a row to more than 2^31 bytes, then reads those as one run.
fn past_two_to_the_31(device: &Device) -> Outcome {
    const ROWS: usize = 32_771;
    const COLUMNS: usize = 65_539;
    const SAMPLE: usize = 1 << 17;
    let ramp = |len: usize, period: usize| (0..len).map(|at| (at % period) as u8).collect::<Vec<_>>();
    let column = device.upload(&Tensor::new(&[ROWS, 1], &ramp(ROWS, 113))?)?;
    let row = device.upload(&list(&ramp(COLUMNS, 127))?)?;
    let stream = device.stream()?;
    let apply = |problem: Problem, inputs: &[qfuse::View<'_>]| {
        let (kernel, mut result) = (device.prepare(&problem)?, device.zeros(problem.dst().desc)?);
        kernel.run(&stream, inputs, result.view_mut(), kernel.workspace()?.view_mut()).map(|()| result)
    };
    let sums = apply(elementwise(*column.desc()).add(*row.desc()).finish()?, &[column.view(), row.view()])?;
    let flipped = apply(elementwise(*sums.desc()).bitwise_xor(255.0).finish()?, &[sums.view()])?;

    for start in [0, (1 << 30) - SAMPLE / 2, (1 << 31) - SAMPLE / 2, ROWS * COLUMNS - SAMPLE] {
        let found = stream.download(flipped.view().part(start, TensorDesc::new(DType::U8, &[SAMPLE])?)?)?;
        let expected = (start..start + SAMPLE).map(|at| !((at / COLUMNS % 113 + at % COLUMNS % 127) as u8));
        assert!(found.bytes().iter().copied().eq(expected), "the elements from {start} on are wrong");
    }
    Ok(())
}

#[test]
#[ignore = "needs 5 GB of memory, and a release build"]
fn huge_on_cpu() -> Outcome {
    past_two_to_the_31(&open(DeviceKind::Cpu))
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn huge_on_cuda() -> Outcome {
    past_two_to_the_31(&open(DeviceKind::Cuda))
}

#[test]
fn the_result_follows_from_the_operands() -> Result<()> {
    use DType::{BF16, Bool, F16, F32, S8, S32, U8};
    let of = |dtype| TensorDesc::new(dtype, &[4]).unwrap();
    let quantized = || Operand::new(of(S8)).quantized(Quant::new(0.5, 0));
    for (chain, expected) in [
        (elementwise(of(BF16)).mul(1.01).relu(), BF16),
        (elementwise(of(BF16)).add(of(F16)), F32),
        (elementwise(of(S32)).add(of(F16)), F16),
        (elementwise(of(U8)).add(of(S8)), S32),
        (elementwise(of(S32)).mul(2.0), S32),
        (elementwise(of(S32)).mul(0.5), F32),
        (elementwise(of(S32)).then(Unary::Sqrt).add(of(S32)), F32),
        (elementwise(quantized()).add(quantized()), F32),
        (elementwise(quantized()).add(of(F16)), F16),
        (elementwise(of(F32)).le(0.0).or(of(Bool)), Bool),
        (elementwise(of(F32)).gt(0.0).select(of(F16), 0.0), F16),
        (elementwise(of(BF16)).keep_where(of(F32), 0.0), BF16),
        (elementwise(of(Bool)).mul(3.0), F32),
    ] {
        let problem = chain.finish()?;
        assert_eq!(problem.dst().dtype(), expected, "{problem}");
    }

    let (image, bias) = (TensorDesc::channels_last(F16, &[2, 3, 4, 5])?, TensorDesc::new(F16, &[3, 1, 1])?);
    assert_eq!(elementwise(bias).add(image).finish()?.dst().desc, image);
    let rows = TensorDesc::new(BF16, &[1024, 22016])?;
    assert_eq!(silu_and_mul(rows).finish()?, "silu_and_mul 1024x11008 bf16".parse()?);
    Ok(())
}

#[test]
fn mistakes_are_named() -> Result<()> {
    let of = |dims: &[usize]| TensorDesc::new(DType::F32, dims).unwrap();
    for (outcome, cause) in [
        (elementwise(of(&[2, 3])).add(of(&[4, 1, 2])).finish(), "[2, 3] and [4, 1, 2] do not broadcast"),
        (silu_and_mul(of(&[2, 6])).add(of(&[6])).finish(), "[6] does not broadcast to [2, 3]"),
        (silu_and_mul(of(&[2, 7])).finish(), "[2, 7] do not have two equal halves"),
        (silu_and_mul(of(&[])).finish(), "[] do not have two equal halves"),
        (silu_and_mul(TensorDesc::new(DType::S32, &[4])?).finish(), "floats or quantized values, not s32[4]"),
        (elementwise(of(&[4])).relu().gate(Unary::Silu).finish(), "the gate must come before relu"),
        (elementwise(of(&[4])).bitwise_and(of(&[4])).finish(), "a chain of unquantized integers"),
        ("linear 4x4:4x4 s8 exp+silu_and_mul".parse(), "the gate must come before exp"),
        ("conv ic2oc2ih4 s8 silu_and_mul".parse(), "not a conv"),
    ] {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}
