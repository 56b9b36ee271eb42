//! A resized plan compiles nothing, which needs no GPU to show, and its general kernels are right.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use super::templates;
use super::tests::{A100, H100};
use super::{LAYOUT_PREFERENCE, Target, activation_type};
use crate::backend::host::{HostMemory, HostQueue};
use crate::backend::{
    Allocation, Backend, Bindings, Bounds, Config, Device, DeviceKind, Kernel, LayoutPreference, Location,
    Queue, Specialization,
};
use crate::error::{Result, error};
use crate::graph::{Builder, Graph, Value};
use crate::onnx;
use crate::op::{Binary, Normalization, Problem, Quantization, Sequence, Unary, Window};
use crate::plan::{Options, Plan, Runner, Verifier};
use crate::tensor::{DType, Quant, Tensor, TensorDesc};

type Sources = Arc<Mutex<HashSet<String>>>;

/// The CUDA back end as far as the compiler, whose inputs it collects.
pub(super) struct Offline(pub Target, pub Sources);

struct Unloaded(super::program::Program);

impl Backend for Offline {
    fn description(&self) -> String {
        let Target { architecture, multiprocessors, .. } = self.0;
        format!("Offline (sm_{architecture}, {multiprocessors} multiprocessors), CUDA 13.0")
    }

    fn compiles_kernels(&self) -> bool {
        true
    }

    fn location(&self) -> Location {
        Location::Host
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(HostMemory::zeroed(bytes)?))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(HostQueue))
    }

    fn configurations(&self, sequence: &Sequence, bounds: &Bounds) -> Result<Vec<Config>> {
        templates::configurations(sequence, &self.0, bounds)
    }

    fn prepare(&self, sequence: &Sequence, config: &Config) -> Result<Box<dyn Kernel>> {
        let sources = || self.1.lock().unwrap();
        let program = templates::build_specialized(sequence, &self.0, config, |exact| {
            sources().contains(&exact.source())
        })?;
        sources().insert(program.source());
        Ok(Box::new(Unloaded(program)))
    }

    fn longest_sequence(&self) -> usize {
        templates::LONGEST_SEQUENCE
    }

    fn slow_path(&self, sequence: &Sequence, config: &Config) -> Option<String> {
        templates::slow_path(sequence, &self.0, config)
    }

    fn layout_preference(&self) -> LayoutPreference {
        LAYOUT_PREFERENCE
    }

    fn activation_type(&self, dtype: DType, zero_point: i32) -> DType {
        activation_type(dtype, zero_point)
    }
}

impl Kernel for Unloaded {
    fn implementation(&self) -> String {
        self.0.implementation.clone()
    }

    unsafe fn launch(&self, _: &dyn Queue, _: &Bindings<'_>) -> Result<()> {
        Err(error!(Unavailable, "there is no GPU"))
    }
}

/// The sources that resizing a plan of each shape to each other one would compile.
fn compiled_by_resizing<S: Copy + std::fmt::Debug>(
    shapes: &[S],
    at: impl Fn(S) -> Result<Graph>,
) -> Result<Vec<String>> {
    let graphs = shapes.iter().map(|&shape| at(shape)).collect::<Result<Vec<_>>>()?;
    let mut late = Vec::new();
    for target in [H100, A100] {
        for (from, graph) in shapes.iter().zip(&graphs) {
            let sources = Sources::default();
            let first = Plan::resizable(
                &Device::of_test(Offline(target, sources.clone())),
                graph,
                &Options::default(),
            )?;
            let early = sources.lock().unwrap().clone();
            for (to, graph) in shapes.iter().zip(&graphs) {
                first.resized(graph, &Options::default())?;
                let all = std::mem::replace(&mut *sources.lock().unwrap(), early.clone());
                late.extend(
                    all.difference(&early)
                        .map(|source| format!("// {from:?} to {to:?}, sm_{}\n{source}", target.architecture)),
                );
            }
        }
    }
    Ok(late)
}

#[test]
fn a_convolutional_network_serves_any_batch() -> Result<()> {
    let model = onnx::Model::open("assets/digits.onnx")?;
    let at = |batch| {
        Ok(model
            .import(&onnx::Options { dims: [("batch".into(), batch)].into(), ..Default::default() })?
            .graph)
    };
    let late = compiled_by_resizing(&[1, 2, 37, 4096], at)?;
    assert!(late.is_empty(), "{}", late.join("\n"));
    Ok(())
}

#[test]
fn rows_are_padded_so_that_any_channel_count_suits_wgmma() -> Result<()> {
    let (mut builder, quant) = (Builder::new(), Quant::new(0.1, 0));
    let mut x = builder.input("x", DType::S8, &[8, 3, 28, 28])?;
    for (inputs, outputs, kernel) in [(3, 24, 3), (24, 40, 3), (40, 10, 1), (10, 72, 1)] {
        let weights = Tensor::random(TensorDesc::new(DType::S8, &[outputs, inputs, kernel, kernel])?, 0)?;
        let weights = builder.constant(weights)?;
        let (source, weights) = (builder.dequantize(x, quant)?, builder.dequantize(weights, quant)?);
        let y = builder.conv(source, weights, None, Window::new([kernel; 2]), 1)?;
        x = builder.quantize(y, DType::S8, quant)?;
    }
    builder.output("y", x)?;
    let device = Device::of_test(Offline(H100, Sources::default()));
    let plan = Plan::new(&device, &builder.finish()?, &Options::default())?;
    let templates: Vec<_> = plan.steps().iter().map(|step| step.config().template()).collect();
    assert_eq!(templates, ["stem", "wgmma", "wgmma", "wgmma"]);
    assert!(plan.steps().iter().all(|step| step.slow_path().is_none()));

    let dense = device.prepare(&"conv mb8ic24oc40ih28oh28kh1 s8:s8".parse()?)?;
    let reason = dense.slow_path().unwrap();
    assert!(reason.starts_with("not on wgmma: ") && reason.contains("16 bytes"), "{reason}");
    Ok(())
}

#[test]
fn a_depthwise_kernel_serves_any_batch_and_length() -> Result<()> {
    let layer = |[batch, length]: [usize; 2]| {
        format!("conv g64mb{batch}ic64oc64ih1oh1kh1iw{length}ow{length}kw15pw7 u8:u8 dst.layout=nchw").parse()
    };
    let first: Problem = layer([64, 4000])?;
    let config = templates::configurations(&Sequence::of(&first), &H100, &Bounds::default())?[0]
        .with_specialization(Specialization::General);
    let source = |problem: &Problem| {
        templates::build(&Sequence::of(problem), &H100, &config).map(|program| program.source())
    };
    for shape in [[1, 77], [3, 2]] {
        assert_eq!(source(&layer(shape)?)?, source(&first)?);
    }
    Ok(())
}

/// An encoder's layer on padded sentences, with one product that is quantized dynamically and two statically.
fn encoder([batch, length]: [usize; 2]) -> Result<Graph> {
    const HEADS: usize = 2;
    const WIDTH: usize = 64;
    fn random(net: &mut Builder, dtype: DType, dims: &[usize]) -> Result<Value> {
        net.constant(Tensor::random(TensorDesc::new(dtype, dims)?, dims[0] as u64)?)
    }
    fn dense(net: &mut Builder, x: Value, features: usize) -> Result<Value> {
        let weights = random(net, DType::S8, &[net.node(x)?.dims()[2], features])?;
        let weights = net.dequantize(weights, Quant::new(0.002, 0))?;
        net.matmul(x, weights, None)
    }
    fn rounded(net: &mut Builder, x: Value) -> Result<Value> {
        let stored = net.quantize(x, DType::S8, Quant::new(0.03, 5))?;
        net.dequantize(stored, Quant::new(0.03, 5))
    }
    let mut net = Builder::new();
    let ids = net.input("ids", DType::S64, &[batch, length])?;
    let mask = net.input("mask", DType::F32, &[batch, 1, 1, length])?;
    let (table, mask) = (random(&mut net, DType::F32, &[50, WIDTH])?, net.unary(Unary::Neg, mask)?);
    let words = net.gather(table, ids, 0)?;
    let positions = random(&mut net, DType::F32, &[length, WIDTH])?;
    let embedded = net.binary(Binary::Add, words, positions)?;
    let x = net.norm(Normalization::Layer, embedded, 1e-5)?;

    let source = rounded(&mut net, x)?;
    let projected = dense(&mut net, source, 3 * WIDTH)?;
    let mut heads = |part: usize, order: &[usize]| {
        let own = net.slice(projected, 2, part * WIDTH, WIDTH, 1)?;
        let split = net.reshape(own, &[batch, length, HEADS, WIDTH / HEADS])?;
        net.transpose(split, order)
    };
    let (query, key, value) = (heads(0, &[0, 2, 1, 3])?, heads(1, &[0, 2, 3, 1])?, heads(2, &[0, 2, 1, 3])?);
    let scores = net.matmul(query, key, None)?;
    let masked = net.binary(Binary::Add, scores, mask)?;
    let probabilities = net.softmax(masked, 3)?;
    let attended = net.matmul(probabilities, value, None)?;
    let attended = net.transpose(attended, &[0, 2, 1, 3])?;
    let attended = net.reshape(attended, &[batch, length, WIDTH])?;

    let [stored, scale, zero_point] = net.quantize_dynamically(attended)?;
    let quantization =
        Quantization { scale: net.operand(scale)?.into(), zero_point: net.operand(zero_point)?.into() };
    let source = net.dequantize(stored, quantization)?;
    let mixed = dense(&mut net, source, WIDTH)?;
    let sum = net.binary(Binary::Add, mixed, x)?;
    let source = rounded(&mut net, sum)?;
    let labels = dense(&mut net, source, 6)?;
    net.output("labels", labels)?;
    net.finish()
}

/// One tile of keys and several, whole and not, with masks at each alignment.
const SENTENCES: [[usize; 2]; 6] = [[4, 128], [4, 200], [1, 77], [3, 302], [1, 2], [150, 64]];

#[test]
fn an_encoder_serves_any_batch_and_length() -> Result<()> {
    let late = compiled_by_resizing(&SENTENCES, encoder)?;
    assert!(late.is_empty(), "{}", late.join("\n"));
    Ok(())
}

/// The scores of 8 times the tokens would take 64 times the room.
#[test]
fn memory_is_linear_in_the_sequence() -> Result<()> {
    let device = Device::of_test(Offline(H100, Sources::default()));
    let bytes = |length| {
        Plan::new(&device, &encoder([2, length])?, &Options::default()).map(|plan| plan.workspace_bytes())
    };
    assert!(bytes(4096)? <= 8 * bytes(512)?);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn resized_plans_verify_on_cuda() -> Result<()> {
    let device = Device::new(DeviceKind::Cuda)?.untuned();
    for from in SENTENCES {
        let first = Plan::resizable(&device, &encoder(from)?, &Options::default())?;
        assert!(first.steps().iter().any(|step| step.op() == "attention"));
        for to in SENTENCES {
            let mut runner = Runner::new(first.resized(&encoder(to)?, &Options::default())?)?;
            let findings = runner.verify(&runner.plan().random_inputs(0)?, &|_, _| {})?;
            assert!(findings.is_empty(), "{from:?} to {to:?}: {findings:#?}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn general_products_are_right_for_any_rows_on_cuda() -> Result<()> {
    let device = Device::new(DeviceKind::Cuda)?;
    let linear = |rows: usize| format!("linear {rows}x512:512x192 s8:s8 add+relu");
    let conv = |images: usize| format!("conv mb{images}ic64oc64ih14oh14kh3ph1 s8:s8 add+relu");
    let depthwise = |side: usize| format!("conv g12mb2ic12oc12ih{side}oh{side}kh5ph2 s8:s8 add+relu");
    for [from, to] in [
        [linear(20_000), linear(3)],
        [linear(3), linear(3000)],
        [conv(200), conv(1)],
        [depthwise(28), depthwise(13)],
        [depthwise(28), depthwise(3)],
    ] {
        let (from, to): (Problem, Problem) = (from.parse()?, to.parse()?);
        let mut ranked = device.configurations(&from, &Bounds::default())?;
        let template = ranked[0].template().to_owned();
        ranked.retain(|config| config.template() == template);
        let spread = ranked.iter().step_by(ranked.len().div_ceil(16));
        let configs: Vec<_> =
            spread.map(|config| config.with_specialization(Specialization::General)).collect();
        let outcomes = Verifier::new(&device, &to)?.configurations(&configs, &|_, _| {});
        for (config, outcome) in configs.iter().zip(outcomes) {
            assert!(matches!(outcome, Ok(None)), "{to} in {config}: {outcome:?}");
        }
    }
    Ok(())
}
