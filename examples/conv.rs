//! The end of a residual block as one kernel, on the best device present: `cargo run --release --example conv`.

use qfuse::op::Operand;
use qfuse::{DType, Device, Quant, Tensor, TensorDesc, qconv2d};

const CHANNELS: usize = 64;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // What a model file would hold.
    let mut random = fastrand::Rng::with_seed(0);
    let weights: Vec<i8> = (0..CHANNELS * CHANNELS * 9).map(|_| random.i8(..)).collect();
    let scales: Vec<f32> = (0..CHANNELS).map(|_| 4e-4 + 2e-4 * random.f32()).collect();
    let bias: Vec<f32> = (0..CHANNELS).map(|_| random.f32() - 0.5).collect();

    // Describe.
    let image = TensorDesc::channels_last(DType::U8, &[1, CHANNELS, 28, 28])?;
    let problem = qconv2d(image, Tensor::new(&[CHANNELS, CHANNELS, 3, 3], &weights)?)
        .padding([1, 1])
        .input_scale(0.02)
        .input_zero_point(128)
        .weight_scale(Tensor::new(&[CHANNELS], &scales)?)
        .bias(Tensor::new(&[CHANNELS], &bias)?)
        .residual(Operand::new(image).quantized(Quant::new(0.015, 120)))
        .relu()
        .output_scale(0.025)
        .output(DType::U8)?;

    // Prepare once.
    let (device, _passed_over) = Device::best()?;
    let (conv, stream) = (device.prepare(&problem)?, device.stream()?);
    let (mut result, mut workspace) = (device.zeros(problem.dst().desc)?, conv.workspace()?);
    println!("{problem}\nruns on {} as {}", device.kind(), conv.implementation());

    // Run many times.
    for seed in 0..3 {
        let inputs = problem.random_inputs(seed)?;
        let (input, residual) = (device.upload(&inputs[0])?, device.upload(&inputs[1])?);
        conv.run(&stream, &[input.view(), residual.view()], result.view_mut(), workspace.view_mut())?;
        problem.check(&inputs, None, &stream.download(result.view())?)??;
        println!("run {seed} agrees with the reference");
    }
    Ok(())
}
