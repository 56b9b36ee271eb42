//! Damaged and absurd models must be imported or refused, without a panic and without a huge allocation.
//!
//! `QFUSE_FUZZ_ROUNDS=100` makes a run a hundred times as long.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::panic::catch_unwind;

use fastrand::Rng;
use qfuse::fuse::Fuser;
use qfuse::onnx::{self, Options};
use qfuse::{DType, Tensor, TensorDesc};

use crate::DIGITS;
use crate::wire::{Field, Message};
use crate::writer::{Model, node};

/// The documented limit on computed constants, in the widest type.
const ALLOWED_BYTES: usize = 8 << 26;

const EXTREMES: [i64; 8] = [0, -1, -9, 255, 1 << 31, 1 << 40, i64::MAX, i64::MIN];

thread_local! {
    static LARGEST_ALLOCATION: Cell<usize> = const { Cell::new(0) };
}

struct Watching;

#[global_allocator]
static ALLOCATOR: Watching = Watching;

// SAFETY: every request is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST_ALLOCATION.set(LARGEST_ALLOCATION.get().max(layout.size()));
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` had the pointer from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Imports and fuses the model of each seed. It fails if too few get as far as fusion, which would prove nothing.
fn fuzz(cases: u64, model: impl Fn(&mut Rng) -> Vec<u8>) {
    let cases = cases * std::env::var("QFUSE_FUZZ_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    let mut fused = 0;
    for seed in 0..cases {
        let bytes = model(&mut Rng::with_seed(seed));
        LARGEST_ALLOCATION.set(0);
        let outcome = catch_unwind(|| {
            let graph = onnx::load_bytes(bytes, &Options::default()).ok()?;
            Some(Fuser::new().fuse(&graph).expect("an imported graph can be fused"))
        });
        fused += u64::from(outcome.unwrap_or_else(|_| panic!("seed {seed} panicked")).is_some());
        let largest = LARGEST_ALLOCATION.get();
        assert!(largest <= ALLOWED_BYTES, "seed {seed} asked for {largest} bytes");
    }
    println!("{fused} of {cases} were fused");
    assert!(fused > cases / 20);
}

fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

fn integer(random: &mut Rng) -> i64 {
    if random.u8(..8) == 0 { pick(random, &EXTREMES) } else { random.i64(-1..4) }
}

fn float(random: &mut Rng) -> f32 {
    pick(random, &[0.0, 0.5, 0.5, 1.0, 1.0, 1.5, -2.0, 1e-40, 1e30, f32::INFINITY, f32::NAN])
}

/// Changes one field, somewhere below `message`. A field of bytes may be replaced by one seen on the way down.
fn mutate(message: &mut Message, mut passed: Vec<Field>, random: &mut Rng) {
    if message.0.is_empty() {
        return;
    }
    let (at, other) = (random.usize(..message.0.len()), random.usize(..message.0.len()));
    if let Field::Message(neighbour) = &message.0[other].1 {
        passed.extend(neighbour.0.iter().map(|(_, field)| field.clone()));
        passed.retain(|field| matches!(field, Field::Bytes(_)));
    }
    match (&mut message.0[at].1, random.u8(..16)) {
        (_, 0) => drop(message.0.remove(at)),
        (_, 1) => message.0.push(message.0[at].clone()),
        (_, 2) => message.0.swap(at, other),
        (Field::Message(inner), _) => mutate(inner, passed, random),
        (Field::Int(value), _) => *value = integer(random),
        (Field::Float(value), _) => *value = float(random),
        (Field::Bytes(bytes), 3..6) if bytes.len() >= 4 => {
            bytes[..4].copy_from_slice(&float(random).to_le_bytes())
        }
        (field, _) if !passed.is_empty() => *field = pick(random, &passed),
        _ => {}
    }
}

#[test]
fn the_demo_network_with_damaged_fields() {
    let original = Message::decode(DIGITS).unwrap();
    fuzz(150, |random| {
        let mut model = original.clone();
        let Some((_, Field::Message(graph))) = model.0.iter_mut().find(|(tag, _)| *tag == 7) else {
            panic!("the model has no graph");
        };
        (0..random.u8(1..4)).for_each(|_| mutate(graph, Vec::new(), random));
        model.encode()
    });
}

#[test]
fn the_demo_network_with_damaged_bytes() {
    fuzz(50, |random| {
        let mut bytes = DIGITS.to_vec();
        (0..random.u8(1..16)).for_each(|_| bytes[random.usize(..DIGITS.len())] = random.u8(..));
        bytes
    });
}

/// Each operator's operands and attributes. The first letter of each is its type:
/// `f`loat, `q`uantized, `i`nteger, or, for attributes, a `l`ist of integers. An operand's digit is its typical rank.
const SIGNATURES: [(&str, &str, &str); 28] = [
    ("AveragePool", "f4", "lkernel_shape lstrides lpads ldilations iceil_mode icount_include_pad"),
    ("BatchNormalization", "f4 f1 f1 f1 f1", "fepsilon"),
    ("Clip", "f2 f0 f0", ""),
    ("Concat", "f2 f2", "iaxis"),
    ("ConstantOfShape", "i1", ""),
    ("Conv", "f4 f4 f1", "lstrides lpads ldilations igroup"),
    ("ConvInteger", "q3 q3 q0 q1", "lstrides lpads"),
    ("DepthToSpace", "f4", "iblocksize"),
    ("DequantizeLinear", "q2 f2 q2", "iaxis iblock_size"),
    ("Expand", "f2 i1", ""),
    ("Flatten", "f3", "iaxis"),
    ("Gather", "f2 i1", "iaxis"),
    ("Gemm", "f2 f2 f1", "falpha fbeta itransA itransB"),
    ("LayerNormalization", "f3 f1 f1", "iaxis"),
    ("MatMulInteger", "q2 q2 q1 q1", ""),
    ("MaxPool", "f3", "lkernel_shape lstrides ldilations iceil_mode"),
    ("Pad", "f1 i1 f0 i1", ""),
    ("QLinearMatMul", "q2 f0 q0 q2 f1 q1 f0 q0", ""),
    ("Range", "i0 i0 i0", ""),
    ("ReduceMax", "f3 i1", "ikeepdims"),
    ("Reshape", "f2 i1", "iallowzero"),
    ("Resize", "f2 f1 f1", "iantialias iexclude_outside laxes"),
    ("Slice", "f2 i1 i1 i1 i1", ""),
    ("Softmax", "f3", "iaxis"),
    ("SpaceToDepth", "f4", "iblocksize"),
    ("Split", "f2 i1", "iaxis"),
    ("Tile", "f2 i1", ""),
    ("Unsqueeze", "f2 i1", ""),
];

const MODES: [(&str, &str, [&str; 3]); 5] = [
    ("Conv", "auto_pad", ["NOTSET", "SAME_UPPER", "VALID"]),
    ("MaxPool", "auto_pad", ["NOTSET", "SAME_LOWER", "VALID"]),
    ("Pad", "mode", ["constant", "reflect", "wrap"]),
    ("Resize", "mode", ["nearest", "linear", "cubic"]),
    ("Resize", "coordinate_transformation_mode", ["half_pixel", "align_corners", "tf_crop_and_resize"]),
];

fn operand(kind: &str, random: &mut Rng) -> Tensor {
    let rank = if random.u8(..16) == 0 { random.usize(..6) } else { kind[1..].parse().unwrap() };
    let dims: Vec<usize> = (0..rank).map(|_| pick(random, &[0, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 4])).collect();
    let count = dims.iter().product();
    match &kind[..1] {
        "i" => Tensor::new(&dims, &(0..count).map(|_| integer(random)).collect::<Vec<_>>()),
        "f" => Tensor::new(&dims, &(0..count).map(|_| float(random)).collect::<Vec<_>>()),
        _ => Tensor::zeros(TensorDesc::new(DType::S8, &dims).unwrap()),
    }
    .unwrap()
}

#[test]
fn single_nodes_with_absurd_operands() {
    fuzz(10_000, |random| {
        let (operator, operands, attributes) = pick(random, &SIGNATURES);
        let (mut model, mut names) = (Model::new(pick(random, &[10, 12, 21, 21])), Vec::new());
        for (position, kind) in operands.split(' ').enumerate() {
            let (name, value) = (format!("x{position}"), operand(kind, random));
            model = if position == 0 && random.u8(..4) > 0 {
                model.feed(&name, value)
            } else {
                model.constant(&name, value)
            };
            names.push(if random.u8(..10) == 0 { "_".into() } else { name });
        }
        let mut node = node(operator, &names.join(" "), "y second");
        for (kind, name) in attributes.split_whitespace().map(|word| word.split_at(1)) {
            node = match (kind, random.u8(..3)) {
                (_, 0) => node,
                ("i", _) => node.int(name, integer(random)),
                ("f", _) => node.float(name, float(random)),
                _ => node.ints(name, &vec![integer(random); pick(random, &[1, 2, 2, 4])]),
            };
        }
        for (_, name, choices) in MODES.iter().filter(|(owner, ..)| *owner == operator) {
            node = node.text(name, pick(random, choices));
        }
        model.node(node).encode()
    });
}
