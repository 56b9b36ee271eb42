//! A lowered chain: straight-line code that computes one element of a result.

use crate::op::{Binary, PostOp, Problem, Source, Term, Ternary, Unary};
use crate::tensor::{DType, Quant, TensorDesc};

/// The type of every value in a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    /// `f32`.
    Real,
    /// `i64`, which wraps on overflow.
    Integer,
}

impl Arithmetic {
    pub fn of(problem: &Problem) -> Self {
        if problem.computes_in_integers() { Self::Integer } else { Self::Real }
    }

    /// The element type that holds its values unchanged.
    pub fn dtype(self) -> DType {
        if self == Self::Real { DType::F32 } else { DType::S64 }
    }
}

/// Which instructions a chain is lowered to. It depends on what an instruction costs its printer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// For source code that works in registers. Functions are broken into FMAs, minima and maxima, every number is a
    /// [`Value::Scalar`], and the result is quantized by instructions.
    Scalar,
    /// For a printer that makes a pass over many elements for each instruction, and so wants few of them. Functions
    /// keep their parameters, loads dequantize, and the store quantizes.
    Vector,
    /// As `Vector`, for a library that reads a second operand only as it is stored and has no requantization.
    /// Requantizing is right only for values that are not NaN, which the printer must ensure.
    PostOps,
}

/// An argument of an instruction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Value {
    /// The value after this many instructions. `Computed(0)` is the one that the kernel supplies.
    Computed(usize),
    /// The element of the tensor at this position in [`Chain::loads`], dequantized.
    Load(usize),
    /// The number at this position in [`Chain::scalars`].
    Scalar(usize),
}

/// What an instruction computes. The variants from `Fma` on occur only in [`Dialect::Scalar`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Function {
    Unary(Unary),
    Binary(Binary),
    Ternary(Ternary),
    /// `round(a / b) + c`, where a quotient of NaN counts as 0. [`Dialect::Scalar`] spells it out.
    Quantize,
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
            Self::Quantize => "quantize",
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
    /// Its scale is 1 in [`Dialect::Scalar`].
    pub quant: Quant,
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
    /// Whether the last post-op's value is known not to be NaN.
    pub never_nan: bool,
    pub dst: TensorDesc,
    /// What the store quantizes with. It is the identity in [`Dialect::Scalar`].
    pub dst_quant: Quant,
    /// Whether the store must invert the bits of the rounded result. Adding an odd zero point before rounding would
    /// send ties to the odd side, so the chain then computes the complement, whose zero point is even.
    pub complemented: bool,
    /// The kernel must supply `first_scale * value + first_offset`. They are 1 and 0, except
    /// [after accumulators](Self::after_accumulators) and [after scaling](Self::after_scaling).
    pub first_scale: f64,
    pub first_offset: f64,
}

impl Chain {
    /// How often the store and the instructions from `first` on read a value.
    pub fn reads_from(&self, first: usize, value: Value) -> usize {
        let arguments = self.instructions[first..].iter().flat_map(|each| &each.arguments);
        arguments.chain([&self.result]).filter(|&&read| read == value).count()
    }

    /// The layout of the result, and then that of each load.
    pub fn tensors(&self) -> impl Iterator<Item = &TensorDesc> + Clone {
        [&self.dst].into_iter().chain(self.loads.iter().map(|load| &load.desc))
    }
}
