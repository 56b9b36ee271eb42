//! `f32` interval arithmetic. Every tolerance that docs/numerics.md gives a device is defined here.
//!
//! A device may fold consecutive scales and offsets, fuse a multiply with an add, and multiply by a reciprocal.
//! So each operation that rounds widens its bounds in proportion to its largest term, not to its result.

use super::interval::Interval;
use super::reader::{Arithmetic, Encoding, Reader};
use crate::op::{Binary, QuantizedWeights, Ternary, Unary};
use crate::tensor::DType;

/// The relative error of one arithmetic operation: 2 to 4 units in the last place.
pub(super) const ARITHMETIC: f32 = 2.0 * f32::EPSILON;

/// The relative error of a function that is computed by a polynomial.
const TRANSCENDENTAL: f32 = 8.0 * f32::EPSILON;

/// A plan may store s8 as u8 or the reverse, which moves the zero point by this much.
const HALF_RANGE: f32 = 128.0;

pub(super) type Real = Interval<f32>;

impl Real {
    /// Any value at all, NaN included.
    fn unknown(center: f32) -> Self {
        Self { low: f32::NEG_INFINITY, center, high: f32::INFINITY }
    }

    fn is_unknown(self) -> bool {
        self.low == f32::NEG_INFINITY && self.high == f32::INFINITY
    }

    fn is_exact(self) -> bool {
        self.low == self.high || self.low.is_nan()
    }

    fn contains(self, value: f32) -> bool {
        self.low <= value && value <= self.high
    }

    /// Clamps `target` to the bounds.
    fn nearest(self, target: f32) -> f32 {
        Binary::Min.apply(self.low.max(target), self.high)
    }

    pub(super) fn magnitude(self) -> f32 {
        self.low.abs().max(self.high.abs())
    }

    /// The furthest that a bound is from the center.
    pub(super) fn radius(self) -> f32 {
        if self.is_exact() { 0.0 } else { (self.high - self.center).max(self.center - self.low) }
    }

    /// The least interval that also holds `value`.
    #[inline]
    fn including(self, value: f32) -> Self {
        match (self.low.is_nan(), value.is_nan()) {
            (false, false) => Self { low: self.low.min(value), high: self.high.max(value), ..self },
            (true, true) => self,
            _ => Self::unknown(self.center),
        }
    }

    /// Allows an error of `relative` times a term of this `magnitude`, and a subnormal flushed to zero.
    #[inline]
    pub(super) fn widened(self, relative: f32, magnitude: f32) -> Self {
        if magnitude == 0.0 {
            return self;
        }
        // The slack stays finite, so that the lowest float, as in a mask, keeps a finite upper bound.
        let slack = (relative * magnitude.min(f32::MAX)).clamp(f32::MIN_POSITIVE, f32::MAX);
        Self { low: self.low - slack, high: self.high + slack, ..self }
    }

    /// The values of `function` at the bounds, which hold its extremes if it is monotonic in each argument.
    #[inline]
    fn corners(a: Self, b: Self, function: impl Fn(f32, f32) -> f32) -> Self {
        let center = Self::exact(function(a.center, b.center));
        if a.is_unknown() || b.is_unknown() {
            return Self::unknown(center.center);
        }
        let along_a = |all: Self, b| all.including(function(a.low, b)).including(function(a.high, b));
        match (a.is_exact(), b.is_exact()) {
            (true, true) => center,
            (false, true) => along_a(center, b.center),
            _ => along_a(along_a(center, b.low), b.high),
        }
    }

    /// A sum of `count` terms, known to within `radius`, that a device adds in `f32` in any order.
    ///
    /// The caller includes in `radius` the error of partial sums that cancel. The error of those that grow is added
    /// here, as a random walk: in proportion to the square root of `count`.
    pub(super) fn accumulated(center: f64, radius: f64, count: usize) -> Self {
        let radius = radius + f64::from(ARITHMETIC) * (count as f64).sqrt() * center.abs();
        match radius.is_finite() {
            true => Interval { low: center - radius, center, high: center + radius }.map(|x| x as f32),
            false => Self::unknown(center as f32),
        }
    }

    /// `steps * scale`, which a device may compute as `stored * scale - zero_point * scale`.
    fn dequantized(steps: Self, scale: Self, zero_point: f32) -> Self {
        let largest = (steps.magnitude() + zero_point.abs()) * scale.magnitude();
        Self::corners(steps, scale, |a, b| a * b).widened(ARITHMETIC, largest)
    }

    /// The weight at `[k, n]` of a weight-only product. A device may multiply in the `activations`' type, so it may round
    /// the scale to that type, and then the weight. It may also offset the levels, to make them signed or unsigned.
    pub(super) fn weight(weights: &QuantizedWeights<'_>, [k, n]: [usize; 2], activations: DType) -> Self {
        let block = weights.block_of(k);
        let (scale, zero_point) = (weights.scale(block, n), weights.zero_point(block, n));
        let steps = Self::exact(weights.level(k, n) as f32 - zero_point);
        let scale = Self::exact(scale).including(Unary::Narrow(activations).apply(scale));
        let offset = zero_point.abs().max((1 << (weights.bits - 1)) as f32);
        let weight = Self::dequantized(steps, scale, offset);
        let rounded = weight.map(|bound| Unary::Narrow(activations).apply(bound));
        weight.including(rounded.low).including(rounded.high)
    }

    /// Quantizes to the stored integer. A device may add the zero point before it rounds, and may have moved that zero
    /// point by 128 to swap s8 and u8, so the bounds allow for a term of that size.
    fn quantized(self, dtype: DType, scale: Self, zero_point: Self) -> Self {
        let steps = Self::corners(self, scale, |a, b| a / b);
        let steps = steps.widened(ARITHMETIC, steps.magnitude() + zero_point.magnitude().max(HALF_RANGE));
        let lowest = if dtype == DType::S8 { -128.0 } else { 0.0 };
        let store = |steps: f32, zero_point: f32| match steps.is_nan() {
            true => zero_point,
            false => (steps.round_ties_even() + zero_point).clamp(lowest, lowest + 255.0),
        };
        Self {
            low: store(steps.low, zero_point.low),
            center: store(steps.center, zero_point.center),
            high: store(steps.high, zero_point.high),
        }
    }

    /// 1 where the value is not 0.
    fn truth(self) -> Self {
        let truth = |x: f32| f32::from(x != 0.0);
        let all = Self::exact(truth(self.center)).including(truth(self.low)).including(truth(self.high));
        if self.contains(0.0) { all.including(0.0) } else { all }
    }
}

/// A sum so far, with what its error depends on.
#[derive(Clone, Copy, Default)]
struct Sum {
    center: f64,
    radius: f64,
    magnitude: f64,
    count: usize,
}

impl Sum {
    fn plus(self, term: Real) -> Self {
        Self {
            center: self.center + f64::from(term.center),
            radius: self.radius + if term.is_unknown() { f64::INFINITY } else { term.radius().into() },
            magnitude: self.magnitude + f64::from(term.magnitude()),
            count: self.count + 1,
        }
    }

    fn bounds(self) -> Real {
        if self.radius.is_finite() && !self.center.is_finite() {
            return Real::exact(self.center as f32);
        }
        Real::accumulated(self.center, self.radius + f64::from(ARITHMETIC) * self.magnitude, self.count)
    }
}

/// The position of the minimum, for a function that is not monotonic.
fn turning_point(function: Unary) -> Option<f32> {
    match function {
        Unary::Abs | Unary::LeakyRelu { .. } => Some(0.0),
        Unary::HardSwish => Some(-1.5),
        Unary::Silu => Some(-1.278_464_6),
        Unary::Gelu => Some(-0.751_791_5),
        Unary::GeluTanh => Some(-0.752_461_4),
        _ => None,
    }
}

/// The relative error of `exp(x)` computed as `exp2(x * log2(e))`, where the product's rounding is magnified.
fn exponential_error(x: f32) -> f32 {
    const OVERFLOWS: f32 = 128.0;
    TRANSCENDENTAL + f32::EPSILON * x.abs().min(OVERFLOWS)
}

impl Arithmetic for Real {
    fn number(value: f32) -> Self {
        Self::exact(value)
    }

    fn position(at: usize) -> Self {
        Self::exact(at as f32)
    }

    #[inline]
    fn read(operand: &Reader, index: &[usize]) -> Self {
        let (steps, encoding) = (operand.steps(index).map(|x| x as f32), &operand.encoding);
        if encoding.is_plain {
            return steps;
        }
        let scale = encoding.scale.at(index).map(|x| x as f32);
        let zero_point = (encoding.zero_point.at(index).center as f32).abs();
        Self::dequantized(
            steps,
            scale,
            if encoding.dtype.is_int8() { zero_point.max(HALF_RANGE) } else { zero_point },
        )
    }

    fn unary(function: Unary, x: Self) -> Self {
        if let Unary::Requantize(dtype, quant) = function {
            let (scale, zero_point) = (Self::exact(quant.scale), quant.zero_point as f32);
            let stored = x.quantized(dtype, scale, Self::exact(zero_point));
            return Self::dequantized(stored.map(|stored| stored - zero_point), scale, zero_point);
        }
        let mut y = Self::corners(x, Self::exact(0.0), |x, _| function.apply(x));
        if matches!(function, Unary::Sin | Unary::Cos) && !x.is_exact() {
            // They have many turning points, but no slope above 1.
            y = y.including((y.center - x.radius()).max(-1.0)).including((y.center + x.radius()).min(1.0));
        }
        if let Some(least) = turning_point(function).filter(|&least| x.contains(least)) {
            y = y.including(function.apply(least));
        }
        let (input, output) = (x.magnitude(), y.magnitude());
        match function {
            Unary::LeakyRelu { .. } | Unary::Sqrt => y.widened(ARITHMETIC, output),
            Unary::Linear { alpha, beta } => y.widened(ARITHMETIC, alpha.abs() * input + beta.abs()),
            Unary::HardSigmoid { beta, .. } => y.widened(ARITHMETIC, output + 2.0 * beta.abs()),
            Unary::HardSwish => y.widened(ARITHMETIC, output + input.min(3.0)),
            Unary::Tanh | Unary::Erf | Unary::Log | Unary::Sin | Unary::Cos | Unary::Atan => {
                y.widened(TRANSCENDENTAL, output)
            }
            // `1 + erf` and `1 + tanh` cancel below zero, which leaves an error that is relative to `x`.
            Unary::Gelu | Unary::GeluTanh => y.widened(TRANSCENDENTAL, input),
            Unary::Exp | Unary::Sigmoid | Unary::Silu => {
                // An exponential that a device clamps or flushes near the least normal number is as good as 0.
                const NEGLIGIBLE: f32 = 1e-29;
                let exponent = if function == Unary::Exp { input } else { x.low.min(0.0) };
                y.widened(exponential_error(exponent), output.max(NEGLIGIBLE))
            }
            _ => y,
        }
    }

    #[inline]
    fn binary(function: Binary, a: Self, b: Self) -> Self {
        if matches!(function, Binary::And | Binary::Or) {
            return Self::corners(a.truth(), b.truth(), |a, b| function.apply(a, b));
        }
        let y = Self::corners(a, b, |a, b| function.apply(a, b));
        let divides =
            matches!(function, Binary::Div | Binary::FloorDivide | Binary::Remainder | Binary::Fmod);
        if divides && !b.is_exact() && b.contains(0.0) {
            return Self::unknown(y.center);
        }
        match function {
            Binary::Add | Binary::Sub => y.widened(ARITHMETIC, a.magnitude().max(b.magnitude())),
            Binary::Mul | Binary::Div => y.widened(ARITHMETIC, y.magnitude()),
            // A negative base has a power only at whole exponents, and every base has a pole or a root at 0.
            Binary::Pow if a.low < 0.0 && !b.is_exact() => Self::unknown(y.center),
            Binary::Pow if !a.is_exact() && a.contains(0.0) && b.low < 0.0 => Self::unknown(y.center),
            Binary::Pow => {
                let y = y.including(function.apply(a.nearest(0.0), b.center));
                y.widened(exponential_error(y.magnitude().ln()), y.magnitude())
            }
            Binary::Remainder | Binary::Fmod => {
                let whole = Self::corners(a, b, |a, b| Binary::FloorDivide.apply(a, b));
                let wraps = !whole.is_exact();
                if wraps { y.including(-b.magnitude()).including(b.magnitude()) } else { y }
            }
            // Only a quotient too large to have a fraction is rounded.
            Binary::FloorDivide if y.magnitude() * ARITHMETIC >= 1.0 => y.widened(ARITHMETIC, y.magnitude()),
            Binary::Eq | Binary::Ne if a.low <= b.high && b.low <= a.high => {
                y.including(function.apply(0.0, 0.0))
            }
            _ => y,
        }
    }

    fn ternary(function: Ternary, a: Self, b: Self, c: Self) -> Self {
        let center = function.apply(a.center, b.center, c.center);
        let y = match function {
            Ternary::Where if a.truth().is_exact() => return if a.center != 0.0 { b } else { c },
            Ternary::Where if c.is_unknown() => c,
            Ternary::Where => b.including(c.low).including(c.high),
            Ternary::Lerp => {
                let span = Self::binary(Binary::Sub, b, a);
                let from =
                    |end, fraction| Self::binary(Binary::Add, end, Self::binary(Binary::Mul, fraction, span));
                let (from_a, from_b) = (from(a, c), from(b, Self::binary(Binary::Sub, c, Self::exact(1.0))));
                match (c.magnitude() < 0.5, c.nearest(0.0).abs() < 0.5) {
                    (true, _) => from_a,
                    (_, false) => from_b,
                    _ => from_a.including(from_b.low).including(from_b.high),
                }
            }
        };
        Self { center, ..y }
    }

    fn is_nan(self) -> Self {
        let verdict = Self::exact(self.center.is_nan().into());
        if self.is_unknown() { verdict.including(0.0).including(1.0) } else { verdict }
    }

    fn prefix_sums(terms: impl Iterator<Item = Self>) -> impl Iterator<Item = Self> {
        terms.scan(Sum::default(), |sum, term| {
            *sum = sum.plus(term);
            Some(sum.bounds())
        })
    }

    fn sum(terms: impl Iterator<Item = Self>) -> Self {
        terms.fold(Sum::default(), Sum::plus).bounds()
    }

    #[inline]
    fn stored(self, dst: &Encoding, index: &[usize]) -> Interval<[u8; 8]> {
        let value = if dst.dtype == DType::Bool {
            self.truth()
        } else if dst.is_plain {
            self
        } else {
            let [scale, zero_point] =
                [&dst.scale, &dst.zero_point].map(|each| each.at(index).map(|x| x as f32));
            self.quantized(dst.dtype, scale, zero_point)
        };
        value.map(|value| {
            let mut bytes = [0; 8];
            dst.dtype.store(value.into(), &mut bytes);
            bytes
        })
    }
}
