//! What every loop is given, and how loops divide their elements.

use std::ops::Range;

use crate::backend::onednn::api::Threads;
use crate::op::{Operand, Source};

/// The elements that a loop works on at a time. A few such blocks fit in the L1 cache.
pub(super) const BLOCK: usize = 1024;

/// The fewest elements that are worth waking another thread for.
pub(super) const GRAIN: usize = 16 * BLOCK;

/// The memory and the threads of one launch.
pub(in super::super) struct Frame<'a> {
    pub threads: Threads,
    /// The host address of each of the program's slots, which are what a `Source::Input` indexes here.
    pub address_of: &'a (dyn Fn(usize) -> usize + Sync),
}

impl Frame<'_> {
    pub fn address(&self, source: &Source) -> usize {
        match source {
            Source::Constant(tensor) => tensor.bytes().as_ptr() as usize,
            Source::Input(slot) => (self.address_of)(*slot),
        }
    }
}

pub(in super::super) trait Loop: Send + Sync {
    /// Every tensor that it reads or writes, which an Intel GPU must map to the host.
    fn tensors(&self) -> &[Operand];

    /// # Safety
    /// The frame gives each tensor's address. A tensor that is written overlaps another only if they are identical.
    unsafe fn run(&self, frame: &Frame<'_>);
}

/// Cuts `elements` into ranges of `size`, of which the last may be shorter.
pub(super) fn blocks(elements: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    elements.clone().step_by(size).map(move |start| start..elements.end.min(start + size))
}
