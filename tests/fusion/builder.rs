//! Shapes, errors and pictures.

use qfuse::DType::{F32, S8, S32};
use qfuse::graph::Builder;
use qfuse::op::{Binary, Pooling, Reduction, Unary, Window};
use qfuse::plan::{Options, Plan};
use qfuse::{Device, DeviceKind, Quant, Tensor};

use crate::net::Net;

#[test]
fn errors_name_the_node_and_the_cause() {
    let mut builder = Builder::new();
    let x = builder.input("x", F32, &[2, 3]).unwrap();
    let y = builder.input("y", F32, &[4]).unwrap();
    builder.name("here");
    let failures = [
        (builder.binary(Binary::Add, x, y), "do not broadcast"),
        (builder.matmul(x, x, None), "has 3 features"),
        (builder.conv(x, x, None, Window::new([1, 1]), 1), "4 axes"),
        (builder.reshape(x, &[5]), "cannot be reshaped"),
        (builder.slice(x, 1, 1, 2, 2), "leave axis 1"),
        (builder.slice(x, 1, 1, usize::MAX, usize::MAX), "leave axis 1"),
        (builder.transpose(x, &[0, 0]), "not an order"),
        (builder.reduce(Reduction::Sum, x, &[2]), "no axis 2"),
        (builder.concat(&[x, y], 0), "differ outside"),
        (builder.quantize(x, S8, Quant::new(0.0, 0)), "the scale is"),
        (
            builder.quantization(2, 1, y, None).and_then(|four| builder.quantize(x, S8, four)),
            "broadcast to it",
        ),
    ];
    for (result, cause) in failures {
        let error = result.unwrap_err().to_string();
        assert!(error.starts_with(r#"node "here": "#) && error.contains(cause), "{error}");
    }
    assert!(Builder::new().unary(Unary::Relu, y).unwrap_err().to_string().contains("another graph"));
    builder.output("same", x).and(builder.output("same", y)).unwrap();
    assert_eq!(builder.finish().unwrap_err().to_string(), r#"two outputs are named "same""#);
}

#[test]
fn a_pool_may_round_its_size_up() {
    let mut net = Net::new(0);
    let x = net.float_input(&[1, 1, 6, 7]);
    let window = Window { stride: [2, 2], ..Window::new([3, 3]) };
    let [floor, ceil] = [false, true].map(|ceil| net.pool(Pooling::Max, x, window, ceil).unwrap());
    assert_eq!([net.dims(floor), net.dims(ceil)], [[1, 1, 2, 3], [1, 1, 3, 3]]);
}

#[test]
fn views_index_as_numpy_does() {
    let mut net = Net::new(0);
    let tensor = Tensor::new(&[2, 3], &[0_i32, 1, 2, 3, 4, 5]).unwrap();
    let outputs = [net.given(tensor.clone()), net.constant(tensor).unwrap()].map(|x| {
        let x = net.transpose(x, &[1, 0]).unwrap();
        let x = net.reshape(x, &[6]).unwrap();
        let x = net.slice(x, 0, 1, 2, 3).unwrap();
        net.expand(x, &[2, 2]).unwrap()
    });
    let fused = net.fuse(&outputs);
    assert_eq!([fused.values(0), fused.values(1)], [[3.0, 2.0, 3.0, 2.0]; 2]);
}

#[test]
fn a_cast_to_integers_rounds_towards_zero() {
    let mut net = Net::new(0);
    let x = net.given(Tensor::new(&[2], &[1.9_f32, -1.9]).unwrap());
    let y = net.cast(x, S32).unwrap();
    assert_eq!(net.fuse(&[y]).values(0), [1.0, -1.0]);
}

#[test]
fn a_concat_may_have_more_sources_than_a_kernel() {
    let mut net = Net::new(0);
    let parts: Vec<_> = (0..70).map(|at| net.given(Tensor::new(&[1], &[at]).unwrap())).collect();
    let y = net.concat(&parts, 0).unwrap();
    assert_eq!(net.fuse(&[y]).values(0), (0..70).map(f64::from).collect::<Vec<_>>());
}

#[test]
fn a_constant_that_broadcasts_to_a_huge_one_is_not_folded() {
    let (mut net, ones) = (Net::new(0), vec![1_f32; 1 << 18]);
    let [column, row] = [[ones.len(), 1], [1, ones.len()]]
        .map(|dims| net.constant(Tensor::new(&dims, &ones).unwrap()).unwrap());
    let table = net.name("table").binary(Binary::Add, column, row).unwrap();
    let device = Device::new(DeviceKind::Reference).unwrap();
    let plan = Plan::new(&device, &net.graph(&[table]), &Options::default()).unwrap();
    assert_eq!(plan.steps().len(), 1);
    let declined: Vec<_> = plan.fused().declined().iter().map(ToString::to_string).collect();
    assert!(
        matches!(&declined[..], [one] if one.contains("table") && one.contains("too many")),
        "{declined:?}"
    );
}

#[test]
fn names_stay_text_in_dumps_and_pictures() {
    let mut net = Net::new(0);
    let x = net.float_input(&[2]);
    let y = net.name("a\"];\n\\N&lt;").unary(Unary::Relu, x).unwrap();
    let graph = net.graph(&[y]);
    assert_eq!(graph.to_string().lines().nth(1), Some(r#"%1: f32[2] = relu (%0) "a\"];\n\\N&lt;""#));
    assert!(graph.to_dot().contains(r#"n1 [label="relu\na\"];\\n\\N&amp;lt;"];"#), "{}", graph.to_dot());
}
