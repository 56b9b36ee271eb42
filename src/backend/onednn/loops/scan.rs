//! Looking for the values that oneDNN's functions mishandle: they turn NaN into a number.

use std::sync::atomic::{AtomicU32, Ordering};

use super::frame::{BLOCK, Frame, GRAIN, blocks};
use super::lane::Lane;
use super::simd::vectorised;
use super::strided::Strided;
use crate::op::Operand;
use crate::tensor::Quant;

/// Lowering reckons with run-time floats up to this size when it proves that nothing overflows into a NaN.
pub(in super::super) const MAX_MAGNITUDE: f32 = 4e9;

pub(in super::super) struct Scan {
    pub tensors: Vec<Operand>,
    walks: Vec<Strided>,
    limit: f32,
}

impl Scan {
    pub fn new(tensors: Vec<Operand>) -> Self {
        let walks = tensors
            .iter()
            .map(|each| Strided::new(&each.source, &each.desc, &each.desc.memory_order()))
            .collect();
        Self { tensors, walks, limit: MAX_MAGNITUDE }
    }

    /// With another limit than [`MAX_MAGNITUDE`].
    pub fn up_to(self, limit: f32) -> Self {
        Self { limit, ..self }
    }

    /// Whether no element is NaN or larger than the limit.
    ///
    /// # Safety
    /// The frame gives each tensor's address.
    pub unsafe fn is_tame(&self, frame: &Frame<'_>) -> bool {
        // SAFETY: the conditions are this function's own.
        unsafe { self.largest_magnitude(frame) <= self.limit }
    }

    /// # Safety
    /// As for [`is_tame`](Self::is_tame).
    unsafe fn largest_magnitude(&self, frame: &Frame<'_>) -> f32 {
        // Magnitudes are ordered as their bits are, with NaN above infinity.
        let largest = AtomicU32::new(0);
        for (tensor, walk) in self.tensors.iter().zip(&self.walks) {
            let len = tensor.desc.len();
            frame.threads.share(len, GRAIN, &|elements| {
                let (mut values, mut found) = ([0.0; BLOCK], 0);
                for block in blocks(elements, BLOCK) {
                    let values = &mut values[..block.len()];
                    // SAFETY: these are elements of the tensor, and the caller vouches for its address.
                    unsafe { f32::load(walk, Quant::IDENTITY, frame, block.start, values) };
                    found = vectorised!(values.iter().map(|x| x.abs().to_bits()).fold(found, u32::max));
                }
                largest.fetch_max(found, Ordering::Relaxed);
            });
        }
        f32::from_bits(largest.into_inner())
    }
}

/// The largest magnitude among a constant's stored values, or NaN if it has one.
pub(in super::super) fn largest_magnitude(frame: &Frame<'_>, constant: &Operand) -> Option<f32> {
    // SAFETY: a constant brings its own memory.
    constant.as_constant().map(|_| unsafe { Scan::new(vec![constant.clone()]).largest_magnitude(frame) })
}
