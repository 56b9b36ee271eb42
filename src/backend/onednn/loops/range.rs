//! The scale and zero point of a dynamic quantization, in one pass over the tensor.

use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};

use super::lane::Lane;
use super::walk::Walk;
use super::{BLOCK, Frame, GRAIN, vectorised};
use crate::backend::onednn::api::Threads;
use crate::backend::{Addresses, Kernel, Queue};
use crate::error::Result;
use crate::op::Operand;
use crate::tensor::{DType, Quant};

/// Runs a sequence that is [a dynamic quantization's](crate::op::Sequence::dynamically_quantized).
pub(in super::super) struct Range {
    walk: Walk,
    len: usize,
    threads: Threads,
}

impl Range {
    pub const TEMPLATE: &str = "range";

    pub fn new(src: &Operand, threads: Threads) -> Self {
        Self {
            walk: Walk::new(&src.source, &src.desc, &src.desc.memory_order()),
            len: src.desc.len(),
            threads,
        }
    }
}

impl Kernel for Range {
    fn implementation(&self) -> String {
        format!("loop:{}", Self::TEMPLATE)
    }

    unsafe fn launch(&self, _: &dyn Queue, addresses: &Addresses<'_>) -> Result<()> {
        let frame = Frame { threads: self.threads, address_of: &|input| addresses.inputs[input] };
        // The lowest negative float has the greatest bits as an unsigned integer, and the highest positive one as a
        // signed integer. A NaN wins on the side of its sign.
        let (low, high) = (AtomicU32::new((-0_f32).to_bits()), AtomicI32::new(0));
        self.threads.share(self.len, GRAIN, &|elements| {
            let (mut block, mut found) = ([0.0; BLOCK], (0, 0));
            for start in elements.clone().step_by(BLOCK) {
                let block = &mut block[..BLOCK.min(elements.end - start)];
                // SAFETY: these are elements of the tensor, and the caller vouches for its address.
                unsafe { f32::load(&self.walk, Quant::IDENTITY, &frame, start, block) };
                let widen =
                    |(low, high): (u32, i32), x: &f32| (low.max(x.to_bits()), high.max(x.to_bits() as i32));
                found = vectorised(
                    #[inline(always)]
                    || block.iter().fold(found, widen),
                );
            }
            low.fetch_max(found.0, Relaxed);
            high.fetch_max(found.1, Relaxed);
        });
        let [low, high] = [low.into_inner(), high.into_inner() as u32].map(f32::from_bits);
        let scale = (high - low) / 255.0;
        // SAFETY: the caller vouches for both results.
        unsafe {
            (addresses.kept[0] as *mut f32).write(scale);
            (addresses.dst as *mut u8).write(Quant::new(scale, 0).quantize(-low, DType::U8) as u8);
        }
        Ok(())
    }
}
