//! The processor's 16-bit kernels, which need AVX2.

use qfuse::op::{Conv, Op};
use qfuse::{Bounds, Device, Problem, Tensor};

use crate::suite::Suite;
use crate::trial::Trial;

/// Checks the problems against the reference, and that `kernel` ran each. An odd thread count gives uneven shares.
fn check(kernel: &str, problems: &[&str]) {
    if !is_x86_feature_detected!("avx2") {
        return;
    }
    let (device, bounds) = (Device::cpu_with_threads(3).unwrap(), Bounds::default().template("int16"));
    for text in problems {
        let problem = text.parse().unwrap();
        let config = &device.configurations(&problem, &bounds).unwrap()[0];
        let implementation = device.prepare_with(&problem, config).unwrap().implementation();
        assert!(implementation.contains(kernel), "{text} as {implementation}");
    }
    Suite { bounds, ..Suite::new(device) }.run(&Vec::from_iter(problems.iter().map(|&text| text.into())));
}

#[test]
fn layers_conform_across_blocks_groups_and_zero_points() {
    check(
        "loop:int16_gemm",
        &[
            "linear 2x41x7:7x530 u8:u8:f32 gelu wei.zp=9 src.zp=per:tensor src.zp.data=input",
            "linear 5x33:33x24 s8:s8:s8 sum wei.zp=per:1 wei.layout=ab bias.type=s32",
            "linear 13x18:18x19 s8:f16 src.scale=per:0 src.scale.data=input",
            "conv mb2ic3oc17ih19iw14kh7kw5sh2sw1ph3pw2 s8 add+relu layout=nchw",
            "conv mb1ic18oc16ih9kh3ph2dh1 u8:u8:u8 wei.zp=per:0 src.strides=1620x1x180x20",
            "conv g12mb1ic36oc48ih7kh3sh2ph1 u8:u8:f32 wei.zp=per:0",
            "conv g3mb2ic6oc60ih5kh2ph3 s8",
            "conv mb3ic3oc24ih15iw9kh3kw3sh2sw2ph1pw1 u8",
            "linear 79x20:20x35 u8:s8:s8 dst.strides=48x1",
        ],
    );
}

#[test]
fn winograd_conforms_on_odd_images_and_any_padding() {
    check(
        "loop:int16_winograd",
        &[
            "conv mb2ic17oc19ih9iw11kh3kw3ph1pw1 s8 add+relu",
            "conv mb1ic16oc3ih4iw81kh3kw3ph0pw4 u8:u8:f32 wei.zp=per:0 src.zp=per:tensor src.zp.data=input",
            "conv g8mb1ic32oc32ih12kh3ph1 u8 sum layout=nchw",
            "conv mb8ic16oc264ih4kh3ph1 u8:bf16",
        ],
    );
}

/// Every weight and every pixel is as far from its zero point as it can be. The second layer is too deep for Winograd's
/// algorithm, whose fourfold sums would overflow.
#[test]
fn the_largest_sums_are_exact() {
    let device = Device::cpu_with_threads(1).unwrap();
    for inputs in [917, 918] {
        let unscaled = "src.scale=none wei.scale=none bias=none";
        let mut trial =
            Trial::random(&format!("conv mb1ic{inputs}oc12ih14kh3 u8:u8:f32 {unscaled}")).unwrap();
        let full = |desc| Tensor::from_values(desc, std::iter::repeat(255.0)).unwrap();
        let Op::Conv(conv) = trial.problem.op().clone() else { unreachable!() };
        let conv = Conv { weights: full(conv.weights.desc).into(), ..conv };
        trial.problem = Problem::new(Op::Conv(conv), Vec::new(), trial.problem.dst().clone()).unwrap();
        trial.inputs[0] = full(*trial.inputs[0].desc());
        let result = trial.run(&device, &device.prepare(&trial.problem).unwrap()).unwrap();
        let expected = (9 * inputs * 255 * 255) as f32;
        assert!(result.to_vec::<f32>().unwrap().iter().all(|&sum| sum == expected), "{inputs} inputs");
    }
}
