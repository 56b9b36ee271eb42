//! Softmax along the fastest axis. It makes four passes over each row, of which only the first misses the cache.

use std::{ptr, slice};

use super::frame::{Frame, GRAIN, Loop, blocks};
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

/// The rows that go through each pass together, so that one row's reduction overlaps with the next one's.
const ROWS: usize = 8;

/// Fewer go together if they would pass this many elements, which stay in the L1 cache.
const MOST_ELEMENTS: usize = 4 << 10;

/// Replaces a row with the exponentials of its distances from `peak`.
#[inline(always)]
fn exponentiate_row(row: &mut [f32], peak: f32) {
    // The elements past the last whole vector are computed as one more vector, which ends where the row does.
    let last = row.last_chunk::<VECTOR>().copied().filter(|_| !row.len().is_multiple_of(VECTOR));
    let whole = if last.is_some() { row.len() - row.len() % VECTOR } else { row.len() };
    exponentiate(&mut row[..whole], peak);
    if let (Some(mut values), Some(last)) = (last, row.last_chunk_mut()) {
        exponentiate(&mut values, peak);
        *last = values;
    }
}

/// `rows` holds at most [`ROWS`] rows.
#[inline(always)]
fn softmax(rows: &mut [f32], length: usize) {
    let (mut peaks, mut factors) = ([0.0; ROWS], [0.0; ROWS]);
    for (row, peak) in rows.chunks(length).zip(&mut peaks) {
        // The maximum ignores a NaN, which still reaches the whole row through the sum.
        *peak = fold(row, f32::NEG_INFINITY, |x| x, |a, b| if b > a { b } else { a });
    }
    for (row, peak) in rows.chunks_mut(length).zip(peaks) {
        exponentiate_row(row, peak);
    }
    for (row, factor) in rows.chunks(length).zip(&mut factors) {
        *factor = sum(row, |x| x).recip();
    }
    for (row, factor) in rows.chunks_mut(length).zip(factors) {
        row.iter_mut().for_each(|x| *x *= factor);
    }
}

impl Loop for Softmax {
    fn tensors(&self) -> &[Operand] {
        &self.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let ([src, dst], length) =
            (self.tensors.each_ref().map(|each| frame.address(&each.source)), self.length);
        let together = (MOST_ELEMENTS / length).clamp(1, ROWS) * length;
        frame.threads.share(self.tensors[0].desc.len() / length, GRAIN / length, &|rows| {
            for block in blocks(rows.start * length..rows.end * length, together) {
                // SAFETY: the caller vouches for both tensors, and each row is one thread's.
                let rows = unsafe {
                    let first = (dst as *mut f32).add(block.start);
                    if src != dst {
                        ptr::copy_nonoverlapping((src as *const f32).add(block.start), first, block.len());
                    }
                    slice::from_raw_parts_mut(first, block.len())
                };
                vectorised!(softmax(rows, length));
            }
        });
    }
}
