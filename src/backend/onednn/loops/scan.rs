//! Scans run-time floats for NaN and huge values, which oneDNN's clamps and activations would turn into numbers.

use super::frame::Frame;
use super::range::Extremes;
use super::strided::Strided;
use crate::op::Operand;

/// The magnitude that lowering assumes for run-time floats when it proves that nothing overflows into a NaN.
pub(in super::super) const MAX_MAGNITUDE: f32 = 4e9;

pub(in super::super) struct Scan {
    pub tensors: Vec<Operand>,
    readers: Vec<Strided>,
    limit: f32,
}

impl Scan {
    pub fn new(tensors: Vec<Operand>, limit: f32) -> Self {
        Self { readers: tensors.iter().map(Strided::in_memory_order).collect(), tensors, limit }
    }

    /// Whether no element is NaN or larger in magnitude than the limit.
    ///
    /// # Safety
    /// The frame gives each tensor's address.
    pub unsafe fn is_in_range(&self, frame: &Frame<'_>) -> bool {
        // SAFETY: the conditions are this function's own.
        self.readers.iter().all(|tensor| unsafe { Extremes::of(tensor, frame) }.magnitude() <= self.limit)
    }
}

/// The largest magnitude among a constant's stored values, or NaN if it has one.
pub(in super::super) fn largest_magnitude(frame: &Frame<'_>, constant: &Operand) -> Option<f32> {
    constant.as_constant()?;
    // SAFETY: a constant brings its own memory.
    Some(unsafe { Extremes::of(&Strided::in_memory_order(constant), frame) }.magnitude())
}
