//! The steps of vision networks that a convolution's kernel takes on: a shuffle, an upsampling, a requantization, or a mean.

use qfuse::graph::Value;
use qfuse::op::{Pooling, Reduction, Taps, Unary, Window};
use qfuse::{DType, DeviceKind, Quant, Result, Tensor};

use crate::net::{Net, window};
use crate::transformers::kernels;

/// An image of 8-bit activations that a first layer has written channels-last.
fn image(net: &mut Net, [batch, channels, height, width]: [usize; 4]) -> Value {
    let x = net.integer_input(&[batch, 8, height, width]);
    let x = net.layer(x, channels, 3, 1);
    net.rounded(x)
}

/// A sub-pixel convolution that multiplies the image's sides by `factors`.
fn phases_interleaved(
    net: &mut Net,
    x: Value,
    channels: usize,
    kernel: usize,
    factors: [usize; 2],
) -> Result<Value> {
    let (dims, [down, across]) = (net.dims(x), factors);
    let phases = net.layer(x, down * across * channels, kernel, 1);
    let y = net.reshape(phases, &[dims[0], down, across, channels, dims[2], dims[3]])?;
    let y = net.transpose(y, &[0, 3, 4, 1, 5, 2])?;
    net.reshape(y, &[dims[0], channels, dims[2] * down, dims[3] * across])
}

fn upsampled(net: &mut Net, x: Value, channels: usize, kernel: usize, factors: [usize; 2]) -> Result<Value> {
    let y = phases_interleaved(net, x, channels, kernel, factors)?;
    Ok(net.rounded_to(y, DType::S8, Quant::new(0.029, -4)))
}

/// The steps after the first layer's, with a last layer added. The plan is verified.
fn steps_on_cuda(mut net: Net, x: Value) -> Result<Vec<String>> {
    let y = net.layer(x, 8, 3, 1);
    Ok(kernels(DeviceKind::Cuda, &net, &net.graph(&[y]))?.split_off(1))
}

#[test]
#[ignore = "needs an NVIDIA GPU with `wgmma`"]
fn a_convolution_stores_through_a_pixel_shuffle_on_cuda() -> Result<()> {
    for (dims, channels, kernel, factors, expected) in [
        ([3, 32, 7, 5], 16, 1, [2, 2], &["conv > pointwise", "conv"][..]),
        ([1, 48, 19, 23], 48, 3, [3, 2], &["conv > pointwise", "conv"]),
        ([2, 160, 1, 9], 80, 3, [2, 3], &["conv > pointwise", "conv"]),
        ([2, 32, 6, 5], 6, 1, [2, 2], &["conv", "pointwise", "conv"]),
    ] {
        let mut net = Net::new(1);
        let x = image(&mut net, dims);
        let y = upsampled(&mut net, x, channels, kernel, factors)?;
        assert_eq!(steps_on_cuda(net, y)?, expected, "{dims:?}");
    }
    Ok(())
}

/// An upsampling of the model's own input, whose result is the model's output, so that neither is channels-last.
fn an_upsampling_between_the_ports_is_one_step(device: DeviceKind) -> Result<()> {
    for (dims, channels, kernel, factors) in
        [([1, 16, 6, 6], 8, 3, [2, 2]), ([3, 20, 5, 9], 3, 1, [3, 2]), ([2, 7, 4, 3], 6, 3, [2, 4])]
    {
        let mut net = Net::new(3);
        let x = net.integer_input(&dims);
        let y = phases_interleaved(&mut net, x, channels, kernel, factors)?;
        let y = net.quantize(y, DType::S8, Quant::new(0.029, -4))?;
        assert_eq!(kernels(device, &net, &net.graph(&[y]))?, ["conv > pointwise"], "{dims:?}");
    }
    Ok(())
}

#[test]
fn an_upsampling_between_the_ports_is_one_step_on_cpu() -> Result<()> {
    an_upsampling_between_the_ports_is_one_step(DeviceKind::Cpu)
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn an_upsampling_between_the_ports_is_one_step_on_cuda() -> Result<()> {
    an_upsampling_between_the_ports_is_one_step(DeviceKind::Cuda)
}

#[test]
#[ignore = "needs an NVIDIA GPU with `wgmma`"]
fn a_skip_connection_and_an_upsampling_are_stored_in_their_concat_on_cuda() -> Result<()> {
    for (dims, [grown, skipped], dtype, zero_point) in [
        ([3, 16, 6, 10], [16, 32], DType::S8, 7),
        ([1, 32, 26, 34], [48, 26], DType::U8, 0),
        ([2, 64, 14, 4], [64, 136], DType::U8, 131),
    ] {
        let mut net = Net::new(2);
        let x = image(&mut net, dims);
        let skip = net.layer(x, skipped, 3, 1);
        let skip = net.rounded_to(skip, dtype, Quant::new(0.023, zero_point));
        let small = net.pool(Pooling::Max, skip, Window { stride: [2, 2], ..Window::new([2, 2]) }, false)?;
        let small = net.rounded_to(small, dtype, Quant::new(0.023, zero_point));
        let large = upsampled(&mut net, small, grown, 1, [2, 2])?;
        let y = net.concat(&[large, skip], 1)?;
        let y = net.rounded(y);
        let expected = ["conv > pointwise", "pool", "conv > pointwise", "conv"];
        assert_eq!(steps_on_cuda(net, y)?, expected, "{dims:?}");
    }
    Ok(())
}

/// One level of a feature pyramid: a lateral convolution of a large image, plus a small image resized to match it.
fn pyramid_level(dims: [usize; 4], large: [usize; 2], kernel: usize) -> Result<(Net, Value)> {
    let mut net = Net::new(4);
    let small = image(&mut net, dims);
    let nearest = |axis: usize| {
        let indices = Vec::from_iter((0..large[axis]).map(|at| (at * dims[2 + axis] / large[axis]) as i32));
        Some(Taps { indices: Tensor::new(&[large[axis], 1], &indices).unwrap(), weights: None })
    };
    let resized = net.resample(small, vec![None, None, nearest(0), nearest(1)], 0.0)?;
    let resized = net.rounded(resized);
    let x = image(&mut net, [dims[0], 32, large[0], large[1]]);
    let lateral = net.layer(x, dims[1], kernel, 1);
    let lateral = net.rounded(lateral);
    let y = net.add(lateral, resized);
    let y = net.rounded_to(y, DType::S8, Quant::new(0.051, -9));
    let y = net.layer(y, 8, 3, 1);
    Ok((net, y))
}

#[test]
fn a_lateral_convolution_adds_the_upsampled_level() -> Result<()> {
    let (net, y) = pyramid_level([2, 16, 3, 5], [6, 10], 1)?;
    assert_eq!(kernels(DeviceKind::Cpu, &net, &net.graph(&[y]))?[2..], ["resample", "conv", "conv"]);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_lateral_convolution_reads_the_small_level_on_cuda() -> Result<()> {
    let (joined, apart) = ("resample > conv", "resample");
    for (dims, large, kernel, expected) in [
        ([3, 64, 7, 5], [14, 10], 1, joined),
        ([2, 24, 1, 9], [3, 36], 3, joined),
        ([1, 256, 20, 20], [40, 20], 1, joined),
        ([2, 32, 4, 4], [7, 7], 1, apart),
    ] {
        let (net, y) = pyramid_level(dims, large, kernel)?;
        let steps = kernels(DeviceKind::Cuda, &net, &net.graph(&[y]))?;
        assert!(steps.iter().any(|step| step == expected), "{dims:?}: {steps:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn each_of_two_joined_convolutions_looks_up_its_own_swish_on_cuda() -> Result<()> {
    let mut net = Net::new(5);
    let mut y = image(&mut net, [2, 32, 96, 96]);
    for (channels, quant) in [(64, Quant::new(0.011, -101)), (48, Quant::new(0.017, -110))] {
        y = net.layer(y, channels, 1, 1);
        y = net.rounded(y);
        y = net.apply(Unary::Silu, y);
        y = net.rounded_to(y, DType::S8, quant);
    }
    let y = net.layer(y, 8, 3, 1);
    let steps = kernels(DeviceKind::Cuda, &net, &net.graph(&[y]))?;
    assert!(steps.iter().any(|step| step == "conv > conv"), "{steps:?}");
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_depthwise_convolution_sums_its_images_on_cuda() -> Result<()> {
    let dilated = Window { dilation: [2, 2], pad_before: [2, 2], pad_after: [2, 2], ..Window::new([3, 3]) };
    for (dims, window, dtype, zero_point) in [
        ([3, 20, 7, 7], window(5, 1), DType::S8, -101),
        ([1, 8, 75, 61], window(3, 1), DType::U8, 9),
        ([5, 36, 27, 30], window(3, 2), DType::S8, 0),
        ([2, 144, 11, 13], dilated, DType::U8, 0),
    ] {
        let mut net = Net::new(3);
        let x = image(&mut net, dims);
        let weights = net.weights(&[dims[1], 1, window.kernel[0], window.kernel[1]], 0);
        let y = net.conv(x, weights, None, window, dims[1])?;
        let y = net.rounded(y);
        let y = net.apply(Unary::Silu, y);
        let y = net.rounded_to(y, dtype, Quant::new(0.011, zero_point));
        let mean = net.reduce(Reduction::Mean, y, &[2, 3])?;
        let mean = net.rounded_to(mean, DType::U8, Quant::new(0.004, 20));
        let gate = net.layer(mean, dims[1], 1, 1);
        let gate = net.rounded(gate);
        let y = net.mul(y, gate);
        let y = net.rounded(y);
        assert_eq!(steps_on_cuda(net, y)?, ["conv > reduce", "conv", "pointwise", "conv"], "{dims:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_patch_embedding_is_a_copy_and_a_product_on_cuda() -> Result<()> {
    for (kernel, side) in [(16, 48), (14, 28), (32, 64)] {
        let mut net = Net::new(8);
        let x = net.float_input(&[2, 3, side, 2 * side]);
        let (x, weights) = (net.rounded(x), net.weights(&[200, 3, kernel, kernel], 0));
        let y = net.conv(x, weights, None, Window { stride: [kernel; 2], ..Window::new([kernel; 2]) }, 1)?;
        let y = net.rounded(y);
        assert_eq!(steps_on_cuda(net, y)?, ["pointwise", "conv", "conv"], "{kernel}");
    }
    Ok(())
}
