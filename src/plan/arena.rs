//! Places temporary tensors in one block of memory, so that those alive at different times share bytes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

/// Every offset is a multiple of this, which suits any loader and keeps tensors out of each other's cache lines.
pub(super) const ALIGNMENT: usize = 256;

/// A tensor's size, the step that writes it, and the last step that reads it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lifetime {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// Where each tensor lies, and how many bytes they need together.
pub(super) struct Arena {
    pub offsets: Vec<usize>,
    pub bytes: usize,
}

impl Arena {
    /// Gives each tensor the smallest gap that fits it. They come in the order in which they are written.
    pub(super) fn new(lifetimes: &[Lifetime]) -> Self {
        let (mut heap, mut alive) = (Heap::default(), BinaryHeap::new());
        let place = |&Lifetime { bytes, first, last }: &Lifetime| {
            while let Some(&Reverse((dies, offset, bytes))) = alive.peek()
                && dies < first
            {
                alive.pop();
                heap.free(offset, bytes);
            }
            let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
            let offset = heap.take(bytes);
            alive.push(Reverse((last, offset, bytes)));
            offset
        };
        let offsets = lifetimes.iter().map(place).collect();
        Self { offsets, bytes: heap.peak }
    }
}

/// The gaps below `top`. No gap touches another, or the top.
#[derive(Default)]
struct Heap {
    by_offset: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
    top: usize,
    peak: usize,
}

impl Heap {
    fn take(&mut self, bytes: usize) -> usize {
        let Some(&(size, offset)) = self.by_size.range((bytes, 0)..).next() else {
            let offset = self.top;
            self.top = offset.saturating_add(bytes);
            self.peak = self.peak.max(self.top);
            return offset;
        };
        self.close_gap(offset);
        if size > bytes {
            self.open_gap(offset + bytes, size - bytes);
        }
        offset
    }

    fn free(&mut self, mut start: usize, bytes: usize) {
        let mut end = start.saturating_add(bytes);
        end += self.close_gap(end);
        if let Some((&below, &size)) = self.by_offset.range(..start).next_back()
            && below + size == start
        {
            start -= self.close_gap(below);
        }
        if end == self.top {
            self.top = start;
        } else {
            self.open_gap(start, end - start);
        }
    }

    fn open_gap(&mut self, offset: usize, size: usize) {
        self.by_offset.insert(offset, size);
        self.by_size.insert((size, offset));
    }

    /// Removes the gap that starts at `offset`, if there is one, and gives its size.
    fn close_gap(&mut self, offset: usize) -> usize {
        let size = self.by_offset.remove(&offset).unwrap_or(0);
        self.by_size.remove(&(size, offset));
        size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_needs_two_tensors() {
        let chain: Vec<_> = (0..100).map(|first| Lifetime { bytes: 1000, first, last: first + 1 }).collect();
        assert_eq!(Arena::new(&chain).bytes, 2 * 1024);
    }

    #[test]
    fn neighbouring_gaps_merge() {
        let lifetimes = [(256, 0, 2), (256, 1, 2), (256, 2, 3), (512, 3, 3)];
        let arena = Arena::new(&lifetimes.map(|(bytes, first, last)| Lifetime { bytes, first, last }));
        assert_eq!((arena.offsets, arena.bytes), (vec![0, 256, 512, 0], 768));
    }

    #[test]
    fn tensors_alive_together_never_overlap() {
        let mut random = fastrand::Rng::with_seed(1);
        let lifetimes: Vec<_> = (0..400)
            .map(|first| Lifetime { bytes: random.usize(..5000), first, last: first + random.usize(..20) })
            .collect();
        let arena = Arena::new(&lifetimes);
        let placed: Vec<_> = lifetimes.iter().zip(&arena.offsets).collect();
        for (index, &(a, &start)) in placed.iter().enumerate() {
            assert!(start % ALIGNMENT == 0 && start + a.bytes <= arena.bytes);
            for &(b, &other) in placed[index + 1..].iter().filter(|(b, _)| b.first <= a.last) {
                assert!(start + a.bytes <= other || other + b.bytes <= start, "{a:?} overlaps {b:?}");
            }
        }
    }
}
