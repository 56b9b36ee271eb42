//! Pointwise work.

use std::f32::consts::{FRAC_2_PI, SQRT_2};

use qfuse::DType::{BF16, F32, S8, S32, S64, U8};
use qfuse::graph::Value;
use qfuse::op::{Binary, PostOp, Reduction, Term, Ternary, Unary};
use qfuse::{Quant, Tensor};

use crate::net::{Net, STEP};

/// The steps of a matrix product followed by `tail`.
fn after_product(tail: impl FnOnce(&mut Net, Value) -> Value) -> Vec<String> {
    let mut net = Net::new(1);
    let x = net.integer_input(&[8, 6]);
    let y = net.dense(x, 16);
    let y = tail(&mut net, y);
    let fused = net.fuse(&[y]);
    assert_eq!(fused.declined(), [""; 0]);
    fused.steps()
}

#[test]
fn a_binary_function_fuses_in_either_order() {
    for (function, name) in [(Binary::Sub, "sub"), (Binary::Div, "div"), (Binary::Max, "max")] {
        for swapped in [false, true] {
            let steps = after_product(|net, y| {
                let other = net.float_input(&[8, 16]);
                let [a, b] = if swapped { [other, y] } else { [y, other] };
                net.binary(function, a, b).unwrap()
            });
            assert_eq!(steps, [format!("linear + {name} > f32")]);
        }
    }
}

fn gated(net: &mut Net, x: Value, gate: Unary) -> Value {
    let gate = net.apply(gate, x);
    net.mul(x, gate)
}

#[test]
fn silu_and_hardswish_get_their_names() {
    assert_eq!(after_product(|net, y| gated(net, y, Unary::Sigmoid)), ["linear + silu > f32"]);
    let hard = |alpha| after_product(|net, y| gated(net, y, Unary::HardSigmoid { alpha, beta: 0.5 }));
    assert_eq!(hard(1.0 / 6.0), ["linear + hardswish > f32"]);
    assert_eq!(hard(0.2), ["linear + hardsigmoid + mul > f32"]);
    let from_clip = after_product(|net, y| {
        let gate = net.with_number(Binary::Add, y, 3.0);
        let gate = net.apply(Unary::Clip { low: 0.0, high: 6.0 }, gate);
        let y = net.mul(gate, y);
        net.with_number(Binary::Div, y, 6.0)
    });
    assert_eq!(from_clip, ["linear + hardswish > f32"]);
}

/// `x * (1 + gate) / 2`, with the half applied at one of three places.
fn gelu_around(net: &mut Net, x: Value, gate: Value, halved: usize) -> Value {
    let mut parts = [x, net.with_number(Binary::Add, gate, 1.0)];
    if let Some(part) = parts.get_mut(halved) {
        *part = net.with_number(Binary::Mul, *part, 0.5);
    }
    let y = net.mul(parts[0], parts[1]);
    if halved == 2 { net.with_number(Binary::Mul, y, 0.5) } else { y }
}

#[test]
fn gelu_is_found_however_it_is_grouped() {
    for halved in 0..3 {
        let with_erf = after_product(|net, y| {
            let argument = net.with_number(Binary::Div, y, SQRT_2);
            let gate = net.apply(Unary::Erf, argument);
            gelu_around(net, y, gate, halved)
        });
        assert_eq!(with_erf, ["linear + gelu > f32"]);
        let with_tanh = after_product(|net, y| {
            let cube = net.with_number(Binary::Pow, y, 3.0);
            let cube = net.with_number(Binary::Mul, cube, 0.044715);
            let argument = net.add(y, cube);
            let argument = net.with_number(Binary::Mul, argument, FRAC_2_PI.sqrt());
            let gate = net.apply(Unary::Tanh, argument);
            gelu_around(net, y, gate, halved)
        });
        assert_eq!(with_tanh, ["linear + gelu_tanh > f32"]);
    }
}

#[test]
fn roundings_inside_an_activation_are_kept() {
    let steps = after_product(|net, y| {
        let y = net.rounded(y);
        let gate = net.apply(Unary::Sigmoid, y);
        let gate = net.rounded_to(gate, U8, Quant::new(1.0 / 255.0, 0));
        let y = net.mul(y, gate);
        net.stored(y)
    });
    assert_eq!(steps, ["linear + requantize + sigmoid + requantize + mul > s8"]);
}

#[test]
fn casts_comparisons_and_choices_join_the_chain() {
    let steps = after_product(|net, y| {
        let narrow = net.cast(y, BF16).unwrap();
        let wide = net.cast(narrow, F32).unwrap();
        let is_large = net.with_number(Binary::Gt, wide, 0.3);
        net.ternary(Ternary::Where, is_large, y, wide).unwrap()
    });
    assert_eq!(steps, ["linear + narrow + gt + where > f32"]);
}

#[test]
fn work_on_the_other_operand_moves_into_the_chain() {
    let steps = after_product(|net, y| {
        let other = net.float_input(&[8, 16]);
        let other = gated(net, other, Unary::Sigmoid);
        net.mul(y, other)
    });
    assert_eq!(steps, ["linear + silu + mul > f32"]);
}

#[test]
fn an_operand_that_a_chain_reads_twice_moves_into_it() {
    let steps = after_product(|net, y| {
        let other = net.float_input(&[8, 16]);
        let other = net.apply(Unary::Tanh, other);
        let other = net.rounded(other);
        let difference = net.binary(Binary::Sub, y, other).unwrap();
        net.mul(other, difference)
    });
    assert_eq!(steps, ["linear + tanh + requantize + sub + mul > f32"]);
}

#[test]
fn a_producer_is_never_grown_by_broadcasting() {
    let mut net = Net::new(2);
    let x = net.integer_input(&[2, 4, 3, 3]);
    let squeezed = net.reduce(Reduction::Mean, x, &[2, 3]).unwrap();
    let squeezed = net.rounded(squeezed);
    net.name("excite");
    let gate = net.layer(squeezed, 4, 1, 1);
    let gate = net.apply(Unary::Sigmoid, gate);
    let y = net.name("scale").binary(Binary::Mul, x, gate).unwrap();
    let fused = net.fuse(&[y]);
    assert_eq!(fused.steps(), ["reduce > s8", "conv + sigmoid > f32", "mul > f32"]);
    let reason =
        r#""scale": not fused into "excite": its result is broadcast from [2, 4, 1, 1] to [2, 4, 3, 3]"#;
    assert_eq!(fused.declined(), [reason]);
}

#[test]
fn chains_stop_at_their_limits() {
    let mut net = Net::new(3);
    let x = net.float_input(&[4]);
    let long = (0..200).fold(x, |y, _| net.apply(Unary::Neg, y));
    let fused = net.fuse(&[long]);
    assert_eq!([0, 1].map(|step| fused.problem(step).post_ops().len()), [128, 72]);

    let wide = (0..40).fold(x, |y, _| {
        let other = net.float_input(&[4]);
        net.add(y, other)
    });
    let fused = net.fuse(&[wide]);
    assert_eq!([0, 1].map(|step| fused.problem(step).inputs().len()), [32, 10]);
}

#[test]
fn constants_fold_and_single_ones_become_numbers() {
    let mut net = Net::new(4);
    let x = net.given(Tensor::new(&[2], &[1_f32, 2.0]).unwrap());
    let four = net.known(&[1], &[4_f32]);
    let two = net.apply(Unary::Sqrt, four);
    let y = net.binary(Binary::Sub, two, x).unwrap();
    net.apply(Unary::Exp, y);
    let fused = net.fuse(&[y, two]);
    assert_eq!(fused.steps().len(), 1);
    assert_eq!(
        fused.problem(0).post_ops(),
        [PostOp::Binary(Binary::Sub, [Term::Scalar(2.0), Term::Previous])]
    );
    assert_eq!([fused.values(0), fused.values(1)], [vec![1.0, 0.0], vec![2.0]]);
}

#[test]
fn integers_stay_exact_and_wrap_where_they_were_stored() {
    let square_then_halve = |tensor: Tensor, two: Tensor| {
        let mut net = Net::new(5);
        let (x, two) = (net.given(tensor), net.constant(two).unwrap());
        let square = net.mul(x, x);
        let y = net.binary(Binary::Div, square, two).unwrap();
        net.fuse(&[y])
    };
    let wide =
        square_then_halve(Tensor::new(&[1], &[65_537_i64]).unwrap(), Tensor::new(&[], &[2_i64]).unwrap());
    assert_eq!((wide.steps().len(), wide.results[0].dtype()), (1, S64));
    assert_eq!(wide.values(0), [2_147_549_184.0]);
    let narrow =
        square_then_halve(Tensor::new(&[1], &[65_537_i32]).unwrap(), Tensor::new(&[], &[2_i32]).unwrap());
    assert_eq!((narrow.values(0), narrow.results[0].dtype()), (vec![65_536.0], S32));
}

#[test]
fn only_a_requantization_that_changes_nothing_goes() {
    let mut net = Net::new(6);
    let x = net.integer_input(&[16]);
    let same = net.stored(x);
    let shifted = net.quantize(x, S8, Quant { zero_point: 4, ..STEP }).unwrap();
    let fused = net.fuse(&[same, shifted]);
    assert_eq!(fused.steps(), ["requantize > s8"]);
    assert_eq!(fused.results[0], net.inputs[0]);
}
