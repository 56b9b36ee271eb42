//! The parts of a concat are written in place, and read there.

use qfuse::graph::Value;
use qfuse::op::{Pooling, Taps, Unary};
use qfuse::plan::{Options, Plan, Runner, Step};
use qfuse::{DType, Device, DeviceKind, Quant, Tensor};

use crate::net::{Net, window};

/// Each number gives another scale and zero point.
fn rounded(net: &mut Net, x: Value, number: i32) -> Value {
    net.rounded_to(x, DType::S8, Quant::new(0.031 + 0.003 * number as f32, 5 - 3 * number))
}

fn layer(net: &mut Net, x: Value, channels: usize, number: i32) -> Value {
    let y = net.layer(x, channels, 3, 1);
    rounded(net, y, number)
}

fn concat(net: &mut Net, parts: &[Value], number: i32) -> Value {
    let y = net.concat(parts, 1).unwrap();
    rounded(net, y, number)
}

fn start() -> (Net, Value) {
    let mut net = Net::new(1);
    let x = net.integer_input(&[2, 3, 4, 6]);
    (net, x)
}

/// Adds a last layer, verifies the plan on the processor and on the reference, and lists the reference's steps.
fn steps(mut net: Net, x: Value) -> String {
    let y = net.layer(x, 2, 1, 1);
    let (graph, expected) = (net.graph(&[y]), net.fuse(&[y]).results);
    let [_, mut reference] = [DeviceKind::Cpu, DeviceKind::Reference].map(|kind| {
        let plan = Plan::new(&Device::new(kind).unwrap(), &graph, &Options::default()).unwrap();
        let mut runner = Runner::new(plan).unwrap();
        let findings = runner.verify(&net.inputs, &|_, _| {}).unwrap();
        assert!(findings.is_empty(), "{kind}: {findings:#?}");
        runner
    });
    assert_eq!(reference.run(&net.inputs).unwrap(), expected);
    Vec::from_iter(reference.plan().steps().iter().map(Step::op)).join(" ")
}

#[test]
fn branches_requantize_into_their_slices() {
    let (mut net, x) = start();
    let branches = [1, 2, 3].map(|number| layer(&mut net, x, 2 + number as usize, number));
    let y = concat(&mut net, &branches, 2);
    assert_eq!(steps(net, y), "conv conv conv conv");
}

#[test]
fn a_split_is_read_in_place_or_copied_if_its_scale_differs() {
    for (number, expected) in [(1, "conv conv conv"), (3, "conv pointwise pointwise conv conv")] {
        let (mut net, x) = start();
        let whole = layer(&mut net, x, 8, 1);
        let [left, right] = [0, 4].map(|first| net.slice(whole, 1, first, 4, 1).unwrap());
        let [left, right] = [left, right].map(|half| rounded(&mut net, half, 1));
        let residual = layer(&mut net, right, 4, 2);
        let sum = net.add(residual, right);
        let sum = rounded(&mut net, sum, 4);
        let y = concat(&mut net, &[left, right, sum], number);
        assert_eq!(steps(net, y), expected);
    }
}

#[test]
fn each_pool_of_a_pyramid_reads_one_slice_and_writes_the_next() {
    let (mut net, x) = start();
    let mut levels = vec![layer(&mut net, x, 4, 1)];
    for level in 0..3 {
        let pooled = net.pool(Pooling::Max, levels[level], window(3, 1), false).unwrap();
        levels.push(rounded(&mut net, pooled, 1));
    }
    let y = concat(&mut net, &levels, 1);
    assert_eq!(steps(net, y), "conv pool pool pool conv");
}

#[test]
fn an_upsampling_writes_beside_its_skip_connection() {
    let (mut net, x) = start();
    let skip = layer(&mut net, x, 4, 1);
    let small = net.layer(skip, 6, 3, 2);
    let small = rounded(&mut net, small, 2);
    let twice = |length: usize| {
        let indices = Vec::from_iter((0..2 * length as i32).map(|at| at / 2));
        Some(Taps { indices: Tensor::new(&[2 * length, 1], &indices).unwrap(), weights: None })
    };
    let large = net.resample(small, vec![None, None, twice(2), twice(3)], 0.0).unwrap();
    let large = rounded(&mut net, large, 2);
    let y = concat(&mut net, &[large, skip], 1);
    assert_eq!(steps(net, y), "conv conv resample conv");
}

#[test]
fn a_dense_block_normalizes_a_prefix_of_one_buffer() {
    let (mut net, x) = start();
    let normalized = |net: &mut Net, features: &[Value]| {
        let all = concat(net, features, 7 - features.len() as i32);
        let channels = net.dims(all)[1];
        let gain = net.random(DType::F32, &[channels, 1, 1], 0.5, 1.5);
        let scaled = net.mul(all, gain);
        let clamped = net.apply(Unary::Relu, scaled);
        rounded(net, clamped, 0)
    };
    let mut features = vec![layer(&mut net, x, 6, 0)];
    for number in 1..4 {
        let source = normalized(&mut net, &features);
        features.push(layer(&mut net, source, 2, number));
    }
    let y = normalized(&mut net, &features);
    assert_eq!(steps(net, y), format!("conv{}", " pointwise conv".repeat(4)));
}

#[test]
fn nested_concats_grow_one_buffer() {
    let (mut net, x) = start();
    let mut all = layer(&mut net, x, 4, 1);
    for _ in 0..3 {
        let more = layer(&mut net, all, 2, 2);
        all = concat(&mut net, &[all, more], 1);
    }
    assert_eq!(steps(net, all), "conv conv conv conv conv");
}

#[test]
fn an_input_or_a_repeated_part_is_copied() {
    let mut net = Net::new(2);
    let x = net.integer_input(&[1, 3, 4, 4]);
    let [a, b] = [1, 3].map(|kernel| net.layer(x, 2, kernel, 1));
    let y = net.concat(&[a, x, b, a], 1).unwrap();
    let y = net.rounded(y);
    assert_eq!(steps(net, y), "conv conv reorder reorder conv");
}

#[test]
fn a_channel_shuffle_is_one_copy() {
    let (mut net, x) = start();
    let halves = [1, 2].map(|number| layer(&mut net, x, 4, number));
    let y = concat(&mut net, &halves, 1);
    let y = net.reshape(y, &[2, 2, 4, 4, 6]).unwrap();
    let y = net.transpose(y, &[0, 2, 1, 3, 4]).unwrap();
    let y = net.reshape(y, &[2, 8, 4, 6]).unwrap();
    assert_eq!(steps(net, y), "conv conv reorder conv");
}

#[test]
fn a_pixel_shuffle_writes_beside_its_skip_connection() {
    let (mut net, x) = start();
    let skip = layer(&mut net, x, 4, 1);
    let phases = net.layer(skip, 12, 3, 2);
    let y = net.reshape(phases, &[2, 2, 2, 3, 2, 3]).unwrap();
    let y = net.transpose(y, &[0, 3, 4, 1, 5, 2]).unwrap();
    let y = net.reshape(y, &[2, 3, 4, 6]).unwrap();
    let large = rounded(&mut net, y, 2);
    let y = concat(&mut net, &[large, skip], 3);
    assert_eq!(steps(net, y), "conv conv reorder pointwise conv");
}
