use super::DType;
use crate::error::{Result, ensure};

/// One scale and zero point for a whole tensor: `real = (stored - zero_point) * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quant {
    /// The real size of one step.
    pub scale: f32,
    /// The stored value of a real 0.
    pub zero_point: i32,
}

impl Quant {
    /// A scale of 1 and a zero point of 0, so that stored values equal real values.
    pub const IDENTITY: Self = Self::new(1.0, 0);

    /// A scale and a zero point.
    pub const fn new(scale: f32, zero_point: i32) -> Self {
        Self { scale, zero_point }
    }

    /// The rounding rule: ties go to even, the result saturates once, and NaN becomes the zero point.
    ///
    /// ```
    /// use qfuse::{DType, Quant};
    /// let half = Quant::new(0.5, 0);
    /// assert_eq!([0.25, 0.75, 1.25, 1.75, 99.0].map(|x| half.quantize(x, DType::S8)), [0, 2, 2, 4, 127]);
    /// ```
    #[inline]
    pub fn quantize(self, real: f32, dtype: DType) -> i32 {
        let stored = ((real / self.scale).round_ties_even() as i32).saturating_add(self.zero_point);
        match dtype {
            DType::S8 => stored.clamp(-128, 127),
            DType::U8 => stored.clamp(0, 255),
            _ => stored,
        }
    }

    /// The real value of a stored one.
    #[inline]
    pub fn dequantize(self, stored: i32) -> f32 {
        (i64::from(stored) - i64::from(self.zero_point)) as f32 * self.scale
    }

    /// Fails unless values can be quantized to `dtype` with this scale and zero point.
    pub(crate) fn check_as_target(self, dtype: DType) -> Result<()> {
        let Self { scale, zero_point } = self;
        ensure!(dtype.is_int8(), "only s8 and u8 are quantized to, not {dtype}");
        ensure!(scale.is_normal(), "the scale is {scale:?}; it must be finite and not zero or subnormal");
        ensure!(
            dtype.range().is_some_and(|range| range.contains(&zero_point.into())),
            "the zero point {zero_point} is outside {dtype}"
        );
        Ok(())
    }
}
