//! What transformers are made of: norms, embeddings, dynamic quantization and projections that share an input.

use qfuse::fuse::Fuser;
use qfuse::graph::Value;
use qfuse::op::{Binary, MatMul, Normalization, Op, Operand, Quantization, Reduction, Unary};
use qfuse::{DType, Quant, Result, Tensor, TensorDesc};

use crate::net::{Net, STEP};

/// `x / sqrt(mean(squared^2) + epsilon)` along an axis, times a gain.
fn spelled_norm(net: &mut Net, x: Value, squared: Value, axis: usize) -> Result<Value> {
    let squares = net.with_number(Binary::Pow, squared, 2.0);
    let mean = net.reduce(Reduction::Mean, squares, &[axis])?;
    let sum = net.with_number(Binary::Add, mean, 0.25);
    let deviation = net.apply(Unary::Sqrt, sum);
    let quotient = net.binary(Binary::Div, x, deviation)?;
    let gain = net.random(DType::F32, &[6], 0.5, 2.0);
    Ok(net.mul(gain, quotient))
}

fn centred(net: &mut Net, x: Value) -> Result<Value> {
    let mean = net.reduce(Reduction::Mean, x, &[1])?;
    net.binary(Binary::Sub, x, mean)
}

#[test]
fn spelled_norms_are_one_kernel() -> Result<()> {
    let mut net = Net::new(1);
    let x = net.float_input(&[6, 6]);
    let (first, second) = (centred(&mut net, x)?, centred(&mut net, x)?);
    for (kind, dividend, squared) in [
        (Normalization::Layer, first, first),
        (Normalization::Layer, first, second),
        (Normalization::Rms, x, x),
    ] {
        let y = spelled_norm(&mut net, dividend, squared, 1)?;
        let checked = net.fuse(&[y]);
        assert_eq!(checked.steps(), ["norm + mul > f32"]);
        assert!(
            matches!(*checked.problem(0).op(), Op::Norm { kind: found, epsilon: 0.25, .. } if found == kind)
        );
    }
    for (dividend, squared, axis) in [(x, x, 0), (x, first, 1), (first, x, 1)] {
        let y = spelled_norm(&mut net, dividend, squared, axis)?;
        assert!(net.fuse(&[y]).steps().iter().all(|step| !step.starts_with("norm")));
    }
    Ok(())
}

#[test]
fn a_norm_that_is_spelled_in_halves_is_one_kernel() -> Result<()> {
    for dtype in [DType::F16, DType::BF16] {
        let mut net = Net::new(1);
        let x = net.float_input(&[6, 6]);
        let x = net.cast(x, dtype)?;
        let squares = net.mul(x, x);
        let mean = net.reduce(Reduction::Mean, squares, &[1])?;
        let epsilon = net.random(dtype, &[1], 0.1, 0.2);
        let sum = net.add(mean, epsilon);
        let deviation = net.apply(Unary::Sqrt, sum);
        let y = net.binary(Binary::Div, x, deviation)?;
        assert_eq!(net.fuse(&[y]).steps()[1..], [format!("norm > {dtype}")]);
    }
    Ok(())
}

#[test]
fn a_quantized_table_stays_in_bytes() -> Result<()> {
    let mut net = Net::new(2);
    let ids = net.given(Tensor::new(&[2, 2], &[2_i64, -3, 1, -1])?);
    let table = net.known(&[3, 2], &[0_i8, 2, 4, 6, 8, 10]);
    let picked = net.gather(table, ids, 0)?;
    let dequantized_after = net.dequantize(picked, Quant::new(0.5, 2))?;
    let real = net.dequantize(table, Quant::new(0.5, 2))?;
    let dequantized_before = net.gather(real, ids, 0)?;
    for embedded in [dequantized_after, dequantized_before] {
        let y = net.with_number(Binary::Add, embedded, 10.0);
        let checked = net.fuse(&[y]);
        assert_eq!(checked.steps(), ["gather + add > f32"]);
        assert_eq!(checked.reads(0), [DType::S8, DType::S64]);
        assert_eq!(checked.values(0), [13.0, 14.0, 9.0, 10.0, 11.0, 12.0, 13.0, 14.0]);
    }
    Ok(())
}

/// `MatMulInteger`, `Cast`, `Mul` and a bias, as ONNX Runtime's dynamic quantization writes them.
fn dynamic_dense(net: &mut Net, [stored, scale, zero_point]: [Value; 3], features: usize) -> Result<Value> {
    let (scale, zero_point) = (net.reshape(scale, &[])?, net.reshape(zero_point, &[])?);
    let (one, weights) = (net.known(&[], &[1_f32]), net.random(DType::S8, &[8, features], -128.0, 127.0));
    let centring: Quantization = net.quantization(2, 0, one, Some(zero_point))?;
    let matmul =
        MatMul { src: net.operand(stored)?.quantized(centring), weights: net.operand(weights)?, bias: None };
    let sums =
        net.compute(Op::MatMul(matmul), vec![], Operand::new(TensorDesc::new(DType::S32, &[5, features])?))?;
    let (sums, scales) = (net.cast(sums, DType::F32)?, net.random(DType::F32, &[features], 0.001, 0.01));
    let (scales, bias) = (net.mul(scale, scales), net.random(DType::F32, &[features], -1.0, 1.0));
    let scaled = net.mul(sums, scales);
    Ok(net.add(bias, scaled))
}

#[test]
fn dynamically_quantized_projections_are_one_product() -> Result<()> {
    let mut net = Net::new(3);
    let x = net.float_input(&[5, 8]);
    let quantized = net.quantize_dynamically(x)?;
    let parts = [dynamic_dense(&mut net, quantized, 4)?, dynamic_dense(&mut net, quantized, 7)?];
    let y = net.concat(&parts, 1)?;
    assert_eq!(net.fuse(&[y]).steps()[3..], ["linear > f32", "concat > f32"]);
    assert_eq!(
        net.fuse_with(Fuser::unfused(), &[y]).steps()[3..],
        ["linear > f32", "linear > f32", "concat > f32"]
    );
    Ok(())
}

/// ONNX Runtime's pre-processing turns each product and bias into a `Gemm` with a reshape of its own.
#[test]
fn projections_that_each_flatten_and_quantize_their_source_are_one_product() -> Result<()> {
    let mut net = Net::new(3);
    let x = net.float_input(&[1, 5, 8]);
    let (mut dynamic, mut fixed) = (Vec::new(), Vec::new());
    for features in [4, 7, 2] {
        let rows = net.reshape(x, &[5, 8])?;
        let quantized = net.quantize_dynamically(rows)?;
        dynamic.push(dynamic_dense(&mut net, quantized, features)?);
        let rows = net.reshape(x, &[5, 8])?;
        let rows = net.rounded(rows);
        fixed.push(net.dense(rows, features));
    }
    let y = net.concat(&dynamic, 1)?;
    assert_eq!(net.fuse(&[y]).steps()[2..], ["quantize > u8", "linear > f32", "concat > f32"]);
    let y = net.concat(&fixed, 1)?;
    assert_eq!(net.fuse(&[y]).steps(), ["quantize > s8", "linear > f32", "concat > f32"]);
    Ok(())
}

#[test]
fn different_quantizes_each_move_above_their_equal_views() -> Result<()> {
    let mut net = Net::new(3);
    let x = net.float_input(&[1, 5, 8]);
    let outputs = [0.01, 0.02].map(|scale| {
        let repeated = net.expand(x, &[4, 5, 8]).unwrap();
        net.quantize(repeated, DType::S8, Quant::new(scale, 0)).unwrap()
    });
    let checked = net.fuse(&outputs);
    assert_eq!(checked.steps(), ["quantize > s8"; 2]);
    assert_eq!([0, 1].map(|step| checked.problem(step).dst().dims()), [[1, 5, 8]; 2]);
    Ok(())
}

#[test]
fn merged_projections_keep_their_own_roundings() -> Result<()> {
    for (dtype, zero_points) in [(DType::S8, [-7, 0, 12]), (DType::U8, [131, 114, 0])] {
        let mut net = Net::new(4);
        let x = net.integer_input(&[2, 9, 16]);
        let (mut real, mut stored) = (Vec::new(), Vec::new());
        for (zero_point, (features, scale)) in
            zero_points.into_iter().zip([(8, 0.011), (5, 0.05), (8, 0.023)])
        {
            let (product, bias) = (net.dense(x, features), net.random(DType::F32, &[features], -1.0, 1.0));
            let rounded = net.rounded_to(product, dtype, Quant::new(scale, zero_point));
            let biased = net.add(bias, rounded);
            real.push(net.softmax(biased, 2)?);
            let requantized = net.rounded_to(biased, dtype, Quant::new(1.3 * scale, zero_point));
            stored.push(net.softmax(requantized, 2)?);
        }
        for (outputs, fuser) in
            [(&real, Fuser::new()), (&real, Fuser::new().float(DType::F16)), (&stored, Fuser::new())]
        {
            let checked = net.fuse_with(fuser, outputs);
            assert_eq!(checked.steps().len(), 4, "{:?}", checked.steps());
            assert_eq!(checked.problem(0).dst().dims(), [2, 9, 21]);
        }
    }
    Ok(())
}

#[test]
fn merged_projections_round_ties_to_even() -> Result<()> {
    let mut net = Net::new(5);
    let x = net.given(Tensor::new(&[4, 1], &[1_i8, 3, 5, -1])?);
    let x = net.dequantize(x, Quant::new(0.5, 0))?;
    let mut parts = Vec::new();
    for zero_point in [STEP.zero_point, 4] {
        let weight = net.known(&[1, 1], &[1_i8]);
        let weight = net.dequantize(weight, Quant::IDENTITY)?;
        let product = net.matmul(x, weight, None)?;
        parts.push(net.rounded_to(product, DType::S8, Quant::new(1.0, zero_point)));
    }
    let y = net.concat(&parts, 1)?;
    let checked = net.fuse(&[y]);
    assert_eq!(checked.steps().len(), 2);
    assert_eq!(checked.values(0), [0.0, 0.0, 2.0, 2.0, 2.0, 2.0, 0.0, 0.0]);
    Ok(())
}

#[test]
fn each_group_of_alike_projections_is_merged() -> Result<()> {
    let mut net = Net::new(6);
    let x = net.integer_input(&[3, 8]);
    let mut outputs = Vec::new();
    for roundings in [1, 2, 1, 2, 2] {
        let product = net.dense(x, 4);
        let rounded = (0..roundings).fold(product, |y, _| {
            let shifted = net.with_number(Binary::Add, y, 0.3);
            net.rounded(shifted)
        });
        outputs.push(net.softmax(rounded, 1)?);
    }
    let checked = net.fuse(&outputs);
    let products =
        checked.fused.graph().problems().filter(|(_, problem)| matches!(problem.op(), Op::MatMul(_)));
    assert_eq!(products.map(|(_, problem)| problem.dst().dims()[1]).collect::<Vec<_>>(), [8, 12]);
    Ok(())
}
