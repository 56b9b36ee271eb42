//! Places temporary tensors in one block of memory, so that those alive at different times share bytes.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

/// Every offset is a multiple of this, which suits any loader and keeps tensors out of each other's cache lines.
const ALIGNMENT: usize = 256;

/// A tensor's size, the step that writes it, and the last step that reads it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lifetime {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// Where each tensor lies, and how many bytes they need together.
#[derive(Clone)]
pub(super) struct Arena {
    pub offsets: Vec<usize>,
    pub bytes: usize,
}

impl Arena {
    /// A greedy best-fit allocation. `lifetimes` are in the order in which the tensors are written.
    ///
    /// Each tensor gets the smallest free slot that fits it. If none fits, the largest free slot is enlarged, and if none
    /// is free, one is added. Offsets are assigned at the end, so enlarging a slot leaves no gap.
    pub(super) fn new(lifetimes: &[Lifetime]) -> Self {
        let (mut sizes, mut free, mut taken) = (Vec::new(), BTreeSet::new(), BinaryHeap::new());
        let take_slot = |&Lifetime { bytes, first, last }: &Lifetime| {
            while let Some(&Reverse((until, slot))) = taken.peek()
                && until < first
            {
                taken.pop();
                free.insert((sizes[slot], slot));
            }
            let best = free.range((bytes, 0)..).next().or(free.last()).copied();
            let (size, slot) = best.unwrap_or((0, sizes.len()));
            if !free.remove(&(size, slot)) {
                sizes.push(0);
            }
            sizes[slot] = size.max(bytes.next_multiple_of(ALIGNMENT));
            taken.push(Reverse((last, slot)));
            slot
        };
        let slots: Vec<_> = lifetimes.iter().map(take_slot).collect();
        let (mut starts, mut bytes) = (Vec::new(), 0_usize);
        for size in sizes {
            starts.push(bytes);
            bytes = bytes.saturating_add(size);
        }
        Self { offsets: slots.into_iter().map(|slot| starts[slot]).collect(), bytes }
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
    fn a_bottleneck_block_needs_no_more_than_is_alive_at_once() {
        // The image, the stem, its pooling, a narrow layer, the shortcut, another narrow layer, and the sum.
        let units = [(3, 0, 1), (16, 1, 2), (4, 2, 4), (4, 3, 5), (16, 4, 6), (4, 5, 6), (16, 6, 7)];
        let lifetimes = units.map(|(units, first, last)| Lifetime { bytes: units * ALIGNMENT, first, last });
        assert_eq!(Arena::new(&lifetimes).bytes, (16 + 4 + 16) * ALIGNMENT);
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
