//! Softmax along the fastest axis. It makes four passes over each row, of which only the first misses the cache.

use std::{ptr, slice};

use super::frame::{Frame, GRAIN, Loop};
use super::math::exp_up_to_zero;
use super::simd::{fold, sum, vectorised};
use crate::op::Operand;

pub(in super::super) struct Softmax {
    /// The elements of a row.
    pub length: usize,
    /// The source and the result, both dense `f32` in one layout. They may be the same.
    pub tensors: [Operand; 2],
}

/// The elements of the widest vector.
const VECTOR: usize = 16;

#[inline(always)]
fn exponentiate(values: &mut [f32], peak: f32) {
    for x in values {
        *x = exp_up_to_zero(*x - peak);
    }
}

#[inline(always)]
fn softmax(row: &mut [f32]) {
    // The maximum ignores a NaN, which still reaches the whole row through the sum.
    let peak = fold(row, f32::NEG_INFINITY, |x| x, |a, b| if b > a { b } else { a });
    // The elements past the last whole vector are computed as one more vector, which ends where the row does.
    let last = row.last_chunk::<VECTOR>().copied().filter(|_| !row.len().is_multiple_of(VECTOR));
    let whole = if last.is_some() { row.len() - row.len() % VECTOR } else { row.len() };
    exponentiate(&mut row[..whole], peak);
    if let (Some(mut values), Some(last)) = (last, row.last_chunk_mut()) {
        exponentiate(&mut values, peak);
        *last = values;
    }
    let factor = sum(row, |x| x).recip();
    row.iter_mut().for_each(|x| *x *= factor);
}

impl Loop for Softmax {
    fn tensors(&self) -> &[Operand] {
        &self.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let ([src, dst], length) =
            (self.tensors.each_ref().map(|each| frame.address(&each.source)), self.length);
        frame.threads.share(self.tensors[0].desc.len() / length, GRAIN / length, &|rows| {
            for start in rows.map(|row| row * length) {
                // SAFETY: the caller vouches for both tensors, and each row is one thread's.
                let row = unsafe {
                    let row = (dst as *mut f32).add(start);
                    if src != dst {
                        ptr::copy_nonoverlapping((src as *const f32).add(start), row, length);
                    }
                    slice::from_raw_parts_mut(row, length)
                };
                vectorised!(softmax(row));
            }
        });
    }
}
