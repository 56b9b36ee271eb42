//! Attentions: every kind of factor, the chains that exporters write, and lengths around the edges of tiles.

use proptest::prelude::*;
use proptest::sample::select;

use super::operand::{ACTIVATION_TYPES, argument_count, broadcast, epilogue, storage, zero_point};
use super::{Scale, Words, all, one_of, shape, sometimes, word};

const SCORES: [&str; 7] = [
    "mul:0.125",
    "div:11.3+add",
    "mul:0.05+add",
    "mul:0.1+where:x:-10000",
    "mul:0.1+where:x:-3.4028235e38",
    "requantize:s8:0.713:3+mul:0.125+add",
    "mul:0.1+narrow:f16",
];

const PROBABILITIES: [&str; 5] = [
    "narrow:f16",
    "narrow:bf16",
    "requantize:u8:0.00391:0",
    "requantize:s8:0.00173:-128",
    "ne:x+where:x:0:x0",
];

/// Rows that are masked whole, with and without PyTorch's guard, no keys, no features, the widest head, and attention
/// across channels.
pub const EDGES: [&str; 9] = [
    "attention 2x9x8:2x8x20:2x20x8 f32 scores=where:x:-inf mask0.shape=9x1",
    "attention 2x9x8:2x8x20:2x20x8 f16 scores=where:x:-inf probabilities=ne:x+where:x:0:x0 mask0.shape=9x1",
    "attention 2x9x8:2x8x20:2x20x8 f32 scores=mul:0.1+where:x:-3.4028235e38 mask0.shape=9x1",
    "attention 2x3x8:2x8x0:2x0x5 f32 scores=add",
    "attention 2x3x0:2x0x4:2x4x5 s8",
    "attention 0x3x8:0x8x4:0x4x5 f32",
    "attention 3x256:256x18:18x256 u8:f32 scores=mul:0.02",
    "attention 2x2x48x70:2x2x70x48:2x2x48x70 s8 scores=mul:0.01 probabilities=requantize:s8:0.004:-128 \
     src.layout=adbc key.layout=acbd value.layout=adbc dst.layout=adbc src.zp=-3 value.zp=5",
    "attention 19x41:41x37:37x26 f16:f32 add scores=mul:0.1 src.layout=ba value.layout=ba dst.layout=ba",
];

/// 16-bit attentions whose rows of features TMA can read, with heads that share their keys and masks of each shape.
pub fn halves() -> Words {
    let (lengths, sizes) =
        (|| select(vec![1, 40, 64, 128, 197, 300, 530]), || select(vec![8, 32, 40, 64, 64, 80, 128, 256]));
    let chain = select(vec!["", "ne:x+where:x:0:x0+"]);
    (
        select(vec![1, 3]),
        [lengths(), lengths()],
        [sizes(), sizes()],
        select(vec!["f16", "bf16"]),
        select(&ACTIVATION_TYPES[..]),
        select(&SCORES[..]),
        chain,
    )
        .prop_flat_map(|(shared, [queries, keys], [size, width], half, dst, scores, guard)| {
            let shapes = format!("2x3x{queries}x{size}:2x{shared}x{size}x{keys}:2x{shared}x{keys}x{width}");
            let chains = format!("scores={scores} probabilities={guard}narrow:{half} key.layout=abdc");
            let mask =
                broadcast(&[2, 3, queries, keys]).prop_map(|dims| format!("mask0.shape={}", shape(&dims)));
            all(vec![
                word(format!("attention {shapes} {half}:{dst}")),
                epilogue(&[2, 3, queries, width], 20),
                word(chains),
                sometimes(50, word("src.layout=acbd value.layout=acbd dst.layout=acbd")),
                if argument_count(scores) > 0 { mask.prop_flat_map(word).boxed() } else { word("") },
            ])
        })
        .boxed()
}

/// 8-bit attentions for the integer tensor cores: each range of zero points, and constant masks of any length.
pub fn bytes() -> Words {
    let lengths = || select(vec![1, 30, 49, 64, 145, 197, 300]);
    let sizes = || select(vec![16, 32, 48, 64, 80, 128]);
    let operand = |role: &'static str| {
        let formats = [("s8", 0), ("s8", -128), ("s8", -5), ("s8", 127), ("u8", 0), ("u8", 128), ("u8", 255)];
        select(formats.to_vec()).prop_map(move |(dtype, zp)| (dtype, format!("{role}.zp={zp}")))
    };
    let probabilities = select(vec![
        "requantize:u8:0.00391:0",
        "requantize:s8:0.00173:-128",
        "requantize:s8:0.002:0",
        "requantize:u8:0.001:40",
        "sub:x:0.01+requantize:s8:0.001:0",
        "sub:x:0.01+requantize:u8:0.001:40",
        "narrow:f16",
    ]);
    let scores = select(vec!["mul:0.01", "mul:0.01+add", "requantize:s8:7.13:3+mul:0.0125+add"]);
    ([lengths(), lengths()], [sizes(), sizes()], ["src", "key", "value"].map(operand), scores, probabilities)
        .prop_flat_map(|([queries, keys], [size, width], [query, key, value], scores, probabilities)| {
            let shapes = format!("2x3x{queries}x{size}:2x3x{size}x{keys}:2x3x{keys}x{width}");
            let types = format!("{}:f32 key.type={} value.type={}", query.0, key.0, value.0);
            let mask = broadcast(&[2, 3, queries, keys])
                .prop_map(|dims| format!("mask0.shape={} mask0.data=const", shape(&dims)));
            all(vec![
                word(format!("attention {shapes} {types} {} {} {}", query.1, key.1, value.1)),
                word(format!("scores={scores} probabilities={probabilities} key.layout=abdc")),
                if argument_count(scores) > 0 { mask.prop_flat_map(word).boxed() } else { word("") },
            ])
        })
        .boxed()
}

pub fn any(scale: Scale) -> Words {
    let (lengths, sizes): (&[usize], &[usize]) = match scale {
        Scale::Host => (&[1, 2, 7, 16, 19], &[1, 5, 8, 16]),
        Scale::Gpu => (&[1, 15, 33, 64, 128, 130, 197, 300], &[3, 24, 32, 64, 64, 80, 128]),
    };
    let heads = select(vec![vec![], vec![3], vec![2, 3], vec![1, 2], vec![2, 1, 2]]);
    let types = prop_oneof![
        2 => select(&ACTIVATION_TYPES[..]).prop_map(|dtype| [dtype; 4]),
        1 => std::array::from_fn::<_, 4, _>(|_| select(&ACTIVATION_TYPES[..])),
    ];
    let shared = heads.prop_flat_map(|heads| {
        let of_keys = prop_oneof![3 => Just(heads.clone()), 1 => broadcast(&heads)];
        (Just(heads), of_keys)
    });
    (shared, [select(lengths), select(lengths)], [select(sizes), select(sizes)], types, select(&SCORES[..]))
        .prop_flat_map(|((heads, shared), [queries, keys], [size, width], types, scores)| {
            let matrices = |heads: &[usize], rows, columns| [heads, &[rows, columns]].concat();
            let factors = [
                matrices(&heads, queries, size),
                matrices(&shared, size, keys),
                matrices(&shared, keys, width),
            ];
            let (result, [query, key, value, dst]) = (matrices(&heads, queries, width), types);
            let shapes = factors.each_ref().map(|dims| shape(dims)).join(":");
            let mut words = vec![word(format!("attention {shapes} {query}:{dst}")), epilogue(&result, 20)];
            words.push(word(format!("key.type={key} value.type={value} scores={scores}")));
            words.push(sometimes(60, one_of(PROBABILITIES.map(|chain| format!("probabilities={chain}")))));
            for ((role, dims), dtype) in
                ["src", "key", "value", "dst"].iter().zip(factors.iter().chain([&result])).zip(types)
            {
                words.extend([zero_point(role, dtype), storage(role, dims, 25)]);
            }
            if argument_count(scores) > 0 {
                let mask = broadcast(&matrices(&heads, queries, keys)).prop_flat_map(|dims| {
                    all(vec![word(format!("mask0.shape={}", shape(&dims))), storage("mask0", &dims, 20)])
                });
                words.extend([mask.boxed(), sometimes(20, word("mask0.data=const"))]);
            }
            all(words)
        })
        .boxed()
}
