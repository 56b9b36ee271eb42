//! Transposed convolutions, against their definition: each pixel adds its product with each tap to the result.

use qfuse::Tensor;
use qfuse::fuse::Fuser;

use crate::writer::{Model, node};
use crate::{list, scalar, tensor};

#[test]
fn any_window_is_one_integer_convolution() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..60 {
        let mut pair = |range: std::ops::Range<usize>| [rng.usize(range.clone()), rng.usize(range)];
        let ([groups, outputs], image, kernel) = (pair(1..3), pair(3..6), pair(1..5));
        let (stride, dilation, before, after, extra) =
            (pair(1..4), pair(1..3), pair(0..3), pair(0..2), pair(0..2));
        let whole = |i: usize| (image[i] - 1) * stride[i] + (kernel[i] - 1) * dilation[i] + 1 + extra[i];
        let size = [0, 1].map(|i| whole(i).saturating_sub(before[i] + after[i]));
        if size.contains(&0) {
            continue;
        }
        let (pixels, taps) = (image[0] * image[1], kernel[0] * kernel[1]);
        let mut integers = |count: usize| Vec::from_iter((0..count).map(|_| rng.i8(..)));
        let (x, w) = (integers(2 * groups * pixels), integers(2 * groups * outputs * taps));
        let (scales, bias) = ([0.5_f32, 2.0], [1.0_f32, -2.0, 3.0, -4.0]);

        let mut wanted: Vec<_> =
            (0..groups * outputs * size[0] * size[1]).map(|at| bias[at / (size[0] * size[1])]).collect();
        for (at, &weight) in w.iter().enumerate() {
            let (channel, output, tap) = (at / taps / outputs, at / taps % outputs, at % taps);
            for pixel in 0..pixels {
                let from = [[pixel / image[1], tap / kernel[1]], [pixel % image[1], tap % kernel[1]]];
                let to = [0, 1]
                    .map(|i| (from[i][0] * stride[i] + from[i][1] * dilation[i]).wrapping_sub(before[i]));
                if to[0] < size[0] && to[1] < size[1] {
                    let term =
                        (f32::from(x[channel * pixels + pixel]) - 5.0) * f32::from(weight) * scales[output];
                    wanted[((channel / 2 * outputs + output) * size[0] + to[0]) * size[1] + to[1]] += term;
                }
            }
        }

        let ints = |sizes: &[usize]| Vec::from_iter(sizes.iter().map(|&size| size as i64));
        let conv = node("ConvTranspose", "image filters bias", "y")
            .int("group", groups as i64)
            .ints("strides", &ints(&stride))
            .ints("dilations", &ints(&dilation))
            .ints("pads", &ints(&[before, after].concat()))
            .ints("output_padding", &ints(&extra));
        let model = Model::new(17)
            .feed("x", tensor(&[1, 2 * groups, image[0], image[1]], &x))
            .constant("w", tensor(&[2 * groups, outputs, kernel[0], kernel[1]], &w))
            .constant("one", scalar(1.0_f32))
            .constant("five", scalar(5_i8))
            .constant("scales", list(&scales[..outputs]))
            .constant("bias", list(&bias[..groups * outputs]))
            .node(node("DequantizeLinear", "x one five", "image"))
            .node(node("DequantizeLinear", "w scales", "filters"))
            .node(conv);
        assert_eq!(model.run(), tensor(&[1, groups * outputs, size[0], size[1]], &wanted));
        let fused = Fuser::new().fuse(&model.load().unwrap()).unwrap();
        assert_eq!(
            (fused.graph().problems().count(), fused.multiply_adds().float),
            (1, 0),
            "{}",
            fused.graph()
        );
    }
}

#[test]
fn a_batch_norm_and_an_activation_join_the_convolution() {
    let model = Model::new(17)
        .feed("x", tensor(&[1, 1, 2], &[1.0_f32, -2.0]))
        .constant("w", tensor(&[1, 2, 2], &[1.0_f32, 2.0, 3.0, -4.0]))
        .constant("gains", list(&[1.0_f32, 2.0]))
        .constant("zeros", list(&[0.0_f32; 2]))
        .constant("ones", list(&[1.0_f32; 2]))
        .node(node("ConvTranspose", "x w", "sums").ints("strides", &[2]))
        .node(node("BatchNormalization", "sums gains ones zeros ones", "scaled").float("epsilon", 0.0))
        .node(node("Relu", "scaled", "y"));
    let wanted: Tensor = tensor(&[1, 2, 4], &[2.0_f32, 3.0, 0.0, 0.0, 7.0, 0.0, 0.0, 17.0]);
    assert_eq!(model.run(), wanted);
    assert_eq!(Fuser::new().fuse(&model.load().unwrap()).unwrap().graph().problems().count(), 1);
}
