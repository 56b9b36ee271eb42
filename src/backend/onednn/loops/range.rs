//! The scale and zero point of a dynamic quantization, in one pass over the tensor.

use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};

use super::frame::{BLOCK, Frame, GRAIN, blocks};
use super::lane::Lane;
use super::simd::vectorised;
use super::strided::Strided;
use crate::backend::onednn::api::Threads;
use crate::backend::{Bindings, Kernel, Queue};
use crate::error::Result;
use crate::op::Operand;
use crate::tensor::{DType, Quant};

/// Runs a sequence that is [a dynamic quantization's](crate::op::Sequence::dynamically_quantized).
pub(in super::super) struct Range {
    src: Strided,
    len: usize,
    threads: Threads,
}

impl Range {
    pub fn new(src: &Operand, threads: Threads) -> Self {
        Self {
            src: Strided::new(&src.source, &src.desc, &src.desc.memory_order()),
            len: src.desc.len(),
            threads,
        }
    }
}

impl Kernel for Range {
    fn implementation(&self) -> String {
        "loop:range".into()
    }

    unsafe fn launch(&self, _: &dyn Queue, bindings: &Bindings<'_>) -> Result<()> {
        let frame = Frame { threads: self.threads, address_of: &|input| bindings.input(input).address() };
        let extremes = Extremes::new();
        self.threads.share(self.len, GRAIN, &|elements| {
            let (mut values, mut own) = ([0.0; BLOCK], extremes.part());
            for block in blocks(elements, BLOCK) {
                let values = &mut values[..block.len()];
                // SAFETY: these are elements of the tensor, and the caller vouches for its address.
                unsafe { f32::load(&self.src, Quant::IDENTITY, &frame, block.start, values) };
                own.include(values);
            }
        });
        // SAFETY: the caller vouches for both results.
        unsafe { extremes.store([bindings.kept(0).address(), bindings.dst.address()]) };
        Ok(())
    }
}

/// The bits of the lowest and the highest of 0 and the floats that several threads have seen.
///
/// The lowest negative float has the greatest bits as an unsigned integer, and the highest positive one as a signed
/// integer. A NaN wins on the side of its sign.
pub(super) struct Extremes(AtomicU32, AtomicI32);

/// One thread's, which join the whole when they are dropped.
pub(super) struct PartialExtremes<'a> {
    whole: &'a Extremes,
    found: (u32, i32),
}

impl Extremes {
    pub fn new() -> Self {
        Self(AtomicU32::new((-0_f32).to_bits()), AtomicI32::new(0))
    }

    pub fn part(&self) -> PartialExtremes<'_> {
        PartialExtremes { whole: self, found: (0, 0) }
    }

    /// # Safety
    /// The addresses are those of an `f32` and a `u8`.
    pub unsafe fn store(self, [scale_address, zero_point_address]: [usize; 2]) {
        let [low, high] = [self.0.into_inner(), self.1.into_inner() as u32].map(f32::from_bits);
        let scale = if high == low { 1.0 } else { (high - low) / 255.0 };
        // SAFETY: the conditions are this function's own.
        unsafe {
            (scale_address as *mut f32).write(scale);
            (zero_point_address as *mut u8).write(Quant::new(scale, 0).quantize(-low, DType::U8) as u8);
        }
    }
}

impl PartialExtremes<'_> {
    pub fn include(&mut self, values: &[f32]) {
        let widen = |(low, high): (u32, i32), x: &f32| (low.max(x.to_bits()), high.max(x.to_bits() as i32));
        self.found = vectorised!(values.iter().fold(self.found, widen));
    }
}

impl Drop for PartialExtremes<'_> {
    fn drop(&mut self) {
        self.whole.0.fetch_max(self.found.0, Relaxed);
        self.whole.1.fetch_max(self.found.1, Relaxed);
    }
}
