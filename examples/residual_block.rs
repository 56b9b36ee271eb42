//! An inference engine in miniature: `cargo run --release --example residual_block`.
//!
//! It writes a quantized residual block as an exporter would, has qfuse fuse it, and runs it in one slab of memory
//! that the engine owns and hands out by address.

use qfuse::graph::{Builder, Graph, Value};
use qfuse::op::{Binary, Unary, Window};
use qfuse::plan::{Options, Plan, Runner};
use qfuse::{Buffer, DType, Device, DeviceKind, Quant, Result, Tensor, TensorDesc, ViewMut};

const CHANNELS: usize = 32;
const IMAGE: [usize; 4] = [1, CHANNELS, 14, 14];
/// Scales are powers of two, so that every device rounds alike.
const ACTIVATION: Quant = Quant::new(1.0 / 32.0, 0);
const WEIGHT: Quant = Quant::new(1.0 / 2048.0, 0);

/// A convolution as QDQ models write it: in floats, between a dequantize and whatever follows.
fn conv(builder: &mut Builder, name: &str, x: Value, random: &mut fastrand::Rng) -> Result<Value> {
    let weights: Vec<i8> = (0..CHANNELS * CHANNELS * 9).map(|_| random.i8(..)).collect();
    let weights = builder.name(name).constant(Tensor::new(&[CHANNELS, CHANNELS, 3, 3], &weights)?)?;
    let (x, weights) = (builder.dequantize(x, ACTIVATION)?, builder.dequantize(weights, WEIGHT)?);
    builder.conv(x, weights, None, Window { pad_before: [1; 2], pad_after: [1; 2], ..Window::new([3; 2]) }, 1)
}

fn residual_block() -> Result<Graph> {
    let (mut builder, mut random) = (Builder::new(), fastrand::Rng::with_seed(0));
    let input = builder.input("input", DType::U8, &IMAGE)?;
    let x = conv(&mut builder, "first", input, &mut random)?;
    let x = builder.unary(Unary::Relu, x)?;
    let x = builder.quantize(x, DType::U8, ACTIVATION)?;
    let x = conv(&mut builder, "second", x, &mut random)?;
    let shortcut = builder.dequantize(input, ACTIVATION)?;
    let x = builder.binary(Binary::Add, x, shortcut)?;
    let x = builder.unary(Unary::Relu, x)?;
    let output = builder.quantize(x, DType::U8, ACTIVATION)?;
    builder.output("output", output)?;
    builder.finish()
}

/// Stands for the engine's allocator: it gives an address for each size, and the slab that they lie in.
fn allocate<const N: usize>(device: &Device, sizes: [usize; N]) -> Result<([*mut u8; N], Buffer)> {
    let sizes = sizes.map(|bytes| bytes.next_multiple_of(256));
    let mut slab = device.zeros(TensorDesc::new(DType::U8, &[sizes.iter().sum()])?)?;
    let start = slab.view_mut().as_mut_ptr();
    Ok((std::array::from_fn(|at| start.wrapping_add(sizes[..at].iter().sum())), slab))
}

fn main() -> Result<()> {
    let (graph, (device, _passed_over)) = (residual_block()?, Device::best()?);
    let plan = Plan::new(&device, &graph, &Options::default())?;
    println!(
        "{} operations became {} kernels on {}:",
        graph.problems().count(),
        plan.steps().len(),
        device.kind()
    );
    for step in plan.steps() {
        println!("  {}: {} {}", step.node(), step.op(), step.problem().post_op_names().join("+"));
    }

    let scratch = TensorDesc::new(DType::U8, &[plan.workspace_bytes()])?;
    let descs = [plan.inputs()[0].desc, plan.outputs()[0].desc, scratch];
    let (addresses, _slab) = allocate(&device, descs.map(|desc| desc.span_bytes()))?;
    // SAFETY: each address has its tensor's bytes to itself, and the slab outlives the views.
    let view = |at: usize| unsafe { ViewMut::from_raw(&device, addresses[at], descs[at]) };
    let (mut input, mut output, mut workspace) = (view(0)?, view(1)?, view(2)?);

    let reference = Plan::new(&Device::new(DeviceKind::Reference)?, &graph, &Options::default())?;
    let (stream, mut reference) = (device.stream()?, Runner::new(reference)?);
    for request in 0..3 {
        let images = plan.random_inputs(request)?;
        stream.upload(&images[0], input.reborrow())?;
        plan.run(&stream, &[input.view()], &mut [output.reborrow()], workspace.reborrow())?;
        assert_eq!(stream.download(output.view())?, reference.run(&images)?[0]);
        println!("request {request} agrees with the reference");
    }
    Ok(())
}
