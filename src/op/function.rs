//! The scalar definition of each pointwise function. Edge values follow PyTorch.
//!
//! They are always inlined, so that a loop over one known function keeps only its match arm and can be vectorised.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use half::{bf16, f16};

use super::{Binary, Ternary, Unary};
use crate::tensor::DType;

impl Unary {
    #[inline(always)]
    pub(crate) fn apply(self, x: f32) -> f32 {
        match self {
            Self::Relu => clip(x, 0.0, f32::INFINITY),
            Self::Clip { low, high } => clip(x, low, high),
            Self::LeakyRelu { .. } if x > 0.0 => x,
            Self::LeakyRelu { slope } => slope * x,
            Self::HardSigmoid { alpha, beta } => clip(alpha * x + beta, 0.0, 1.0),
            Self::HardSwish => x * clip(x / 6.0 + 0.5, 0.0, 1.0),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Tanh => x.tanh(),
            Self::Silu => x / (1.0 + (-x).exp()),
            Self::Gelu => 0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2)),
            Self::GeluTanh => {
                let inner = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x);
                0.5 * x * (1.0 + inner.tanh())
            }
            Self::Linear { alpha, beta } => alpha * x + beta,
            Self::Requantize(dtype, quant) => quant.dequantize(quant.quantize(x, dtype)),
            Self::Narrow(DType::F16) => f16::from_f32(x).into(),
            Self::Narrow(DType::BF16) => bf16::from_f32(x).into(),
            Self::Narrow(_) => x,
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::Exp => x.exp(),
            Self::Log => x.ln(),
            Self::Sqrt => x.sqrt(),
            Self::Erf => libm::erff(x),
            Self::Floor => x.floor(),
            Self::Ceil => x.ceil(),
            Self::Round => x.round_ties_even(),
            Self::Trunc => x.trunc(),
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
            Self::Atan => x.atan(),
        }
    }

    /// For the functions that [work on integers](super::PostOp::works_on_integers). Overflow wraps.
    #[inline(always)]
    pub(crate) fn apply_integer(self, x: i64) -> i64 {
        match self {
            Self::Relu => x.max(0),
            Self::Neg => x.wrapping_neg(),
            Self::Abs => x.wrapping_abs(),
            _ => unreachable!("{self:?} has no integer meaning"),
        }
    }
}

impl Binary {
    #[inline(always)]
    pub(crate) fn apply(self, a: f32, b: f32) -> f32 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Min if a < b || a.is_nan() => a,
            Self::Max if a > b || a.is_nan() => a,
            Self::Min | Self::Max => b,
            Self::Pow => a.powf(b),
            Self::Remainder | Self::Fmod | Self::FloorDivide => self.given_fmod(a, b, a % b),
            Self::BitAnd | Self::BitOr | Self::BitXor => unreachable!("{self:?} has no float meaning"),
            _ => self.holds(a, b).into(),
        }
    }

    /// Finishes a function that is derived from `fmod = a % b`. Vectorised loops compute that remainder themselves.
    #[inline(always)]
    pub(crate) fn given_fmod(self, a: f32, b: f32, fmod: f32) -> f32 {
        match self {
            Self::Remainder if signs_differ(fmod, b) => fmod + b,
            Self::Remainder | Self::Fmod => fmod,
            Self::FloorDivide => floor_divide(a, b, fmod),
            _ => unreachable!("{self:?} leaves no remainder"),
        }
    }

    /// For the functions that [work on integers](super::PostOp::works_on_integers). Overflow wraps.
    #[inline(always)]
    pub(crate) fn apply_integer(self, a: i64, b: i64) -> i64 {
        match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Div | Self::Remainder | Self::FloorDivide | Self::Fmod if b == 0 => 0,
            Self::Remainder if signs_differ(a.wrapping_rem(b), b) => a.wrapping_rem(b) + b,
            Self::Remainder | Self::Fmod => a.wrapping_rem(b),
            Self::FloorDivide if signs_differ(a.wrapping_rem(b), b) => a.wrapping_div(b) - 1,
            Self::FloorDivide | Self::Div => a.wrapping_div(b),
            Self::BitAnd => a & b,
            Self::BitOr => a | b,
            Self::BitXor => a ^ b,
            _ => self.holds(a, b).into(),
        }
    }

    /// Whether it is a comparison or a logical function, which gives 1 or 0.
    pub(crate) fn is_predicate(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Gt | Self::Lt | Self::Ge | Self::Le | Self::And | Self::Or)
    }

    #[inline(always)]
    fn holds<T: PartialOrd + Default>(self, a: T, b: T) -> bool {
        match self {
            Self::Eq => a == b,
            Self::Ne => a != b,
            Self::Gt => a > b,
            Self::Lt => a < b,
            Self::Ge => a >= b,
            Self::Le => a <= b,
            Self::And => a != T::default() && b != T::default(),
            Self::Or => a != T::default() || b != T::default(),
            _ => unreachable!("{self:?} is not a predicate"),
        }
    }
}

impl Ternary {
    #[inline(always)]
    pub(crate) fn apply(self, a: f32, b: f32, c: f32) -> f32 {
        match self {
            Self::Where if a != 0.0 => b,
            Self::Where => c,
            Self::Lerp => {
                let (from, fraction) = if c.abs() < 0.5 { (a, c) } else { (b, c - 1.0) };
                from + fraction * (b - a)
            }
        }
    }

    /// For the functions that [work on integers](super::PostOp::works_on_integers).
    #[inline(always)]
    pub(crate) fn apply_integer(self, a: i64, b: i64, c: i64) -> i64 {
        match self {
            Self::Where if a != 0 => b,
            Self::Where => c,
            Self::Lerp => unreachable!("{self:?} has no integer meaning"),
        }
    }
}

/// Unlike `f32::max` and `f32::min`, it keeps NaN.
#[inline]
fn clip(x: f32, low: f32, high: f32) -> f32 {
    let raised = if x < low { low } else { x };
    if raised > high { high } else { raised }
}

/// Whether a truncating division left a remainder on the other side of zero from the divisor.
#[inline]
fn signs_differ<T: PartialOrd + Default>(remainder: T, divisor: T) -> bool {
    remainder != T::default() && (remainder < T::default()) != (divisor < T::default())
}

/// `(a / b).floor()` would be one too high where the quotient rounds up to an integer, as in `1 / 0.1`.
#[inline(always)]
fn floor_divide(a: f32, b: f32, remainder: f32) -> f32 {
    if b == 0.0 {
        return a / b;
    }
    let nearly_whole = (a - remainder) / b - f32::from(signs_differ(remainder, b));
    let below = nearly_whole.floor();
    if nearly_whole == 0.0 { 0_f32.copysign(a / b) } else { below + f32::from(nearly_whole - below > 0.5) }
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::*;
    use crate::tensor::Quant;

    const INF: f32 = f32::INFINITY;
    const NAN: f32 = f32::NAN;

    /// Each function at -1.5 and at 2.5.
    const KNOWN: [(Unary, [f32; 2]); 22] = [
        (Unary::Relu, [0.0, 2.5]),
        (Unary::Clip { low: -1.0, high: 2.0 }, [-1.0, 2.0]),
        (Unary::LeakyRelu { slope: 0.1 }, [-0.15, 2.5]),
        (Unary::HardSigmoid { alpha: 0.25, beta: 0.5 }, [0.125, 1.0]),
        (Unary::HardSwish, [-0.375, 2.291_666_7]),
        (Unary::Sigmoid, [0.182_425_52, 0.924_141_8]),
        (Unary::Tanh, [-0.905_148_27, 0.986_614_3]),
        (Unary::Silu, [-0.273_638_28, 2.310_354_5]),
        (Unary::Gelu, [-0.100_210_8, 2.484_475_9]),
        (Unary::GeluTanh, [-0.100_428_42, 2.484_915_7]),
        (Unary::Linear { alpha: 2.0, beta: 1.0 }, [-2.0, 6.0]),
        (Unary::Neg, [1.5, -2.5]),
        (Unary::Abs, [1.5, 2.5]),
        (Unary::Exp, [0.223_130_17, 12.182_494]),
        (Unary::Erf, [-0.966_105_16, 0.999_593]),
        (Unary::Floor, [-2.0, 2.0]),
        (Unary::Ceil, [-1.0, 3.0]),
        (Unary::Round, [-2.0, 2.0]),
        (Unary::Trunc, [-1.0, 2.0]),
        (Unary::Sin, [-0.997_495, 0.598_472_1]),
        (Unary::Cos, [0.070_737_2, -0.801_143_6]),
        (Unary::Atan, [-0.982_793_7, 1.190_29]),
    ];

    #[test]
    fn unary_functions_have_their_known_values_and_keep_nan() {
        for (function, [negative, positive]) in KNOWN {
            assert_relative_eq!(function.apply(-1.5), negative, max_relative = 1e-6);
            assert_relative_eq!(function.apply(2.5), positive, max_relative = 1e-6);
            assert!(function.apply(NAN).is_nan(), "{function:?}");
        }
        assert_eq!([1.0, 0.0].map(|x| Unary::Log.apply(x)), [0.0, -INF]);
        assert_eq!(Unary::Sqrt.apply(6.25), 2.5);
    }

    #[test]
    fn roundings_send_ties_to_even() {
        let requantize = Unary::Requantize(DType::U8, Quant::new(0.5, 1));
        assert_eq!([0.25, 0.75, -9.0, 999.0, NAN].map(|x| requantize.apply(x)), [0.0, 1.0, -0.5, 127.0, 0.0]);
        assert_eq!([257.0, 259.0].map(|x| Unary::Narrow(DType::BF16).apply(x)), [256.0, 260.0]);
        assert_eq!([2049.0, 7e4].map(|x| Unary::Narrow(DType::F16).apply(x)), [2048.0, INF]);
    }

    #[test]
    fn divisions_have_pythons_and_cs_signs() {
        let pairs = [(7, 2), (-7, 2), (7, -2), (-7, -2), (6, -2)];
        for (function, expected) in [
            (Binary::Remainder, [1, 1, -1, -1, 0]),
            (Binary::FloorDivide, [3, -4, -4, 3, -3]),
            (Binary::Fmod, [1, -1, 1, -1, 0]),
        ] {
            assert_eq!(pairs.map(|(a, b)| function.apply_integer(a, b)), expected);
            assert_eq!(pairs.map(|(a, b)| function.apply(a as f32, b as f32)), expected.map(|x| x as f32));
            assert_eq!(function.apply_integer(7, 0), 0);
        }
        assert_eq!(pairs.map(|(a, b)| Binary::Div.apply_integer(a, b)), [3, -3, -3, 3, -3]);
        assert_eq!(Binary::FloorDivide.apply_integer(i64::MIN, -1), i64::MIN);
    }

    #[test]
    fn edge_values_follow_pytorch() {
        for (function, a, b, expected) in [
            (Binary::FloorDivide, 1.0, 0.1, 9.0),
            (Binary::FloorDivide, -1.0, 0.0, -INF),
            (Binary::FloorDivide, -1.0, INF, -1.0),
            (Binary::Remainder, -1.0, INF, INF),
            (Binary::Remainder, 1.0, 0.0, NAN),
            (Binary::Div, 0.0, 0.0, NAN),
            (Binary::Max, NAN, 1.0, NAN),
            (Binary::Max, 1.0, NAN, NAN),
            (Binary::Min, NAN, 1.0, NAN),
            (Binary::Min, 1.0, NAN, NAN),
            (Binary::Pow, -2.0, 3.0, -8.0),
            (Binary::Pow, -2.0, 0.5, NAN),
            (Binary::Pow, NAN, 0.0, 1.0),
            (Binary::Ne, NAN, NAN, 1.0),
            (Binary::Ge, NAN, NAN, 0.0),
            (Binary::And, NAN, -2.0, 1.0),
            (Binary::Or, 0.0, -0.0, 0.0),
        ] {
            let found = function.apply(a, b);
            assert!(
                found == expected || found.is_nan() && expected.is_nan(),
                "{function:?}({a}, {b}): {found}"
            );
        }
    }

    #[test]
    fn ternary_functions_read_their_terms_in_order() {
        assert_eq!([NAN, 0.0].map(|a| Ternary::Where.apply(a, 2.0, 3.0)), [2.0, 3.0]);
        assert_eq!([-1, 0].map(|a| Ternary::Where.apply_integer(a, 2, 3)), [2, 3]);
        assert_eq!(Ternary::Lerp.apply(2.0, 6.0, 0.25), 3.0);
    }
}
