//! Decoders that concatenate their past, as PyTorch exports them. Expected values come from the model as it is written,
//! on the reference, with its pasts fed explicitly.

use qfuse::{DType, Device, DeviceKind, Session, Tensor, onnx};

use crate::writer::{Model, node};
use crate::{list, scalar, tensor};

const BATCH: usize = 2;
const CAPACITY: usize = 9;

/// What sets a model apart from plain attention of 4 heads over 2 heads of keys.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Oddity {
    None,
    /// Heads take the keys' in turn, where a group's usually lie together.
    AlternateHeads,
    /// A token sees only the last four keys.
    Window,
    /// The past's length is added to the result, as a position would be.
    AddsLength,
    /// The result also reads the present.
    SumsPresent,
}

fn model(oddity: Oddity) -> onnx::Model {
    let mut model = Model::new(17)
        .input("x", DType::F32, "batch sequence 8 8")
        .input("attention_mask", DType::S64, "batch total")
        .constant("heads", list(&[4_i64, 2, 2]))
        .constant("group_axis", list(&[if oddity == Oddity::AlternateHeads { 1_i64 } else { 2 }]))
        .constant("repeats", list(&[1_i64, 2, 2, 1, 1]))
        .constant("merged", list(&[0_i64, 4, -1, 8]))
        .constant("middle", list(&[1_i64, 2]))
        .constant("root", scalar(3.0_f32))
        .constant("hidden", scalar(-1e9_f32))
        .constant("zero", scalar(0_i64))
        .constant("one", scalar(1_i64))
        .constant("window", scalar(if oddity == Oddity::Window { 4_i64 } else { 100 }))
        .node(node("Transpose", "x", "by_head").ints("perm", &[0, 2, 1, 3]))
        .node(node("Split", "by_head heads", "q key value").int("axis", 1));
    for part in ["key", "value"] {
        let (past, present) = (format!("past_key_values.0.{part}"), format!("present.0.{part}"));
        model = model
            .input(&past, DType::F32, "batch 2 past 8")
            .output(&present)
            .node(node("Concat", &format!("{past} {part}"), &present).int("axis", 2))
            .node(node("Unsqueeze", &format!("{present} group_axis"), &format!("single_{part}")))
            .node(node("Expand", &format!("single_{part} repeats"), &format!("repeated_{part}")))
            .node(node("Reshape", &format!("repeated_{part} merged"), &format!("all_{part}s")));
    }
    let nodes = [
        node("Shape", "attention_mask", "shape"),
        node("Gather", "shape one", "total"),
        node("Range", "total zero minus_one", "ages"),
        node("Neg", "one", "minus_one"),
        node("LessOrEqual", "ages window", "is_recent"),
        node("Cast", "attention_mask", "is_real").int("to", 9),
        node("And", "is_real is_recent", "is_seen"),
        node("Unsqueeze", "is_seen middle", "mask"),
        node("Transpose", "all_keys", "columns").ints("perm", &[0, 1, 3, 2]),
        node("MatMul", "q columns", "products"),
        node("Div", "products root", "scaled"),
        node("Where", "mask scaled hidden", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights all_values", "mixed"),
        node("Cast", "total", "length").int("to", 1),
        node("ReduceSum", "present.0.value", "sum"),
        match oddity {
            Oddity::AddsLength => node("Add", "mixed length", "y"),
            Oddity::SumsPresent => node("Add", "mixed sum", "y"),
            _ => node("Relu", "mixed", "y"),
        },
    ];
    onnx::Model::from_bytes(nodes.into_iter().fold(model, Model::node).encode()).unwrap()
}

/// Feeds single tokens until the cache is full. The first sequence hides its first token while it has `hides_at` tokens.
fn agrees(kind: DeviceKind, oddity: Oddity, hides_at: usize) {
    let open = |kind| Session::builder().device(Device::new(kind).unwrap()).load(model(oddity)).unwrap();
    let (session, reference) = (open(kind), open(DeviceKind::Reference));
    let (mut cache, mut random) = (session.kv_cache(BATCH, CAPACITY).unwrap(), fastrand::Rng::with_seed(1));
    let mut pasts = vec![tensor::<f32>(&[BATCH, 2, 0, 8], &[]); 2];
    for total in 1..=CAPACITY {
        let x = tensor(&[BATCH, 1, 8, 8], &Vec::from_iter((0..BATCH * 64).map(|_| 4.0 * random.f32() - 2.0)));
        let mask = Vec::from_iter((0..BATCH * total).map(|at| i64::from(at > 0 || total != hides_at)));
        let inputs: [(&str, &Tensor); 4] = [
            ("x", &x),
            ("attention_mask", &tensor(&[BATCH, total], &mask)),
            ("past_key_values.0.key", &pasts[0]),
            ("past_key_values.0.value", &pasts[1]),
        ];
        let y = session.run_cached(&mut cache, &inputs[..2]).unwrap().remove(0);
        let mut expected = reference.run(&inputs).unwrap();
        pasts = expected.split_off(1);
        let is_right = y.values().zip(expected[0].values()).all(|(a, b)| (a - b).abs() < 1e-4);
        assert!(y.dims() == expected[0].dims() && is_right, "{oddity:?}: token {total} is {y:?}");
    }
}

fn appends_in_place(oddity: Oddity) -> bool {
    let (step, values) = model(oddity).decoding_step(CAPACITY - 1, &Default::default()).unwrap();
    let graph = step.import(&onnx::Options { values, ..Default::default() }).unwrap().graph;
    graph.outputs().len() == 1
}

#[test]
fn a_token_appends_in_place_while_its_mask_hides_nothing() {
    assert!(appends_in_place(Oddity::None));
    agrees(DeviceKind::Cpu, Oddity::None, 6);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_appends_in_place() {
    agrees(DeviceKind::Cuda, Oddity::None, 8);
}

#[test]
fn other_uses_of_the_past_run_as_written() {
    for oddity in [Oddity::AlternateHeads, Oddity::Window, Oddity::AddsLength, Oddity::SumsPresent] {
        assert!(!appends_in_place(oddity), "{oddity:?}");
        agrees(DeviceKind::Cpu, oddity, 0);
    }
}
