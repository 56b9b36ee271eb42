//! Our own vectorised, threaded loops on the processor.

mod code;
mod correction;
mod fold;
mod lane;
mod lookup;
mod math;
mod norm;
mod pointwise;
mod range;
mod row;
mod scan;
mod softmax;
mod walk;

use std::ops;

pub(super) use correction::{Correction, Excess};
pub(super) use fold::{Fold, TapList, Taps};
pub(super) use lane::Arithmetic;
pub(super) use lookup::Lookup;
pub(super) use norm::Norm;
pub(super) use pointwise::pointwise;
pub(super) use range::Range;
pub(super) use scan::{Scan, TAME, largest_magnitude};
pub(super) use softmax::Softmax;

use super::api::Threads;
use crate::op::{Operand, Source};

/// The elements that are worked on at a time: a few such blocks fit in the first-level cache.
const BLOCK: usize = 1024;

/// Fewer elements than this are done sooner than another thread wakes.
const GRAIN: usize = 16 * BLOCK;

/// The memory and the threads of one launch.
pub(super) struct Frame<'a> {
    pub threads: Threads,
    /// The host address of each slot.
    pub address_of: &'a (dyn Fn(usize) -> usize + Sync),
}

impl Frame<'_> {
    fn address(&self, source: &Source) -> usize {
        match source {
            Source::Constant(tensor) => tensor.bytes().as_ptr() as usize,
            Source::Input(slot) => (self.address_of)(*slot),
        }
    }
}

pub(super) trait Loop: Send + Sync {
    fn name(&self) -> &'static str;

    /// Everything that it reads or writes.
    fn tensors(&self) -> &[Operand];

    /// # Safety
    /// The frame gives each tensor's address. One that is written overlaps no other, unless it is that other.
    unsafe fn run(&self, frame: &Frame<'_>);
}

/// Cuts `elements` into ranges of `size`, and perhaps a shorter last one.
fn blocks(elements: ops::Range<usize>, size: usize) -> impl Iterator<Item = ops::Range<usize>> {
    elements.clone().step_by(size).map(move |start| start..elements.end.min(start + size))
}

/// Whether loops have their wide vectors, and a multiply-add that is one instruction.
#[inline]
pub(super) fn has_fma() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
    #[cfg(not(target_arch = "x86_64"))]
    true
}

/// Runs `work`, compiled for the widest vectors that the processor has. It must be `#[inline(always)]`.
#[inline(always)]
fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if has_fma() {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has the features.
        return unsafe { with_avx2(work) };
    }
    work()
}
