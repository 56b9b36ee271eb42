//! Layouts, views and memory in a plan, against values that plain loops give.

use qfuse::fuse::{Fuser, Miss, Pattern, Rule};
use qfuse::graph::{Builder, Graph, Patch};
use qfuse::op::{Binary, Pooling, Unary, Window};
use qfuse::plan::{Options, Plan, Runner, Step};
use qfuse::{DType, Device, DeviceKind, Result, Tensor, TensorDesc, onnx};

macro_rules! on_every_device {
    ($($test:ident),+) => {$(
        mod $test {
            use super::*;

            #[test]
            fn reference() -> Result<()> {
                $test(&Device::new(DeviceKind::Reference)?)
            }

            #[test]
            fn cpu() -> Result<()> {
                $test(&Device::new(DeviceKind::Cpu)?)
            }

            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn cuda() -> Result<()> {
                $test(&Device::new(DeviceKind::Cuda)?)
            }
        }
    )+};
}

on_every_device!(
    views_are_no_steps,
    a_reshape_across_strides_is_one_reorder,
    a_channels_last_output_is_written_in_place,
    any_value_can_be_an_output,
    a_residual_that_is_an_output_stays_intact,
    a_chain_reuses_two_buffers,
    threads_share_a_plan_on_their_own_memory,
    a_wrong_rule_fails_verification,
    a_dropped_rounding_fails_verification
);

/// 0, 1, 2 and so on, in logical order.
fn counting(dims: &[usize]) -> Result<Tensor> {
    Tensor::from_values(TensorDesc::new(DType::F32, dims)?, (0..).map(f64::from))
}

fn unfused() -> Options<'static> {
    Options { fuser: Fuser::unfused(), ..Options::default() }
}

/// The operation of each step, and the values of each output for an input that counts. The plan must verify.
fn run(device: &Device, graph: &Graph, options: &Options<'_>) -> Result<(Vec<&'static str>, Vec<Vec<f32>>)> {
    let mut runner = Runner::new(Plan::new(device, graph, options)?)?;
    let inputs = [counting(runner.plan().inputs()[0].desc.dims())?];
    let findings = runner.verify(&inputs, &|_, _| {})?;
    assert!(findings.is_empty(), "{findings:#?}");
    let outputs = runner.run(&inputs)?.iter().map(Tensor::to_vec).collect::<Result<_>>()?;
    Ok((runner.plan().steps().iter().map(Step::op).collect(), outputs))
}

fn views_are_no_steps(device: &Device) -> Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[24])?;
    let x = builder.reshape(x, &[4, 6])?;
    let x = builder.transpose(x, &[1, 0])?;
    let odd = builder.slice(x, 0, 1, 3, 2)?;
    let last = builder.slice(x, 0, 5, 1, 1)?;
    let last = builder.expand(last, &[3, 4])?;
    let y = builder.binary(Binary::Mul, odd, last)?;
    builder.output("y", y)?;
    let graph = builder.finish()?;

    let expected =
        (0..3).flat_map(|row| (0..4).map(move |at| ((6 * at + 1 + 2 * row) * (6 * at + 5)) as f32));
    assert_eq!(run(device, &graph, &Options::default())?, (vec!["pointwise"], vec![expected.collect()]));
    // The slices start 4 and 20 bytes into the input.
    let plan = Plan::new(device, &graph, &Options::default())?;
    assert!(plan.steps()[0].problem().inputs().iter().all(|input| input.alignment() == 4));
    Ok(())
}

fn a_reshape_across_strides_is_one_reorder(device: &Device) -> Result<()> {
    for is_output in [true, false] {
        let mut builder = Builder::new();
        let x = builder.input("x", DType::F32, &[1, 2, 3, 3])?;
        let pooled = builder.pool(Pooling::Max, x, Window::new([2, 2]), false)?;
        let flat = builder.reshape(pooled, &[1, 8])?;
        let y = if is_output { flat } else { builder.concat(&[flat, flat], 0)? };
        builder.output("y", y)?;

        let (steps, outputs) = run(device, &builder.finish()?, &Options::default())?;
        assert_eq!(steps, ["pool", "reorder", "concat"][..if is_output { 2 } else { 3 }]);
        assert!(outputs[0].chunks(8).all(|row| row == [4.0, 5.0, 7.0, 8.0, 13.0, 14.0, 16.0, 17.0]));
    }
    Ok(())
}

fn a_channels_last_output_is_written_in_place(device: &Device) -> Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[1, 2, 3, 3])?;
    let pooled = builder.pool(Pooling::Max, x, Window::new([2, 2]), false)?;
    let pixels = builder.transpose(pooled, &[0, 2, 3, 1])?;
    let rows = builder.reshape(pixels, &[4, 2])?;
    let negated = builder.unary(Unary::Neg, pooled)?;
    builder.output("rows", rows)?;
    builder.output("negated", negated)?;

    let (steps, outputs) = run(device, &builder.finish()?, &Options::default())?;
    assert_eq!(steps, ["pool", "pointwise"]);
    assert_eq!(outputs[0], [4.0, 13.0, 5.0, 14.0, 7.0, 16.0, 8.0, 17.0]);
    assert_eq!(outputs[1], [-4.0, -5.0, -7.0, -8.0, -13.0, -14.0, -16.0, -17.0]);
    Ok(())
}

fn any_value_can_be_an_output(device: &Device) -> Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[2, 2])?;
    let constant = builder.constant(Tensor::new(&[2], &[8_f32, 9.0])?)?;
    let sum = builder.binary(Binary::Add, x, constant)?;
    let view = builder.transpose(sum, &[1, 0])?;
    for (name, value) in [("view", view), ("input", x), ("sum", sum), ("constant", constant), ("again", sum)]
    {
        builder.output(name, value)?;
    }

    let (steps, outputs) = run(device, &builder.finish()?, &Options::default())?;
    let sum = vec![8.0, 10.0, 10.0, 12.0];
    assert_eq!(steps, ["pointwise", "reorder", "reorder", "reorder", "reorder"]);
    assert_eq!(outputs, [sum.clone(), vec![0.0, 1.0, 2.0, 3.0], sum.clone(), vec![8.0, 9.0], sum]);
    Ok(())
}

fn a_residual_that_is_an_output_stays_intact(device: &Device) -> Result<()> {
    for residual_first in [true, false] {
        let mut builder = Builder::new();
        let x = builder.input("x", DType::F32, &[1, 2, 1, 2])?;
        let swap_and_double = builder.constant(Tensor::new(&[2, 2, 1, 1], &[0_f32, 2.0, 2.0, 0.0])?)?;
        let residual = builder.conv(x, swap_and_double, None, Window::new([1, 1]), 1)?;
        let branch = builder.conv(residual, swap_and_double, None, Window::new([1, 1]), 1)?;
        let y = builder.binary(Binary::Add, branch, residual)?;
        let mut outputs =
            [("residual", residual, vec![4.0, 6.0, 0.0, 2.0]), ("y", y, vec![4.0, 10.0, 8.0, 14.0])];
        outputs.rotate_left(usize::from(!residual_first));
        outputs.iter().try_for_each(|&(name, value, _)| builder.output(name, value))?;

        let expected = outputs.map(|(_, _, values)| values).to_vec();
        assert_eq!(run(device, &builder.finish()?, &Options::default())?, (vec!["conv"; 2], expected));
    }
    Ok(())
}

/// `x + 1 + 1 ...`, twenty times over.
fn additions(len: usize) -> Result<Graph> {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[len])?;
    let one = builder.constant(Tensor::new(&[], &[1_f32])?)?;
    let y = (0..20).try_fold(x, |sum, _| builder.binary(Binary::Add, sum, one))?;
    builder.output("y", y)?;
    builder.finish()
}

fn a_chain_reuses_two_buffers(device: &Device) -> Result<()> {
    const LEN: usize = 4096;
    let graph = additions(LEN)?;
    let expected = (20..LEN + 20).map(|sum| sum as f32).collect();
    assert_eq!(run(device, &graph, &unfused())?, (vec!["pointwise"; 20], vec![expected]));
    let plan = Plan::new(device, &graph, &unfused())?;
    let scratch = device.prepare(plan.steps()[1].problem())?.workspace_bytes();
    assert_eq!(plan.workspace_bytes(), 2 * LEN * size_of::<f32>() + scratch);
    Ok(())
}

fn threads_share_a_plan_on_their_own_memory(device: &Device) -> Result<()> {
    let plan = Plan::new(device, &additions(3)?, &unfused())?;
    let work = |first: f32| {
        let (stream, x) = (device.stream()?, device.upload(&Tensor::new(&[3], &[first, 1.0, 2.0])?)?);
        let (mut y, mut workspace) = (device.zeros(*x.desc())?, plan.workspace()?);
        plan.run(&stream, &[x.view()], &mut [y.view_mut()], workspace.view_mut())?;
        assert_eq!(stream.download(y.view())?.to_vec::<f32>()?, [first + 20.0, 21.0, 22.0]);

        let mut small = device.zeros(TensorDesc::new(DType::F32, &[2])?)?;
        let refusal = |outcome: Result<()>| outcome.unwrap_err().to_string();
        assert!(
            refusal(plan.run(&stream, &[x.view()], &mut [y.view_mut()], small.view_mut()))
                .contains("workspace")
        );
        let wrong_output = plan.run(&stream, &[x.view()], &mut [small.view_mut()], workspace.view_mut());
        assert_eq!(refusal(wrong_output), "output \"y\" is f32[2], but the plan expects f32[3]");
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [5.0, 6.0, 7.0].map(|first| scope.spawn(move || work(first)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

fn a_wrong_rule_fails_verification(device: &Device) -> Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[8])?;
    let negated = builder.name("negate").unary(Unary::Neg, x)?;
    let y = builder.name("rectify").unary(Unary::Relu, negated)?;
    builder.output("y", y)?;
    let pattern = [Pattern::unary(Unary::Neg), Pattern::unary(Unary::Relu)];
    let drops_the_relu = Rule::new("wrong", pattern, |[neg, relu]| {
        Ok(Patch::recompute(relu, neg.computation().expect("it has a problem"))?)
    });
    let options = Options { fuser: Fuser::new().rule(drops_the_relu), ..Options::default() };

    let mut runner = Runner::new(Plan::new(device, &builder.finish()?, &options)?)?;
    let findings = runner.verify(&[counting(&[8])?], &|_, _| {})?;
    let [finding] = &findings[..] else { panic!("{findings:#?}") };
    assert!(
        finding.to_string().starts_with("step 0, node \"rectify\": 7 of 8 elements are wrong"),
        "{finding}"
    );
    Ok(())
}

/// The rounding between a convolution and its add moves a result by at most a step or so, and only some results.
fn a_dropped_rounding_fails_verification(device: &Device) -> Result<()> {
    let is_add = |problem: &qfuse::Problem| problem.post_op_names() == ["add"];
    let pattern = [Pattern::product(), Pattern::quantize(), Pattern::dequantize(), Pattern::problem(is_add)];
    let rule = Rule::new("wrong", pattern, |[conv, _, dequantize, add]| {
        let is_branch = conv.name().contains("conv2") && add.name().starts_with("/block1");
        Miss::unless(is_branch).map(|()| Patch::bypass(dequantize, conv))
    });
    let options = Options { fuser: Fuser::new().rule(rule), ..Options::default() };
    let graph = onnx::load_bytes(crate::support::DIGITS, &onnx::Options::default())?;

    let mut runner = Runner::new(Plan::new(device, &graph, &options)?)?;
    let findings = runner.verify(&runner.plan().random_inputs(0)?, &|_, _| {})?;
    assert!(matches!(&findings[..], [finding] if finding.place.contains("/block1/")), "{findings:#?}");
    Ok(())
}

#[test]
fn a_float_residual_and_its_quantized_copy_come_from_one_step() -> Result<()> {
    let (mut builder, quant) = (Builder::new(), qfuse::Quant::new(0.05, -3));
    let mut x = builder.input("x", DType::F32, &[2, 8, 5, 5])?;
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3 {
        let stored = builder.quantize(x, DType::S8, quant)?;
        let weights =
            builder.constant(Tensor::new(&[8, 8, 1, 1], &Vec::from_iter((0..64).map(|_| rng.i8(..))))?)?;
        let (src, weights) =
            (builder.dequantize(stored, quant)?, builder.dequantize(weights, qfuse::Quant::new(0.003, 0))?);
        let branch = builder.conv(src, weights, None, Window::new([1, 1]), 1)?;
        let sum = builder.binary(Binary::Add, branch, x)?;
        x = builder.unary(Unary::Relu, sum)?;
    }
    builder.output("y", x)?;
    let plan = Plan::new(&Device::new(DeviceKind::Cpu)?, &builder.finish()?, &Options::default())?;
    assert_eq!(Vec::from_iter(plan.steps().iter().map(|step| step.problems().len())), [1, 2, 2, 1]);
    let inputs = plan.random_inputs(0)?;
    let findings = Runner::new(plan)?.verify(&inputs, &|_, _| {})?;
    assert!(findings.is_empty(), "{findings:#?}");
    Ok(())
}
