//! Scatters, `GatherND`, `CumSum`, `TopK` and `Einsum`, where ONNX's node tests leave them out or use `float64`.

use qfuse::plan::{self, Plan, Runner};
use qfuse::{DType, Device, DeviceKind, Tensor};

use crate::operators::{assert_gives, single};
use crate::writer::{Model, node};
use crate::{assert_refused, counting, list, scalar, tensor};

#[track_caller]
fn assert_first_output(device: DeviceKind, model: &Model, expected: &Tensor) {
    assert_eq!(&model.run_on(device)[0], expected);
}

/// The model with the indices `i` as a constant, and as an input.
fn with_indices(model: Model, indices: &Tensor) -> [Model; 2] {
    [model.clone().constant("i", indices.clone()), model.feed("i", indices.clone())]
}

fn index_tuples_count_from_either_end(device: DeviceKind) {
    let (x, indices) =
        (Model::new(18).feed("x", counting(&[2, 3])), tensor(&[3, 2], &[1_i64, -1, -2, 1, 1, 2]));
    for model in with_indices(x.clone().node(node("GatherND", "x i", "y")), &indices) {
        assert_first_output(device, &model, &list(&[6.0_f32, 2.0, 6.0]));
    }
    let batched = x.clone().node(node("GatherND", "x i", "y").int("batch_dims", 1));
    for model in with_indices(batched, &tensor(&[2, 2, 1], &[2_i64, 0, -1, 1])) {
        assert_first_output(device, &model, &tensor(&[2, 2], &[3.0_f32, 1.0, 6.0, 5.0]));
    }
    for (reduction, second, last) in [("none", 20.0_f32, 30.0), ("add", 22.0, 46.0)] {
        let scatter = node("ScatterND", "x i u", "y").text("reduction", reduction);
        for model in with_indices(x.clone().feed("u", list(&[10.0_f32, 20.0, 30.0])).node(scatter), &indices)
        {
            assert_first_output(device, &model, &tensor(&[2, 3], &[1.0, second, 3.0, 4.0, 5.0, last]));
        }
    }
}

/// The offset of `[0, 3]` is inside the tensor, but the tuple is not.
fn an_index_outside_its_own_axis_is_an_error(device: DeviceKind) {
    let inputs = [counting(&[2, 3]), tensor(&[1, 2], &[0_i64, 3])];
    let model = Model::new(18).feed("x", inputs[0].clone()).constant("u", list(&[1.0_f32]));
    for node in [node("GatherND", "x i", "y"), node("ScatterND", "x i u", "y")] {
        let [known, given] = with_indices(model.clone().node(node), &inputs[1]);
        assert_refused(known.load(), "the index 3 is outside");
        let plan =
            Plan::new(&Device::new(device).unwrap(), &given.load().unwrap(), &plan::Options::default());
        assert_refused(Runner::new(plan.unwrap()).unwrap().run(&inputs), "outside");
    }
}

fn nan_is_largest_and_zeros_tie(device: DeviceKind) {
    let x = list(&[-0.0, f32::INFINITY, f32::NAN, 0.0, -f32::NAN, f32::NEG_INFINITY]);
    for (largest, expected) in [(1, [2_i64, 4, 1, 0, 3, 5]), (0, [5, 0, 3, 1, 2, 4])] {
        let top = node("TopK", "x a", "values y").int("largest", largest);
        assert_first_output(device, &single(18, top, x.clone(), &[list(&[6_i64])]), &list(&expected));
    }
}

fn on(device: DeviceKind) {
    index_tuples_count_from_either_end(device);
    an_index_outside_its_own_axis_is_an_error(device);
    nan_is_largest_and_zeros_tie(device);
}

#[test]
fn on_the_host() {
    on(DeviceKind::Reference);
    on(DeviceKind::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_cuda() {
    on(DeviceKind::Cuda);
}

#[test]
fn scatter_elements_leaves_what_its_indices_do_not_reach() {
    let constants = [tensor(&[1, 2], &[1_i64, 0]), tensor(&[1, 2], &[10.0_f32, 20.0])];
    let model = single(18, node("ScatterElements", "x a b", "y"), counting(&[2, 3]), &constants);
    assert_gives(model, &[2, 3], &[1.0, 20.0, 3.0, 10.0, 5.0, 6.0]);
}

#[test]
fn cumsum_runs_both_ways_with_and_without_its_own_element() {
    for (reverse, exclusive, expected) in
        [(0, 0, [1.0, 3.0, 6.0]), (0, 1, [0.0, 1.0, 3.0]), (1, 0, [6.0, 5.0, 3.0]), (1, 1, [5.0, 3.0, 0.0])]
    {
        let cumsum = node("CumSum", "x a", "y").int("reverse", reverse).int("exclusive", exclusive);
        assert_gives(single(14, cumsum, counting(&[3, 1]), &[scalar(-2_i32)]), &[3, 1], &expected);
    }
}

fn einsum(equation: &str, shapes: &[&[usize]]) -> Model {
    let names = &["a", "b", "c"][..shapes.len()];
    let model = Model::new(12).node(node("Einsum", &names.join(" "), "y").text("equation", equation));
    names.iter().zip(shapes).fold(model, |model, (name, dims)| model.feed(name, counting(dims)))
}

#[test]
fn einsum_transposes_sums_contracts_and_takes_diagonals() {
    assert_gives(einsum("ba", &[&[2, 2]]), &[2, 2], &[1.0, 3.0, 2.0, 4.0]);
    assert_gives(einsum("ii", &[&[3, 3]]), &[], &[15.0]);
    assert_gives(einsum("i...i -> ...i", &[&[2, 2, 2]]), &[2, 2], &[1.0, 6.0, 3.0, 8.0]);
    assert_gives(einsum("i,j->ji", &[&[2], &[3]]), &[3, 2], &[1.0, 2.0, 2.0, 4.0, 3.0, 6.0]);
    assert_gives(einsum("...k,...k->...", &[&[2, 1, 2], &[2, 2]]), &[2, 2], &[5.0, 11.0, 11.0, 25.0]);
    assert_gives(einsum("ij,jk,kl->l", &[&[2, 2], &[2, 2], &[2, 1]]), &[1], &[86.0]);
    for equation in ["ij->ii", "ijk", "ij->k", "ij,jk", "i.", "...i...j"] {
        assert_refused(einsum(equation, &[&[2, 2]]).load(), "does not fit");
    }
}

#[test]
fn log_sum_exp_neither_overflows_nor_makes_nan() {
    let x = tensor(&[2, 2], &[1000.0, 1000.0, f32::NEG_INFINITY, f32::NEG_INFINITY]);
    let model = single(13, node("ReduceLogSumExp", "x", "y").ints("axes", &[1]), x, &[]);
    assert_gives(model, &[2, 1], &[1000.0 + 2_f32.ln(), f32::NEG_INFINITY]);
}

/// As PyTorch's exporter writes a padding mask, with the causal part as a constant and a conversion for each layer.
#[test]
fn a_mask_takes_one_kernel() {
    let pairs = (0..2).flat_map(|row| (0..3).flat_map(move |column| [row, column]));
    let mask = tensor(&[2, 3], &[1_i64, 1, 1, 1, 0, 1]);
    let model = Model::new(18)
        .feed("x", counting(&[2, 1, 3, 3]))
        .feed("mask", mask.clone())
        .constant("pairs", tensor(&[2, 1, 1, 3, 2], &Vec::<i64>::from_iter(pairs)))
        .constant("lower", tensor(&[3, 3], &[1_i64, 0, 0, 1, 1, 0, 1, 1, 1]))
        .constant("zero", scalar(0.0_f32))
        .constant("lowest", scalar(f32::MIN))
        .node(node("Cast", "mask", "keeps").int("to", 9))
        .node(node("GatherND", "keeps pairs", "padding"))
        .node(node("Cast", "lower", "causal").int("to", 9))
        .node(node("And", "causal padding", "both"))
        .node(node("Where", "both zero lowest", "bias"))
        .node(node("Add", "x bias", "first"))
        .node(node("Softmax", "first", "middle"))
        .node(node("Where", "both zero lowest", "same_bias"))
        .node(node("Add", "middle same_bias", "second"))
        .node(node("Softmax", "second", "y"));
    let fused = qfuse::fuse::Fuser::new().fuse(&model.load().unwrap()).unwrap();
    let of_mask = fused.graph().problems().filter(|(_, problem)| problem.dst().dtype() == DType::Bool);
    assert_eq!(of_mask.count(), 0);
    assert_eq!(fused.graph().problems().count(), 4);
    fused.check(&[counting(&[2, 1, 3, 3]), mask]).unwrap();
    let hidden: Vec<_> = model.run().values().skip(9).map(|share| share == 0.0).collect();
    assert_eq!(hidden, [false, true, true, false, true, true, false, true, false]);
}
