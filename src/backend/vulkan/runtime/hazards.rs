//! Finds where a command needs a barrier, from the memory that the commands since the last one touch.

use crate::backend::DevicePtr;

/// A range that a command reads or writes.
#[derive(Clone, Copy)]
pub(in crate::backend::vulkan) struct Access {
    pub start: DevicePtr,
    pub bytes: usize,
    pub is_written: bool,
}

impl Access {
    fn conflicts_with(&self, other: &Self) -> bool {
        let overlaps = self.start.max(other.start) < (self.start + self.bytes).min(other.start + other.bytes);
        overlaps && (self.is_written || other.is_written)
    }
}

/// The accesses since the last barrier.
#[derive(Default)]
pub(super) struct Hazards(Vec<Access>);

impl Hazards {
    /// Bounds the search. A barrier after this many independent accesses costs nothing.
    const MOST_PENDING: usize = 1024;

    /// Notes a command's accesses, and says whether a barrier must come before it.
    pub fn needs_barrier(&mut self, accesses: &[Access]) -> bool {
        let conflicts = accesses.iter().any(|new| self.0.iter().any(|earlier| earlier.conflicts_with(new)));
        let needs_barrier = conflicts || self.0.len() > Self::MOST_PENDING;
        if needs_barrier {
            self.clear();
        }
        self.0.extend(accesses);
        needs_barrier
    }

    /// Forgets the accesses so far, after a barrier, and says whether there were any.
    pub fn clear(&mut self) -> bool {
        self.0.drain(..).len() > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_overlap_with_a_write_needs_a_barrier() {
        let at =
            |buffer, offset, is_written| Access { start: DevicePtr { buffer, offset }, bytes: 8, is_written };
        let mut hazards = Hazards::default();
        assert!(!hazards.needs_barrier(&[at(1, 0, false), at(1, 8, true)]));
        assert!(!hazards.needs_barrier(&[at(1, 0, false), at(1, 16, true), at(2, 8, true)]), "two readers");
        assert!(hazards.needs_barrier(&[at(1, 15, false)]), "a read after a write");
        assert!(!hazards.needs_barrier(&[at(2, 8, true)]), "that barrier ordered the first write here");
        assert!(hazards.needs_barrier(&[at(1, 22, true)]), "a write after a read");
        assert!(hazards.needs_barrier(&[at(1, 22, true)]), "a write after a write");
    }
}
