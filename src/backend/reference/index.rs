//! Logical indices into a tensor.

use std::ops::{Deref, DerefMut};

use crate::tensor::{MAX_RANK, TensorDesc};

/// A position along each axis.
#[derive(Clone, Copy)]
pub(super) struct Index {
    positions: [usize; MAX_RANK],
    rank: usize,
}

impl Index {
    pub(super) fn new(positions: &[usize]) -> Self {
        let mut index = Self { positions: [0; MAX_RANK], rank: positions.len() };
        index.copy_from_slice(positions);
        index
    }

    /// The index of the element that comes at `position` when the last axis is the fastest.
    pub(super) fn nth(dims: &[usize], mut position: usize) -> Self {
        let mut index = Self::new(dims);
        for (slot, dim) in index.iter_mut().zip(dims).rev() {
            (*slot, position) = (position % dim, position / dim);
        }
        index
    }

    /// Every index of a shape, the last axis the fastest.
    pub(super) fn all(dims: &[usize]) -> impl Iterator<Item = Self> {
        let mut next = Self { positions: [0; MAX_RANK], rank: dims.len() };
        (0..dims.iter().product()).map(move |_: usize| {
            let index = next;
            next.advance(dims);
            index
        })
    }

    #[inline]
    pub(super) fn advance(&mut self, dims: &[usize]) {
        for axis in (0..self.rank).rev() {
            self.positions[axis] += 1;
            if self.positions[axis] < dims[axis] {
                return;
            }
            self.positions[axis] = 0;
        }
    }

    pub(super) fn with(mut self, axis: usize, position: usize) -> Self {
        self.positions[axis] = position;
        self
    }
}

impl Deref for Index {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.positions[..self.rank]
    }
}

impl DerefMut for Index {
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.positions[..self.rank]
    }
}

/// The offset of an element. This broadcasts, because axes of length 1 have stride 0 and leading positions are ignored.
#[inline]
pub(super) fn offset(desc: &TensorDesc, index: &[usize]) -> usize {
    let (strides, mut offset) = (desc.strides(), 0);
    let skipped = index.len() - strides.len();
    for axis in 0..strides.len() {
        offset += index[skipped + axis] * strides[axis];
    }
    offset
}
