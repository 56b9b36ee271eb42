//! Symbolic dimensions, and inputs whose values are needed at import.

use std::collections::BTreeMap;

use qfuse::onnx::{self, Imported, Options};
use qfuse::{DType, Result};

use crate::writer::{Model, node};
use crate::{assert_refused, counting, list, run};

fn named<T>(name: &str, value: T) -> BTreeMap<String, T> {
    [(name.to_owned(), value)].into()
}

fn opened(model: &Model) -> onnx::Model {
    onnx::Model::from_bytes(model.encode()).unwrap()
}

fn sum() -> onnx::Model {
    let model = Model::new(13).input("a", DType::F32, "batch -1 3").input("b", DType::F32, "batch 1 3");
    opened(&model.node(node("Add", "a b", "y")))
}

fn output_dims(imported: &Imported) -> &[usize] {
    imported.graph[imported.graph.outputs()[0].value].dims()
}

#[test]
fn inputs_are_listed_as_declared() {
    let listed: Vec<_> = sum().inputs().iter().map(ToString::to_string).collect();
    assert_eq!(listed, ["a f32[batch, a.1, 3]", "b f32[batch, 1, 3]"]);
}

#[test]
fn an_unbound_dimension_is_1_and_is_reported() {
    let imported = sum().import(&Options { dims: named("batch", 8), ..Options::default() }).unwrap();
    assert_eq!(output_dims(&imported), [8, 1, 3]);
    assert_eq!(imported.defaulted_dims, ["a.1"]);
}

#[test]
fn one_shape_binds_a_symbol_in_every_input() {
    let imported =
        sum().import(&Options { shapes: named("a", vec![4, 5, 3]), ..Options::default() }).unwrap();
    assert_eq!(imported.graph[imported.graph.inputs()[1].value].dims(), [4, 1, 3]);
    assert!(imported.defaulted_dims.is_empty());
}

#[test]
fn wrong_names_and_shapes_say_what_is_expected() {
    let import = |dims, shapes| sum().import(&Options { dims, shapes, ..Options::default() });
    let expected = "the model expects a f32[batch, a.1, 3]";
    assert_refused(import(named("N", 2), [].into()), &format!("no symbolic dimension \"N\"; {expected}"));
    assert_refused(import([].into(), named("c", vec![1])), &format!("no input \"c\"; {expected}"));
    assert_refused(import([].into(), named("a", vec![4, 5])), expected);
    assert_refused(import([].into(), named("a", vec![4, 5, 2])), expected);
    assert_refused(import(named("batch", 2), named("a", vec![4, 5, 3])), "batch is already 2");
}

/// Reshapes `x` to twice `halves`, then to the shape that it has by then.
fn reshape_by_input(options: &Options) -> Result<Imported> {
    let model = Model::new(13)
        .input("x", DType::F32, "n")
        .input("halves", DType::S64, "2")
        .node(node("Add", "halves halves", "target"))
        .node(node("Reshape", "x target", "matrix"))
        .node(node("Shape", "matrix", "shape"))
        .node(node("Reshape", "x shape", "y"));
    opened(&model).import(options)
}

#[test]
fn only_a_value_that_decides_a_shape_is_baked_in() {
    let mut values = named("halves", list(&[1_i64, 2]));
    values.insert("x".into(), list(&[0.0_f32; 8]));
    let imported = reshape_by_input(&Options { values, ..Options::default() }).unwrap();
    assert_eq!(imported.baked_inputs, ["halves"]);
    assert_eq!(imported.graph.inputs().len(), 1);
    assert_eq!(run(&imported.graph, &[counting(&[8])]), counting(&[2, 4]));
}

#[test]
fn a_value_that_decides_a_shape_must_be_given() {
    let cause = "input \"halves\": node \"matrix\" (Reshape) depends on its value";
    assert_refused(reshape_by_input(&Options::default()), cause);
    let values = named("halves", list(&[1.0_f32, 2.0]));
    assert_refused(reshape_by_input(&Options { values, ..Options::default() }), "expects s64[2]");
}
