//! Corners of operators that ONNX's own node tests leave out. The expected values are worked out from the specification.

use approx::assert_relative_eq;
use qfuse::{Tensor, f16};

use crate::writer::{Model, Node, node};
use crate::{assert_refused, counting, list, scalar, tensor};

/// One node on the input `x` and on constants named `a`, `b` and so on.
pub fn single(opset: i64, node: Node, x: Tensor, constants: &[Tensor]) -> Model {
    let named = ["a", "b", "c", "d"].into_iter().zip(constants);
    named.fold(Model::new(opset).feed("x", x).node(node), |model, (name, each)| {
        model.constant(name, each.clone())
    })
}

#[track_caller]
pub fn assert_gives(model: Model, dims: &[usize], expected: &[f32]) {
    let result = model.run();
    assert_eq!(result.dims(), dims);
    assert_relative_eq!(
        result.to_vec::<f32>().unwrap().as_slice(),
        expected,
        epsilon = 1e-6,
        max_relative = 1e-6
    );
}

#[test]
fn gemm_alpha_does_not_scale_the_bias_and_scales_follow_the_transpose() {
    // The real weights are [[1, 2], [30, 40]], one row for each output.
    let model = Model::new(13)
        .feed("x", tensor(&[1, 2], &[1_i8, 2]))
        .constant("one", scalar(1.0_f32))
        .constant("w", tensor(&[2, 2], &[1_i8, 2, 3, 4]))
        .constant("scales", list(&[1.0_f32, 10.0]))
        .constant("c", list(&[100.0_f32, 1000.0]))
        .node(node("DequantizeLinear", "x one", "real"))
        .node(node("DequantizeLinear", "w scales", "weights").int("axis", 0))
        .node(node("Gemm", "real weights c", "y").float("alpha", 2.0).float("beta", 0.5).int("transB", 1));
    assert_gives(model, &[1, 2], &[2.0 * 5.0 + 50.0, 2.0 * 110.0 + 500.0]);
}

#[test]
fn a_transposed_convolution_scatters_each_group_by_its_own_filter() {
    // Before the first result is cropped and one is added, the groups give 1, 10, 102, 20, 200 and 6, 0, -3 + 8, 0, -4.
    let filters = [tensor(&[2, 1, 3], &[1.0_f32, 10.0, 100.0, 2.0, 0.0, -1.0])];
    let conv = node("ConvTranspose", "x a", "y").int("group", 2).ints("strides", &[2]);
    let model =
        single(13, conv.ints("pads", &[1, 0]).ints("output_padding", &[1]), counting(&[1, 2, 2]), &filters);
    assert_gives(model, &[1, 2, 5], &[10.0, 102.0, 20.0, 200.0, 0.0, 0.0, 5.0, 0.0, -4.0, 0.0]);
}

#[test]
fn gemm_adds_a_column_of_a_square_result_to_its_rows() {
    let constants = [tensor(&[2, 2], &[1.0_f32, 0.0, 0.0, 1.0]), tensor(&[2, 1], &[10.0_f32, 20.0])];
    let model = single(13, node("Gemm", "x a b", "y"), counting(&[2, 2]), &constants);
    assert_gives(model, &[2, 2], &[11.0, 12.0, 23.0, 24.0]);
}

#[test]
fn matmul_with_vectors() {
    let product = |left, right| single(13, node("MatMul", "x a", "y"), counting(left), &[counting(right)]);
    assert_gives(product(&[2], &[2, 2, 1]), &[2, 1], &[5.0, 11.0]);
    assert_gives(product(&[2, 1, 2], &[2]), &[2, 1], &[5.0, 11.0]);
    assert_gives(product(&[3], &[3]), &[], &[14.0]);
}

#[test]
fn a_1d_conv_puts_its_odd_padding_where_auto_pad_says() {
    let conv = |mode| {
        let node = node("Conv", "x a", "y").text("auto_pad", mode).ints("dilations", &[3]);
        single(11, node, counting(&[1, 1, 4]), &[tensor(&[1, 1, 2], &[10.0_f32, 1.0])])
    };
    assert_gives(conv("SAME_UPPER"), &[1, 1, 4], &[3.0, 14.0, 20.0, 30.0]);
    assert_gives(conv("SAME_LOWER"), &[1, 1, 4], &[2.0, 3.0, 14.0, 20.0]);
    assert_gives(conv("VALID"), &[1, 1, 1], &[14.0]);
}

#[test]
fn ceil_mode_pools_an_image_smaller_than_the_window() {
    let pool = node("MaxPool", "x", "y").ints("kernel_shape", &[3, 3]).ints("strides", &[2, 2]);
    assert_gives(single(12, pool.int("ceil_mode", 1), counting(&[1, 1, 2, 2]), &[]), &[1, 1, 1, 1], &[4.0]);
}

#[test]
fn softmax_changed_its_meaning_in_opset_13() {
    let softmax = |opset| {
        single(opset, node("Softmax", "x", "y").int("axis", 1), tensor(&[1, 2, 2], &[0.0_f32; 4]), &[])
    };
    assert_gives(softmax(12), &[1, 2, 2], &[0.25; 4]);
    assert_gives(softmax(13), &[1, 2, 2], &[0.5; 4]);
}

#[test]
fn slices_with_extreme_bounds() {
    let slice = |start: i64, end: i64, step: i64| {
        let constants = [start, end, 0, step].map(|value| list(&[value]));
        single(13, node("Slice", "x a b c d", "y"), counting(&[5]), &constants)
    };
    assert_gives(slice(1, i64::MAX, 2), &[2], &[2.0, 4.0]);
    assert_gives(slice(i64::MIN, i64::MAX, i64::MAX), &[1], &[1.0]);
    assert_gives(slice(-1, i64::MIN, -2), &[3], &[5.0, 3.0, 1.0]);
    assert_gives(slice(i64::MAX, i64::MIN, i64::MIN), &[1], &[5.0]);
    assert_gives(slice(3, 1, 1), &[0], &[]);
}

#[test]
fn gather_takes_negative_indices_and_refuses_those_outside() {
    let gather = |indices: &[i32]| single(13, node("Gather", "x a", "y"), counting(&[4]), &[list(indices)]);
    assert_gives(gather(&[-1, 0, 1]), &[3], &[4.0, 1.0, 2.0]);
    assert_gives(gather(&[2, 2]), &[2], &[3.0, 3.0]);
    assert_refused(gather(&[4]).load(), "the index 4 is outside a length of 4");
}

#[test]
fn a_negative_pad_crops_before_the_border_is_taken() {
    let pad =
        |mode| single(19, node("Pad", "x a", "y").text("mode", mode), counting(&[4]), &[list(&[-1_i64, 2])]);
    assert_gives(pad("constant"), &[5], &[2.0, 3.0, 4.0, 0.0, 0.0]);
    assert_gives(pad("wrap"), &[5], &[2.0, 3.0, 4.0, 2.0, 3.0]);
    assert_gives(pad("reflect"), &[5], &[2.0, 3.0, 4.0, 3.0, 2.0]);
}

#[test]
fn a_pad_value_may_be_dequantized() {
    let constants = [list(&[1_i64, 0]), scalar(6_i8), scalar(0.5_f32)];
    let model = single(13, node("Pad", "x a value", "y"), counting(&[1]), &constants);
    assert_gives(model.node(node("DequantizeLinear", "b c", "value")), &[2], &[3.0, 1.0]);
}

#[test]
fn opset_10_has_attributes_for_operands() {
    let old = |node| single(10, node, counting(&[1, 3]), &[]);
    assert_gives(old(node("Clip", "x", "y").float("max", 2.0)), &[1, 3], &[1.0, 2.0, 2.0]);
    let pad = node("Pad", "x", "y").ints("pads", &[0, 1, 0, 0]).float("value", 9.0);
    assert_gives(old(pad), &[1, 4], &[9.0, 1.0, 2.0, 3.0]);
    assert_gives(
        old(node("Split", "x", "first y").int("axis", 1).ints("split", &[1, 2])),
        &[1, 2],
        &[2.0, 3.0],
    );
    assert_gives(old(node("ReduceSum", "x", "y").ints("axes", &[-1]).int("keepdims", 0)), &[1], &[6.0]);
    assert_gives(old(node("Squeeze", "x", "y").ints("axes", &[0])), &[3], &[1.0, 2.0, 3.0]);
}

/// ONNX's own tests of `Not` use opset 1, which the importer refuses.
#[test]
fn not_inverts_a_comparison() {
    let model = single(13, node("Less", "x a", "below"), counting(&[3]), &[scalar(2.0_f32)]);
    let model = model.node(node("Not", "below", "rest")).node(node("Cast", "rest", "y").int("to", 1));
    assert_gives(model, &[3], &[0.0, 1.0, 1.0]);
}

#[test]
fn resize_in_opset_10_is_asymmetric() {
    let model =
        single(10, node("Resize", "x a", "y").text("mode", "linear"), counting(&[2]), &[list(&[2.0_f32])]);
    assert_gives(model, &[4], &[1.0, 1.5, 2.0, 2.0]);
}

#[test]
fn a_scale_of_a_third_takes_every_third() {
    let resize = node("Resize", "x a b", "y").text("coordinate_transformation_mode", "asymmetric");
    let constants = [list::<f32>(&[]), list(&[1.0_f32 / 3.0])];
    assert_gives(
        single(11, resize.text("nearest_mode", "floor"), counting(&[10]), &constants),
        &[3],
        &[1.0, 4.0, 7.0],
    );
}

#[test]
fn quantize_rounds_ties_to_even_and_ignores_the_axis_of_one_scale() {
    let quantize = node("QuantizeLinear", "x a", "y").int("axis", 1);
    let model = single(13, quantize, list(&[0.25_f32, 0.75, 1.25, 1.75]), &[list(&[0.5_f32])]);
    assert_eq!(model.run(), list(&[0_u8, 2, 2, 4]));
}

#[test]
fn dequantize_gives_the_type_of_its_scale() {
    let model =
        single(19, node("DequantizeLinear", "x a", "y"), list(&[3_i8]), &[scalar(f16::from_f32(0.5))]);
    assert_eq!(model.run(), list(&[f16::from_f32(1.5)]));
}

#[test]
fn dynamic_quantization_of_zeros_dequantizes_to_zeros() {
    let model = single(11, node("DynamicQuantizeLinear", "x", "q scale zero"), list(&[0.0_f32; 2]), &[]);
    assert_gives(model.node(node("DequantizeLinear", "q scale zero", "y")), &[2], &[0.0; 2]);
}

#[test]
fn integer_sums_are_exact_beyond_f32() {
    let constants = [tensor(&[301, 2], &[255_u8; 602]), list(&[0_u8, 254])];
    let model =
        single(10, node("MatMulInteger", "x a _ b", "y"), tensor(&[1, 301], &[255_u8; 301]), &constants);
    assert_eq!(model.run(), tensor(&[1, 2], &[301 * 255 * 255_i32, 301 * 255]));
}

#[test]
fn gather_takes_indices_that_come_with_the_run() {
    let gather = |indices, axis| {
        let model = Model::new(13).feed("at", indices).constant("table", counting(&[2, 3]));
        model.node(node("Gather", "table at", "y").int("axis", axis))
    };
    assert_gives(gather(tensor(&[2, 1], &[-1_i64, 0]), 0), &[2, 1, 3], &[4.0, 5.0, 6.0, 1.0, 2.0, 3.0]);
    assert_gives(gather(tensor(&[1, 2], &[2_i32, 0]), 1), &[2, 1, 2], &[3.0, 1.0, 6.0, 4.0]);
    assert_gives(gather(scalar(1_i64), 1), &[2], &[2.0, 5.0]);
}

#[test]
fn average_pool_counts_its_padding_but_not_an_overhang() {
    let pool = node("AveragePool", "x", "y").ints("kernel_shape", &[4]).ints("strides", &[3]);
    let pool = pool.ints("pads", &[1, 0]).int("ceil_mode", 1).int("count_include_pad", 1);
    assert_gives(single(19, pool.clone(), counting(&[1, 1, 2]), &[]), &[1, 1, 1], &[1.0]);
    assert_gives(single(19, pool, counting(&[1, 1, 4]), &[]), &[1, 1, 2], &[1.5, 3.5]);
}

#[test]
fn a_window_that_does_not_fit_is_reported_with_the_models_axes() {
    let pool = |kernel, dims| {
        single(13, node("MaxPool", "x", "y").ints("kernel_shape", kernel), counting(dims), &[])
    };
    assert_refused(pool(&[9], &[1, 1, 4]).load(), "a window of [9] does not fit in the padded image of [4]");
    assert_refused(
        pool(&[9, 9], &[1, 1, 4, 5]).load(),
        "of [9, 9] does not fit in the padded image of [4, 5]",
    );
}

#[test]
fn batch_normalization_reads_a_vector_as_one_channel() {
    let statistics = [3.0_f32, 10.0, 1.0, 4.0].map(|value| list(&[value]));
    let norm = node("BatchNormalization", "x a b c d", "y").float("epsilon", 0.0);
    assert_gives(single(15, norm, counting(&[3]), &statistics), &[3], &[10.0, 11.5, 13.0]);
}

#[test]
fn the_squares_of_f16_are_summed_in_f32() {
    let halves = |values: &[f32]| list(&values.iter().map(|&x| f16::from_f32(x)).collect::<Vec<_>>());
    let l2 = single(13, node("ReduceL2", "x", "y"), halves(&[10.0; 768]), &[]);
    assert_eq!(l2.run(), halves(&[76800_f32.sqrt()]));
    let written_out = single(13, node("ReduceSumSquare", "x", "sum"), halves(&[300.0, 400.0]), &[]);
    assert_eq!(written_out.node(node("Sqrt", "sum", "y")).run(), halves(&[500.0]));
}
