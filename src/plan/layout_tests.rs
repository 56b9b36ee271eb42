//! Networks give the same results whatever the plan packs together, pads or rearranges.

use crate::backend::reference::Joining;
use crate::fuse::Fuser;
use crate::graph::{Builder, Graph, Value};
use crate::op::{Binary, Pooling, Unary, Window};
use crate::plan::{Options, Plan, Runner};
use crate::{DType, Device, Quant, Result, Tensor, TensorDesc};

fn network(seed: u64) -> Result<Graph> {
    let (mut builder, mut random) = (Builder::new(), fastrand::Rng::with_seed(seed));
    let quants = [Quant::new(0.05, 3), Quant::new(0.07, -9)];
    let x = builder.input("x", DType::S8, &[random.usize(1..3), 6, 2, 3])?;
    let mut values = vec![builder.dequantize(x, quants[0])?];
    for _ in 0..12 {
        let mut pick = || values[values.len() - 1 - random.usize(..values.len().min(4))];
        let [x, y, z]: [Value; 3] = std::array::from_fn(|_| pick());
        let channels = builder.node(x)?.dims()[1];
        let result = match random.u8(..10) {
            0..=2 => {
                let dims = [[1, 5, 16, 16][random.usize(..4)], channels, 1, 1];
                let weights = builder.constant(Tensor::random(TensorDesc::new(DType::S8, &dims)?, seed)?)?;
                let weights = builder.dequantize(weights, Quant::new(0.003, 0))?;
                builder.conv(x, weights, None, Window::new([1, 1]), 1)?
            }
            3..=5 if channels < 40 => builder.concat(&[x, y, z][..random.usize(2..4)], 1)?,
            6 if channels > 1 => {
                let half = channels / 2;
                let left = builder.slice(x, 1, 0, half, 1)?;
                let right = builder.slice(x, 1, half, channels - half, 1)?;
                values.push(right);
                builder.concat(&[left, right, y], 1)?
            }
            7 => builder.pool(Pooling::Max, x, Window { pad_after: [1; 2], ..Window::new([2; 2]) }, false)?,
            8 if builder.node(y)?.dims()[1] == channels => builder.binary(Binary::Add, x, y)?,
            _ => builder.unary(Unary::Abs, x)?,
        };
        let quant = quants[usize::from(random.u8(..4) == 0)];
        let stored = builder.quantize(result, DType::S8, quant)?;
        values.push(builder.dequantize(stored, quant)?);
    }
    builder.output("last", values[values.len() - 1])?;
    builder.output("other", values[random.usize(values.len() / 2..values.len())])?;
    builder.finish()
}

#[test]
fn shared_buffers_and_padded_rows_change_no_result() -> Result<()> {
    let mut strided_writes = 0;
    for seed in 0..150 {
        let graph = network(seed)?;
        let device = Device::of_test(Joining { longest: 1 + seed as usize % 3, forgets_kept_results: false });
        let mut runner = Runner::new(Plan::new(&device, &graph, &Options::default())?)?;
        let inputs = runner.plan().random_inputs(seed)?;
        assert_eq!(runner.run(&inputs)?, Fuser::new().fuse(&graph)?.check(&inputs)?, "seed {seed}");
        let findings = runner.verify(&inputs, &|_, _| {})?;
        assert!(findings.is_empty(), "seed {seed}: {findings:#?}");
        strided_writes += runner.plan().steps().iter().filter(|step| step.task.write.offset > 0).count();
    }
    assert!(strided_writes > 50, "{strided_writes}");
    Ok(())
}

#[test]
fn a_convolution_reads_a_misaligned_slice_from_the_whole_padded_image() -> Result<()> {
    let (mut builder, quant) = (Builder::new(), Quant::new(0.05, 3));
    let layer = |builder: &mut Builder, x, dims: [usize; 4]| {
        let x = builder.dequantize(x, quant)?;
        let weights = builder.constant(Tensor::random(TensorDesc::new(DType::U8, &dims)?, 1)?)?;
        let weights = builder.dequantize(weights, Quant::new(0.001, 131))?;
        let y = builder.conv(x, weights, None, Window::new([dims[2], dims[3]]), 1)?;
        builder.quantize(y, DType::S8, quant)
    };
    let x = builder.input("x", DType::S8, &[2, 6, 4, 5])?;
    let whole = layer(&mut builder, x, [30, 6, 1, 1])?;
    let middle = builder.slice(whole, 1, 10, 10, 1)?;
    let y = layer(&mut builder, middle, [7, 10, 2, 3])?;
    builder.output("y", y)?;
    let graph = builder.finish()?;

    let device = Device::of_test(Joining { longest: 1, forgets_kept_results: false });
    let mut runner = Runner::new(Plan::new(&device, &graph, &Options::default())?)?;
    let source = runner.plan().steps()[1].problem().inputs()[0];
    assert_eq!((source.dims()[1], source.strides()[3]), (30, 32));
    let inputs = runner.plan().random_inputs(0)?;
    assert_eq!(runner.run(&inputs)?, Fuser::new().fuse(&graph)?.check(&inputs)?);
    assert!(runner.verify(&inputs, &|_, _| {})?.is_empty());
    Ok(())
}

#[test]
fn a_product_reads_transposed_copies_of_factors_that_lie_across_its_sum() -> Result<()> {
    let (mut builder, quant) = (Builder::new(), Quant::new(0.05, 3));
    let x = builder.input("x", DType::S8, &[4, 210, 20])?;
    let x = builder.dequantize(x, quant)?;
    let transposed = builder.transpose(x, &[0, 2, 1])?;
    let gram = builder.matmul(transposed, x, None)?;
    let y = builder.quantize(gram, DType::S8, Quant::new(9.0, 0))?;
    builder.output("y", y)?;
    let graph = builder.finish()?;

    let device = Device::of_test(Joining { longest: 1, forgets_kept_results: false });
    let mut runner = Runner::new(Plan::new(&device, &graph, &Options::default())?)?;
    let product = runner.plan().steps().last().unwrap().problem();
    let strides = Vec::from_iter(product.inputs().iter().map(|desc| desc.strides()[1..].to_vec()));
    assert_eq!(strides, [[224, 1], [1, 224]]);
    let inputs = runner.plan().random_inputs(0)?;
    assert_eq!(runner.run(&inputs)?, Fuser::new().fuse(&graph)?.check(&inputs)?);
    assert!(runner.verify(&inputs, &|_, _| {})?.is_empty());
    Ok(())
}

#[test]
fn steps_write_in_the_layouts_that_spare_their_readers_a_copy() -> Result<()> {
    let (mut builder, quant) = (Builder::new(), Quant::new(0.05, 3));
    let left = builder.input("left", DType::S8, &[2, 3, 5, 150])?;
    let left = builder.dequantize(left, quant)?;
    let right = builder.input("right", DType::F32, &[2, 3, 150, 20])?;
    let right = builder.quantize(right, DType::S8, quant)?;
    let right = builder.dequantize(right, quant)?;
    let heads = builder.matmul(left, right, None)?;
    let positions = builder.transpose(heads, &[0, 2, 1, 3])?;
    let merged = builder.reshape(positions, &[2, 5, 60])?;
    let y = builder.softmax(merged, 2)?;
    builder.output("y", y)?;
    let graph = builder.finish()?;

    let device = Device::of_test(Joining { longest: 1, forgets_kept_results: false });
    let mut runner = Runner::new(Plan::new(&device, &graph, &Options::default())?)?;
    let steps = runner.plan().steps().iter().map(|step| step.destination().strides().to_vec());
    assert_eq!(Vec::from_iter(steps), [&[9600, 3200, 1, 160][..], &[300, 20, 60, 1], &[300, 60, 1]]);
    let inputs = runner.plan().random_inputs(0)?;
    assert_eq!(runner.run(&inputs)?, Fuser::new().fuse(&graph)?.check(&inputs)?);
    Ok(())
}

#[test]
fn a_sum_of_large_tensors_reads_both_along_their_rows() -> Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[1024, 1024])?;
    let transposed = builder.transpose(x, &[1, 0])?;
    let y = builder.binary(Binary::Add, x, transposed)?;
    builder.output("y", y)?;

    let device = Device::of_test(Joining { longest: 1, forgets_kept_results: false });
    let mut runner = Runner::new(Plan::new(&device, &builder.finish()?, &Options::default())?)?;
    assert!(runner.plan().steps()[1].problem().inputs().iter().all(TensorDesc::is_row_major));
    let x = Tensor::new(&[1024, 1024], &Vec::from_iter((0..1 << 20).map(|at| at as f32)))?;
    let sums = runner.run(&[x])?[0].to_vec::<f32>()?;
    assert!(sums.iter().enumerate().all(|(at, &sum)| sum == (1025 * (at / 1024 + at % 1024)) as f32));
    Ok(())
}

#[test]
fn only_windows_that_tile_the_image_become_channels() -> Result<()> {
    for (stride, width, channels) in [([8, 10], 30, 240), ([8, 10], 31, 3), ([8, 5], 30, 3)] {
        let mut builder = Builder::new();
        let x = builder.input("x", DType::U8, &[2, 3, 16, width])?;
        let x = builder.dequantize(x, Quant::new(0.05, 120))?;
        let weights = builder.constant(Tensor::random(TensorDesc::new(DType::S8, &[192, 3, 8, 10])?, 0)?)?;
        let weights = builder.dequantize(weights, Quant::new(0.003, 0))?;
        let y = builder.conv(x, weights, None, Window { stride, ..Window::new([8, 10]) }, 1)?;
        builder.output("y", y)?;
        let graph = builder.finish()?;

        let device = Device::of_test(Joining { longest: 1, forgets_kept_results: false });
        let mut runner = Runner::new(Plan::new(&device, &graph, &Options::default())?)?;
        let mut products = runner.plan().steps().iter().filter_map(|step| step.task.problem().op().product());
        assert_eq!(products.next().map(|(src, ..)| src.dims()[1]), Some(channels));
        drop(products);
        let inputs = runner.plan().random_inputs(0)?;
        assert_eq!(runner.run(&inputs)?, Fuser::new().fuse(&graph)?.check(&inputs)?);
    }
    Ok(())
}
