//! Different encodings of the same graph, which must all import alike.

use qfuse::onnx::{self, Options};
use qfuse::{DType, Tensor, TensorDesc, bf16, f16};

use crate::wire::{Field, Message};
use crate::writer::{Model, header, node};
use crate::{DIGITS, counting, list, scalar, tensor};

fn decoded(stored: Message) -> Tensor {
    Model::new(21).initializer(stored).run()
}

#[test]
fn tensors_in_typed_fields() {
    let words = |dtype, words: [i64; 2]| decoded(header("y", dtype, &[2]).with_each(5, words));
    assert_eq!(words(DType::S8, [-128, 127]), list(&[-128_i8, 127]));
    assert_eq!(words(DType::U8, [255, 0]), list(&[255_u8, 0]));
    assert_eq!(words(DType::S32, [-70_000, 1]), list(&[-70_000_i32, 1]));
    assert_eq!(words(DType::F16, [0x3c00, 0xc000]), list(&[1.0, -2.0].map(f16::from_f32)));
    assert_eq!(words(DType::BF16, [0x3f80, 0xc000]), list(&[1.0, -2.0].map(bf16::from_f32)));
    let truth = Tensor::from_bytes(TensorDesc::new(DType::Bool, &[2]).unwrap(), &[0, 1]).unwrap();
    assert_eq!(words(DType::Bool, [0, 2]), truth);

    let extremes = [i64::MAX - 1, i64::MIN + 1];
    assert_eq!(decoded(header("y", DType::S64, &[2]).with_each(7, extremes)), list(&extremes));
    assert_eq!(decoded(header("y", DType::F32, &[]).with(4, 0.5)), scalar(0.5_f32));
    let packed = Field::Bytes([1.5_f32, -3.0].map(f32::to_le_bytes).concat());
    assert_eq!(decoded(header("y", DType::F32, &[2]).with(4, packed)), list(&[1.5_f32, -3.0]));
}

#[test]
fn constant_nodes() {
    let constant = || node("Constant", "", "y");
    let value = |node| Model::new(13).node(node).run();
    assert_eq!(value(constant().tensor("value", &counting(&[2, 2]))), counting(&[2, 2]));
    assert_eq!(value(constant().int("value_int", -3)), scalar(-3_i64));
    assert_eq!(value(constant().ints("value_ints", &[4, 5])), list(&[4_i64, 5]));
    assert_eq!(value(constant().float("value_float", 0.25)), scalar(0.25_f32));
}

#[test]
fn nodes_in_any_order() {
    let model = Model::new(13)
        .feed("x", list(&[-1.0_f32, 2.0]))
        .node(node("ai.onnx.Sub", "negated rectified", "y"))
        .node(node("Relu", "negated", "rectified"))
        .node(node("Neg", "x", "negated"));
    assert_eq!(model.run(), list(&[0.0_f32, -2.0]));
}

#[test]
fn a_long_chain_written_backwards() {
    let model = Model::new(13).input("x0", DType::F32, "2").node(node("Neg", "x20000", "y"));
    let link = |at: usize| node("Neg", &format!("x{at}"), &format!("x{}", at + 1));
    let model = (0..20_000).rev().fold(model, |model, at| model.node(link(at)));
    assert_eq!(model.load().unwrap().problems().count(), 20_001);
}

#[test]
fn an_initializer_listed_as_an_input_is_a_constant() {
    let model = Model::new(10)
        .input("w", DType::F32, "2")
        .constant("w", list(&[10.0_f32, 20.0]))
        .feed("x", counting(&[2]))
        .node(node("Add", "x w", "y"));
    assert_eq!(model.run(), list(&[11.0_f32, 22.0]));
}

#[test]
fn what_no_output_needs_is_not_read() {
    let model = Model::new(13)
        .feed("x", counting(&[2]))
        .initializer(header("without data", DType::F32, &[5]))
        .node(node("Det", "x", "unused"))
        .node(node("Dropout", "x", "y mask"));
    assert_eq!(model.run(), counting(&[2]));
}

/// `x.view(x.size(0), -1)`, as PyTorch writes it.
#[test]
fn shape_arithmetic_leaves_no_kernel() {
    let model = Model::new(11)
        .feed("x", counting(&[2, 3, 2]))
        .constant("zero", scalar(0_i64))
        .constant("two", scalar(2.0_f32))
        .constant("rest", list(&[-1_i64]))
        .node(node("Shape", "x", "shape"))
        .node(node("Gather", "shape zero", "batch"))
        .node(node("Cast", "batch", "real").int("to", 1))
        .node(node("Mul", "real two", "doubled"))
        .node(node("Cast", "doubled", "rows").int("to", 7))
        .node(node("Unsqueeze", "rows", "first").ints("axes", &[0]))
        .node(node("Concat", "first rest", "target").int("axis", 0))
        .node(node("Reshape", "x target", "y"));
    assert_eq!(model.load().unwrap().problems().count(), 0);
    assert_eq!(model.run(), counting(&[4, 3]));
}

#[test]
fn folded_integers_stay_exact() {
    let model = Model::new(13)
        .constant("large", list(&[i64::MAX, 0]))
        .constant("one", scalar(1_i64))
        .node(node("Sub", "large one", "less"))
        .node(node("Concat", "less large", "y").int("axis", 0));
    assert_eq!(model.run(), list(&[i64::MAX - 1, -1, i64::MAX, 0]));
}

#[test]
fn the_smallest_dequantized_weights_stay_integers() {
    let model = Model::new(13)
        .constant("w", tensor(&[1, 1], &[3_i8]))
        .constant("scale", scalar(0.5_f32))
        .node(node("DequantizeLinear", "w scale", "y"));
    let graph = model.load().unwrap();
    let (_, dequantize) = graph.problems().next().unwrap();
    assert_eq!(dequantize.op().operands()[0].as_constant(), Some(&tensor(&[1, 1], &[3_i8])));
}

#[test]
fn the_demo_network_is_imported_as_written() {
    let graph = onnx::load_bytes(DIGITS, &Options::default()).unwrap();
    let count = |summary: &str| graph.nodes().filter(|(_, node)| node.summary() == summary).count();
    assert_eq!(
        ["dequantize", "quantize", "conv", "pool", "reduce", "linear"].map(count),
        [34, 16, 8, 1, 1, 1]
    );
}
