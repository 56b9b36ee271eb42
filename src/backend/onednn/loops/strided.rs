//! Reads and writes blocks of a strided tensor's elements, numbered in the order that a loop visits them.

use std::ops::Range;
use std::slice;

use super::frame::Frame;
use super::simd::vectorised;
use crate::codegen::Axis;
use crate::op::{Operand, Source};
use crate::tensor::{DType, MAX_RANK, TensorDesc};

pub(super) struct Strided {
    pub dtype: DType,
    source: Source,
    /// The length and the stride of each merged axis, the fastest first.
    axes: Vec<(usize, usize)>,
}

impl Strided {
    /// `order` lists the axes of `desc` as the loop nests them, the slowest first.
    pub fn new(source: &Source, desc: &TensorDesc, order: &[usize]) -> Self {
        let merged = Axis::merged([desc], order.iter().copied());
        let axes = merged.iter().rev().map(|axis| (axis.extent, axis.stride(desc))).collect();
        Self { dtype: desc.dtype(), source: source.clone(), axes }
    }

    pub fn in_memory_order(operand: &Operand) -> Self {
        Self::new(&operand.source, &operand.desc, &operand.desc.memory_order())
    }

    pub fn len(&self) -> usize {
        self.axes.iter().map(|&(length, _)| length).product()
    }

    /// Cuts `count` elements from `start` into runs along the fastest axis. `visit` gets each run's range among them,
    /// and the offset of its first element in the tensor.
    #[inline(always)]
    fn runs(&self, start: usize, count: usize, mut visit: impl FnMut(Range<usize>, usize)) {
        let (length, stride) = self.axes[0];
        let (mut index, mut rest, mut row) = ([0; MAX_RANK], start / length, 0);
        for (position, &(length, stride)) in index.iter_mut().zip(&self.axes[1..]) {
            (*position, rest) = (rest % length, rest / length);
            row += *position * stride;
        }
        let (mut done, mut column) = (0, start % length);
        while done < count {
            let end = count.min(done + length - column);
            visit(done..end, row + column * stride);
            (done, column) = (end, 0);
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
        let (base, stride, count) =
            (frame.address(&self.source) as *const Stored, self.axes[0].1, block.len());
        vectorised!(self.runs(
            start,
            count,
            #[inline(always)]
            // SAFETY: the offsets of a run are those of elements.
            |run, offset| unsafe {
                let (values, first) = (&mut block[run], base.add(offset));
                match stride {
                    0 => values.fill(convert(*first)),
                    1 => {
                        let stored = slice::from_raw_parts(first, values.len());
                        values.iter_mut().zip(stored).for_each(|(value, x)| *value = convert(*x));
                    }
                    _ => (0..).zip(values).for_each(|(at, value)| *value = convert(*first.add(at * stride))),
                }
            }
        ));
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
        let (base, stride) = (frame.address(&self.source) as *mut Stored, self.axes[0].1);
        vectorised!(self.runs(
            start,
            block.len(),
            #[inline(always)]
            // SAFETY: the offsets of a run are those of elements.
            |run, offset| unsafe {
                let (values, first) = (&block[run], base.add(offset));
                if stride == 1 {
                    let stored = slice::from_raw_parts_mut(first, values.len());
                    values.iter().zip(stored).for_each(|(value, x)| *x = convert(*value));
                } else {
                    (0..).zip(values).for_each(|(at, value)| *first.add(at * stride) = convert(*value));
                }
            }
        ));
    }
}
