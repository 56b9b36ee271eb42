//! The ONNX importer, on models that the tests write themselves.

mod concatenated_cache;
mod control_flow;
mod decoders;
mod edge_values;
mod external;
mod format;
mod fuzz;
mod indexing;
mod inputs;
mod int16;
mod operator_form;
mod operators;
mod optimized;
mod refusals;
mod repeated;
mod session;
mod transposed;
mod weight_only;
mod wire;
mod writer;

use qfuse::graph::Graph;
use qfuse::plan::{self, Plan, Runner};
use qfuse::{Device, DeviceKind, Element, Result, Tensor};

const DIGITS: &[u8] = include_bytes!("../../assets/digits.onnx");

fn tensor<T: Element>(dims: &[usize], elements: &[T]) -> Tensor {
    Tensor::new(dims, elements).unwrap()
}

fn list<T: Element>(elements: &[T]) -> Tensor {
    tensor(&[elements.len()], elements)
}

fn scalar<T: Element>(element: T) -> Tensor {
    tensor(&[], &[element])
}

/// 1, 2, 3 and so on.
fn counting(dims: &[usize]) -> Tensor {
    tensor(dims, &(1..=dims.iter().product()).map(|value: usize| value as f32).collect::<Vec<_>>())
}

/// Every output of a graph that is fused and run on a device.
fn run_on(kind: DeviceKind, graph: &Graph, inputs: &[Tensor]) -> Vec<Tensor> {
    let plan = Plan::new(&Device::new(kind).unwrap(), graph, &plan::Options::default()).unwrap();
    Runner::new(plan).unwrap().run(inputs).unwrap()
}

/// The first output of a graph that is fused and run on the reference.
fn run(graph: &Graph, inputs: &[Tensor]) -> Tensor {
    run_on(DeviceKind::Reference, graph, inputs).remove(0)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let Err(error) = result else { panic!("it was accepted, in spite of: {cause}") };
    assert!(error.to_string().contains(cause), "{error}");
}
