//! Reads operands one element at a time, into the arithmetic that a problem is computed in.

use super::interval::{Interval, IntervalTensor};
use crate::op::{Binary, Operand, Param, Source, Ternary, Unary};
use crate::tensor::{DType, Quant};

/// An operation's value at an index of the result.
pub(super) type Values<'a, V> = Box<dyn Fn(&[usize]) -> V + Sync + 'a>;

/// The interval arithmetic that a problem is computed in: `f32`, or wrapping 64-bit integers.
pub(super) trait Arithmetic: Copy + Send + Sync {
    fn number(value: f32) -> Self;
    fn position(at: usize) -> Self;
    fn read(operand: &Reader, index: &[usize]) -> Self;
    fn unary(function: Unary, x: Self) -> Self;
    fn binary(function: Binary, a: Self, b: Self) -> Self;
    fn ternary(function: Ternary, a: Self, b: Self, c: Self) -> Self;
    /// `x != x`. It needs its own method, because comparing two overlapping intervals cannot rule out "unequal".
    fn is_nan(self) -> Self {
        Self::number(0.0)
    }
    /// The sum of the first term, of the first two, and so on.
    fn prefix_sums(terms: impl Iterator<Item = Self>) -> impl Iterator<Item = Self>;
    fn sum(terms: impl Iterator<Item = Self>) -> Self;
    /// Rounds the value as `dst` stores it at `index`, and returns the little-endian bytes.
    fn stored(self, dst: &Encoding, index: &[usize]) -> Interval<[u8; 8]>;
}

/// A scale or a zero point.
pub(super) enum Parameter {
    Fixed(f64),
    Tensor(Box<IntervalTensor>),
}

impl Parameter {
    fn new<T: Copy + Into<f64>>(param: &Param<T>, inputs: &[IntervalTensor]) -> Self {
        match param {
            Param::Fixed(value) => Self::Fixed((*value).into()),
            Param::Tensor(operand) => Self::Tensor(Box::new(elements(operand, inputs))),
        }
    }

    #[inline]
    pub(super) fn at(&self, index: &[usize]) -> Interval<f64> {
        match self {
            Self::Fixed(value) => Interval::exact(*value),
            Self::Tensor(values) => values.at(index, DType::load),
        }
    }

    pub(super) fn is_exact(&self) -> bool {
        !matches!(self, Self::Tensor(values) if !values.is_exact())
    }
}

/// How an operand stores real values.
pub(super) struct Encoding {
    pub dtype: DType,
    pub scale: Parameter,
    pub zero_point: Parameter,
    /// Whether the scale is 1 and the zero point 0.
    pub is_plain: bool,
}

impl Encoding {
    pub(super) fn new(operand: &Operand, inputs: &[IntervalTensor]) -> Self {
        Self {
            dtype: operand.dtype(),
            scale: Parameter::new(operand.scale(), inputs),
            zero_point: Parameter::new(operand.zero_point(), inputs),
            is_plain: operand.fixed_quant() == Some(Quant::IDENTITY),
        }
    }
}

/// An operand with its elements.
pub(super) struct Reader {
    pub stored: IntervalTensor,
    pub encoding: Encoding,
}

impl Reader {
    pub(super) fn new(operand: &Operand, inputs: &[IntervalTensor]) -> Self {
        Self { stored: elements(operand, inputs), encoding: Encoding::new(operand, inputs) }
    }

    pub(super) fn dims(&self) -> &[usize] {
        self.stored.center().dims()
    }

    /// The stored value less its zero point.
    #[inline]
    pub(super) fn steps(&self, index: &[usize]) -> Interval<f64> {
        let (stored, zero) = (self.stored.at(index, DType::load), self.encoding.zero_point.at(index));
        Interval {
            low: stored.low - zero.high,
            center: stored.center - zero.center,
            high: stored.high - zero.low,
        }
    }
}

fn elements(operand: &Operand, inputs: &[IntervalTensor]) -> IntervalTensor {
    match &operand.source {
        Source::Constant(tensor) => IntervalTensor::exact(tensor),
        Source::Input(position) => inputs[*position].clone(),
    }
}
