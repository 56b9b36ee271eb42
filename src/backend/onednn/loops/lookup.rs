//! Copies the stored elements that indices point to. Unlike a [`Loop`](super::frame::Loop), it can fail.

use std::ptr;
use std::sync::OnceLock;

use super::frame::{Frame, GRAIN};
use crate::error::Result;
use crate::op::{Operand, gather_position};
use crate::tensor::TensorDesc;

pub(in super::super) struct Lookup {
    /// The source, `s64` indices, and the row-major result.
    pub tensors: [Operand; 3],
    /// For each run, its offset in the source if its index were 0, and the offset of that index.
    starts: [TensorDesc; 2],
    /// The number of contiguous elements that one index selects.
    run: usize,
    /// The length and the stride of the axis that is looked up.
    axis: (usize, usize),
}

impl Lookup {
    pub fn new(tensors: [Operand; 3], axis: usize) -> Result<Self> {
        let [src, indices, dst] = tensors.each_ref().map(|each| each.desc);
        let (mut dims, mut strides, last) = (dst.dims().to_vec(), src.strides().to_vec(), dst.rank() - 1);
        let stride = std::mem::take(&mut strides[axis]);
        let copies_rows = strides[last] == 1 && indices.strides()[last] == 0;
        let run = if copies_rows { std::mem::replace(&mut dims[last], 1) } else { 1 };
        let starts = [
            TensorDesc::strided(src.dtype(), &dims, &strides)?,
            TensorDesc::strided(indices.dtype(), &dims, indices.strides())?,
        ];
        Ok(Self { tensors, starts, run, axis: (src.dims()[axis], stride) })
    }

    /// # Safety
    /// As for [`Loop::run`](super::frame::Loop::run).
    pub unsafe fn run(&self, frame: &Frame<'_>) -> Result<()> {
        let [src, indices, dst] = self.tensors.each_ref().map(|each| frame.address(&each.source));
        let ((length, stride), size) = (self.axis, self.tensors[0].dtype().size());
        let fault = OnceLock::new();
        frame.threads.share(self.starts[0].len(), GRAIN / self.run.max(1), &|runs| {
            let offsets = self.starts[0].offsets().zip(self.starts[1].offsets());
            for (done, (start, index)) in runs.clone().zip(offsets.skip(runs.start)) {
                // SAFETY: the caller vouches for the tensors, the position is checked, and each run is one thread's.
                unsafe {
                    let position = match gather_position((indices as *const i64).add(index).read(), length) {
                        Ok(position) => position,
                        Err(error) => return drop(fault.set(error)),
                    };
                    let (from, to) = (src + (start + position * stride) * size, dst + done * self.run * size);
                    ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, self.run * size);
                }
            }
        });
        fault.into_inner().map_or(Ok(()), Err)
    }
}
