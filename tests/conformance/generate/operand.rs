//! The attributes of one operand, and chains with the attributes of theirs.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use qfuse::Problem;

use super::{Words, all, one_of, shape, sometimes, word};

pub const ACTIVATION_TYPES: [&str; 5] = ["s8", "u8", "f32", "bf16", "f16"];

const ACTIVATIONS: [&str; 15] = [
    "relu",
    "relu6",
    "clip:-1.5:2",
    "leaky_relu:0.1",
    "hardswish",
    "hardsigmoid",
    "sigmoid",
    "tanh",
    "silu",
    "gelu",
    "gelu_tanh",
    "linear:1.5:-0.25",
    "requantize:s8:0.0293:11",
    "requantize:u8:0.0357:100",
    "narrow:bf16",
];

const COMBINATIONS: [&str; 9] = ["add", "sub", "mul", "min", "max", "sum", "sub:arg:x", "mul:0.75", "add:x0"];

pub fn is_int8(dtype: &str) -> bool {
    matches!(dtype, "s8" | "u8")
}

/// Any order of the axes, gaps between the elements or an unaligned start, in `percent` of the problems.
pub fn storage(role: &str, dims: &[usize], percent: u32) -> Words {
    let (role, dims, rank) = (role.to_owned(), dims.to_vec(), dims.len());
    let unaligned = one_of([1, 4, 8].map(|bytes| format!("{role}.align={bytes}")));
    let in_order: Vec<usize> = (0..rank).collect();
    let usual_order = if rank == 4 { vec![0, 2, 3, 1] } else { in_order.clone() };
    let order = prop_oneof![Just(usual_order), Just(in_order).prop_shuffle()];
    let gaps = vec(select(vec![0, 0, 0, 0, 1, 16]), rank);
    let strided = (order, gaps).prop_map(move |(order, gaps)| {
        let (mut strides, mut step) = (vec![0; rank], 1);
        for (&axis, gap) in order.iter().rev().zip(gaps) {
            strides[axis] = step + if step == 1 { gap % 2 } else { gap };
            step = strides[axis] * dims[axis].max(1);
        }
        format!("{role}.strides={}", shape(&strides))
    });
    sometimes(percent, prop_oneof![1 => unaligned, 2 => strided].boxed())
}

/// The usual zero point, none, the one that follows a relu, or any.
pub fn zero_point(role: &str, dtype: &str) -> Words {
    if !is_int8(dtype) {
        return word("");
    }
    let (role, lowest) = (role.to_owned(), if dtype == "s8" { -128 } else { 0 });
    let value = prop_oneof![Just(0), Just(lowest), lowest..lowest + 256];
    sometimes(60, value.prop_map(move |value| format!("{role}.zp={value}")).boxed())
}

/// A tensor of scales or zero points, constant or given at each run.
pub fn parameter(key: &str, axes: &str) -> Words {
    one_of([format!("{key}=per:{axes}"), format!("{key}=per:{axes} {key}.data=input")])
}

/// `dims`, with some axes cut to 1 or left out.
pub fn broadcast(dims: &[usize]) -> BoxedStrategy<Vec<usize>> {
    let axes: Vec<_> = dims.iter().map(|&dim| select(vec![dim, 1])).collect();
    (axes, 0..=dims.len(), any::<bool>())
        .prop_map(|(dims, cut, cuts)| dims[if cuts { cut } else { 0 }..].to_vec())
        .boxed()
}

/// A tensor that a chain reads. `unusual` is the percentage that have another shape, and another storage.
pub fn argument(position: usize, dims: &[usize], types: &'static [&str], unusual: u32) -> Words {
    let role = format!("arg{position}");
    let dims = prop_oneof![unusual => broadcast(dims), 100 - unusual => Just(dims.to_vec())];
    (select(types), dims)
        .prop_flat_map(move |(dtype, dims)| {
            all(vec![
                word(format!("{role}.type={dtype} {role}.shape={}", shape(&dims))),
                zero_point(&role, dtype),
                storage(&role, &dims, unusual),
                sometimes(10, word(format!("{role}.data=const"))),
            ])
        })
        .boxed()
}

/// The number of tensors that a chain reads.
pub fn argument_count(chain: &str) -> usize {
    format!("pointwise 1 s32 {chain}").parse::<Problem>().unwrap().inputs().len() - 1
}

/// A chain such as follows a layer, with its attributes.
pub fn epilogue(dims: &[usize], unusual: u32) -> Words {
    let step = prop_oneof![select(&ACTIVATIONS[..]), select(&COMBINATIONS[..])];
    let common = one_of(["", "relu", "add+relu", "requantize:s8:0.0293:11+add+relu", "sum+relu"]);
    let dims = dims.to_vec();
    prop_oneof![1 => common, 2 => vec(step, 1..=4).prop_map(|steps| steps.join("+"))]
        .prop_flat_map(move |chain| {
            let arguments =
                (0..argument_count(&chain)).map(|at| argument(at, &dims, &ACTIVATION_TYPES, unusual));
            all([word(chain)].into_iter().chain(arguments).collect())
        })
        .boxed()
}
