//! Each way in which exporters write attention becomes one step with the same values.

use qfuse::DType::{Bool, F16, F32, S8, U8};
use qfuse::fuse::Fuser;
use qfuse::graph::Value;
use qfuse::op::{Attention, Binary, Op, PostOp, Term, Ternary};
use qfuse::{Quant, Tensor, TensorDesc};

use crate::net::{Checked, Net};

const BATCH: usize = 2;
const LENGTH: usize = 5;
const HEADS: usize = 3;
const SIZE: usize = 4;

type Step<'a> = &'a dyn Fn(&mut Net, Value) -> Value;

const NOTHING: Step<'_> = &|_, x| x;

/// What an export does to the query and the transposed key, to the scores, and to the probabilities.
fn attend(net: &mut Net, [factors, scores, probabilities]: [Step<'_>; 3], values: Step<'_>) -> Value {
    let x = net.integer_input(&[BATCH, LENGTH, 8]);
    let [query, key, value] = [(); 3].map(|()| {
        let projected = net.dense(x, HEADS * SIZE);
        let split = net.reshape(projected, &[BATCH, LENGTH, HEADS, SIZE]).unwrap();
        net.transpose(split, &[0, 2, 1, 3]).unwrap()
    });
    let key = net.reshape(key, &[BATCH * HEADS, LENGTH, SIZE]).unwrap();
    let key = net.transpose(key, &[0, 2, 1]).unwrap();
    let key = net.reshape(key, &[BATCH, HEADS, SIZE, LENGTH]).unwrap();
    let (query, key, value) = (factors(net, query), factors(net, key), values(net, value));
    let y = net.matmul(query, key, None).unwrap();
    let y = scores(net, y);
    let y = net.softmax(y, 3).unwrap();
    let y = probabilities(net, y);
    let y = net.matmul(y, value, None).unwrap();
    let y = net.transpose(y, &[0, 2, 1, 3]).unwrap();
    let y = net.reshape(y, &[BATCH, LENGTH, HEADS * SIZE]).unwrap();
    net.stored(y)
}

fn fused(fuser: Fuser, steps: [Step<'_>; 3], values: Step<'_>) -> Checked {
    let mut net = Net::new(1);
    let y = attend(&mut net, steps, values);
    net.fuse_with(fuser, &[y])
}

fn attention(checked: &Checked) -> &Attention {
    let mut ops = checked.fused.graph().problems().map(|(_, problem)| problem.op());
    assert_eq!(checked.steps().last().unwrap(), "attention > s8", "{:?}", checked.steps());
    assert!(
        checked.steps().iter().rev().skip(1).all(|step| step.starts_with("linear")),
        "{:?}",
        checked.steps()
    );
    ops.find_map(|op| if let Op::Attention(attention) = op { Some(attention) } else { None }).unwrap()
}

fn chains(checked: &Checked) -> [String; 2] {
    let names = |chain: &[PostOp]| chain.iter().map(PostOp::name).collect::<Vec<_>>().join("+");
    [names(&attention(checked).scores), names(&attention(checked).probabilities)]
}

/// The last keys of the first sequence are padding, and so is all of the second.
fn padding(masked: f32) -> Tensor {
    let mask: Vec<_> = (0..BATCH * LENGTH).map(|at| if at < 3 { 0.0 } else { masked }).collect();
    Tensor::new(&[BATCH, 1, 1, LENGTH], &mask).unwrap()
}

fn divided_and_masked(net: &mut Net, x: Value) -> Value {
    let (x, mask) = (net.with_number(Binary::Div, x, 2.0), net.given(padding(f32::MIN)));
    net.add(x, mask)
}

#[test]
fn a_scale_and_a_mask_after_the_product() {
    let checked = fused(Fuser::new(), [NOTHING, &divided_and_masked, NOTHING], NOTHING);
    assert_eq!(chains(&checked), ["div+add", ""]);
    assert_eq!(checked.declined(), [""; 0]);
    let views =
        checked.fused.graph().nodes().filter(|(_, node)| node.dims().len() == 3 && node.dims()[0] != BATCH);
    assert_eq!(views.count(), 0, "batch and heads are never merged");
}

#[test]
fn a_constant_mask_of_zeros_is_not_loaded() {
    let masked = |net: &mut Net, x| {
        let (x, mask) = (net.with_number(Binary::Div, x, 2.0), net.constant(padding(0.0)).unwrap());
        net.add(x, mask)
    };
    let checked = fused(Fuser::new(), [NOTHING, &masked, NOTHING], NOTHING);
    let mut terms = attention(&checked).scores.iter().flat_map(PostOp::terms);
    assert!(!terms.any(|term| matches!(term, Term::Tensor(_))));
}

#[test]
fn pytorch_scales_both_factors_and_guards_against_nan() {
    let masked = |net: &mut Net, x| {
        let mask = net.given(padding(f32::NEG_INFINITY));
        net.add(x, mask)
    };
    let guarded = |net: &mut Net, x| {
        let (is_nan, zero) = (net.binary(Binary::Ne, x, x).unwrap(), net.known(&[], &[0_f32]));
        net.ternary(Ternary::Where, is_nan, zero, x).unwrap()
    };
    let scaled = |net: &mut Net, x| net.with_number(Binary::Mul, x, 0.707);
    let checked = fused(Fuser::new(), [&scaled, &masked, &guarded], NOTHING);
    assert_eq!(chains(&checked), ["mul+mul+add", "ne+where"]);
    let values = checked.values(0);
    let (seen, padded) = values.split_at(values.len() / 2);
    assert!(padded.iter().all(|&stored| stored == 3.0) && seen.iter().any(|&stored| stored != 3.0));
}

#[test]
fn a_mask_may_be_chosen_or_constant() {
    let chosen = |net: &mut Net, x| {
        let (keep, lowest) = (net.uniform(U8, &[LENGTH, LENGTH], 0.0, 1.4), net.known(&[], &[-1e4_f32]));
        let keep =
            net.given(Tensor::from_bytes(TensorDesc::new(Bool, keep.dims()).unwrap(), keep.bytes()).unwrap());
        net.ternary(Ternary::Where, keep, x, lowest).unwrap()
    };
    assert_eq!(chains(&fused(Fuser::new(), [NOTHING, &chosen, NOTHING], NOTHING)), ["where", ""]);
    let constant = |net: &mut Net, x| {
        let mask = net.random(F32, &[LENGTH], -3.0, 0.0);
        net.add(x, mask)
    };
    assert_eq!(chains(&fused(Fuser::new(), [NOTHING, &constant, NOTHING], NOTHING)), ["add", ""]);
}

#[test]
fn a_padding_mask_is_never_spread_over_the_queries() {
    let masked = |net: &mut Net, x| {
        let flags = |dims: &[usize], values: &[f64]| {
            Tensor::from_values(TensorDesc::new(Bool, dims).unwrap(), values.iter().copied().cycle()).unwrap()
        };
        let every_query = net.constant(flags(&[1, 1, LENGTH, 1], &[1.0])).unwrap();
        let tokens = net.given(flags(&[BATCH, 1, 1, LENGTH], &[1.0, 1.0, 0.0]));
        let keep = net.binary(Binary::And, every_query, tokens).unwrap();
        let keep = net.expand(keep, &[BATCH, 1, LENGTH, LENGTH]).unwrap();
        let [zero, lowest] = [0.0, f32::MIN].map(|number| net.known(&[], &[number]));
        let mask = net.ternary(Ternary::Where, keep, zero, lowest).unwrap();
        net.add(x, mask)
    };
    let checked = fused(Fuser::new(), [NOTHING, &masked, NOTHING], NOTHING);
    assert_eq!(checked.steps()[1..], ["and + where > f32", "attention > s8"]);
    assert_eq!(checked.problem(1).dst().dims(), [BATCH, 1, 1, LENGTH]);
}

#[test]
fn every_rounding_is_kept() {
    let rounded = |net: &mut Net, x| net.rounded(x);
    let scores = |net: &mut Net, x| {
        let x = net.rounded_to(x, S8, Quant::new(0.21, -4));
        let x = divided_and_masked(net, x);
        net.rounded_to(x, U8, Quant::new(0.13, 140))
    };
    let probabilities: Step<'_> = &|net, x| net.rounded_to(x, U8, Quant::new(0.0039, 0));
    for (last, values, value_type) in [(probabilities, &rounded as Step<'_>, S8), (NOTHING, NOTHING, F32)] {
        let checked = fused(Fuser::new(), [&rounded, &scores, last], values);
        assert_eq!(chains(&checked)[0], "requantize+div+add+requantize");
        assert_eq!(checked.reads(checked.steps().len() - 1), [S8, S8, value_type, F32]);
    }
    assert_eq!(chains(&fused(Fuser::new(), [NOTHING, NOTHING, probabilities], &rounded)), ["", "requantize"]);
}

#[test]
fn narrow_floats_round_the_probabilities_but_not_the_mask() {
    let mut net = Net::new(1);
    let computed = |net: &mut Net, x| {
        let mask = net.given(padding(1.0));
        let mask = net.with_number(Binary::Mul, mask, f32::MIN);
        net.add(x, mask)
    };
    let y = attend(&mut net, [NOTHING, &computed, NOTHING], NOTHING);
    let checked = net.fuse_with(Fuser::new().float(F16), &[y]);
    assert_eq!(checked.reads(2), [F16, F16, F16, F32]);
    assert!(checked.problem(2).to_string().contains("scores=add probabilities=narrow:f16"));
}

#[test]
fn the_baseline_keeps_the_steps_apart() {
    let steps = fused(Fuser::unfused(), [NOTHING, &divided_and_masked, NOTHING], NOTHING).steps();
    assert!(steps.contains(&"softmax > f32".into()), "{steps:?}");
}

#[test]
fn what_cannot_be_joined_is_declined_with_its_reason() {
    let reason = |size: usize, axis: usize, shows_probabilities: bool| {
        let mut net = Net::new(1);
        let [query, key, value] = [[3, size], [size, 3], [3, 2]].map(|dims| net.float_input(&dims));
        let scores = net.matmul(query, key, None).unwrap();
        let probabilities = net.softmax(scores, axis).unwrap();
        let y = net.matmul(probabilities, value, None).unwrap();
        let checked = net.fuse(&[y, if shows_probabilities { probabilities } else { y }]);
        assert_eq!(checked.steps().len(), 3);
        checked.declined().concat()
    };
    assert!(reason(4, 0, false).contains("is not along the keys"));
    assert!(reason(4, 1, true).contains("also an output of the model"));
    assert!(reason(257, 1, false).contains("a head has 257 features; the limit is 256"));
}
