//! Pointwise problems: each function in turn, then conversions and chains.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::operand::{
    ACTIVATION_TYPES, argument, argument_count, broadcast, epilogue, is_int8, parameter, storage, zero_point,
};
use super::{Scale, Words, all, one_of, shape, sometimes, word};

pub const FLOAT_FUNCTIONS: &str = "relu clip leaky_relu hardsigmoid hardswish sigmoid tanh silu gelu gelu_tanh \
    atan+linear:3:1 requantize narrow:f16 neg+sin cos+abs exp log sqrt erf floor ceil round trunc add sub mul div min \
    max pow remainder floor_divide fmod eq ne gt lt ge le and or where lerp";

pub const INTEGER_FUNCTIONS: &str = "neg abs+relu add+sub mul div min+max remainder floor_divide fmod lt eq:0 \
    bitwise_and bitwise_or bitwise_xor where";

const FLOATS: [&str; 3] = ["f32", "bf16", "f16"];

/// The problem at this position of an endless cycle.
pub fn nth(position: usize, scale: Scale) -> Words {
    let floats = FLOAT_FUNCTIONS.split(' ').map(|chain| on_floats(chain, scale));
    let integers = INTEGER_FUNCTIONS.split(' ').map(|chain| on_integers(chain, scale));
    let conversions = (0..8).map(|_| conversion(scale));
    let chains = (0..5).map(|_| chain(scale));
    let gates = ["silu", "gelu", "gelu_tanh"].map(|gate| {
        (1..9, select(vec![7, 64, 200]), select(&FLOATS[..]))
            .prop_map(move |(rows, columns, dtype)| format!("{gate}_and_mul {rows}x{columns} {dtype}"))
            .boxed()
    });
    let cycle: Vec<_> = floats
        .chain(integers)
        .chain(conversions)
        .chain(chains)
        .chain(gates)
        .chain([word("add 3x0x2 f32")])
        .collect();
    // A step that shares no factor with the length reaches every kind early, and each once in a cycle.
    cycle[position * 7 % cycle.len()].clone()
}

fn dims(scale: Scale) -> BoxedStrategy<Vec<usize>> {
    let length = if scale == Scale::Gpu { 1000..40_000_usize } else { 200..1500 };
    prop_oneof![
        2 => length.prop_map(|length| vec![length]),
        3 => (3..20_usize, select(vec![16, 33, 64, 100])).prop_map(|(rows, columns)| vec![rows, columns]),
        3 => vec(2..9_usize, 3..=4),
        1 => vec(1..4_usize, 5..=8).prop_filter("too large", |dims| dims.iter().product::<usize>() < 1500),
    ]
    .boxed()
}

fn on_floats(chain: &'static str, scale: Scale) -> Words {
    (dims(scale), select(&FLOATS[..]))
        .prop_flat_map(move |(dims, dtype)| {
            // A condition keeps its usual type.
            let first = usize::from(matches!(chain, "where" | "and" | "or"));
            let arguments = (first..argument_count(chain)).map(|at| argument(at, &dims, &FLOATS, 25));
            let head = word(format!("{chain} {} {dtype}", shape(&dims)));
            all([head, storage("src", &dims, 25), storage("dst", &dims, 25)]
                .into_iter()
                .chain(arguments)
                .collect())
        })
        .boxed()
}

fn on_integers(chain: &'static str, scale: Scale) -> Words {
    (dims(scale), select(vec!["s32", "s32", "s64"]))
        .prop_flat_map(move |(dims, dtype)| {
            all(vec![word(format!("{chain} {} {dtype}", shape(&dims))), storage("src", &dims, 25)])
        })
        .boxed()
}

/// A quantize, a dequantize, a cast, a reorder or a broadcast.
fn conversion(scale: Scale) -> Words {
    let dtype = || select(vec!["s8", "s8", "u8", "u8", "f32", "f32", "bf16", "f16", "s32", "bool"]);
    let shapes = dims(scale)
        .prop_flat_map(|dims| (prop_oneof![3 => Just(dims.clone()), 1 => broadcast(&dims)], Just(dims)));
    (shapes, dtype(), dtype())
        .prop_flat_map(|((src_dims, dims), src, dst)| {
            let quantization = |role: &str, dtype, rank: usize| match is_int8(dtype) && rank > 0 {
                true => {
                    let per_axis = ["scale", "zp"]
                        .map(|key| parameter(&format!("{role}.{key}"), &(rank / 2).to_string()));
                    prop_oneof![zero_point(role, dtype), all(per_axis.into())].boxed()
                }
                false => word(""),
            };
            all(vec![
                word(format!("pointwise {} {src}:{dst} src.shape={}", shape(&dims), shape(&src_dims))),
                quantization("src", src, src_dims.len()),
                quantization("dst", dst, dims.len()),
                storage("src", &src_dims, 50),
                storage("dst", &dims, 50),
            ])
        })
        .boxed()
}

fn chain(scale: Scale) -> Words {
    (dims(scale), one_of(ACTIVATION_TYPES), one_of(ACTIVATION_TYPES))
        .prop_flat_map(|(dims, src, dst)| {
            let head = word(format!("pointwise {} {src}:{dst}", shape(&dims)));
            all(vec![head, epilogue(&dims, 30), zero_point("src", &src), sometimes(20, word("src.align=1"))])
        })
        .boxed()
}
