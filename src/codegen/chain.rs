//! A lowered chain: straight-line code that computes one element of a result.

use crate::op::{Binary, PostOp, Source, Term, Ternary, Unary};
use crate::tensor::TensorDesc;

/// The type of every value in a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    /// `f32`.
    Real,
    /// `i64`, which wraps on overflow.
    Integer,
}

/// An argument of an instruction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Value {
    /// The value after this many instructions. `Computed(0)` is the one that the kernel supplies.
    Computed(usize),
    /// The element of the tensor at this position in [`Chain::loads`], less its zero point.
    Load(usize),
    /// The number at this position in [`Chain::scalars`].
    Scalar(usize),
}

/// What an instruction computes. Parameters such as a slope are arguments, so that code can be reused for other values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Function {
    Unary(Unary),
    Binary(Binary),
    Ternary(Ternary),
    /// `a * b + c`.
    Fma,
    /// `a` where it is positive, and `a * b` elsewhere.
    LeakyRelu,
    /// `a`, or 0 if it is NaN.
    NanToZero,
    /// `round(a) + b`, for a whole `b`. It may be inexact where `|a|` is 2^22 or more, which a store saturates.
    RoundAndAdd,
    /// `n * 2^-23 + b`, where `n` is the nearest of 0 to 255 to `a`. The unit lets a printer convert `n` to a float
    /// by reinterpreting its bits.
    NearestByte,
}

impl Function {
    /// The name of a post-op in a problem's text, or a name of the same style.
    pub fn name(self) -> &'static str {
        const X: Term = Term::Previous;
        match self {
            Self::Unary(function) => PostOp::Unary(function, X).name(),
            Self::Binary(function) => PostOp::Binary(function, [X; 2]).name(),
            Self::Ternary(function) => PostOp::Ternary(function, [X; 3]).name(),
            Self::Fma => "fma",
            Self::LeakyRelu => "leaky_relu",
            Self::NanToZero => "nan_to_zero",
            Self::RoundAndAdd => "round_and_add",
            Self::NearestByte => "nearest_byte",
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Instruction {
    pub function: Function,
    pub arguments: Vec<Value>,
}

/// Where a tensor that a chain reads is stored.
#[derive(Clone, Debug)]
pub(crate) enum Memory {
    Operand(Source),
    /// The result's own memory, as it was before the run.
    Destination,
}

/// A tensor that a chain reads.
#[derive(Clone, Debug)]
pub(crate) struct Load {
    /// Its layout, broadcast to the result's shape.
    pub desc: TensorDesc,
    pub memory: Memory,
    pub zero_point: i32,
}

/// The instructions from a kernel's own value to the number that it stores.
///
/// The store rounds that number to the result's type, with ties to even. It saturates, and turns NaN into 0.
#[derive(Clone, Debug)]
pub(crate) struct Chain {
    pub arithmetic: Arithmetic,
    pub instructions: Vec<Instruction>,
    pub loads: Vec<Load>,
    pub scalars: Vec<f64>,
    pub result: Value,
    pub dst: TensorDesc,
    /// Whether the store must invert the bits of the rounded result, which is how an odd zero point keeps ties even.
    pub complemented: bool,
    /// The kernel must supply `first_scale * value + first_offset`. They are 1 and 0, except
    /// [after accumulators](Self::after_accumulators).
    pub first_scale: f64,
    pub first_offset: f64,
}

impl Chain {
    /// The layout of the result, and then that of each load.
    pub fn tensors(&self) -> impl Iterator<Item = &TensorDesc> + Clone {
        [&self.dst].into_iter().chain(self.loads.iter().map(|load| &load.desc))
    }
}
