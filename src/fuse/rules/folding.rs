//! When constants may be combined ahead of time: only where no digits cancel and nothing overflows.

use std::ops::Range;

/// Adding a constant this large rounds the sum to a multiple of 2^-11 or coarser. Models rely on that: adding and
/// then subtracting 1.5 * 2^23 rounds to a whole number.
const LARGE_ADDEND: f64 = 4096.0;

/// How many times smaller than its terms a folded bias may be.
const MAX_CANCELLATION: f64 = 16.0;

/// The scales that are normal in `f32`, and leave any 32-bit sum finite.
const SAFE_SCALES: Range<f64> = f32::MIN_POSITIVE as f64..f32::MAX as f64 / u32::MAX as f64;

/// Whether `(x + a) + b` may become `x + (a + b)`, given `[a, b]` for each channel.
///
/// Cancellation is judged over all channels together. A few channels of any batch norm cancel by chance, and their
/// error is still small beside the tensor's values.
pub(super) fn can_fold_addends(channels: impl Iterator<Item = [f64; 2]>) -> bool {
    let (mut largest_term, mut largest_sum) = (0_f64, 0_f64);
    for [a, b] in channels {
        if !(is_small_addend(a) && is_small_addend(b)) {
            return false;
        }
        largest_term = largest_term.max(a.abs()).max(b.abs());
        largest_sum = largest_sum.max((a + b).abs());
    }
    largest_term <= MAX_CANCELLATION * largest_sum
}

/// Whether `(x * scale + bias) * factor` may become `x * (scale * factor) + bias * factor`.
pub(super) fn can_fold_factor([scale, bias]: [f64; 2], factor: f64) -> bool {
    let is_safe = |value: f64| SAFE_SCALES.contains(&value.abs());
    is_safe(factor) && is_small_addend(bias) && (scale == 0.0 || (is_safe(scale) && is_safe(scale * factor)))
}

fn is_small_addend(value: f64) -> bool {
    value.abs() < LARGE_ADDEND
}
