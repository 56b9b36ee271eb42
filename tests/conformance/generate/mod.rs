//! The generated problems. They are made as text, so each one can be replayed with `qfuse verify`.

mod attention;
pub mod elementwise;
mod gather;
mod operand;
mod product;
mod weight_only;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// A strategy for some of the words of a problem.
pub type Words = BoxedStrategy<String>;

/// How large problems get.
#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// Small enough for an unoptimized reference.
    Host,
    /// Large enough to fill several tiles.
    Gpu,
}

/// Enough to reach every feature.
pub const DEFAULT_COUNT: usize = 300;

/// Problems that need more tiles than a GPU runs at once, or a long or a split sum.
const LARGE: [&str; 7] = [
    "conv mb13ic64oc64ih56oh56kh3ph1 s8:s8 add+relu",
    "conv mb14ic64oc256ih55kh1 u8:u8 requantize+add+relu src.zp=0",
    "conv mb4ic3oc64ih224oh112kh7sh2ph3 s8:s8 relu",
    "conv mb1ic512oc192ih7oh7kh3ph1 u8:s8 relu",
    "linear 41003x96:96x80 s8:bf16 gelu",
    "linear 3x4160:4160x272 s8:f32",
    "linear 261x2309:2309x130 u8:s32",
];

/// The first `count` problems. A longer list starts with a shorter one.
pub fn problems(scale: Scale, count: usize) -> Vec<String> {
    let mut runner = seeded();
    let generated = (0..count).map(|position| {
        let (cycle, slot) = (position / 20, position % 20);
        let strategy = match slot {
            0..6 => product::tiled(scale),
            6..12 => product::general(),
            12..17 => elementwise::nth(5 * cycle + slot - 12, scale),
            _ => gather::nth(3 * cycle + slot - 17),
        };
        draw(&strategy, &mut runner)
    });
    let large = LARGE.into_iter().filter(|_| scale == Scale::Gpu).map(String::from);
    large.chain(generated).collect()
}

/// The attentions, which have tests of their own because each is three problems' work.
pub fn attentions(scale: Scale) -> Vec<String> {
    attention::EDGES.into_iter().map(String::from).chain(several(&attention::any(scale))).collect()
}

/// Problems for the tensor-core kernels that few of the others reach.
pub fn half_attentions() -> Vec<String> {
    several(&attention::halves())
}

pub fn byte_attentions() -> Vec<String> {
    several(&attention::bytes())
}

pub fn floats_and_groups(scale: Scale) -> Vec<String> {
    [several(&product::floats(scale)), several(&product::grouped(scale))].concat()
}

pub fn weight_only(scale: Scale) -> Vec<String> {
    let large = weight_only::LARGE.into_iter().filter(|_| scale == Scale::Gpu);
    weight_only::EDGES
        .into_iter()
        .chain(large)
        .map(String::from)
        .chain(several(&weight_only::any(scale)))
        .collect()
}

fn several(strategy: &Words) -> Vec<String> {
    let mut runner = seeded();
    (0..DEFAULT_COUNT / 5).map(|_| draw(strategy, &mut runner)).collect()
}

/// Both parameters of a dynamic quantization, for each float type, and for sources with gaps, repeats or no elements.
pub fn dynamic_quants() -> Vec<String> {
    let sources = [
        ("scalar:scalar", ""),
        ("2x0:1x1", ""),
        ("7:1", "src.data=const"),
        ("3x41x331:1x1x1", ""),
        ("2x3x5x5:1x1x1x1", "layout=nhwc src.align=4"),
        ("3x5x7:1x1x1", "src.strides=100x9x1"),
        ("600x33:1x1", "src.strides=70x2"),
        ("4x6:1x1", "src.strides=1x0"),
    ];
    let types = ["f32", "f16", "bf16"].map(|src| [format!("{src}:f32"), format!("{src}:u8 kind=zero_point")]);
    let problems = |(shape, storage)| {
        types.iter().flatten().map(move |types| format!("dynamic_quant {shape} {types} {storage}"))
    };
    sources.into_iter().flat_map(problems).collect()
}

fn seeded() -> TestRunner {
    TestRunner::new(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })
}

fn draw(strategy: &Words, runner: &mut TestRunner) -> String {
    let text = strategy.new_tree(runner).expect("the filters pass often enough").current();
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn word(text: impl Into<String>) -> Words {
    Just(text.into()).boxed()
}

fn one_of<T: ToString>(choices: impl IntoIterator<Item = T>) -> Words {
    select(choices.into_iter().map(|choice| choice.to_string()).collect::<Vec<_>>()).boxed()
}

/// These words in `percent` of the problems, and none in the others.
fn sometimes(percent: u32, words: Words) -> Words {
    prop_oneof![percent => words, 100 - percent => word("")].boxed()
}

fn all(parts: Vec<Words>) -> Words {
    parts.prop_map(|parts| parts.join(" ")).boxed()
}

fn shape(dims: &[usize]) -> String {
    if dims.is_empty() {
        "scalar".into()
    } else {
        dims.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
    }
}
