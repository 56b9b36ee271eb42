//! Constants that a model expands to the batch before it computes on them, as it does position encodings.

use qfuse::{DType, Device, DeviceKind, Session, onnx};

use crate::writer::{Model, node};
use crate::{assert_refused, counting, list, scalar, tensor};

/// Gives `rows`, which is 1, 2, 3 and so on for each sample of the input `x`.
fn expanded(columns: usize, batch: &str) -> Model {
    Model::new(17)
        .input("x", DType::F32, &format!("{batch} {columns}"))
        .constant("row", counting(&[1, columns]))
        .node(node("Shape", "x", "shape"))
        .node(node("Expand", "row shape", "rows"))
}

#[test]
fn each_sample_gets_the_result_at_any_batch_size() {
    let model = expanded(6, "batch")
        .constant("matrices", list(&[0_i64, 2, 3]))
        .constant("batch_axis", scalar(0_i64))
        .node(node("Mul", "rows rows", "squares"))
        .node(node("Reshape", "squares matrices", "wide"))
        .node(node("Transpose", "wide", "tall").ints("perm", &[0, 2, 1]))
        .node(node("Flatten", "tall", "shuffled"))
        .node(node("Add", "x shuffled", "y"))
        // This one differs from sample to sample.
        .node(node("CumSum", "shuffled batch_axis", "sums"))
        .node(node("Add", "x sums", "z"))
        .output("z");
    let model = onnx::Model::from_bytes(model.encode()).unwrap();
    let session = Session::builder().device(Device::new(DeviceKind::Cpu).unwrap()).load(model).unwrap();
    let shuffled = [1.0, 16.0, 4.0, 25.0, 9.0, 36.0];
    for batch in [3, 1, 64, 2] {
        let expected = |factor: fn(usize) -> usize| {
            let value = |at: usize| (at + 1) as f32 + factor(at / 6) as f32 * shuffled[at % 6];
            tensor(&[batch, 6], &Vec::from_iter((0..6 * batch).map(value)))
        };
        let found = session.run(&[("x", &counting(&[batch, 6]))]).unwrap();
        assert_eq!(found, [expected(|_| 1), expected(|sample| sample + 1)]);
    }
}

#[test]
fn the_limit_on_computed_constants_counts_one_sample() {
    let mut model = expanded(1 << 10, "32768").node(node("Neg", "rows", "step0"));
    for step in 0..8 {
        model = model.node(node("Add", &format!("step{step} rows"), &format!("step{}", step + 1)));
    }
    let graph = model.node(node("Add", "x step8", "y")).load().unwrap();
    assert_eq!(graph.nodes().filter(|(_, node)| node.problem().is_some()).count(), 1);
}

#[test]
fn weights_count_in_full_since_a_product_packs_them() {
    let mut model = expanded(1 << 12, "4096").node(node("Relu", "x", "step0"));
    for step in 0..8 {
        model = model.node(node("Neg", "rows", &format!("weights{step}"))).node(node(
            "MatMul",
            &format!("step{step} weights{step}"),
            &format!("step{}", step + 1),
        ));
    }
    assert_refused(model.node(node("Relu", "step8", "y")).load(), "limit");
}

#[test]
fn a_causal_mask_at_batch_1_is_not_computed_again_for_each_node() {
    let mut model = Model::new(17)
        .input("x", DType::F32, "1 1400 1400")
        .constant("square", list(&[1400_i64, 1400]))
        .constant("whole", list(&[1_i64, 1400, 1400]))
        .node(node("ConstantOfShape", "square", "ones").tensor("value", &list(&[1_f32])))
        .node(node("Trilu", "ones", "triangle"))
        .node(node("Expand", "triangle whole", "step0"));
    for step in 0..8 {
        model = model.node(node("Neg", &format!("step{step}"), &format!("step{}", step + 1)));
    }
    let graph = model.node(node("Add", "x step8", "y")).load().unwrap();
    assert_eq!(graph.nodes().last().unwrap().1.dims(), [1, 1400, 1400]);
}
