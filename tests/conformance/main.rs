//! One suite for every back end. A test that needs a GPU is ignored until it is asked for:
//! `cargo test --release --test conformance cuda -- --ignored`.
//!
//! `QFUSE_CONFORMANCE_CASES` sets the number of generated problems. With `QFUSE_CONFORMANCE_LIST=FILE`, the test
//! `every_feature_is_reached` writes a GPU run's problems to that file, one a line.

mod builder;
mod cached_attention;
mod elementwise;
mod features;
mod functions;
mod generate;
#[cfg(target_arch = "x86_64")]
mod int16;
mod intel;
mod masks;
mod naive;
mod named;
mod onednn;
mod ordered;
mod suite;
mod text;
mod trial;
mod verbose;
mod vulkan;

use qfuse::op::Op;
use qfuse::{Bounds, Device, DeviceKind, Problem};

use crate::generate::{DEFAULT_COUNT, Scale, attentions};
use crate::suite::{Suite, problems};

fn open(kind: DeviceKind) -> Device {
    Device::new(kind).unwrap_or_else(|error| panic!("{error}"))
}

/// The CUDA template that every GPU from sm_80 on can run.
fn portable() -> Bounds {
    Bounds::default().template("mma")
}

/// Whether it is an integer product that is not depthwise.
fn suits_tensor_cores(problem: &Problem) -> bool {
    let (src, weights) = match problem.op() {
        Op::Conv(conv) if conv.groups == 1 || conv.weights.dims()[1] > 1 => (&conv.src, &conv.weights),
        Op::MatMul(matmul) => (&matmul.src, &matmul.weights),
        _ => return false,
    };
    src.dtype().is_int8() && weights.dtype().is_int8()
}

#[test]
fn reference() {
    Suite { check: naive::check, ..Suite::new(open(DeviceKind::Reference)) }.run(&problems(Scale::Host));
}

#[test]
fn cpu() {
    Suite { explores: true, ..Suite::new(open(DeviceKind::Cpu)) }.run(&problems(Scale::Host));
}

#[test]
#[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
fn intel() {
    Suite::new(open(DeviceKind::Intel)).run(&problems(Scale::Host));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda() {
    Suite { explores: true, ..Suite::new(open(DeviceKind::Cuda)) }.run(&problems(Scale::Gpu));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_portable() {
    let mut products = problems(Scale::Gpu);
    products.retain(|text| suits_tensor_cores(&text.parse().unwrap()));
    Suite { bounds: portable(), ..Suite::new(open(DeviceKind::Cuda)) }.run(&products);
}

/// Each way that a window's rows and columns fall into words of four taps, on images that tiles overhang.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_depthwise() {
    let windows = [
        "ih13oh13kh3ph1",
        "ih13oh13kh5ph2",
        "ih17oh9kh5sh2ph2",
        "ih15oh15kh5dh1ph4",
        "ih12oh12kh7ph3",
        "ih11oh11kh9ph4",
        "ih9oh8kh2iw20ow17kw4",
        "ih3oh3kh1iw50ow50kw31pw15",
        "ih10oh6kh5iw10ow9kw2",
        "ih10oh6kh5iw10ow8kw3",
        "ih10oh10kh1iw10ow7kw4",
    ];
    let chains = ["s8:s8 add+relu", "u8:bf16 src.zp=per:tensor dst.layout=nchw"];
    let layers = windows.map(|window| chains.map(|chain| format!("conv g12mb3ic12oc12{window} {chain}")));
    for [rows, columns] in [[1, 2], [2, 4]] {
        let tile = Bounds::default().knob("pixels_y", rows..=rows).knob("pixels_x", columns..=columns);
        let bounds = tile.template("depthwise");
        Suite { bounds, explores: true, ..Suite::new(open(DeviceKind::Cuda)) }.run(layers.as_flattened());
    }
}

/// Rows that are aligned but end inside a vector, for each length of that tail, and tiles of windows and of upsampled pixels.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_tails_and_tiles() {
    let padded = |roles: &str| {
        roles.split(' ').map(|role| format!(" {role}.strides=1120x1x224x32")).collect::<String>()
    };
    let mut problems = Vec::from_iter((17..32).flat_map(|channels| {
        let (image, dtype) = ("ih5oh5kh3ph1iw7ow7", ["s8", "u8", "f16"][channels % 3]);
        let layer = match channels % 2 {
            0 => format!("conv mb3ic20oc{channels}{image}"),
            _ => format!("conv g{channels}mb3ic{channels}oc{channels}{image}"),
        };
        [layer + " s8:" + dtype + " add", format!("add 3x{channels}x5x7 {dtype}")]
            .map(|problem| problem + &padded("src arg0 dst"))
    }));
    problems.extend(
        [
            "pool mb2ic16ih9oh9kh3ph1iw11ow11 u8 kind=average",
            "pool mb2ic8ih7oh7kh5ph2 s8 add",
            "pool mb3ic4ih10oh5kh3sh2ph1 f16 kind=average_with_padding",
            "resample 2x16x5x7:2x16x10x15 s8 taps=none:none:2:2 layout=nhwc fill=0.5",
            "resample 2x8x3x5:2x8x9x15 f16 add taps=none:none:index:index layout=nhwc",
        ]
        .map(String::from),
    );
    Suite { explores: true, ..Suite::new(open(DeviceKind::Cuda)) }.run(&problems);
}

/// Tables, constants that come with the weights, sliced reductions, strided norms, transpositions, float depthwise
/// convolutions and the widest windows, which are too large or too particular to be generated.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_special_paths() {
    let problems = [
        "conv mb2ic16oc96ih30oh30kh1 s8:s8 requantize+sigmoid+requantize+mul:x1:x",
        "conv mb2ic24oc40ih13oh13kh3ph1 u8:u8 requantize+sigmoid+requantize+mul:x1:x dst.zp=7",
        "conv mb2ic32oc32ih13oh13kh3ph1 s8:s8 requantize+sigmoid+requantize+mul:x1:x+requantize+add",
        "conv g24mb2ic24oc24ih15oh15kh3ph1 s8:s8 requantize+sigmoid+requantize+mul:x1:x dst.zp=-3",
        "conv mb2ic3oc32ih40oh20kh3sh2ph1 s8:s8 requantize+sigmoid+requantize+mul:x1:x",
        "linear 300x64:64x200 s8:f16 requantize+gelu+requantize+add",
        "linear 300x384:384x200 s8:s8 requantize+add+gelu bias=none arg0.type=f32 arg0.shape=200 arg0.data=const",
        "linear 300x384:384x104 u8:f16 requantize+add+add+mul arg0.type=f16 arg0.shape=104 arg0.data=const arg2.type=f32 arg2.shape=1x104 arg2.data=const src.zp=3",
        "reduce 700x1030:1x1 f16:f32",
        "reduce 70001x24:1x24 s8:f32 kind=max",
        "reduce 3x200001:3x1 s32",
        "norm 2x64x5999 f16 mul+gelu src.layout=acb dst.layout=acb arg0.type=f32 arg0.shape=64x1",
        "norm 3x9x10x20 s8:f32 add src.layout=adbc",
        "norm 2x12x30001 f32 kind=rms src.layout=acb",
        "norm 5x9999 f16 mul+add",
        "norm 3x12000 s8:f32",
        "norm 2x5x1001 f16:s8 mul+add arg0.type=f32 arg0.shape=5x1",
        "norm 9x130 s8:f32 kind=rms",
        "norm 7x20003 f32",
        "resample 2x32x7x9:2x32x14x41 u8:s8 relu taps=none:none:2:2 layout=nhwc fill=-1.5",
        "resample 1x24x9x5:1x24x4x8 f16 add taps=none:none:2:2 layout=nhwc",
        "resample 2x6x3x20:2x6x7x43 f32 taps=none:none:2:2 layout=nhwc fill=2",
        "pointwise 3x50x70 s8:f32 src.layout=acb",
        "concat 2x24x50:2x24x21 s8:f32 requantize axis=2 src0.layout=acb src1.layout=acb",
        "add 3x50x70 f32:u8 dst.layout=acb",
        "pointwise 64x48x55x56 s8:u8 requantize+mul+add layout=nhwc arg0.type=f32 arg0.shape=48x1x1 arg1.type=f32 arg1.shape=48x1x1",
        "pool mb2ic32ih20oh20kh5ph2 s8 src.scale=none dst.scale=none",
        "conv g24mb2ic24oc24ih15oh15kh7ph3 f16:f32:f16 gelu",
        "conv g16mb2ic16oc16ih1oh1kh1iw70ow35kw31sw2pw15 f32:s8:f32 add",
        "conv g6mb2ic6oc6ih9oh9kh3dh1ph2 u8:f32:s8 src.zp=9 wei.data=input layout=nchw",
        "conv g4mb2ic192oc192ih1oh1kh1iw149ow150kw128pw64 f16:f32:f16",
        "conv mb1ic32oc32ih1oh1kh1iw149ow22kw128 s8:s8 src.zp=5",
    ];
    Suite { explores: true, ..Suite::new(open(DeviceKind::Cuda)) }.run(&problems.map(String::from));
}

/// Transpositions through shared memory, thin products, padded rows on `mma`, and strided or very long norms.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_awkward_layouts() {
    let problems = [
        "pointwise 3x70x14x14 s8 src.layout=nhwc",
        "pointwise 2x64x7x7 u8:f16 relu dst.layout=nhwc",
        "add 2x130x33x4 f32:s8 src.layout=nhwc arg0.layout=nhwc",
        "mul 2x3x96x80 f16 src.layout=abdc arg0.shape=96x1",
        "pointwise 2x4x40x50 s8 src.layout=nhwc dst.strides=10240x2560x64x1",
        "pointwise 67x65 s64 src.layout=ba",
        "linear 2x33x70x4:4x4 s8:s8 requantize+add src.layout=adbc src.zp=-7 arg0.shape=4",
        "linear 2x3x1100x8:2x3x8x8 u8:s8 add wei.data=input src.zp=9 wei.zp=-4 bias=none",
        "linear 2x3x300x6:3x6x15 s8:f16 gelu wei.data=input",
        "linear 777x15:15x3 u8:u8:s32 src.zp=255 wei.zp=0 bias=none",
        "linear 2x17x197:2x197x24 u8:s8 wei.data=input src.zp=9 wei.zp=-4 src.strides=3536x208x1 wei.strides=4992x1x208",
        "linear 3x40x43:3x43x33 s8:s8 wei.data=input src.strides=1920x48x1 wei.strides=1584x1x48",
        "linear 70x64x9:70x9x1 f16:f16:f16 wei.data=input bias=none",
        "linear 3x40x5:5x7 f32:s8:f32 relu wei.zp=3",
        "resample 2x3x9x17:2x3x9x18 f16:f32 taps=none:none:none:index",
        "resample 2x3x9x17:2x3x20x33 s8 taps=none:none:2:2",
        "gather 3x20x50:3x20x21 f16:f32 add axis=2",
        "gather 3x9x22:3x20x22 s8 axis=1 idx.type=s32",
        "div 5x37x64 s8:u8 arg0.type=f32 arg0.shape=5x37x1",
        "softmax 2x4x37x50 s8:u8 layout=nhwc",
        "softmax 2x3x9001x8 f16:f32 mul axis=2 src.layout=acbd arg0.shape=8",
        "softmax 70x2x20 f32 axis=0",
        "softmax 140001 f32",
        "norm 2x1x140008 s8 mul+add src.zp=5 arg0.shape=140008 arg1.shape=2x1x1",
        "norm 3x140004 f16 kind=rms",
    ];
    Suite { explores: true, ..Suite::new(open(DeviceKind::Cuda)) }.run(&problems.map(String::from));
}

#[test]
fn reference_attention() {
    Suite { check: naive::check, ..Suite::new(open(DeviceKind::Reference)) }.run(&attentions(Scale::Host));
}

#[test]
fn cpu_attention() {
    Suite { explores: true, ..Suite::new(open(DeviceKind::Cpu)) }.run(&attentions(Scale::Host));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_attention() {
    Suite { explores: true, ..Suite::new(open(DeviceKind::Cuda)) }.run(&attentions(Scale::Gpu));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_half_attention() {
    Suite { explores: true, ..Suite::new(open(DeviceKind::Cuda)) }.run(&generate::half_attentions());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_byte_attention() {
    Suite { explores: true, ..Suite::new(open(DeviceKind::Cuda)) }.run(&generate::byte_attentions());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_floats_and_groups() {
    Suite { explores: true, ..Suite::new(open(DeviceKind::Cuda)) }
        .run(&generate::floats_and_groups(Scale::Gpu));
}

/// Each pair of types, with operands that are read in place and that are split first.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_batched_float_products() {
    let problems = [
        "linear 3x70x64:3x64x50 f16:f16:f32 add wei.data=input wei.layout=acb bias=none",
        "linear 2x3x33x197:2x3x197x24 f16:f16:f16 wei.data=input wei.layout=abcd dst.layout=acbd",
        "linear 2x3x40x72:3x72x17 bf16:bf16:s8 relu wei.data=input src.layout=acbd",
        "linear 2x17x35:2x35x130 f32:f32:f32 wei.data=input",
        "linear 4x16x48:48x40 f16:f32:f16 wei.data=input",
        "linear 2x20x32:2x32x8 f32:s8:f32 wei.data=input wei.zp=5",
        "linear 2x20x32:2x32x9 u8:f16:f32 wei.data=input src.zp=7",
        "linear 2x3x49x64:1x3x64x97 f16:f32:f16 bias=none",
        "linear 2x3x33x24:2x3x24x40 bf16:f32:f32 src.layout=acbd",
        "linear 3x70x8:3x8x20 bf16:f16:bf16 relu",
        "linear 3x5x20:3x20x6 f32:f32:f32",
        "linear 2x9x24:2x24x12 f16:s8:f32 wei.zp=3",
    ];
    Suite { bounds: portable(), ..Suite::new(open(DeviceKind::Cuda)) }.run(&problems.map(String::from));
}

#[test]
fn weight_only_on_the_host() {
    let problems = generate::weight_only(Scale::Host);
    // The naive definitions have no gates.
    let ungated = Vec::from_iter(problems.iter().filter(|text| !text.contains("_and_mul")).cloned());
    Suite { check: naive::check, ..Suite::new(open(DeviceKind::Reference)) }.run(&ungated);
    Suite::new(open(DeviceKind::Cpu)).run(&problems);
}

#[test]
#[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
fn intel_weight_only() {
    Suite::new(open(DeviceKind::Intel)).run(&generate::weight_only(Scale::Host));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_weight_only() {
    Suite { explores: true, ..Suite::new(open(DeviceKind::Cuda)) }.run(&generate::weight_only(Scale::Gpu));
}

#[test]
fn dynamic_quant_on_the_host() {
    Suite { check: naive::check, ..Suite::new(open(DeviceKind::Reference)) }.run(&generate::dynamic_quants());
    Suite::new(open(DeviceKind::Cpu)).run(&generate::dynamic_quants());
}

#[test]
#[ignore = "needs an Intel GPU, or oneDNN's SYCL build"]
fn intel_dynamic_quant() {
    Suite::new(open(DeviceKind::Intel)).run(&generate::dynamic_quants());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_dynamic_quant() {
    Suite { explores: true, ..Suite::new(open(DeviceKind::Cuda)) }.run(&generate::dynamic_quants());
}

#[test]
fn every_feature_is_reached() {
    let parse = |text: &String| text.parse().unwrap_or_else(|error| panic!("{text}: {error}"));
    if let Some(path) = std::env::var_os("QFUSE_CONFORMANCE_LIST") {
        let lines = [
            problems(Scale::Gpu),
            attentions(Scale::Gpu),
            generate::half_attentions(),
            generate::byte_attentions(),
            generate::floats_and_groups(Scale::Gpu),
            generate::weight_only(Scale::Gpu),
        ]
        .concat()
        .iter()
        .map(parse)
        .map(|problem: Problem| format!("{problem}\n"))
        .collect::<String>();
        std::fs::write(path, lines).unwrap();
    }
    for scale in [Scale::Host, Scale::Gpu] {
        let problems: Vec<Problem> = generate::problems(scale, DEFAULT_COUNT).iter().map(parse).collect();
        assert_eq!(features::missing(&problems), [""; 0]);
    }
}
