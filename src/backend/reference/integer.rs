//! Wrapping 64-bit arithmetic, which a device must reproduce exactly.
//!
//! An interval has a width only if an input's has, after a rounding near a tie in an earlier problem.

use super::interval::{Interval, load_integer};
use super::reader::{Arithmetic, Encoding, Reader};
use crate::op::{Binary, Ternary, Unary};
use crate::tensor::DType;

pub(super) type Integer = Interval<i64>;

impl Integer {
    /// The least interval that holds `center` and `values`, or all integers if an argument is too wide to enumerate.
    fn spanning(center: i64, arguments: &[Self], values: impl Iterator<Item = i64>) -> Self {
        const MAX_ENUMERATED: u64 = 16;
        if arguments.iter().any(|argument| argument.high.abs_diff(argument.low) >= MAX_ENUMERATED) {
            return Self { low: i64::MIN, center, high: i64::MAX };
        }
        values.fold(Self::exact(center), |all, x| Self { low: all.low.min(x), center, high: all.high.max(x) })
    }

    fn values(self) -> impl Iterator<Item = i64> {
        self.low..=self.high
    }
}

impl Arithmetic for Integer {
    fn number(value: f32) -> Self {
        Self::exact(value as i64)
    }

    fn position(at: usize) -> Self {
        Self::exact(at as i64)
    }

    fn read(operand: &Reader, index: &[usize]) -> Self {
        operand.stored.at(index, load_integer)
    }

    fn unary(function: Unary, x: Self) -> Self {
        Self::spanning(function.apply_integer(x.center), &[x], x.values().map(|x| function.apply_integer(x)))
    }

    fn binary(function: Binary, a: Self, b: Self) -> Self {
        let values = a.values().flat_map(|a| b.values().map(move |b| function.apply_integer(a, b)));
        Self::spanning(function.apply_integer(a.center, b.center), &[a, b], values)
    }

    fn ternary(function: Ternary, a: Self, b: Self, c: Self) -> Self {
        let choices =
            |a| [function.apply_integer(a, b.low, c.low), function.apply_integer(a, b.high, c.high)];
        Self::spanning(
            function.apply_integer(a.center, b.center, c.center),
            &[a],
            a.values().flat_map(choices),
        )
    }

    fn prefix_sums(terms: impl Iterator<Item = Self>) -> impl Iterator<Item = Self> {
        terms.scan(Self::exact(0), |sum, term| {
            *sum = Self::binary(Binary::Add, *sum, term);
            Some(*sum)
        })
    }

    fn sum(terms: impl Iterator<Item = Self>) -> Self {
        terms.fold(Self::exact(0), |sum, term| Self::binary(Binary::Add, sum, term))
    }

    fn stored(self, dst: &Encoding, _: &[usize]) -> Interval<[u8; 8]> {
        let range = dst.dtype.range().expect("integers are stored as integers");
        let center = if dst.dtype == DType::Bool { (self.center != 0).into() } else { self.center };
        let stored = if self.low == self.high {
            Self::exact(center)
        } else if range.contains(&self.low) && range.contains(&self.high) {
            self
        } else {
            Self { low: *range.start(), center, high: *range.end() }
        };
        stored.map(i64::to_le_bytes)
    }
}
