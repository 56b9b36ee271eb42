//! Ties, infinities and empty tensors, on every device. The expected values are the specification's, or ONNX
//! Runtime's where the specification is silent.

use approx::assert_relative_eq;
use qfuse::DeviceKind::{self, Cpu, Cuda, Reference};
use qfuse::{Tensor, f16};

use crate::operators::single;
use crate::writer::node;
use crate::{list, scalar, tensor};

const INF: f32 = f32::INFINITY;

fn dynamic_quantization(device: DeviceKind) {
    let quantize = |x: &[f32]| {
        let model = single(11, node("DynamicQuantizeLinear", "x", "y scale zero"), list(x), &[]);
        model.output("scale").output("zero").run_on(device)
    };
    for zeros in [&[][..], &[0.0, -0.0], &[0.0; 5000]] {
        assert_eq!(quantize(zeros), [list(&vec![0_u8; zeros.len()]), scalar(1.0_f32), scalar(0_u8)]);
    }
    // -2.5 is -127.49999 steps, and -127.5 if it is multiplied by the scale's reciprocal.
    assert_eq!(
        quantize(&[0.0, 2.0, -3.0, -2.5, 1.34, 0.5]),
        [list(&[153_u8, 255, 0, 26, 221, 179]), scalar(5.0_f32 / 255.0), scalar(153_u8)]
    );

    // A norm finds the range of its own result.
    let constants = [list(&[1.0_f32; 64])];
    let norm =
        single(17, node("LayerNormalization", "x a", "z"), tensor(&[2, 64], &[0.0_f32; 128]), &constants);
    let model = norm.node(node("DynamicQuantizeLinear", "z", "y scale zero")).output("scale");
    assert_eq!(model.run_on(device)[1], scalar(1.0_f32));
}

fn a_scale_that_is_an_input_divides(device: DeviceKind) {
    for zero_point in ["", "a"] {
        let quantize = node("QuantizeLinear", &format!("x scale {zero_point}"), "y");
        let model = single(13, quantize, list(&[2.5_f32]), &[scalar(0_u8)]);
        assert_eq!(model.feed("scale", scalar(5.0_f32 / 255.0)).run_on(device), [list(&[127_u8])]);
    }
}

fn clip_without_a_bound(device: DeviceKind) {
    let clip = |opset, inputs, x: Tensor| single(opset, node("Clip", inputs, "y"), x, &[scalar(0.0_f32)]);
    let x = || list(&[-INF, 1.0, INF]);
    assert_eq!(clip(10, "x", x()).run_on(device), [list(&[f32::MIN, 1.0, f32::MAX])]);
    assert_eq!(clip(13, "x a", x()).run_on(device), [list(&[0.0, 1.0, f32::MAX])]);
    let given_at_run_time = clip(13, "x _ high", x()).feed("high", scalar(2.0_f32));
    assert_eq!(given_at_run_time.run_on(device), [list(&[f32::MIN, 1.0, 2.0])]);
    assert_eq!(clip(13, "x", list(&[f16::INFINITY])).run_on(device), [list(&[f16::MAX])]);
}

fn extremes_of_no_integers(device: DeviceKind) {
    let extremes = |x: Tensor| {
        let model = single(17, node("ReduceMin", "x", "y").ints("axes", &[1]), x, &[]);
        model.node(node("ReduceMax", "x", "max").int("keepdims", 0)).output("max").run_on(device)
    };
    assert_eq!(extremes(tensor::<i8>(&[2, 0], &[])), [tensor(&[2, 1], &[i8::MAX; 2]), scalar(i8::MIN)]);
    assert_eq!(extremes(tensor::<u8>(&[1, 0], &[])), [tensor(&[1, 1], &[u8::MAX]), scalar(u8::MIN)]);
    assert_eq!(extremes(tensor::<i32>(&[1, 0], &[])), [tensor(&[1, 1], &[i32::MAX]), scalar(i32::MIN)]);
    assert_eq!(extremes(tensor::<i64>(&[0, 3], &[])), [tensor::<i64>(&[0, 1], &[]), scalar(i64::MIN)]);
}

fn softplus_and_mish_keep_their_digits(device: DeviceKind) {
    let x: Vec<f32> = (-280..=400).map(|quarters| quarters as f32 / 4.0).collect();
    let model = single(18, node("Softplus", "x", "y"), list(&x), &[]).node(node("Mish", "x", "mish"));
    let results = model.output("mish").run_on(device);
    let [softplus, mish] = [0, 1].map(|output| results[output].to_vec::<f32>().unwrap());
    for (at, x) in x.into_iter().map(f64::from).enumerate() {
        let exact = x.exp().ln_1p();
        assert_relative_eq!(softplus[at], exact as f32, epsilon = 0.0, max_relative = 1e-5);
        assert_relative_eq!(mish[at], (x * exact.tanh()) as f32, epsilon = 0.0, max_relative = 1e-5);
    }
}

fn an_output_that_is_listed_twice(device: DeviceKind) {
    let model = single(13, node("Neg", "x", "y"), list(&[1.0_f32]), &[]).output("x").output("y").output("x");
    assert_eq!(model.run_on(device), [-1.0_f32, 1.0, -1.0, 1.0].map(|value| list(&[value])));
}

macro_rules! on_every_device {
    ($($check:ident),+) => {$(
        mod $check {
            use super::*;

            #[test]
            fn on_the_host() {
                [Reference, Cpu].into_iter().for_each($check);
            }

            #[test]
            #[ignore = "needs a CUDA GPU"]
            fn on_cuda() {
                $check(Cuda);
            }
        }
    )+};
}

pub(crate) use on_every_device;

on_every_device!(
    dynamic_quantization,
    a_scale_that_is_an_input_divides,
    clip_without_a_bound,
    extremes_of_no_integers,
    softplus_and_mish_keep_their_digits,
    an_output_that_is_listed_twice
);
