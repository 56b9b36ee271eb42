//! Gates over the two halves of a tensor, or of a linear layer's columns.

use qfuse::DType::{BF16, F32};
use qfuse::fuse::Fuser;
use qfuse::graph::Value;
use qfuse::op::Unary;

use crate::net::Net;

/// Silu of the first half of each row, spelt as ONNX spells it, times the second half.
fn gate(net: &mut Net, x: Value) -> Value {
    let dims = net.dims(x);
    let (axis, len) = (dims.len() - 1, dims[dims.len() - 1] / 2);
    let [first, second] = [0, len].map(|start| net.slice(x, axis, start, len, 1).unwrap());
    let sigmoid = net.apply(Unary::Sigmoid, first);
    let silu = net.mul(first, sigmoid);
    net.mul(silu, second)
}

/// A linear layer with a bias, whose rows are 10 long.
fn linear(net: &mut Net) -> Value {
    let x = net.integer_input(&[2, 3, 8]);
    let (y, bias) = (net.dense(x, 10), net.random(F32, &[10], -1.0, 1.0));
    net.add(y, bias)
}

#[test]
fn a_gate_over_a_tensor_is_one_kernel() {
    let mut net = Net::new(1);
    for x in [net.float_input(&[3, 10]), net.integer_input(&[3, 10])] {
        let y = gate(&mut net, x);
        let y = net.stored(y);
        assert_eq!(net.fuse(&[y]).steps(), ["silu + mul > s8"]);
    }
}

#[test]
fn a_gated_linear_never_stores_all_of_its_columns() {
    type Between = fn(&mut Net, Value) -> Value;
    let narrowed: Between = |net, x| {
        let x = net.cast(x, BF16).unwrap();
        net.cast(x, F32).unwrap()
    };
    let cases: [(Between, _); 3] = [
        (|_, x| x, ["linear > f32", "linear + silu + mul > s8"]),
        (Net::rounded, ["linear > s8", "linear + requantize + silu + mul > s8"]),
        (narrowed, ["linear + narrow > f32", "linear + narrow + silu + mul > s8"]),
    ];
    for (between, expected) in cases {
        let mut net = Net::new(2);
        let y = linear(&mut net);
        let y = between(&mut net, y);
        let y = gate(&mut net, y);
        let y = net.stored(y);
        let fused = net.fuse(&[y]);
        assert_eq!(fused.steps(), expected);
        assert!([0, 1].iter().all(|&step| fused.problem(step).dst().dims() == [2, 3, 5]));
        assert_eq!(net.fuse_with(Fuser::unfused(), &[y]).problem(0).dst().dims(), [2, 3, 10]);
    }
}

#[test]
fn a_linear_stays_whole_when_its_halves_do_not_meet_or_all_of_it_is_needed() {
    let mut net = Net::new(3);
    let whole = linear(&mut net);
    let gated = gate(&mut net, whole);
    assert_eq!(net.fuse(&[gated, whole]).steps(), ["linear > f32", "silu + mul > f32"]);

    let apart = [0, 5].map(|start| {
        let half = net.slice(whole, 2, start, 5, 1).unwrap();
        net.apply(Unary::Relu, half)
    });
    assert_eq!(net.fuse(&apart).steps(), ["linear > f32", "relu > f32", "relu > f32"]);
}

#[test]
fn a_linear_computes_only_the_columns_that_are_read() {
    let mut net = Net::new(4);
    let whole = linear(&mut net);
    let some = net.slice(whole, 2, 1, 3, 3).unwrap();
    let y = net.apply(Unary::Relu, some);
    assert_eq!(net.fuse(&[y]).steps(), ["linear + relu > f32"]);
}

#[test]
fn two_products_that_meet_in_a_gate_stay_two() {
    let mut net = Net::new(5);
    let x = net.integer_input(&[3, 8]);
    let (first, second) = (net.dense(x, 5), net.dense(x, 5));
    let silu = net.apply(Unary::Silu, first);
    let y = net.mul(silu, second);
    let y = net.stored(y);
    let steps = net.fuse(&[y]).steps();
    assert!(steps.len() == 2 && steps.iter().all(|step| step.starts_with("linear")), "{steps:?}");
}
