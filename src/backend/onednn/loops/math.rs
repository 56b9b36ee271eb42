//! Transcendental functions and remainders without branches or calls, so that loops over them vectorise. NaN stays NaN.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};
use std::f64::consts as wide;
use std::ops::{Add, Mul};

use crate::op::Unary;

/// Adding this to a number below 2^22 rounds it to an integer, ties to even, and leaves that in the low bits.
pub(super) const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
const WIDE_ROUNDER: f64 = 1.5 * (1_u64 << 52) as f64;

/// Horner's rule. The coefficient of the highest power comes first.
#[inline(always)]
fn polynomial<T: Copy + Add<Output = T> + Mul<Output = T>, const TERMS: usize>(
    coefficients: [T; TERMS],
    x: T,
) -> T {
    coefficients[1..].iter().fold(coefficients[0], |sum, &coefficient| sum * x + coefficient)
}

/// `exp(x)` as a number near 1 and the power of two that multiplies it.
#[inline(always)]
fn exp_in_parts(x: f32, mul_add: impl Fn(f32, f32, f32) -> f32) -> (f32, i32) {
    // ln 2 in two parts, of which the first has few enough bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 8] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let shifted = mul_add(x, LOG2_E, ROUNDER);
    let (whole, exponent) = (shifted - ROUNDER, shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32);
    let rest = mul_add(whole, -LN_2[1], mul_add(whole, -LN_2[0], x));
    (TAYLOR[1..].iter().fold(TAYLOR[0], |sum, &coefficient| mul_add(sum, rest, coefficient)), exponent)
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) as u32) << 23)
}

#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    exp_with(x, unfused)
}

/// A multiply-add for any processor. [`f32::mul_add`] is a slow call where it is not an instruction.
#[inline(always)]
fn unfused(a: f32, b: f32, c: f32) -> f32 {
    a * b + c
}

#[inline(always)]
fn exp_with(x: f32, mul_add: impl Fn(f32, f32, f32) -> f32) -> f32 {
    let (fraction, exponent) = exp_in_parts(Unary::Clip { low: -104.0, high: 89.0 }.apply(x), mul_add);
    // The power of two is applied in two halves, because a single `f32` cannot reach the subnormals or overflow.
    fraction * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))
}

/// `exp(x)` for `x <= 0`, on a processor that fuses multiplies with adds. It gives 0 for a subnormal without computing one,
/// which is very slow on Intel's.
#[inline(always)]
pub(super) fn exp_up_to_zero(x: f32) -> f32 {
    const LOWEST_NORMAL: f32 = -87.336_54;

    // An argument of -88 gives the exponent -127, for which `power_of_two` is 0.
    let (fraction, exponent) = exp_in_parts(if x < LOWEST_NORMAL { -88.0 } else { x }, f32::mul_add);
    fraction * power_of_two(exponent)
}

/// The logarithm of `|x|`, in enough bits that a power's exponent can multiply its error.
#[inline(always)]
fn wide_log(x: f32) -> f64 {
    const ATANH: [f64; 7] = [1.0 / 13.0, 1.0 / 11.0, 1.0 / 9.0, 1.0 / 7.0, 1.0 / 5.0, 1.0 / 3.0, 1.0];
    const ONE: u64 = 1_f64.to_bits();

    // |x| is a power of two times a rest between the roots of 1/2 and of 2. No `f32` is subnormal as an `f64`.
    let size = f64::from(x.abs());
    let biased = (size.to_bits() + (ONE - wide::FRAC_1_SQRT_2.to_bits())) >> 52;
    let rest = f64::from_bits(size.to_bits() + ONE - (biased << 52));
    let exponent = f64::from_bits(WIDE_ROUNDER.to_bits() | biased) - (WIDE_ROUNDER + 1023.0);
    let ratio = (rest - 1.0) / (rest + 1.0);
    let log = exponent * wide::LN_2 + 2.0 * ratio * polynomial(ATANH, ratio * ratio);
    let log = if size < f64::INFINITY { log } else { size };
    if size == 0.0 { f64::NEG_INFINITY } else { log }
}

#[inline(always)]
pub(super) fn log(x: f32) -> f32 {
    let log = wide_log(x) as f32;
    if x < 0.0 { f32::NAN } else { log }
}

/// It works in `f64`, so that a power which `f32` holds, such as `3^5`, is exact.
#[inline(always)]
pub(super) fn pow(base: f32, exponent: f32) -> f32 {
    const TAYLOR: [f64; 10] = [
        1.0 / 362_880.0,
        1.0 / 40_320.0,
        1.0 / 5040.0,
        1.0 / 720.0,
        1.0 / 120.0,
        1.0 / 24.0,
        1.0 / 6.0,
        0.5,
        1.0,
        1.0,
    ];
    let log = (wide_log(base) * f64::from(exponent)).clamp(-110.0, 110.0);
    let shifted = log * wide::LOG2_E + WIDE_ROUNDER;
    let power_of_two = f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52);
    let size = (polynomial(TAYLOR, log - (shifted - WIDE_ROUNDER) * wide::LN_2) * power_of_two) as f32;
    let size = if (exponent == 0.0) | (base.abs() == 1.0) { 1.0 } else { size };

    let is_whole = |x: f32| x.trunc() == x;
    let is_odd = is_whole(exponent) & !is_whole(0.5 * exponent);
    let has_no_root = (base < 0.0) & (base > f32::NEG_INFINITY) & !is_whole(exponent);
    if has_no_root { f32::NAN } else { size.copysign(if is_odd { base } else { 1.0 }) }
}

/// Whether [`fmod`] is exact: `f64` then tells the quotient from the next integer, and holds that integer times `b`.
#[inline(always)]
pub(super) fn suits_fmod(a: f32, b: f32) -> bool {
    (a.abs() < b.abs() * (1 << 28) as f32) & b.is_finite()
}

#[inline(always)]
pub(super) fn fmod(a: f32, b: f32) -> f32 {
    let (dividend, divisor) = (f64::from(a), f64::from(b));
    ((dividend - (dividend / divisor).trunc() * divisor) as f32).copysign(a)
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(super) fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    const TAYLOR: [f32; 8] = [
        -929_569.0 / 638_512_875.0,
        21_844.0 / 6_081_075.0,
        -1382.0 / 155_925.0,
        62.0 / 2835.0,
        -17.0 / 315.0,
        2.0 / 15.0,
        -1.0 / 3.0,
        1.0,
    ];
    // The closed form cancels near zero.
    let (near, far) = (x * polynomial(TAYLOR, x * x), 1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0));
    if x.abs() < 0.5 { near } else { far.copysign(x) }
}

/// The complementary error function of a `z` that is not negative.
#[inline(always)]
fn erfc(z: f32, mul_add: impl Fn(f32, f32, f32) -> f32) -> f32 {
    // A least-squares fit of erfc(z) exp(z^2) / t in t = 1 / (1 + z / 2), within 2e-7 for z up to 10.5.
    const FIT: [f32; 10] = [
        0.005_368_731_5,
        -0.088_792_35,
        0.355_152_82,
        -0.581_244_5,
        0.355_299_3,
        -0.067_013_12,
        0.216_084_45,
        0.240_395_05,
        0.282_677_26,
        0.282_072_3,
    ];
    let t = 1.0 / mul_add(0.5, z, 1.0);
    t * FIT[1..].iter().fold(FIT[0], |sum, &coefficient| mul_add(sum, t, coefficient))
        * exp_with(-z * z, mul_add)
}

#[inline(always)]
pub(super) fn erf(x: f32) -> f32 {
    const TAYLOR: [f32; 8] =
        [-1.0 / 75_600.0, 1.0 / 9360.0, -1.0 / 1320.0, 1.0 / 216.0, -1.0 / 42.0, 0.1, -1.0 / 3.0, 1.0];
    // The complement cancels near zero.
    let (near, far) = (FRAC_2_SQRT_PI * x * polynomial(TAYLOR, x * x), 1.0 - erfc(x.abs(), unfused));
    if x.abs() < 0.75 { near } else { far.copysign(x) }
}

#[inline(always)]
pub(super) fn gelu(x: f32) -> f32 {
    gelu_with(x, unfused)
}

/// [`gelu`] on a processor that fuses multiplies with adds.
#[inline(always)]
pub(super) fn fused_gelu(x: f32) -> f32 {
    gelu_with(x, f32::mul_add)
}

#[inline(always)]
fn gelu_with(x: f32, mul_add: impl Fn(f32, f32, f32) -> f32) -> f32 {
    let tail = 0.5 * erfc(x.abs() * FRAC_1_SQRT_2, mul_add);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
pub(super) fn gelu_tanh(x: f32) -> f32 {
    // (1 + tanh(u)) / 2 is sigmoid(2 u).
    x / (1.0 + exp(-2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x)))
}

#[cfg(test)]
mod tests {
    use super::*;

    type Pair = (fn(f32) -> f32, fn(f64) -> f64);

    fn sweep() -> impl Iterator<Item = f32> {
        (-8700..8700).map(|step| step as f32 * 0.01001).flat_map(|x| [x, x / 100.0, x * 1e-9])
    }

    #[test]
    fn functions_are_within_four_units_in_the_last_place() {
        let pairs: [Pair; 4] =
            [(exp, f64::exp), (erf, libm::erf), (tanh, f64::tanh), (sigmoid, |x| 1.0 / (1.0 + (-x).exp()))];
        for (ours, exact) in pairs {
            for x in sweep() {
                let expected = exact(x.into());
                assert!((f64::from(ours(x)) - expected).abs() <= 2.4e-7 * expected.abs(), "at {x}");
            }
        }
    }

    /// Every pair of edge values, random bits, and random numbers of ordinary size.
    fn pairs() -> impl Iterator<Item = (f32, f32)> {
        let sizes =
            [0.0, 1e-45, 1e-39, 0.1, 0.5, 1.0, 2.0, 3.0, 16_777_215.0, f32::MAX, f32::INFINITY, f32::NAN];
        let edges = move || sizes.into_iter().flat_map(|x| [x, -x]);
        let mut rng = fastrand::Rng::with_seed(0);
        let random = (0..50_000).flat_map(move |_| {
            let [a, b] = [(); 2].map(|()| f32::from_bits(rng.u32(..)));
            let [x, y] = [(); 2].map(|()| 40.0 * rng.f32() - 20.0);
            [(a, b), (x, y), (x, y.round()), (y * (1e7 * x).round(), y), (1.0 + 1e-6 * x, 1e5 * y)]
        });
        edges().flat_map(move |a| edges().map(move |b| (a, b))).chain(random)
    }

    /// Whether they have one sign, and at most so many floats from one to the other.
    fn is_within(steps: u32, found: f32, expected: f32) -> bool {
        if expected.is_nan() { found.is_nan() } else { found.to_bits().abs_diff(expected.to_bits()) <= steps }
    }

    #[test]
    fn powers_and_logarithms_are_within_one_unit_and_small_whole_powers_exact() {
        for (a, b) in pairs() {
            assert!(
                is_within(1, pow(a, b), f64::from(a).powf(b.into()) as f32),
                "{a} ^ {b} is {}",
                pow(a, b)
            );
            assert!(is_within(1, log(a), f64::from(a).ln() as f32), "log({a}) is {}", log(a));
        }
        for (base, exponent) in (-15..=15_i32).flat_map(|base| (0..=6).map(move |exponent| (base, exponent)))
        {
            assert_eq!(pow(base as f32, exponent as f32), base.pow(exponent) as f32);
        }
    }

    #[test]
    fn fmod_is_exact_where_it_suits() {
        let suited: Vec<_> = pairs().filter(|&(a, b)| suits_fmod(a, b)).collect();
        assert!(suited.len() > 200_000);
        for (a, b) in suited {
            assert!(is_within(0, fmod(a, b), a % b), "{a} % {b} is {}", fmod(a, b));
        }
    }

    #[test]
    fn the_short_exp_is_as_close_and_flushes_subnormals() {
        let edge = (-50..50).map(|step| f32::MIN_POSITIVE.ln() + step as f32 * 4e-6);
        for x in sweep().chain(edge).chain([-1e4, f32::MIN, f32::NEG_INFINITY]).filter(|&x| x <= 0.0) {
            let expected = Some(f64::from(x).exp()).filter(|&exact| exact >= f32::MIN_POSITIVE.into());
            let expected = expected.unwrap_or(0.0);
            assert!((f64::from(exp_up_to_zero(x)) - expected).abs() <= 2.4e-7 * expected, "at {x}");
        }
        assert!(exp_up_to_zero(f32::NAN).is_nan());
    }

    #[test]
    fn gelu_is_within_four_units_of_its_argument() {
        for x in sweep() {
            let expected = 0.5 * f64::from(x) * libm::erfc(-f64::from(x) / 2_f64.sqrt());
            for ours in [gelu, fused_gelu] {
                assert!((f64::from(ours(x)) - expected).abs() <= 2.4e-7 * f64::from(x.abs()), "at {x}");
            }
        }
    }

    #[test]
    fn edge_values_are_those_of_the_definitions() {
        let functions =
            [Unary::Exp, Unary::Sigmoid, Unary::Silu, Unary::Tanh, Unary::Gelu, Unary::GeluTanh, Unary::Erf];
        for (function, ours) in functions.into_iter().zip([exp, sigmoid, silu, tanh, gelu, gelu_tanh, erf]) {
            for x in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e30, -1e30, 0.0] {
                let (found, expected) = (ours(x), function.apply(x));
                assert!(
                    found == expected || found.is_nan() && expected.is_nan(),
                    "{function:?}({x}) is {found}"
                );
            }
        }
    }
}
