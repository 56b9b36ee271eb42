//! Values that would overflow or lose their digits. Each runs on the processor, and must pass `verify` there.

use approx::assert_relative_eq;
use qfuse::DType::{self, BF16, F16, F32, S8, U8};
use qfuse::fuse::Fuser;
use qfuse::graph::Value;
use qfuse::op::{Binary, Conv, MatMul, Op, Quantization, Reduction, Unary, Window};
use qfuse::plan::{Options, Plan, Runner};
use qfuse::{Device, DeviceKind, Quant, Result, Tensor, TensorDesc};

use crate::net::Net;

/// Adding and then subtracting 1.5 * 2^23 rounds to a whole number.
const ROUNDER: f32 = 12_582_912.0;

fn filled(dtype: DType, dims: &[usize], pattern: &[f64]) -> Tensor {
    Tensor::from_values(TensorDesc::new(dtype, dims).unwrap(), pattern.iter().copied().cycle()).unwrap()
}

fn runner(net: &Net, fuser: Fuser, y: Value) -> Result<Runner> {
    let options = Options { fuser, ..Options::default() };
    Runner::new(Plan::new(&Device::new(DeviceKind::Cpu)?, &net.graph(&[y]), &options)?)
}

/// Asserts that `y` repeats `expected` to within `tolerance`, fused and unfused, with floats stored as `float`.
#[track_caller]
fn assert_gives(net: &Net, y: Value, float: DType, expected: &[f64], tolerance: f64) {
    for fuser in [Fuser::new().float(float), Fuser::unfused().float(float)] {
        let mut runner = runner(net, fuser.clone(), y).unwrap();
        for result in [&net.fuse_with(fuser, &[y]).results[0], &runner.run(&net.inputs).unwrap()[0]] {
            for (found, &expected) in result.values().zip(expected.iter().cycle()) {
                assert_relative_eq!(found, expected, max_relative = tolerance);
            }
        }
        let findings = runner.verify(&net.inputs, &|_, _| {}).unwrap();
        assert!(findings.is_empty(), "{findings:?}");
    }
}

#[test]
fn unscaled_sums_and_their_scales_are_not_narrowed() -> Result<()> {
    let mut net = Net::new(1);
    let x = net.given(filled(F32, &[1, 4, 1, 2], &[1.0]));
    let [stored, scale, zero_point] = net.quantize_dynamically(x)?;
    let zero_point = Quantization { scale: 1.0.into(), zero_point: net.operand(zero_point)?.into() };
    let (src, weights) =
        (net.operand(stored)?.quantized(zero_point), filled(S8, &[2, 4, 1, 1], &[100.0]).into());
    let conv = Conv { src, weights, bias: None, window: Window::new([1, 1]), groups: 1 };
    let sums = net.compute(Op::Conv(conv), vec![], TensorDesc::new(DType::S32, &[1, 2, 1, 2])?.into())?;
    let sums = net.reshape(sums, &[1, 2, 2])?;
    let (sums, scale) = (net.cast(sums, F32)?, net.reshape(scale, &[])?);

    let both = net.with_number(Binary::Mul, scale, 0.01);
    let at_once = net.mul(sums, both);
    assert_gives(&net, at_once, F16, &[4.0], 1e-3);

    let partly_scaled = net.with_number(Binary::Mul, sums, 2.0);
    let one_by_one = net.mul(partly_scaled, both);
    assert_gives(&net, one_by_one, F16, &[8.0], 1e-3);

    let tiny = net.known(&[2, 1], &[1e-6_f32, 2e-6]);
    let per_channel = net.mul(scale, tiny);
    let y = net.mul(sums, per_channel);
    assert_gives(&net, y, F16, &[4e-4, 4e-4, 8e-4, 8e-4], 1e-3);
    Ok(())
}

#[test]
fn scaled_sums_are_narrowed_on_their_way_into_an_rms_norm() -> Result<()> {
    let mut net = Net::new(1);
    let src = net.given(filled(U8, &[2, 4], &[3.0]));
    let (src, weights) = (net.operand(src)?, filled(S8, &[4, 8], &[-5.0]).into());
    let product = Op::MatMul(MatMul { src, weights, bias: None });
    let sums = net.compute(product, vec![], TensorDesc::new(DType::S32, &[2, 8])?.into())?;
    let sums = net.cast(sums, F32)?;
    let x = net.with_number(Binary::Mul, sums, 0.25);
    let squares = net.with_number(Binary::Pow, x, 2.0);
    let mean = net.reduce(Reduction::Mean, squares, &[1])?;
    let mean = net.with_number(Binary::Add, mean, 1e-6);
    let root = net.apply(Unary::Sqrt, mean);
    let y = net.binary(Binary::Div, x, root)?;
    assert_eq!(net.fuse_with(Fuser::new().float(F16), &[y]).reads(1), [F16]);
    assert_gives(&net, y, F16, &[-1.0], 2e-3);
    Ok(())
}

#[test]
fn masks_and_masked_scores_are_not_narrowed() -> Result<()> {
    let mut net = Net::new(2);
    let scores = net.given(Tensor::new(&[1, 2], &[1_f32, 2.0])?);
    let padding = net.given(filled(F32, &[1, 2], &[1.0]));
    let lowest = filled(F32, &[1, 2], &[-3.4e38]);
    for mask in
        [net.given(lowest.clone()), net.constant(lowest)?, net.with_number(Binary::Mul, padding, -3.4e38)]
    {
        let masked = net.add(scores, mask);
        let softmax = net.softmax(masked, 1)?;
        let largest = net.reduce(Reduction::Max, masked, &[1])?;
        let shifted = net.binary(Binary::Sub, masked, largest)?;
        let powers = net.apply(Unary::Exp, shifted);
        let total = net.reduce(Reduction::Sum, powers, &[1])?;
        let written_out = net.binary(Binary::Div, powers, total)?;
        for (y, float) in [(softmax, F16), (softmax, BF16), (written_out, F16)] {
            assert_gives(&net, y, float, &[0.5], 1e-6);
        }
    }
    Ok(())
}

#[test]
fn scores_are_narrowed_if_they_are_only_scaled_down() -> Result<()> {
    for (factor, expected) in [(0.125, F16), (-1e4, F32)] {
        let mut net = Net::new(1);
        let [query, key] = [[3, 4], [4, 5]].map(|dims| net.float_input(&dims));
        let y = net.matmul(query, key, None)?;
        let y = net.with_number(Binary::Mul, y, factor);
        let y = net.softmax(y, 1)?;
        assert_eq!(net.fuse_with(Fuser::new().float(F16), &[y]).reads(1), [expected]);
    }
    Ok(())
}

#[test]
fn a_sum_of_scores_is_narrowed_only_if_it_cannot_overflow() -> Result<()> {
    for (divisors, expected) in [([2.0, 2.0], F16), ([8.0, -4.0], F16), ([1.0, 8.0], F32), ([2.0, 1.5], F32)]
    {
        let mut net = Net::new(1);
        let mut terms = Vec::new();
        for divisor in divisors {
            let [query, key] = [[3, 4], [4, 5]].map(|dims| net.float_input(&dims));
            let scores = net.matmul(query, key, None)?;
            terms.push(net.with_number(Binary::Div, scores, divisor));
        }
        let y = net.add(terms[0], terms[1]);
        let y = net.softmax(y, 1)?;
        assert_eq!(net.fuse_with(Fuser::new().float(F16), &[y]).reads(2), [expected], "{divisors:?}");
    }
    Ok(())
}

/// The type in which an attention reads the addend that `addend` makes, given the attention's projected query.
fn type_of_addend(addend: impl Fn(&mut Net, Value) -> Result<Value>) -> Result<DType> {
    let mut net = Net::new(1);
    let [x, projection, key, value] = [[3, 4], [4, 4], [4, 5], [5, 4]].map(|dims| net.float_input(&dims));
    let query = net.matmul(x, projection, None)?;
    let (addend, y) = (addend(&mut net, query)?, net.matmul(query, key, None)?);
    let y = net.add(y, addend);
    let y = net.softmax(y, 1)?;
    let y = net.matmul(y, value, None)?;
    let checked = net.fuse_with(Fuser::new().float(F16), &[y]);
    Ok(checked.problem(checked.steps().len() - 1).op().operands()[3].dtype())
}

#[test]
fn an_attention_reads_a_bias_of_scores_narrowed_and_every_mask_in_f32() -> Result<()> {
    let with_positions = |positions: f64, factor: f32| {
        type_of_addend(move |net, query| {
            let positions = net.constant(filled(F32, &[4, 5], &[positions]))?;
            let bias = net.matmul(query, positions, None)?;
            Ok(net.with_number(Binary::Mul, bias, factor))
        })
    };
    assert_eq!(with_positions(0.5, 0.125)?, F16);
    assert_eq!(with_positions(0.5, -1e30)?, F32);
    assert_eq!(with_positions(-1e9, 0.125)?, F32);
    let outer_product = type_of_addend(|net, _| {
        let [rows, columns] =
            [filled(F32, &[3, 1], &[1.0]), filled(F32, &[1, 5], &[-1e9])].map(|x| net.given(x));
        net.matmul(rows, columns, None)
    })?;
    assert_eq!(outer_product, F32);
    let mean = type_of_addend(|net, _| {
        let masks = net.given(filled(F32, &[3, 5, 2], &[-1e9]));
        let mean = net.reduce(Reduction::Mean, masks, &[2])?;
        net.reshape(mean, &[3, 5])
    })?;
    assert_eq!(mean, F32);
    Ok(())
}

#[test]
fn squares_are_summed_in_f32() -> Result<()> {
    for (model, float) in [(F16, F32), (F32, F16)] {
        let mut net = Net::new(3);
        let x = net.given(filled(model, &[2, 768], &[300.0, -300.0]));
        let two = net.constant(filled(model, &[], &[2.0]))?;
        for (squares, kind, expected) in [
            (net.mul(x, x), Reduction::Sum, 768_f64.sqrt().recip()),
            (net.binary(Binary::Pow, x, two)?, Reduction::Mean, 1.0),
        ] {
            let total = net.reduce(kind, squares, &[1])?;
            let total = net.add(total, two);
            let root = net.apply(Unary::Sqrt, total);
            let y = net.binary(Binary::Div, x, root)?;
            assert_gives(&net, y, float, &[expected, -expected], 2e-3);
        }
    }
    Ok(())
}

#[test]
fn verify_reports_an_activation_that_narrowing_overflows() -> Result<()> {
    let mut net = Net::new(4);
    let x = net.given(filled(F32, &[2, 2], &[300.0]));
    let large = net.name("large").matmul(x, x, None)?;
    let y = net.name("small").matmul(large, x, None)?;
    let fuser = Fuser::new().float(F16);
    let message = r#"node "large": 4 of 4 elements overflow f16; the first, at [0, 0], is inf, not 180000.0"#;
    let findings = runner(&net, fuser.clone(), y)?.verify(&net.inputs, &|_, _| {})?;
    assert_eq!(findings[0].to_string(), format!("step 0, {message}"));
    assert_eq!(fuser.fuse(&net.graph(&[y]))?.check(&net.inputs).unwrap_err().to_string(), message);
    Ok(())
}

/// An integer product whose result is `[0.25, 1.75]`.
fn quarters(net: &mut Net, x: Value) -> Result<Value> {
    let weights = net.known(&[1, 2], &[1_i8, 7]);
    let weights = net.dequantize(weights, Quant::new(0.25, 0))?;
    net.matmul(x, weights, None)
}

#[test]
fn constants_are_not_folded_where_digits_cancel_or_overflow() -> Result<()> {
    use Binary::{Add, Mul, Sub};
    let cases: [(&[_], _); 5] = [
        (&[(Add, ROUNDER), (Sub, ROUNDER)], [0.0, 2.0]),
        (&[(Add, 0.375), (Add, ROUNDER), (Sub, ROUNDER)], [1.0, 2.0]),
        (&[(Add, ROUNDER), (Mul, 0.5), (Sub, ROUNDER / 2.0)], [0.0, 1.0]),
        (&[(Mul, 2_f32.powi(-30)), (Add, 1.0), (Sub, 1.0)], [0.0, 0.0]),
        (&[(Mul, 2_f32.powi(127)), (Mul, 4.0), (Mul, 2_f32.powi(-126))], [2.0, f64::INFINITY]),
    ];
    for (steps, expected) in cases {
        let mut net = Net::new(5);
        let x = net.given(Tensor::new(&[1, 1], &[1_i8])?);
        let x = net.dequantize(x, Quant::IDENTITY)?;
        let mut branches = [quarters(&mut net, x)?, quarters(&mut net, x)?];
        for branch in &mut branches {
            *branch =
                steps.iter().fold(*branch, |y, &(function, number)| net.with_number(function, y, number));
        }
        // Two products of one source are candidates for merging, which folds constants too.
        let both = net.concat(&branches, 1)?;
        for fuser in [Fuser::new(), Fuser::unfused()] {
            assert_eq!(net.fuse_with(fuser.clone(), &[branches[0]]).values(0), expected, "{steps:?}");
            let on_cpu = runner(&net, fuser.clone(), branches[0])?.run(&net.inputs)?;
            assert_eq!(on_cpu[0].values().collect::<Vec<_>>(), expected, "{steps:?}");
            assert_eq!(net.fuse_with(fuser, &[both]).values(0), expected.repeat(2), "{steps:?}");
        }
    }
    Ok(())
}

#[test]
fn an_activation_of_a_rounded_value_is_not_one_of_the_value() -> Result<()> {
    let mut net = Net::new(6);
    let x = net.given(Tensor::new(&[2], &[0.25_f32, -0.25])?);
    let shifted = net.with_number(Binary::Add, x, ROUNDER);
    let whole = net.with_number(Binary::Add, shifted, -ROUNDER);
    let gate = net.apply(Unary::Sigmoid, whole);
    let y = net.mul(x, gate);
    assert_eq!(net.fuse(&[y]).values(0), [0.125, -0.125]);
    Ok(())
}

#[test]
fn a_batch_norm_subtracts_a_large_mean_first() -> Result<()> {
    let mut net = Net::new(7);
    let x = net.given(Tensor::new(&[2, 1], &[1e7_f32 + 1.0, 1e7 - 2.0])?);
    let statistics = [1.0, 0.0, 1e7, 9.0].map(|value| filled(F32, &[1], &[value]));
    let y = net.batch_norm(x, statistics.each_ref(), 0.0)?;
    assert_relative_eq!(net.fuse(&[y]).values(0)[..], [1.0 / 3.0, -2.0 / 3.0], max_relative = 1e-6);
    Ok(())
}

#[test]
fn a_long_sum_is_bounded_by_its_real_weights() -> Result<()> {
    const DEPTH: usize = 70_000;
    for (dtype, stored, zero_point) in [(S8, 1.0, 0), (U8, 129.0, 128), (U8, 251.0, 250)] {
        let mut net = Net::new(8);
        let x = net.given(filled(U8, &[1, DEPTH], &[255.0]));
        let weights = net.constant(filled(dtype, &[DEPTH, 2], &[stored]))?;
        let x = net.dequantize(x, Quant::new(1.0, 1))?;
        let weights = net.dequantize(weights, Quant::new(1.0, zero_point))?;
        let y = net.matmul(x, weights, None)?;
        assert_eq!(net.fuse(&[y]).reads(0), [U8, dtype]);
        assert_eq!(
            runner(&net, Fuser::new(), y)?.run(&net.inputs)?[0].to_vec::<f32>()?,
            [254.0 * DEPTH as f32; 2]
        );
    }
    let mut net = Net::new(8);
    let x = net.given(filled(U8, &[1, DEPTH], &[255.0]));
    let one_large_column = net.constant(filled(S8, &[DEPTH, 2], &[1.0, -128.0]))?;
    assert!(net.matmul(x, one_large_column, None).unwrap_err().to_string().contains("could leave 32 bits"));
    Ok(())
}

#[test]
fn dead_weights_may_have_a_scale_of_zero() -> Result<()> {
    for (weights, scales, expected) in
        [([0_f32, 0.0], [0_f32, 0.0], [1.0, 1.0]), ([0.0, 1.5], [0.0, 0.5], [1.0, 4.0])]
    {
        let mut net = Net::new(9);
        let x = net.given(Tensor::new(&[1, 1], &[4_i8])?);
        let x = net.dequantize(x, Quant::new(0.5, 0))?;
        let (weights, scales) = (net.known(&[1, 2], &weights), net.known(&[2], &scales));
        let quantization = net.quantization(2, 1, scales, None)?;
        assert!(net.quantize(x, S8, Quant::new(0.0, 0)).is_err());
        let weights = net.quantize(weights, S8, quantization.clone())?;
        let weights = net.dequantize(weights, quantization)?;
        let bias = net.known(&[2], &[1_f32, 1.0]);
        let y = net.matmul(x, weights, Some(bias))?;
        assert_eq!(net.fuse(&[y]).reads(0), [S8, S8, F32]);
        assert_gives(&net, y, F32, &expected, 0.0);
    }
    Ok(())
}
