//! Linear layers of floats and constant weights of 4 or 8 bits.

use proptest::prelude::*;
use proptest::sample::select;

use super::operand::{epilogue, storage};
use super::{Scale, Words, all, one_of, shape, sometimes, word};

/// Sums of no terms and of one, no rows, and the shapes at which the processor's loops change their blocking. Last come
/// the formats that oneDNN can decompress.
pub const EDGES: [&str; 16] = [
    "linear 2x0:0x5 f32:s4:f32 wei.block=16",
    "linear 0x32:32x5 f16:u4:f16 wei.block=16",
    "linear 3x1:1x1 f32:s4:f32",
    "linear 1x4:4x6 f32:u8:f32 wei.block=256 wei.scale=0.01",
    "linear 290x33:33x17 f32:u4:f32 wei.block=16 wei.zp=per:0:1",
    "linear 9x530:530x19 f32:s4:f32 wei.block=256 wei.zp=per:0:1 bias=none",
    "linear 19x300:300x85 f32:s8:f32",
    "linear 1x1100:1100x131 f32:u4:f32 wei.block=32",
    "linear 256x96:96x20 f32:s4:f32 wei.block=32",
    "linear 2x131x384:384x67 f16:u4:f16 gelu wei.block=128 wei.zp=8",
    "linear 257x48:48x72 f32:u4:f32 wei.block=16 wei.zp=per:0:1 bias=none",
    "linear 273x256:256x1 f32:s4:f32 wei.block=256 wei.zp=per:0:1",
    "linear 262x2560:2560x18 f32:s4:f32 wei.block=64 wei.zp=per:0:1",
    "linear 280x50:50x128 bf16:s4:f32 add",
    "linear 261x192:192x33 f32:u8:f32 wei.block=64 wei.zp=per:0:1",
    "linear 300x70:70x96 f32:s8:f32 wei.zp=per:1",
];

/// Layers of a language model, which fill a GPU or have long sums.
pub const LARGE: [&str; 4] = [
    "linear 1x4096:4096x1024 f16:s4:f16 wei.block=128 bias=none",
    "linear 1x576:576x3072 f32:u4:f32 silu_and_mul wei.block=32 bias=none",
    "linear 16x2048:2048x512 bf16:u4:bf16 add wei.block=64 wei.zp=per:0:1",
    "linear 520x1024:1024x384 f16:s8:f16 gelu",
];

pub fn any(scale: Scale) -> Words {
    let (rows, sizes) = match scale {
        Scale::Host => (9..24_usize, vec![32, 64, 128, 160]),
        Scale::Gpu => (9..200, vec![64, 128, 256, 576, 1024]),
    };
    let most_columns = if scale == Scale::Host { 36 } else { 300_usize };
    let rows = prop_oneof![3 => Just(1), 3 => 2..9_usize, 3 => rows];
    let depth = prop_oneof![3 => select(sizes), 1 => 1..150_usize];
    let columns = prop_oneof![(1..=most_columns / 16).prop_map(|tiles| 16 * tiles), 1..most_columns];
    let types =
        (select(vec!["f16", "f16", "bf16", "f32", "f32"]), select(vec!["s4", "u4", "u4", "s8", "u8"]));
    let block = select(vec![None, Some(16), Some(32), Some(32), Some(64), Some(128), Some(256)]);
    (select(vec![&[][..], &[], &[1], &[2]]), (rows, depth, columns), types, block, 0..6)
        .prop_flat_map(|(batch, (rows, depth, columns), (float, weights), block, gating)| {
            let (src, dst, is_gated) =
                ([batch, &[rows, depth]].concat(), [batch, &[rows, columns]].concat(), gating == 0);
            let outputs = columns * if is_gated { 2 } else { 1 };
            let has_4_bits = weights.ends_with('4');
            let results = [float, float, float, "f32", "s8"];
            all(vec![
                one_of(results.map(|result| {
                    format!("linear {}:{depth}x{outputs} {float}:{weights}:{result}", shape(&src))
                })),
                if is_gated {
                    one_of(["silu_and_mul", "narrow:f16+gelu_and_mul+add"])
                } else {
                    epilogue(&dst, 10)
                },
                word(block.map_or(String::new(), |block| format!("wei.block={block}"))),
                zero_points(block.is_some(), block.is_some() || has_4_bits),
                sometimes(30, one_of(["wei.scale.layout=ba", "wei.scale.layout=ba", "wei.scale=0.0041"])),
                sometimes(60, one_of(["bias=none", "bias=none", "bias.data=input", "bias.type=f16"])),
                storage("src", &src, 10),
                storage("wei", &[if has_4_bits { depth.div_ceil(2) } else { depth }, outputs], 10),
                storage("dst", &dst, 10),
            ])
        })
        .boxed()
}

fn zero_points(has_blocks: bool, is_packed: bool) -> Words {
    let axes = if has_blocks { "0:1" } else { "1" };
    let mut choices = vec![
        "wei.zp=3".into(),
        "wei.zp=per:1".into(),
        format!("wei.zp=per:{axes}"),
        format!("wei.zp=per:{axes} wei.zp.layout=ba"),
    ];
    choices.extend(is_packed.then(|| format!("wei.zp=per:{axes} wei.zp.type=f32")));
    sometimes(55, one_of(choices))
}
