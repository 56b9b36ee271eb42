//! The algebra of scales, offsets and clamps, which compose without costing an instruction each.

use super::chain::Value;

/// The affine form `clamp(sum of factor * value + offset, low, high)`, for which no instruction has been emitted yet.
#[derive(Clone, Debug)]
pub(super) struct Affine {
    pub terms: Vec<(Value, f64)>,
    pub offset: f64,
    pub low: f64,
    pub high: f64,
    /// Whether it is known not to be NaN, so that quantizing it needs no check.
    pub never_nan: bool,
}

impl Affine {
    pub(super) fn of(value: Value, never_nan: bool) -> Self {
        Self { terms: vec![(value, 1.0)], never_nan, ..Self::constant(0.0) }
    }

    pub(super) fn constant(offset: f64) -> Self {
        Self {
            terms: Vec::new(),
            offset,
            low: f64::NEG_INFINITY,
            high: f64::INFINITY,
            never_nan: offset.is_finite(),
        }
    }

    pub(super) fn as_any_constant(&self) -> Option<f64> {
        self.terms.is_empty().then(|| self.offset.clamp(self.low, self.high))
    }

    /// Its value, if it is a finite constant. Infinities and NaN do not obey the algebra.
    pub(super) fn as_constant(&self) -> Option<f64> {
        self.as_any_constant().filter(|constant| constant.is_finite())
    }

    /// The position of the load that it is, if nothing has been applied to that.
    pub(super) fn as_load(&self) -> Option<usize> {
        match self.terms[..] {
            [(Value::Load(load), 1.0)] if self.offset == 0.0 && !self.is_clamped() => Some(load),
            _ => None,
        }
    }

    pub(super) fn is_clamped(&self) -> bool {
        (self.low, self.high) != (f64::NEG_INFINITY, f64::INFINITY)
    }

    pub(super) fn clamped(self, low: f64, high: f64) -> Self {
        Self { low: self.low.clamp(low, high), high: self.high.clamp(low, high), ..self }
    }

    /// Drops the bounds that a later saturation to `low..=high` makes redundant.
    pub(super) fn saturating_at(self, low: f64, high: f64) -> Self {
        Self {
            low: if self.low <= low { f64::NEG_INFINITY } else { self.low },
            high: if self.high >= high { f64::INFINITY } else { self.high },
            ..self
        }
    }

    /// `None` if a folded constant would come near the limits of `f32`.
    pub(super) fn scaled(&self, factor: f64) -> Option<Self> {
        if factor == 1.0 {
            return Some(self.clone());
        }
        let (from, to) = (self.low * factor, self.high * factor);
        let terms = self.terms.iter().map(|&(value, own)| (value, own * factor)).collect();
        let scaled =
            Self { terms, offset: self.offset * factor, low: from.min(to), high: from.max(to), ..*self };
        (is_moderate(factor) && scaled.is_moderate()).then_some(scaled)
    }

    /// Whether it must be computed before `other` is added, because folding the sum would skip a rounding that can
    /// matter. In `(x + c) - c` a large `c` rounds `x`, and models rely on that.
    pub(super) fn rounds_before_adding(&self, other: &Self) -> bool {
        let cancels = (self.offset + other.offset).abs() < self.offset.abs();
        !self.terms.is_empty() && cancels || self.terms.len() > 1 && !self.never_nan
    }

    /// A stricter test, for folding any further constant into it. An offset may cancel a value's leading digits or
    /// round away its last ones, and a product that `factor` would shrink may have overflowed.
    pub(super) fn must_round_before(&self, factor: f64) -> bool {
        self.terms.iter().any(|&(_, own)| self.offset != 0.0 || own.abs() > 1.0 && factor.abs() < 1.0)
    }

    /// `None` if the sum has no such form, as when a term would have to be added outside a clamp.
    pub(super) fn plus(&self, other: &Self) -> Option<Self> {
        let sum = match (self.as_constant(), other.as_constant()) {
            (_, Some(shift)) => self.shifted(shift),
            (Some(shift), _) => other.shifted(shift),
            _ if self.is_clamped() || other.is_clamped() => return None,
            _ => Self {
                terms: [&self.terms[..], &other.terms].concat(),
                offset: self.offset + other.offset,
                never_nan: self.never_nan && other.never_nan,
                ..*self
            },
        };
        sum.is_moderate().then_some(sum)
    }

    fn shifted(&self, shift: f64) -> Self {
        Self { offset: self.offset + shift, low: self.low + shift, high: self.high + shift, ..self.clone() }
    }

    fn is_moderate(&self) -> bool {
        self.terms.iter().all(|&(_, factor)| is_moderate(factor))
            && (self.offset == 0.0 || is_moderate(self.offset))
    }
}

/// Whether a folded constant is far enough from the ends of `f32` to stand for the steps that it replaces.
fn is_moderate(constant: f64) -> bool {
    (1e-18..1e18).contains(&constant.abs())
}
