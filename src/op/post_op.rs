//! The pointwise chain that follows an operation.

use super::Operand;
use crate::tensor::{DType, Quant, Tensor, TensorDesc};

/// One step of a chain: a function of [`Term`]s, whose value the next step sees as [`Term::Previous`].
#[derive(Clone, Debug, PartialEq)]
pub enum PostOp {
    /// A function of one value.
    Unary(Unary, Term),
    /// A function of two values.
    Binary(Binary, [Term; 2]),
    /// A function of three values.
    Ternary(Ternary, [Term; 3]),
}

/// A value that a post-op reads.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Term {
    /// The value of the step before, or of the operation for the first step.
    Previous,
    /// The value after this many steps; `Earlier(0)` is the operation's own.
    Earlier(usize),
    /// A number.
    Scalar(f32),
    /// A tensor of any layout that broadcasts to the result.
    Tensor(Box<Operand>),
    /// What the destination held before the run, read with this quantization. Adding it is the in-place `sum`.
    Destination(Quant),
}

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Unary {
    /// `max(x, 0)`. NaN stays NaN, here and in every function below.
    Relu,
    /// `min(max(x, low), high)`: hardtanh and relu6.
    Clip {
        /// The lower bound.
        low: f32,
        /// The upper bound.
        high: f32,
    },
    /// `x` where it is positive, and `slope * x` elsewhere.
    LeakyRelu {
        /// The slope below zero.
        slope: f32,
    },
    /// `clip(alpha * x + beta, 0, 1)`.
    HardSigmoid {
        /// The slope; PyTorch's is 1/6.
        alpha: f32,
        /// The value at zero.
        beta: f32,
    },
    /// `x * clip(x / 6 + 1 / 2, 0, 1)`.
    HardSwish,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    Gelu,
    /// `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2`.
    GeluTanh,
    /// `alpha * x + beta`.
    Linear {
        /// The factor.
        alpha: f32,
        /// The offset.
        beta: f32,
    },
    /// A quantize and a dequantize in one: the nearest value that an 8-bit type holds.
    Requantize(DType, Quant),
    /// The nearest value of a float type.
    Narrow(DType),
    /// `-x`.
    Neg,
    /// `|x|`.
    Abs,
    /// `e^x`.
    Exp,
    /// The natural logarithm.
    Log,
    /// The square root.
    Sqrt,
    /// The error function.
    Erf,
    /// Rounds down to an integer.
    Floor,
    /// Rounds up to an integer.
    Ceil,
    /// The nearest integer, ties to even.
    Round,
    /// Rounds towards zero to an integer.
    Trunc,
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
    /// The arctangent.
    Atan,
}

/// A function of two values, `a` and `b`. Predicates give 1 or 0, and any value but 0 counts as true.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Binary {
    /// `a + b`.
    Add,
    /// `a - b`.
    Sub,
    /// `a * b`.
    Mul,
    /// `a / b`. Integers round towards zero, and give 0 when `b` is 0.
    Div,
    /// The smaller, or NaN if either is.
    Min,
    /// The larger, or NaN if either is.
    Max,
    /// `a` to the power `b`, as C's `pow`.
    Pow,
    /// The remainder with the sign of `b`, as Python's `%`. Integers give 0 when `b` is 0.
    Remainder,
    /// The quotient that goes with `Remainder`, as Python's `//`. Integers give 0 when `b` is 0.
    FloorDivide,
    /// The remainder with the sign of `a`, as C's `fmod`. Integers give 0 when `b` is 0.
    Fmod,
    /// `a == b`.
    Eq,
    /// `a != b`.
    Ne,
    /// `a > b`.
    Gt,
    /// `a < b`.
    Lt,
    /// `a >= b`.
    Ge,
    /// `a <= b`.
    Le,
    /// Whether both are true.
    And,
    /// Whether either is true.
    Or,
    /// `a & b`, on integers only.
    BitAnd,
    /// `a | b`, on integers only.
    BitOr,
    /// `a ^ b`, on integers only.
    BitXor,
}

/// A function of three values, `a`, `b` and `c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ternary {
    /// `b` where `a` is true, and `c` elsewhere.
    Where,
    /// `a + c * (b - a)`. As in PyTorch it is `b + (c - 1) * (b - a)` from `|c| = 0.5` on, so that both ends are exact.
    Lerp,
}

impl PostOp {
    /// The values that it reads.
    pub fn terms(&self) -> &[Term] {
        match self {
            Self::Unary(_, term) => std::slice::from_ref(term),
            Self::Binary(_, terms) => terms,
            Self::Ternary(_, terms) => terms,
        }
    }

    pub(crate) fn terms_mut(&mut self) -> &mut [Term] {
        match self {
            Self::Unary(_, term) => std::slice::from_mut(term),
            Self::Binary(_, terms) => terms,
            Self::Ternary(_, terms) => terms,
        }
    }

    /// The function and the other term of a step of the form `previous (function) term`, or its mirror if that commutes.
    pub(crate) fn applied_to_previous(&self) -> Option<(Binary, &Term)> {
        match self {
            Self::Binary(function, [Term::Previous, term])
            | Self::Binary(function @ (Binary::Add | Binary::Mul), [term, Term::Previous]) => {
                Some((*function, term))
            }
            _ => None,
        }
    }

    /// Whether the function and all its terms can be computed exactly in integers.
    pub(crate) fn works_on_integers(&self) -> bool {
        let function_does = match self {
            Self::Unary(function, _) => matches!(function, Unary::Relu | Unary::Neg | Unary::Abs),
            Self::Binary(function, _) => *function != Binary::Pow,
            Self::Ternary(function, _) => *function == Ternary::Where,
        };
        function_does
            && self.terms().iter().all(|term| match term {
                Term::Previous | Term::Earlier(_) => true,
                Term::Scalar(value) => value.fract() == 0.0,
                Term::Tensor(operand) => operand.is_plain_integer(),
                Term::Destination(quant) => *quant == Quant::IDENTITY,
            })
    }
}

/// The post-op `function(previous value, right)`.
pub(crate) fn step(function: Binary, right: impl Into<Term>) -> PostOp {
    PostOp::Binary(function, [Term::Previous, right.into()])
}

/// The tensors that a chain reads, in the order of its terms.
pub(crate) fn tensors(chain: &[PostOp]) -> impl Iterator<Item = &Operand> {
    chain.iter().flat_map(PostOp::terms).filter_map(Term::tensor)
}

pub(crate) fn tensors_mut(chain: &mut [PostOp]) -> impl Iterator<Item = &mut Operand> {
    chain.iter_mut().flat_map(PostOp::terms_mut).filter_map(|term| match term {
        Term::Tensor(operand) => Some(&mut **operand),
        _ => None,
    })
}

impl Term {
    pub(crate) fn tensor(&self) -> Option<&Operand> {
        if let Self::Tensor(operand) = self { Some(operand) } else { None }
    }

    /// Whether it is this number, or an unquantized constant that holds nothing else.
    pub(crate) fn is_all(&self, value: f32) -> bool {
        match self {
            Self::Scalar(own) => *own == value,
            Self::Tensor(operand) if operand.quantization.is_none() => {
                operand.as_constant().is_some_and(|tensor| tensor.values().all(|own| own == f64::from(value)))
            }
            _ => false,
        }
    }
}

impl From<Unary> for PostOp {
    fn from(function: Unary) -> Self {
        Self::Unary(function, Term::Previous)
    }
}

impl From<f32> for Term {
    fn from(value: f32) -> Self {
        Self::Scalar(value)
    }
}

impl From<Operand> for Term {
    fn from(operand: Operand) -> Self {
        Self::Tensor(Box::new(operand))
    }
}

impl From<Tensor> for Term {
    fn from(tensor: Tensor) -> Self {
        Operand::constant(tensor).into()
    }
}

impl From<TensorDesc> for Term {
    fn from(desc: TensorDesc) -> Self {
        Operand::new(desc).into()
    }
}
