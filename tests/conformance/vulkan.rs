//! The Vulkan back end, on a GPU or on lavapipe. scripts/check_vulkan.sh runs these under the validation layers.

use qfuse::{Bounds, DeviceKind};

use crate::generate::{self, Scale, attentions};
use crate::suite::{Suite, problems};
use crate::{open, suits_tensor_cores};

/// Problems that fill several tiles are slow on a software driver, so `QFUSE_CONFORMANCE_SMALL` leaves them out.
fn scale() -> Scale {
    if std::env::var_os("QFUSE_CONFORMANCE_SMALL").is_some() { Scale::Host } else { Scale::Gpu }
}

fn suite() -> Suite {
    Suite { explores: scale() == Scale::Gpu, ..Suite::new(open(DeviceKind::Vulkan)) }
}

/// The default of each problem, which for an integer product is the device's best tier.
#[test]
#[ignore = "needs a Vulkan driver"]
fn generated() {
    Suite { explores: false, ..suite() }.run(&problems(scale()));
}

fn tier(name: &str) {
    let mut products = problems(scale());
    products.retain(|text| suits_tensor_cores(&text.parse().unwrap()));
    Suite { bounds: Bounds::default().template(name), ..suite() }.run(&products);
}

#[test]
#[ignore = "needs a Vulkan driver"]
fn dot_tier() {
    tier("dot");
}

#[test]
#[ignore = "needs a Vulkan driver"]
fn scalar_tier() {
    tier("scalar");
}

/// Tiles whose accumulators take two passes, and the longest steps along K, in each tier.
#[test]
#[ignore = "needs a Vulkan driver with cooperative matrices"]
fn large_tiles() {
    let problems = [
        "linear 150x200:200x136 u8:s8 add+relu wei.zp=3".into(),
        "conv mb2ic32oc72ih9oh9kh3ph1 s8:s8 add+relu src.zp=5".into(),
    ];
    for template in ["coopmat", "dot", "scalar"] {
        for [m, n, k] in [[128, 64, 32], [32, 32, 128]] {
            let tile = Bounds::default().knob("tile_m", m..=m).knob("tile_n", n..=n).knob("tile_k", k..=k);
            Suite { bounds: tile.template(template), explores: false, ..suite() }.run(&problems);
        }
    }
}

#[test]
#[ignore = "needs a Vulkan driver"]
fn special_paths() {
    let many_tensors = format!("pointwise 5x8 f32 {}", ["add"; 20].join("+"));
    let problems = [
        &many_tensors,
        "conv g12mb3ic12oc12ih13oh13kh3ph1 s8:s8 add+relu",
        "conv g12mb3ic12oc12ih17oh9kh5sh2ph2 u8:bf16 src.zp=per:tensor dst.layout=nchw",
        "conv g24mb2ic24oc24ih15oh15kh7ph3 f16:f32:f16 gelu",
        "conv g4ic4oc4ih1oh1kh1iw90ow27kw64 s8:s8",
        "conv mb2ic3oc24ih20oh10kh7sh2ph3 u8:s8 add+relu src.zp=9",
        "reduce 3x20001:3x1 s32",
        "norm 3x9x10x20 s8:f32 add src.layout=adbc",
    ];
    Suite { explores: true, ..suite() }.run(&problems.map(String::from));
}

#[test]
#[ignore = "needs a Vulkan driver"]
fn attention() {
    suite().run(&attentions(scale()));
}

#[test]
#[ignore = "needs a Vulkan driver"]
fn floats_and_groups() {
    suite().run(&generate::floats_and_groups(scale()));
}

#[test]
#[ignore = "needs a Vulkan driver"]
fn dynamic_quant() {
    suite().run(&generate::dynamic_quants());
}

/// Both templates take every problem. A software driver runs only the first few, since it compiles slowly.
#[test]
#[ignore = "needs a Vulkan driver"]
fn weight_only() {
    let mut texts = generate::weight_only(scale());
    texts.truncate(problems(scale()).len() / 2);
    for template in ["weight_only", "float_gemm"] {
        Suite { bounds: Bounds::default().template(template), ..suite() }.run(&texts);
    }
}
