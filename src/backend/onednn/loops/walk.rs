//! Reading and writing a range of a strided tensor's elements, in an order that a loop chose.

use std::slice;

use super::{Frame, vectorised};
use crate::op::Source;
use crate::tensor::{DType, MAX_RANK, TensorDesc};

/// A tensor's elements, numbered in the order of a loop.
pub(super) struct Walk {
    pub dtype: DType,
    source: Source,
    /// Lengths and strides, the fastest first. Axes that continue each other are merged.
    axes: Vec<(usize, usize)>,
}

impl Walk {
    /// `order` lists the axes of `desc`, the slowest first.
    pub fn new(source: &Source, desc: &TensorDesc, order: &[usize]) -> Self {
        let mut axes: Vec<(usize, usize)> = Vec::new();
        for &axis in order.iter().rev().filter(|&&axis| desc.dims()[axis] != 1) {
            let (length, stride) = (desc.dims()[axis], desc.strides()[axis]);
            match axes.last_mut() {
                Some((run, step)) if *run * *step == stride => *run *= length,
                _ => axes.push((length, stride)),
            }
        }
        if axes.is_empty() {
            axes.push((1, 1));
        }
        Self { dtype: desc.dtype(), source: source.clone(), axes }
    }

    /// Cuts `count` elements from `start` into runs along the fastest axis. `visit` gets each run's position among
    /// them, its length, and its offset in memory.
    #[inline(always)]
    fn runs(&self, start: usize, count: usize, mut visit: impl FnMut(usize, usize, usize)) {
        let (length, stride) = self.axes[0];
        let (mut index, mut rest, mut row) = ([0; MAX_RANK], start / length, 0);
        for (position, &(length, stride)) in index.iter_mut().zip(&self.axes[1..]) {
            (*position, rest) = (rest % length, rest / length);
            row += *position * stride;
        }
        let (mut done, mut column) = (0, start % length);
        while done < count {
            let run = (length - column).min(count - done);
            visit(done, run, row + column * stride);
            (done, column) = (done + run, 0);
            for (position, &(length, stride)) in index.iter_mut().zip(&self.axes[1..]) {
                *position += 1;
                row += stride;
                if *position < length {
                    break;
                }
                (*position, row) = (0, row - length * stride);
            }
        }
    }

    /// Fills `block` with the elements from `start` on.
    ///
    /// # Safety
    /// The frame has the tensor, its elements are `Stored`s, and it has that many.
    pub unsafe fn read<Stored: Copy, T: Copy>(
        &self,
        frame: &Frame<'_>,
        start: usize,
        block: &mut [T],
        convert: impl Fn(Stored) -> T,
    ) {
        let (first, stride) = (frame.address(&self.source) as *const Stored, self.axes[0].1);
        vectorised(
            #[inline(always)]
            || {
                self.runs(
                    start,
                    block.len(),
                    #[inline(always)]
                    |at, run, offset| {
                        let values = &mut block[at..at + run];
                        // SAFETY: the run's offsets are those of elements.
                        unsafe {
                            let first = first.add(offset);
                            match stride {
                                0 => values.fill(convert(*first)),
                                1 => values
                                    .iter_mut()
                                    .zip(slice::from_raw_parts(first, run))
                                    .for_each(|(value, stored)| *value = convert(*stored)),
                                _ => values
                                    .iter_mut()
                                    .enumerate()
                                    .for_each(|(step, value)| *value = convert(*first.add(step * stride))),
                            }
                        }
                    },
                );
            },
        );
    }

    /// Stores `block` as the elements from `start` on.
    ///
    /// # Safety
    /// As for [`read`](Self::read), and no other thread uses those elements.
    pub unsafe fn write<Stored: Copy, T: Copy>(
        &self,
        frame: &Frame<'_>,
        start: usize,
        block: &[T],
        convert: impl Fn(T) -> Stored,
    ) {
        let (first, stride) = (frame.address(&self.source) as *mut Stored, self.axes[0].1);
        vectorised(
            #[inline(always)]
            || {
                self.runs(
                    start,
                    block.len(),
                    #[inline(always)]
                    |at, run, offset| {
                        let values = &block[at..at + run];
                        // SAFETY: the run's offsets are those of elements.
                        unsafe {
                            let first = first.add(offset);
                            match stride {
                                1 => values
                                    .iter()
                                    .zip(slice::from_raw_parts_mut(first, run))
                                    .for_each(|(value, stored)| *stored = convert(*value)),
                                _ => values
                                    .iter()
                                    .enumerate()
                                    .for_each(|(step, value)| *first.add(step * stride) = convert(*value)),
                            }
                        }
                    },
                );
            },
        );
    }
}
