//! The scale and zero point of a dynamic quantization, in one pass over the tensor.

use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};

use super::frame::{BLOCK, Frame, GRAIN, Loop, blocks};
use super::lane::Lane;
use super::simd::vectorised;
use super::strided::Strided;
use crate::op::Operand;
use crate::tensor::{DType, Quant};

pub(in super::super) struct Range {
    src: Strided,
    /// The source, the scale and the zero point.
    tensors: [Operand; 3],
}

impl Range {
    pub fn new(src: &Operand, [scale, zero_point]: [Operand; 2]) -> Self {
        let tensors = [src.clone(), scale, zero_point];
        Self { src: Strided::in_memory_order(src), tensors }
    }
}

impl Loop for Range {
    fn tensors(&self) -> &[Operand] {
        &self.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let results = [1, 2].map(|at| frame.address(&self.tensors[at].source));
        // SAFETY: the caller vouches for the source and for both results.
        unsafe { Extremes::of(&self.src, frame).store(results) };
    }
}

/// The bits of the lowest and the highest of 0 and the floats that any thread has included.
///
/// The lowest negative float has the greatest bits as an unsigned integer, and the highest positive one as a signed
/// integer. So two integer maxima give the range, and they keep a NaN, on the side of its sign.
#[derive(Default)]
pub(super) struct Extremes(AtomicU32, AtomicI32);

impl Extremes {
    /// The extremes of a tensor's stored values.
    ///
    /// # Safety
    /// The frame gives the tensor's address.
    pub unsafe fn of(tensor: &Strided, frame: &Frame<'_>) -> Self {
        let extremes = Self::default();
        frame.threads.share(tensor.len(), GRAIN, &|elements| {
            let mut values = [0.0; BLOCK];
            for block in blocks(elements, BLOCK) {
                let values = &mut values[..block.len()];
                // SAFETY: these are elements of the tensor, and the caller vouches for its address.
                unsafe { f32::load(tensor, Quant::IDENTITY, frame, block.start, values) };
                extremes.include(values);
            }
        });
        extremes
    }

    /// The larger magnitude of the two, or NaN if either is. Magnitudes are ordered as their bits are.
    pub fn magnitude(self) -> f32 {
        f32::from_bits((self.0.into_inner() & i32::MAX as u32).max(self.1.into_inner() as u32))
    }

    pub fn include(&self, values: &[f32]) {
        let known = (self.0.load(Relaxed), self.1.load(Relaxed));
        let widen = |(low, high): (u32, i32), x: &f32| (low.max(x.to_bits()), high.max(x.to_bits() as i32));
        let found = vectorised!(values.iter().fold(known, widen));
        // Few blocks widen the range, so the threads seldom contend for the cache line.
        if found != known {
            self.0.fetch_max(found.0, Relaxed);
            self.1.fetch_max(found.1, Relaxed);
        }
    }

    /// # Safety
    /// The addresses are those of an `f32` and a `u8`.
    pub unsafe fn store(self, [scale_address, zero_point_address]: [usize; 2]) {
        let low = f32::from_bits(self.0.into_inner().max((-0_f32).to_bits()));
        let high = f32::from_bits(self.1.into_inner() as u32);
        let scale = if high == low { 1.0 } else { (high - low) / 255.0 };
        // SAFETY: the conditions are this function's own.
        unsafe {
            (scale_address as *mut f32).write(scale);
            (zero_point_address as *mut u8).write(Quant::new(scale, 0).quantize(-low, DType::U8) as u8);
        }
    }
}
