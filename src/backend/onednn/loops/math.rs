//! Transcendental functions without branches or calls, so that loops over them vectorise. NaN stays NaN.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use crate::op::Unary;

/// Adding this to a number below 2^22 rounds it to an integer, ties to even, and leaves that in the low bits.
pub(super) const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// The highest power's coefficient comes first.
#[inline(always)]
fn polynomial<const TERMS: usize>(coefficients: [f32; TERMS], x: f32) -> f32 {
    coefficients[1..].iter().fold(coefficients[0], |sum, coefficient| sum * x + coefficient)
}

#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // ln 2 in two parts, of which the first has few enough bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 8] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let x = Unary::Clip { low: -104.0, high: 89.0 }.apply(x);
    let shifted = x * LOG2_E + ROUNDER;
    let (whole, exponent) = (shifted - ROUNDER, shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32);
    let rest = x - whole * LN_2[0] - whole * LN_2[1];
    // Two factors reach the subnormals and infinity, which one cannot.
    let power_of_two = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
    polynomial(TAYLOR, rest) * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))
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

#[inline(always)]
pub(super) fn gelu(x: f32) -> f32 {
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
    let z = x.abs() * FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.5 * z);
    let tail = 0.5 * t * polynomial(FIT, t) * exp(-z * z);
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
        let pairs: [Pair; 3] = [(exp, f64::exp), (tanh, f64::tanh), (sigmoid, |x| 1.0 / (1.0 + (-x).exp()))];
        for (ours, exact) in pairs {
            for x in sweep() {
                let expected = exact(x.into());
                assert!((f64::from(ours(x)) - expected).abs() <= 2.4e-7 * expected.abs(), "at {x}");
            }
        }
    }

    #[test]
    fn gelu_is_within_four_units_of_its_argument() {
        for x in sweep() {
            let expected = 0.5 * f64::from(x) * libm::erfc(-f64::from(x) / 2_f64.sqrt());
            assert!((f64::from(gelu(x)) - expected).abs() <= 2.4e-7 * f64::from(x.abs()), "at {x}");
        }
    }

    #[test]
    fn edge_values_are_those_of_the_definitions() {
        let functions = [Unary::Exp, Unary::Sigmoid, Unary::Silu, Unary::Tanh, Unary::Gelu, Unary::GeluTanh];
        for (function, ours) in functions.into_iter().zip([exp, sigmoid, silu, tanh, gelu, gelu_tanh]) {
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
