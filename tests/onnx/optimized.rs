//! The operators that ONNX Runtime's optimizer writes. Each must do what the standard nodes that it replaced do.

use qfuse::DType::{F32, S8, U8};
use qfuse::fuse::Fuser;
use qfuse::{DType, DeviceKind, Tensor, TensorDesc};

use crate::writer::{Model, Node, node};
use crate::{assert_refused, list, scalar, tensor};

fn random(dtype: DType, dims: &[usize], seed: u64) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (low, span) =
        if dtype == F32 { (-1.0, 2.0) } else { (if dtype == S8 { -128.0 } else { 0.0 }, 255.0) };
    let values = std::iter::repeat_with(|| low + span * rng.f64());
    Tensor::from_values(TensorDesc::new(dtype, dims).unwrap(), values).unwrap()
}

fn microsoft(operator: &str, inputs: &str, outputs: &str) -> Node {
    node(&format!("com.microsoft.{operator}"), inputs, outputs)
}

fn with(model: &Model, nodes: impl IntoIterator<Item = Node>) -> Model {
    nodes.into_iter().fold(model.clone(), Model::node)
}

fn kernels(model: &Model) -> Vec<String> {
    let fused = Fuser::new().fuse(&model.load().unwrap()).unwrap();
    fused.graph().problems().map(|(value, _)| fused.graph()[value].summary()).collect()
}

#[track_caller]
fn assert_close(found: &Model, wanted: &Model) {
    let (found, wanted) = (found.run_on(DeviceKind::Reference), wanted.run_on(DeviceKind::Reference));
    for (found, wanted) in found.iter().zip(&wanted) {
        assert_eq!(found.desc(), wanted.desc());
        let bound = 1e-5 * wanted.values().map(f64::abs).fold(0.0, f64::max);
        assert!(
            found.values().zip(wanted.values()).all(|(a, b)| (a - b).abs() <= bound),
            "{found:?}\n{wanted:?}"
        );
    }
}

/// The fused node gives the values and the kernels of the plain ones.
#[track_caller]
fn assert_same(model: &Model, fused: Node, plain: impl IntoIterator<Item = Node>) {
    let (fused, plain) = (with(model, [fused]), with(model, plain));
    assert_close(&fused, &plain);
    assert_eq!(kernels(&fused), kernels(&plain));
}

/// Activations `x` of `[2, 3, 4]`, and 8-bit weights `w` with `columns` columns.
fn linear(columns: usize) -> Model {
    Model::new(23)
        .feed("x", random(F32, &[2, 3, 4], 1))
        .constant("w", random(S8, &[4, columns], 2))
        .constant("scale", scalar(0.01_f32))
        .constant("zero", scalar(3_i8))
        .constant("bias", random(F32, &[columns], 3))
}

fn dynamic_quantize() -> Node {
    node("DynamicQuantizeLinear", "x", "q step origin")
}

fn dynamic_linear(output: &str) -> Vec<Node> {
    vec![
        dynamic_quantize(),
        node("MatMulInteger", "q w origin zero", "sums"),
        node("Cast", "sums", "floats").int("to", 1),
        node("Mul", "step scale", "both"),
        node("Mul", "floats both", "scaled"),
        node("Add", "scaled bias", output),
    ]
}

#[test]
fn dynamically_quantized_products() {
    let whole = microsoft("DynamicQuantizeMatMul", "x w scale zero bias", "y");
    assert_same(&linear(5), whole, dynamic_linear("y"));
    let scaled = microsoft("MatMulIntegerToFloat", "q w step scale origin zero bias", "y");
    assert_same(&linear(5).node(dynamic_quantize()), scaled, dynamic_linear("y").split_off(1));
}

#[test]
fn fused_float_products() {
    let model = Model::new(17).feed("a", random(F32, &[4, 2, 3], 1)).feed("b", random(F32, &[2, 5, 4], 2));
    let fused = microsoft("FusedMatMul", "a b", "y").int("transBatchA", 1).int("transA", 1).int("transB", 1);
    let plain = [
        node("Transpose", "a", "left").ints("perm", &[1, 2, 0]),
        node("Transpose", "b", "right").ints("perm", &[0, 2, 1]),
        node("MatMul", "left right", "product"),
        node("Mul", "product alpha", "y"),
    ];
    assert_same(&model.constant("alpha", scalar(0.5_f32)), fused.float("alpha", 0.5), plain);

    let model = Model::new(17).feed("x", random(F32, &[2, 2], 1)).constant("w", random(F32, &[3, 2], 2));
    let fused = microsoft("FusedGemm", "x w", "y").int("transB", 1);
    let plain = [node("Gemm", "x w", "sums").int("transB", 1), node("Elu", "sums", "y").float("alpha", 0.3)];
    assert_same(&model, fused.clone().text("activation", "Elu").float("activation_alpha", 0.3), plain);
    assert_refused(model.node(fused.text("activation", "Cosine")).load(), "the activation \"Cosine\"");

    let model =
        Model::new(17).feed("x", random(F32, &[1, 2, 3, 3], 1)).constant("w", random(F32, &[2, 2, 1, 1], 2));
    let plain = [node("Conv", "x w", "sums"), node("Add", "sums x", "sum"), node("Relu", "sum", "y")];
    assert_same(&model, microsoft("FusedConv", "x w _ x", "y").text("activation", "Relu"), plain);
}

fn with_gains(model: Model) -> Model {
    model.constant("gamma", random(F32, &[4], 8)).constant("beta", random(F32, &[4], 9))
}

#[test]
fn skip_norms() {
    let model = with_gains(linear(4)).feed("skip", random(F32, &[3, 4], 4)).output("sum");
    let sum = || [node("Add", "x bias", "biased"), node("Add", "biased skip", "sum")].into_iter();
    let fused = microsoft("SkipLayerNormalization", "x skip gamma beta bias", "y _ _ sum");
    assert_same(
        &model,
        fused,
        sum().chain([node("LayerNormalization", "sum gamma beta", "y").float("epsilon", 1e-12)]),
    );
    let fused = microsoft("SkipSimplifiedLayerNormalization", "x skip gamma bias", "y _ _ sum");
    let rms = node("RMSNormalization", "sum gamma", "y").float("epsilon", 0.5);
    assert_same(&model, fused.float("epsilon", 0.5), sum().chain([rms]));
}

#[test]
fn quantized_embeddings() {
    let model = Model::new(17)
        .feed("ids", tensor(&[2, 2], &[4, 0, 1, 4]))
        .feed("mask", tensor(&[2, 2], &[1, 0, 1, 1]))
        .constant("words", random(U8, &[5, 4], 1))
        .constant("places", random(U8, &[3, 4], 2))
        .constant("gains", random(U8, &[4], 3))
        .constant("first", list(&[0, 1]))
        .constant("s", scalar(0.01_f32))
        .constant("t", scalar(0.03_f32))
        .constant("z", scalar(100_u8));
    let fused = microsoft(
        "QEmbedLayerNormalization",
        "ids _ words places _ gains gains mask s t _ s t z z _ z z",
        "y n",
    );
    let real = [
        node("DequantizeLinear", "words s z", "word_table"),
        node("DequantizeLinear", "places t z", "place_table"),
        node("DequantizeLinear", "gains s z", "gamma"),
        node("DequantizeLinear", "gains t z", "beta"),
    ];
    let plain = [
        node("Gather", "word_table ids", "a"),
        node("Gather", "place_table first", "b"),
        node("Add", "a b", "sum"),
        node("LayerNormalization", "sum gamma beta", "y").float("epsilon", 1e-12),
    ];
    let model = with(&model, real);
    assert_same(&model, fused.clone(), plain.clone());
    assert_same(
        &model,
        microsoft("EmbedLayerNormalization", "ids _ word_table place_table _ gamma beta", "y"),
        plain,
    );
    assert_eq!(model.node(fused).output("n").run_on(DeviceKind::Reference)[1], list(&[1, 2]));
}

/// ONNX's own attention on the thirds of `projected`, where the first sequence has two tokens and the second three.
fn plain_attention(is_causal: bool) -> Model {
    let attention =
        node("Attention", "query key value seen", "y").int("q_num_heads", 2).int("kv_num_heads", 2);
    let split = node("Split", "projected", "query key value").int("axis", 2).int("num_outputs", 3);
    let model = linear(12).constant("seen", tensor(&[2, 1, 1, 3], &[0.0, 0.0, -1e4_f32, 0.0, 0.0, 0.0]));
    with(&model, dynamic_linear("projected")).node(split).node(attention.int("is_causal", is_causal.into()))
}

#[test]
fn attention_takes_every_form_of_mask() {
    let keys = [1, 1, 0, 1, 1, 1];
    let each_query: Vec<_> = keys.chunks(3).flat_map(|row| row.repeat(3)).collect();
    for mask in [list(&[2, 3]), list(&[2, 3, 0, 0]), tensor(&[2, 3], &keys), tensor(&[2, 3, 3], &each_query)]
    {
        for is_causal in [false, true] {
            let model = with(&linear(12).feed("mask", mask.clone()), dynamic_linear("projected"));
            let heads = |node: Node| node.int("num_heads", 2).int("unidirectional", is_causal.into());
            let quantized = microsoft("QAttention", "q w bias step scale mask origin zero", "y");
            assert_close(&model.clone().node(heads(quantized)), &plain_attention(is_causal));
            let split = node("Split", "projected", "query key value").int("axis", 2).int("num_outputs", 3);
            let multi_head = microsoft("MultiHeadAttention", "query key value _ mask", "y");
            assert_close(&model.node(split).node(heads(multi_head)), &plain_attention(is_causal));
        }
    }
}

#[test]
fn layers_share_one_mask() {
    for mask in [list(&[2, 3]), tensor(&[2, 3], &[1, 1, 0, 1, 1, 1])] {
        let model = linear(12).feed("mask", mask).constant("floats", random(F32, &[4, 12], 5));
        let layer =
            |x: &str, y| microsoft("Attention", &format!("{x} floats bias mask"), y).int("num_heads", 2);
        let kernels = kernels(&with(&model, [layer("x", "hidden"), layer("hidden", "y")]));
        assert_eq!(kernels.len(), 5, "{kernels:?}");
    }
}

#[test]
fn attention_with_a_past_continues_the_sequence() {
    let attention = |inputs, outputs| {
        microsoft("Attention", inputs, outputs).int("num_heads", 2).int("unidirectional", 1)
    };
    let model = linear(12).constant("floats", random(F32, &[4, 12], 5)).constant("sizes", list(&[1_i64, 2]));
    let in_two = [
        node("Split", "x sizes", "early late").int("axis", 1),
        attention("early floats bias", "first past"),
        attention("late floats bias _ past", "second present"),
        node("Concat", "first second", "y").int("axis", 1),
    ];
    let model = model.output("present");
    assert_close(&with(&model, in_two), &model.node(attention("x floats bias", "y present")));
}

#[test]
fn channels_last_max_pool_and_quantized_mean() {
    let model =
        Model::new(17).feed("x", tensor(&[1, 2, 1, 2], &[1_u8, 8, 5, 2])).constant("s", scalar(0.5_f32));
    let pool = microsoft("NhwcMaxPool", "x", "y").ints("kernel_shape", &[2, 1]);
    assert_eq!(model.clone().node(pool).run(), tensor(&[1, 1, 1, 2], &[5_u8, 8]));
    let mean = microsoft("QLinearReduceMean", "x s _ s", "y").ints("axes", &[1, 2]).int("keepdims", 0);
    assert_eq!(model.node(mean).run(), tensor(&[1, 2], &[3_u8, 5]));
}
