//! Operators that carry their own scales. The expected values are worked out from their definitions.

use qfuse::Tensor;
use qfuse::fuse::Fuser;

use crate::writer::{Model, Node, node};
use crate::{list, scalar, tensor};

/// With `half` and `ten`, the stored values 12, 14, 16 and 18 are 1, 2, 3 and 4.
fn on_input(dims: &[usize], node: Node) -> Model {
    Model::new(17)
        .feed("x", tensor(dims, &[12_u8, 14, 16, 18]))
        .constant("half", scalar(0.5_f32))
        .constant("quarter", scalar(0.25_f32))
        .constant("ten", scalar(10_u8))
        .constant("scales", list(&[1.0_f32, 2.0]))
        .constant("zeros", list(&[0_i8, 0]))
        .constant("bias", list(&[2_i32, -3]))
        .node(node)
}

fn microsoft(operator: &str, inputs: &str) -> Node {
    node(&format!("com.microsoft.{operator}"), inputs, "y")
}

#[test]
fn qlinear_conv_is_one_integer_product() {
    let conv = node("QLinearConv", "x half ten w scales zeros quarter ten bias", "y");
    let model = on_input(&[1, 2, 1, 2], conv).constant("w", tensor(&[2, 2, 1, 1], &[1_i8, 1, 0, 1]));
    // The real bias is [1, -3], and the real result [1 + 3 + 1, 2 + 4 + 1, 2 * 3 - 3, 2 * 4 - 3].
    assert_eq!(model.run(), tensor(&[1, 2, 1, 2], &[30_u8, 38, 22, 30]));
    assert_eq!(Fuser::new().fuse(&model.load().unwrap()).unwrap().graph().problems().count(), 1);
}

#[test]
fn qlinear_matmul_saturates_and_has_a_scale_for_each_column() {
    let matmul = node("QLinearMatMul", "x half ten w scales zeros half ten", "y");
    let model = on_input(&[2, 2], matmul).constant("w", tensor(&[2, 2], &[1_i8, 0, 1, 20]));
    assert_eq!(model.run(), tensor(&[2, 2], &[16_u8, 170, 24, 255]));
}

#[test]
fn qgemm_scales_its_bias_by_alpha_and_may_give_floats() {
    let gemm = |output: &str| -> Tensor {
        let node = microsoft("QGemm", &format!("x half ten w scales zeros bias {output}"));
        let model = on_input(&[2, 2], node.float("alpha", 2.0).int("transB", 1));
        model.constant("w", tensor(&[2, 2], &[1_i8, 1, 0, 1])).run()
    };
    assert_eq!(gemm(""), tensor(&[2, 2], &[8.0_f32, 2.0, 16.0, 10.0]));
    assert_eq!(gemm("half"), tensor(&[2, 2], &[16.0_f32, 4.0, 32.0, 20.0]));
    assert_eq!(gemm("_ ten"), tensor(&[2, 2], &[18_u8, 12, 26, 20]));
    assert_eq!(gemm("half ten"), tensor(&[2, 2], &[26_u8, 14, 42, 30]));
}

#[test]
fn pointwise_operators_may_leave_out_zero_points() {
    let result = |operator, inputs| on_input(&[4], microsoft(operator, inputs)).run();
    assert_eq!(result("QLinearAdd", "x half ten x quarter _ half"), list(&[8_u8, 11, 14, 17]));
    assert_eq!(result("QLinearMul", "x half ten x half ten half ten"), list(&[12_u8, 18, 28, 42]));
    assert_eq!(result("QLinearSigmoid", "x half ten quarter"), list(&[3_u8, 4, 4, 4]));
}

#[test]
fn pools_may_have_their_channels_last() {
    let pool = |last| {
        let node = microsoft("QLinearGlobalAveragePool", "x half ten half ten").int("channels_last", last);
        on_input(&[1, 2, 1, 2], node).run()
    };
    assert_eq!(pool(0), tensor(&[1, 2, 1, 1], &[13_u8, 17]));
    assert_eq!(pool(1), tensor(&[1, 1, 1, 2], &[14_u8, 16]));
}

#[test]
fn qlinear_concat_rescales_each_part() {
    let concat = microsoft("QLinearConcat", "quarter ten x half ten x quarter ten").int("axis", 0);
    assert_eq!(on_input(&[4], concat).run(), list(&[14_u8, 18, 22, 26, 12, 14, 16, 18]));
}

#[test]
fn qlinear_softmax_defaults_to_the_last_axis_in_every_opset() {
    for opset in [11, 13] {
        let softmax = microsoft("QLinearSoftmax", "x half ten step ten").int("opset", opset);
        let model = on_input(&[1, 2, 2], softmax).constant("step", scalar(0.01_f32));
        // The softmax of two values that are 1 apart is 0.269 and 0.731.
        assert_eq!(model.run(), tensor(&[1, 2, 2], &[37_u8, 83, 37, 83]));
    }
}

#[test]
fn qlinear_average_pool_counts_an_overhang_as_padding() {
    let pool = |kernel, counts_padding| {
        let node = microsoft("QLinearAveragePool", "x half ten quarter ten").ints("kernel_shape", &[kernel]);
        let node = node.ints("strides", &[2]).int("ceil_mode", 1).int("count_include_pad", counts_padding);
        on_input(&[1, 1, 4], node).run()
    };
    // The second window holds 3 and 4, and the single window of 5 holds all four values.
    assert_eq!(pool(3, 0), tensor(&[1, 1, 2], &[18_u8, 24]));
    assert_eq!(pool(3, 1), tensor(&[1, 1, 2], &[18_u8, 19]));
    assert_eq!(pool(5, 1), tensor(&[1, 1, 1], &[18_u8]));
}
