//! The steps of an encoder that a device joins, and the index that only it can find to be wrong.

use qfuse::graph::{Builder, Value};
use qfuse::op::{Binary, Normalization};
use qfuse::plan::{Options, Plan, Runner, Step};
use qfuse::{Bounds, DType, Device, DeviceKind, Quant, Result, Tensor, onnx};

/// Plans what `build` makes of one input.
fn runner(
    device: &Device,
    (dtype, dims): (DType, &[usize]),
    build: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Runner> {
    let mut builder = Builder::new();
    let x = builder.input("x", dtype, dims)?;
    let y = build(&mut builder, x)?;
    builder.output("y", y)?;
    Runner::new(Plan::new(device, &builder.finish()?, &Options::default())?)
}

fn assert_verifies(runner: &mut Runner) -> Result<()> {
    let findings = runner.verify(&runner.plan().random_inputs(0)?, &|_, _| {})?;
    assert!(findings.is_empty(), "{findings:#?}");
    Ok(())
}

fn an_index_out_of_range_is_an_error(device: &Device) -> Result<()> {
    let mut runner = runner(device, (DType::S64, &[2]), |builder, ids| {
        let table = builder.constant(Tensor::new(&[3, 2], &[1_f32, 2.0, 3.0, 4.0, 5.0, 6.0])?)?;
        builder.gather(table, ids, 0)
    })?;
    for outside in [3, -4, 1 << 32, i64::MIN] {
        let error = runner.run(&[Tensor::new(&[2], &[0, outside])?]).unwrap_err().to_string();
        assert!(error.contains("index") && error.contains("outside"), "{error}");
        assert_eq!(
            runner.run(&[Tensor::new(&[2], &[2_i64, -3])?])?[0].to_vec::<f32>()?,
            [5.0, 6.0, 1.0, 2.0]
        );
    }
    assert_verifies(&mut runner)
}

fn dynamic_quantization_is_two_kernels(device: &Device) -> Result<()> {
    let quantize = |builder: &mut Builder, x| Ok(builder.quantize_dynamically(x)?[0]);
    let mut small = runner(device, (DType::F32, &[3]), quantize)?;
    for (real, stored) in [
        ([-55.0, 200.0, 0.0], [0, 255, 55]),
        ([2.0, 510.0, 100.0], [1, 255, 50]),
        ([-255.0, -5.0, -55.0], [0, 250, 200]),
        ([0_f32; 3], [0_u8; 3]),
    ] {
        assert_eq!(small.run(&[Tensor::new(&[3], &real)?])?[0].to_vec::<u8>()?, stored, "{real:?}");
    }
    for dtype in [DType::F32, DType::F16] {
        let mut large = runner(device, (dtype, &[3, 41, 331]), quantize)?;
        assert_eq!(large.plan().steps().len(), 2);
        assert_verifies(&mut large)?;
    }
    Ok(())
}

/// The second range is narrower than the first, so it would show whatever the first left in the workspace.
fn ranges_ignore_what_the_workspace_held(device: &Device) -> Result<()> {
    let runner = runner(device, (DType::F32, &[3]), |builder, x| {
        let [_, scale, _] = builder.quantize_dynamically(x)?;
        let steps = builder.binary(Binary::Div, x, scale)?;
        Ok(builder.quantize_dynamically(steps)?[0])
    })?;
    let (plan, stream) = (runner.plan(), device.stream()?);
    let x = device.upload(&Tensor::new(&[3], &[-110_f32, 400.0, 0.0])?)?;
    let mut y = device.zeros(plan.outputs()[0].desc)?;
    let bytes = plan.workspace_bytes();
    let mut workspace = device.upload(&Tensor::new(&[bytes], &vec![0xf5_u8; bytes])?)?;
    plan.run(&stream, &[x.view()], &mut [y.view_mut()], workspace.view_mut())?;
    assert_eq!(stream.download(y.view())?.to_vec::<u8>()?, [0, 255, 55]);
    Ok(())
}

/// Every result is 0.25, but a row or a column that only pads a tile would be less than 0 and move the zero point.
fn padding_is_no_part_of_a_range(device: &Device) -> Result<()> {
    type Producer = fn(&mut Builder, Value) -> Result<Value>;
    let norm: Producer = |builder, x| builder.norm(Normalization::Rms, x, 0.0);
    let attention: Producer = |builder, x| {
        let key = builder.transpose(x, &[0, 2, 1])?;
        let scores = builder.matmul(x, key, None)?;
        let probabilities = builder.softmax(scores, 2)?;
        builder.matmul(probabilities, x, None)
    };
    let linear: Producer = |builder, x| {
        let source = builder.dequantize(x, Quant::new(1.0, -1))?;
        let weights = builder.constant(Tensor::new(&[32, 20], &[1_i8; 640])?)?;
        let weights = builder.dequantize(weights, Quant::new(1.0 / 64.0, 0))?;
        builder.matmul(source, weights, None)
    };
    let (floats, bytes) = (Tensor::new(&[3, 7, 20], &[1_f32; 420])?, Tensor::new(&[21, 32], &[1_i8; 672])?);
    for (producer, x) in [(norm, &floats), (attention, &floats), (linear, &bytes)] {
        let mut runner = runner(device, (x.dtype(), x.dims()), |builder, x| {
            let (ones, part) = (producer(builder, x)?, builder.constant(Tensor::new(&[], &[0.75_f32])?)?);
            let quarters = builder.binary(Binary::Sub, ones, part)?;
            let [stored, _, zero_point] = builder.quantize_dynamically(quarters)?;
            builder.binary(Binary::Sub, stored, zero_point)
        })?;
        assert_eq!(runner.run(std::slice::from_ref(x))?[0].to_vec::<u8>()?, [255; 420]);
        // Before Hopper, a product leaves the range to a kernel of its own.
        let first = runner.plan().steps()[0].implementation();
        if device.kind() == DeviceKind::Cuda && !first.starts_with("mma") {
            assert!(first.ends_with("+range"), "{first}");
        }
        assert_verifies(&mut runner)?;
    }
    Ok(())
}

/// Rows are short, and longer than a thread holds. The norm has a gain and a term that is given with each run.
fn a_norm_quantizes_its_own_result(device: &Device) -> Result<()> {
    type Rounding = fn(&mut Builder, Value) -> Result<Value>;
    let statically: Rounding = |builder, x| builder.quantize(x, DType::S8, Quant::new(0.013, -5));
    let dynamically: Rounding = |builder, x| Ok(builder.quantize_dynamically(x)?[0]);
    for (dtype, dims) in [(DType::F16, [2, 33, 768]), (DType::F32, [3, 7, 2501]), (DType::F32, [9, 700, 7])] {
        for (rounding, problems) in [(statically, 2), (dynamically, 3)] {
            let mut runner = runner(device, (dtype, &dims), |builder, x| {
                let gains: Vec<_> = (0..dims[2]).map(|column| (column % 7) as f32 / 4.0 - 0.5).collect();
                let gain = builder.constant(Tensor::new(&dims[2..], &gains)?)?;
                let normal = builder.norm(Normalization::Layer, x, 1e-5)?;
                let scaled = builder.binary(Binary::Mul, normal, gain)?;
                let real = builder.binary(Binary::Add, scaled, x)?;
                let stored = rounding(builder, real)?;
                builder.concat(&[real, stored], 2)
            })?;
            let first = &runner.plan().steps()[0];
            assert_eq!(first.problems().len(), problems, "{dims:?}: {}", first.implementation());
            assert_verifies(&mut runner)?;
        }
    }
    Ok(())
}

fn a_resized_plan_outlives_the_first(device: &Device) -> Result<()> {
    let model = onnx::Model::open("assets/digits.onnx")?;
    let at =
        |batch| model.import(&onnx::Options { dims: [("batch".into(), batch)].into(), ..Default::default() });
    let first = Plan::new(device, &at(2)?.graph, &Options::default())?;
    let mut second = Runner::new(first.resized(&at(5)?.graph, &Options::default())?)?;
    drop(first);
    assert_eq!(second.plan().outputs()[0].desc.dims(), [5, 10]);
    assert_verifies(&mut second)
}

#[test]
fn a_resized_plan_keeps_its_configurations() -> Result<()> {
    let (device, model) = (Device::new(DeviceKind::Cpu)?, onnx::Model::open("assets/digits.onnx")?);
    let at =
        |batch| model.import(&onnx::Options { dims: [("batch".into(), batch)].into(), ..Default::default() });
    let staged = Options { bounds: Bounds::default().template("staged"), ..Options::default() };
    let first = Plan::resizable(&device, &at(2)?.graph, &staged)?;
    let second = first.resized(&at(5)?.graph, &Options::default())?;
    assert!(first.steps().iter().map(Step::config).eq(second.steps().iter().map(Step::config)));
    Ok(())
}

/// The CPU stores the source as u8, which moves its zero point and with it the error of dequantizing.
#[test]
fn a_residual_that_changed_its_sign_verifies() -> Result<()> {
    let mut layer = runner(&Device::new(DeviceKind::Cpu)?, (DType::F32, &[64, 32]), |builder, x| {
        let stored = builder.quantize(x, DType::S8, Quant::new(0.037, 1))?;
        let source = builder.dequantize(stored, Quant::new(0.037, 1))?;
        let weights: Vec<i8> = (0..32 * 32).map(|at| (at * 37) as i8).collect();
        let weights = builder.constant(Tensor::new(&[32, 32], &weights)?)?;
        let weights = builder.dequantize(weights, Quant::new(1e-5, 0))?;
        let product = builder.matmul(source, weights, None)?;
        builder.binary(Binary::Add, product, source)
    })?;
    assert_verifies(&mut layer)
}

#[test]
fn the_reference_refuses_an_index_out_of_range() -> Result<()> {
    an_index_out_of_range_is_an_error(&Device::new(DeviceKind::Reference)?)
}

#[test]
fn encoder_steps_on_the_cpu() -> Result<()> {
    let device = Device::new(DeviceKind::Cpu)?;
    an_index_out_of_range_is_an_error(&device)?;
    a_resized_plan_outlives_the_first(&device)?;
    padding_is_no_part_of_a_range(&device)?;
    ranges_ignore_what_the_workspace_held(&device)?;
    a_norm_quantizes_its_own_result(&device)?;
    dynamic_quantization_is_two_kernels(&device)
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn encoder_steps_on_cuda() -> Result<()> {
    let device = Device::new(DeviceKind::Cuda)?;
    an_index_out_of_range_is_an_error(&device)?;
    dynamic_quantization_is_two_kernels(&device)?;
    a_resized_plan_outlives_the_first(&device)?;
    padding_is_no_part_of_a_range(&device)?;
    ranges_ignore_what_the_workspace_held(&device)?;
    a_norm_quantizes_its_own_result(&device)
}
