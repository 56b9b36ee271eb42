//! The faults that oneDNN would have if it were used as it comes, which random problems seldom reach.

use std::thread;

use qfuse::{Bounds, Device, DeviceKind, Prepared, Problem, Tensor};

use crate::open;
use crate::suite::Suite;
use crate::trial::Trial;

/// Checks each configuration on random inputs, of which `change` first replaces the values of one.
fn check_with(device: &Device, text: &str, input: usize, change: impl Fn(usize, f64) -> f64) {
    let mut trial = Trial::random(text).unwrap();
    let values = trial.inputs[input].values().enumerate().map(|(at, value)| change(at, value));
    trial.inputs[input] = Tensor::from_values(*trial.inputs[input].desc(), values).unwrap();
    for config in device.configurations(&trial.problem, &Bounds::default()).unwrap() {
        let prepared = device.prepare_with(&trial.problem, &config).unwrap();
        let outcome = trial.run(device, &prepared).and_then(|result| trial.check(&result));
        outcome.unwrap_or_else(|error| panic!("{text} as {}: {error}", prepared.implementation()));
    }
}

fn in_template(device: &Device, problem: &Problem, template: &str) -> Prepared {
    let configs = device.configurations(problem, &Bounds::default().template(template)).unwrap();
    device.prepare_with(problem, &configs[0]).unwrap()
}

fn nan_survives_or_becomes_the_zero_point(device: &Device) {
    for (text, input) in [
        ("conv mb1ic16oc8ih5kh3 u8:f32 add+relu", 1),
        ("conv mb1ic16oc8ih5kh3 u8:s8 add arg0.type=f32", 1),
        ("linear 5x8:8x7 s8:f32 max", 1),
        ("linear 5x8:8x7 s8:u8 bias.data=input", 1),
        ("conv mb1ic4oc8ih5kh1 f32 relu6", 0),
        ("pool mb1ic8ih6kh2sh2 f32", 0),
        ("softmax 9x4 f32", 0),
    ] {
        for odd in [f64::NAN, f64::NEG_INFINITY] {
            check_with(device, text, input, |at, value| if at % 11 == 3 { odd } else { value });
        }
    }
}

/// A tensor of zeros, or of tiny values, gives a dynamic quantization such a scale.
fn a_scale_without_a_reciprocal_still_divides(device: &Device) {
    let text =
        "pointwise 4 f32:u8 dst.scale=per:tensor dst.scale.data=input dst.zp=per:tensor dst.zp.data=input";
    for (scale, expected) in [(1e-40, [9, 10, 14, 6]), (0.0, [9; 4])] {
        let mut trial = Trial::random(text).unwrap();
        let values = [[0.0, 1.0, 5.0, -3.0].map(|steps| steps * scale), [scale; 4], [9.0; 4]];
        for (input, values) in trial.inputs.iter_mut().zip(values) {
            *input = Tensor::from_values(*input.desc(), values).unwrap();
        }
        let result = trial.run(device, &device.prepare(&trial.problem).unwrap()).unwrap();
        assert_eq!(result.to_vec::<u8>().unwrap(), expected);
    }
}

/// Adding and then subtracting 1.5 * 2^23 rounds to a whole number, and 1e30 times a large value overflows. The
/// reference's bounds allow for more than that, so the values are compared with those of `f32` arithmetic.
fn folding_constants_keeps_roundings_and_overflows(device: &Device) {
    let run = |chain: &str| {
        let trial = Trial::random(&format!("linear 5x8:8x7 s8:f32 {chain}")).unwrap();
        trial.run(device, &device.prepare(&trial.problem).unwrap()).unwrap().to_vec::<f32>().unwrap()
    };
    let check = |chain: &str, function: fn(f32) -> f32| {
        assert_eq!(run(chain), run("mul:1").into_iter().map(function).collect::<Vec<_>>(), "{chain}");
    };
    check("add:12582912+sub:12582912", f32::round_ties_even);
    check("add:12582912+sub:12582912+mul:0.1", |x| x.round_ties_even() * 0.1);
    check("sub:-12582912+add:-12582912+add:-0.25", |x| x.round_ties_even() - 0.25);
    check("mul:1e17+mul:1e17+mul:1e17+mul:1e-17+mul:1e-17", |x| x * f32::INFINITY);
}

/// The weights and the source are at the top of their ranges, so the sums are odd numbers far beyond 2^24.
fn sums_keep_all_32_bits(device: &Device) {
    for text in ["linear 3x4097:4097x5 u8:s32", "conv mb1ic455oc3ih3kh3ph1 u8:s32"] {
        let mut trial = Trial::random(&format!("{text} src.zp=2 wei.data=input")).unwrap();
        for (input, value) in trial.inputs.iter_mut().zip([255.0, 127.0]) {
            *input = Tensor::from_values(*input.desc(), std::iter::repeat(value)).unwrap();
        }
        let result = trial.run(device, &device.prepare(&trial.problem).unwrap()).unwrap();
        assert!(result.values().any(|sum| sum > 1e8), "{text}");
        trial.check(&result).unwrap();
    }
}

/// Wide enough for corrections and packed weights, and long enough for every loop to be shared among threads.
fn larger_problems_conform(device: &Device) {
    let problems = [
        "conv mb2ic34oc45ih21kh3ph1 u8 requantize+add+relu bias.type=s32",
        "conv mb3ic16oc9ih9iw7kh3kw2sh2sw1ph2pw0dh1dw0 s8:f32",
        "conv mb2ic3oc10ih35iw38kh7sh2ph3 s8 relu layout=nchw",
        "conv mb1ic1oc8ih18kh3ph0 u8:f32",
        "linear 2x9x1100:2x1100x7 u8:u8:f32 wei.zp=per:2 src.zp=per:1 src.zp.data=input",
        "linear 2x150x66:66x130 s8:bf16 gelu",
        "linear 21x70:70x66 s8:f32 src.zp=per:tensor src.zp.data=input src.scale=per:tensor src.scale.data=input",
        "conv mb1ic16oc9ih6kh3ph1 u8:f32 src.zp=per:tensor src.zp.data=input",
        "linear 1x64:64x64 u8:s8 sum src.scale=per:0 src.scale.data=input",
        "silu_and_mul 37x1111 f16",
        "softmax 3x40011 f32",
        "reduce 3x1100x40:3x1x40 f32",
        "pool mb2ic24ih57kh3sh2ph2dh1 u8 kind=average layout=nchw",
    ];
    Suite { explores: true, ..Suite::new(device.clone()) }.run(&problems.map(String::from));
}

/// oneDNN 3.2 loses the zero point with 8 taps, and misreads an addend's last channels.
fn depthwise_layers_conform(device: &Device) {
    let mut problems = Vec::new();
    for channels in [8, 12, 16, 21, 32] {
        for kernel in ["kh1kw1", "kh2kw4", "kh1kw8", "kh4kw4"] {
            for form in ["u8:f32", "s8 add+relu", "f32 mul"] {
                problems.push(format!("conv g{channels}mb1ic{channels}oc{channels}ih4iw9{kernel} {form}"));
            }
        }
    }
    Suite::new(device.clone()).run(&problems);
}

/// With AMX, one of oneDNN 3.2's 1x1 kernels writes whole tiles where a few pixels are left.
fn ragged_pointwise_layers_stay_in_their_results(device: &Device) {
    let problems = [
        "conv mb3ic320oc16ih3iw11kh1 u8 relu dst.zp=0",
        "conv mb1ic64oc32ih4iw9kh1 s8:u8 mul src.zp=0 arg0.type=bf16 dst.zp=164",
        "conv mb4ic128oc16ih3iw11kh1 s8:u8 sigmoid src.zp=-128 wei.data=input dst.strides=561x1x187x17",
    ];
    Suite { explores: true, ..Suite::new(device.clone()) }.run(&problems.map(String::from));
}

fn threads_share_a_prepared_problem(device: &Device) {
    let trial = Trial::random("conv mb1ic32oc16ih6kh3ph1 s8 add+relu").unwrap();
    let prepared = device.prepare(&trial.problem).unwrap();
    let expected = trial.run(device, &prepared).unwrap();
    trial.check(&expected).unwrap();
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..5).for_each(|_| assert_eq!(trial.run(device, &prepared).unwrap(), expected)));
        }
    });
}

fn ordinary_layers_avoid_reference_kernels(device: &Device) {
    for layer in [
        "conv mb1ic3oc16ih32kh7sh2ph3",
        "conv mb2ic32oc32ih14kh3ph1",
        "conv mb2ic32oc64ih14kh1sh2",
        "conv g32mb1ic32oc32ih14kh3ph1",
        "conv g4mb1ic32oc32ih14kh3ph2dh1",
        "linear 1x96:96x100",
        "linear 2x4x16x24:2x4x24x16",
    ] {
        for form in [
            "s8 add+relu",
            "u8:bf16 gelu",
            "s8:f16",
            "u8:s32",
            "u8:u8:u8 wei.zp=9",
            "s8 wei.data=input",
            "f32 relu",
            "bf16",
        ] {
            let problem: Problem = format!("{layer} {form}").parse().unwrap();
            let implementation = in_template(device, &problem, "fused").implementation();
            let mut products = implementation
                .split('+')
                .filter(|step| step.starts_with("conv") || step.starts_with("matmul"))
                .peekable();
            assert!(
                products.peek().is_some() && products.all(|step| !step.contains("ref")),
                "{problem}: {implementation}"
            );
        }
    }
}

fn run_all(device: &Device) {
    nan_survives_or_becomes_the_zero_point(device);
    a_scale_without_a_reciprocal_still_divides(device);
    folding_constants_keeps_roundings_and_overflows(device);
    sums_keep_all_32_bits(device);
    ragged_pointwise_layers_stay_in_their_results(device);
    larger_problems_conform(device);
    depthwise_layers_conform(device);
    threads_share_a_prepared_problem(device);
    ordinary_layers_avoid_reference_kernels(device);
}

#[test]
fn cpu() {
    // An odd count, whatever the machine, leaves the threads uneven shares.
    run_all(&Device::cpu_with_threads(3).unwrap());
    assert!(Device::cpu_with_threads(0).unwrap_err().to_string().contains("the thread count is 0"));
}

/// With these zero points a few of the random weights leave `s8`, at one end or the other.
#[test]
fn weights_with_a_zero_point_take_one_primitive() {
    let device = Device::cpu_with_threads(3).unwrap();
    let problems = [
        "linear 2x21x1100:1100x66 u8:u8:f32 gelu wei.zp=123 src.zp=per:tensor src.zp.data=input",
        "linear 9x70:70x13 s8:u8:s8 add wei.zp=133 bias.type=s32",
        "conv mb2ic34oc19ih9kh3sh2ph1 u8:u8:u8 relu wei.zp=124",
        "conv mb1ic16oc9ih6kh3ph1 s8:s8:f32 wei.zp=4 src.zp=per:tensor src.zp.data=input layout=nchw",
    ];
    Suite { explores: true, ..Suite::new(device.clone()) }.run(&problems.map(String::from));
    #[cfg(target_arch = "x86_64")]
    for text in problems.iter().filter(|_| is_x86_feature_detected!("avx2")) {
        let prepared = in_template(&device, &text.parse().unwrap(), "fused");
        assert!(prepared.implementation().contains("correction"), "{text}: {}", prepared.implementation());
    }
}

/// The change of layout needs scratch memory on any processor, while overlapping images and a long stride keep
/// the data small.
#[test]
fn functions_of_one_byte_are_tables() {
    let device = open(DeviceKind::Cpu);
    let swish = "requantize:s8:0.05:3+sigmoid+requantize:u8:0.004:0+mul:x1:x";
    let layer = "conv mb2ic16oc24ih9kh3ph1 u8";
    let problems = [
        format!("{layer} {swish}"),
        format!("{layer} {swish}+requantize:s8:0.03:-119+add"),
        format!("{layer} requantize:s8:0.05:3 dst.strides=3240x1x360x40"),
        format!("linear 5x32:32x7 s8 {swish}"),
        "gelu 3x5000 s8:u8".into(),
    ];
    for text in &problems {
        let implementation = device.prepare(&text.parse().unwrap()).unwrap().implementation();
        assert!(implementation.contains("loop:table"), "{text} as {implementation}");
    }
    Suite { explores: true, ..Suite::new(device) }.run(&problems);
}

#[test]
fn a_slow_path_gives_its_reason() {
    let reason =
        |text: &str| in_template(&open(DeviceKind::Cpu), &text.parse().unwrap(), "fused").slow_path();
    assert!(reason("linear 8x64:64x32 u8:u8:f32 wei.zp=9").unwrap().contains("weights have zero points"));
    assert_eq!(reason("conv g32mb1ic32oc32ih14kh3ph1 u8"), None);
}

#[test]
fn a_large_batch_runs_in_chunks_with_bounded_scratch_memory() {
    const OPERANDS: &str =
        "src.strides=7x300x256x1 arg1.shape=1x3x1x1 arg0.scale=per:0 arg0.scale.data=input";
    let device = Device::cpu_with_threads(3).unwrap();
    let text =
        |batch: usize| format!("conv mb{batch}ic4oc3ih256sh32 f32:s8 add+mul+sum layout=nchw {OPERANDS}");
    let scratch = |batch| device.prepare(&text(batch).parse().unwrap()).unwrap().workspace_bytes();
    assert!(scratch(1) >= 1 << 20);
    for batch in [18, 127, 1024] {
        assert!(scratch(batch) < 17 << 20, "{} bytes for {batch} images", scratch(batch));
    }
    let trial = Trial::random(&text(18)).unwrap();
    trial.check(&trial.run(&device, &device.prepare(&trial.problem).unwrap()).unwrap()).unwrap();
}

/// Lengths around a vector's, and one that several threads share, with NaN and values out of range.
#[test]
fn one_run_time_scale_and_zero_point_quantize_any_length() {
    let device = Device::cpu_with_threads(3).unwrap();
    let parameters = "dst.scale=per:tensor dst.scale.data=input dst.zp=per:tensor dst.zp.data=input";
    for (length, dtype) in [(31, "u8"), (32, "s8"), (45, "u8"), (50_021, "s8")] {
        let special = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1e20, -1e20];
        let text = format!("pointwise {length} f32:{dtype} {parameters}");
        check_with(&device, &text, 0, |at, x| special.get(at % 13).copied().unwrap_or(x));
    }
}

/// Chunks of several sequences, of several heads and of part of a head, each with a shorter one at the end.
#[test]
fn attention_runs_in_chunks_with_scratch_memory_linear_in_the_sequence() {
    let device = Device::cpu_with_threads(3).unwrap();
    let problems = [
        "attention 7x2x20x4:7x1x4x45:7x1x45x3 f32 scores=mul:0.1+add mask0.shape=7x1x1x45",
        "attention 2x7x20x4:2x7x4x33:2x7x33x5 u8:s8 sum scores=mul:0.1+add mask0.shape=7x20x33 mask0.data=const",
        "attention 2x131x4:2x4x70:70x3 f16 add scores=where:x:-inf probabilities=ne:x+where:x:0:x0 mask0.shape=131x1",
        "attention 2x3x70x8:2x3x8x40:2x3x40x8 f32:u8 src.strides=5040x8x72x1 key.strides=2880x8x1x72 key.data=const \
         dst.layout=acbd dst.scale=per:1",
        "attention 3x53x19:3x19x77:3x77x35 s8:f32 key.layout=acb probabilities=requantize:u8:0.004:0",
        "attention 2x53x19:2x19x77:2x77x35 f32 key.layout=acb",
        "attention 2x200x9:2x9x17:2x17x16 f32 src.layout=acb value.layout=acb dst.layout=acb",
        "attention 2x20x8:2x8x37:2x37x16 f32 sum scores=div:3+add mask0.shape=20x37 mask0.data=const",
        "attention 2x20x8:2x8x37:2x37x17 f32 scores=add mask0.shape=2x20x1",
        "attention 3x4:4x513:513x5 f32",
    ];
    Suite { explores: true, ..Suite::new(device.clone()) }.run(&problems.map(String::from));

    let scratch = |batch: usize, length: usize| {
        let text = format!("attention {batch}x{length}x8:{batch}x8x{length}:{batch}x{length}x8 f32");
        device.prepare(&text.parse().unwrap()).unwrap().workspace_bytes()
    };
    assert_eq!(scratch(100, 1024), scratch(1, 1024));
    assert!(scratch(1, 4096) <= 4 * scratch(1, 1024));
}

#[test]
#[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
fn intel() {
    run_all(&open(DeviceKind::Intel));
}

#[test]
#[cfg(all(feature = "cli", target_os = "linux"))]
fn a_missing_or_wrong_library_is_a_clear_error() {
    for (library, cause) in [("/nowhere/libdnnl.so.3", "No such file"), ("libm.so.6", "is not oneDNN 3.x")] {
        // Packed tests find the command beside themselves.
        let program = std::env::var_os("CARGO_BIN_EXE_qfuse").unwrap_or(env!("CARGO_BIN_EXE_qfuse").into());
        let output = std::process::Command::new(program)
            .args(["verify", "relu 4 f32", "--device", "cpu"])
            .env("QFUSE_ONEDNN", library)
            .output()
            .unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{message}");
        assert!([library, cause, "pip install"].iter().all(|part| message.contains(part)), "{message}");
    }
}

/// An edge filter on a positive image: the top row of taps adds up to a large sum, which the bottom row takes away.
#[test]
fn float_taps_that_cancel_stay_within_the_bounds() {
    let mut trial = Trial::random("conv mb1ic256oc16ih8kh3 f32:f32:f32 bias=none wei.data=input").unwrap();
    let signs: [fn(usize) -> f64; 2] = [|_| 1.0, |at| 1.0 - (at / 3 % 3) as f64];
    for (input, sign) in trial.inputs.iter_mut().zip(signs) {
        let values = input.values().enumerate().map(|(at, value)| sign(at) * value.abs());
        *input = Tensor::from_values(*input.desc(), values).unwrap();
    }
    let device = open(DeviceKind::Cpu);
    trial.check(&trial.run(&device, &device.prepare(&trial.problem).unwrap()).unwrap()).unwrap();
}
