//! Activations of 16 bits. The expected values are worked out in integers.

use qfuse::DType;
use qfuse::DeviceKind::{self, Cpu, Cuda, Reference};
use qfuse::fuse::Fuser;

use crate::edge_values::on_every_device;
use crate::wire::{Field, Message};
use crate::writer::{Model, node};
use crate::{assert_refused, list, scalar, tensor};

const UINT16: i64 = 4;
const INT16: i64 = 5;

/// Quantizes `x` to `q`, with a scale of a half, and dequantizes that to `real`.
fn rounding(model: Model, domain: &str, code: i64, zero_point: i32, real: &str) -> Model {
    let bytes = Field::Bytes(zero_point.to_le_bytes()[..2].to_vec());
    model
        .initializer(Message::default().with(2, code).with(8, "zero").with(9, bytes))
        .constant("half", scalar(0.5_f32))
        .node(node(&format!("{domain}QuantizeLinear"), "x half zero", "q"))
        .node(node(&format!("{domain}DequantizeLinear"), "q half zero", real))
}

fn rounding_goes_to_even_and_saturates(device: DeviceKind) {
    let model = Model::new(21).feed("x", list(&[0.25_f32, 0.75, -1e9, f32::INFINITY, f32::NAN]));
    let signed = rounding(model.clone(), "", INT16, -1, "y").run_on(device);
    assert_eq!(signed, [list(&[0.0_f32, 1.0, -16383.5, 16384.0, 0.0])]);
    let unsigned = rounding(model.clone(), "com.microsoft.", UINT16, 65533, "y").run_on(device);
    assert_eq!(unsigned, [list(&[0.0_f32, 1.0, -32766.5, 1.0, 0.0])]);
}

fn a_padded_convolution_is_two_exact_integer_products(device: DeviceKind) {
    let steps = [-20_001, -257, -256, -255, -1, 0, 1, 127, 128, 255, 256, 30_003];
    let at = |index: usize| steps.get(index.wrapping_sub(1)).copied().unwrap_or(0);
    let wanted: Vec<_> =
        (0..12).map(|i| (3 * at(i) - 7 * at(i + 1) + 20 * at(i + 2)) as f32 / 4.0 + 1.0).collect();
    for (code, zero_point) in [(INT16, 0), (INT16, -12_345), (UINT16, 33_333)] {
        let model = Model::new(21).feed("x", tensor(&[1, 1, 12], &steps.map(|count| count as f32 / 2.0)));
        let model = rounding(model, "", code, zero_point, "real")
            .constant("w", tensor(&[1, 1, 3], &[3_i8, -7, 20]))
            .constant("bias", list(&[1.0_f32]))
            .node(node("DequantizeLinear", "w half", "weights"))
            .node(node("Conv", "real weights bias", "y").ints("pads", &[1, 1]));
        assert_eq!(model.run_on(device), [tensor(&[1, 1, 12], &wanted)]);
        // Narrow floats could not hold the integers between the kernels.
        let fused = Fuser::new().float(DType::F16).fuse(&model.load().unwrap()).unwrap();
        assert_eq!((fused.multiply_adds().integer, fused.multiply_adds().float), (2 * 12 * 3, 0));
        assert_eq!(fused.graph().problems().next().unwrap().1.dst().dtype(), DType::F32);
    }
}

on_every_device!(rounding_goes_to_even_and_saturates, a_padded_convolution_is_two_exact_integer_products);

#[test]
fn other_uses_of_the_integers_are_refused() {
    let model = rounding(Model::new(21).feed("x", list(&[1.0_f32])), "", INT16, 0, "y");
    assert_refused(model.clone().output("q").load(), "int16");
    assert_refused(model.node(node("Add", "q q", "sum")).output("sum").load(), "int16");
}
