//! Whole models stay on the `intel` device, and one that would not is given to the processor.

use qfuse::graph::{Graph, Value};
use qfuse::op::{Binary, Normalization, Unary};
use qfuse::plan::{Options, Plan, Runner};
use qfuse::{DType, Device, DeviceKind, Result, Tensor};

use crate::dynamic::dynamically_rounded;
use crate::net::Net;
use crate::networks::{ResNet, Spelling};

const TOKENS: usize = 5;
const HEADS: usize = 3;
const HEAD_SIZE: usize = 4;
const WIDTH: usize = HEADS * HEAD_SIZE;

/// The operations of the steps that use the host, with their positions. The plan must verify, and suit the device.
fn steps_on_host(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<(usize, &'static str)>> {
    let (device, passed_over) =
        Device::new(DeviceKind::Intel)?.first_suited_to(graph, &Options::default())?;
    assert_eq!(device.kind(), DeviceKind::Intel, "{passed_over:?}");
    let mut runner = Runner::new(Plan::new(&device, graph, &Options::default())?)?;
    let findings = runner.verify(inputs, &|_, _| {})?;
    assert!(findings.is_empty(), "{findings:#?}");
    let steps = runner.plan().steps().iter().enumerate();
    Ok(steps
        .filter(|(_, step)| step.implementation().contains("loop"))
        .map(|(at, step)| (at, step.op()))
        .collect())
}

#[test]
#[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
fn a_resnet_never_uses_the_host() -> Result<()> {
    for spelling in [Spelling::Everywhere, Spelling::BeforeProducts] {
        let (net, logits) = ResNet::build(spelling, &[1, 3, 1], &[2]);
        assert_eq!(steps_on_host(&net.graph(&[logits]), &net.inputs)?, []);
    }
    Ok(())
}

/// The norm of `x` plus a projection of `y`.
fn residual(net: &mut Net, x: Value, y: Value) -> Result<Value> {
    let y = dynamically_rounded(net, y)?;
    let y = net.dense(y, WIDTH);
    let sum = net.add(x, y);
    let (normal, gain) =
        (net.norm(Normalization::Layer, sum, 1e-12)?, net.random(DType::F32, &[WIDTH], 0.5, 2.0));
    Ok(net.mul(normal, gain))
}

fn encoder_layer(net: &mut Net, x: Value, mask: Value) -> Result<Value> {
    let rounded = dynamically_rounded(net, x)?;
    let [query, key, value] = [[1, 0, 2], [1, 2, 0], [1, 0, 2]].map(|order| {
        let projected = net.dense(rounded, WIDTH);
        net.reshape(projected, &[TOKENS, HEADS, HEAD_SIZE]).and_then(|heads| net.transpose(heads, &order))
    });
    let scores = net.matmul(query?, key?, None)?;
    let scores = net.with_number(Binary::Div, scores, 2.0);
    let scores = net.add(scores, mask);
    let probabilities = net.softmax(scores, 2)?;
    let context = net.matmul(probabilities, value?, None)?;
    let context = net.transpose(context, &[1, 0, 2])?;
    let context = net.reshape(context, &[TOKENS, WIDTH])?;
    let x = residual(net, x, context)?;

    let rounded = dynamically_rounded(net, x)?;
    let hidden = net.dense(rounded, 2 * WIDTH);
    let hidden = net.apply(Unary::Gelu, hidden);
    residual(net, x, hidden)
}

#[test]
#[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
fn an_encoder_uses_the_host_only_for_its_embeddings_and_its_mask() -> Result<()> {
    let mut net = Net::new(1);
    let ids = net.given(Tensor::new(&[TOKENS], &[3_i64, 0, 6, 2, 2])?);
    let is_token = net.given(Tensor::new(&[TOKENS], &[1_i64, 1, 1, 0, 0])?);
    let table = net.random(DType::F32, &[7, WIDTH], -2.0, 2.0);
    let mut x = net.gather(table, ids, 0)?;
    let mask = net.cast(is_token, DType::F32)?;
    let mask = net.with_number(Binary::Sub, mask, 1.0);
    let mask = net.with_number(Binary::Mul, mask, f32::MAX);
    for _ in 0..2 {
        x = encoder_layer(&mut net, x, mask)?;
    }
    assert_eq!(steps_on_host(&net.graph(&[x]), &net.inputs)?, [(0, "gather"), (1, "pointwise")]);
    Ok(())
}

#[test]
#[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
fn a_model_that_keeps_returning_to_the_host_is_passed_over() -> Result<()> {
    let mut net = Net::new(2);
    let mut x = net.float_input(&[4, 4]);
    let order = net.given(Tensor::new(&[4], &[2_i64, 0, 3, 1])?);
    for _ in 0..5 {
        x = net.softmax(x, 1)?;
        x = net.gather(x, order, 0)?;
    }
    // The processor does not open when `QFUSE_ONEDNN` names a SYCL build, and the error then carries the reason.
    let reason = match Device::new(DeviceKind::Intel)?.first_suited_to(&net.graph(&[x]), &Options::default())
    {
        Ok((device, passed_over)) => {
            assert_eq!(device.kind(), DeviceKind::Cpu);
            passed_over[0].to_string()
        }
        Err(error) => error.to_string(),
    };
    assert!(reason.contains("5 of the plan's 10 steps would return to the host"), "{reason}");
    Ok(())
}
