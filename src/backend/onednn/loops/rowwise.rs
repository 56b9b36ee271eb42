//! Norms and softmax. A row is passed over a few times, all but the first in the cache.

use std::{ptr, slice};

use super::math::exp_up_to_zero;
use super::{Frame, GRAIN, Loop, vectorised};
use crate::op::{Normalization, Operand};

/// This many partial results fill several vectors, which then do not wait for each other.
const PARTIALS: usize = 32;

#[derive(Clone, Copy)]
pub(in super::super) enum RowFunction {
    /// With its epsilon.
    Norm(Normalization, f32),
    Softmax,
}

pub(in super::super) struct Rowwise {
    pub function: RowFunction,
    /// The elements of a row, which are neighbours.
    pub length: usize,
    /// The source and the result, both dense `f32` in one layout. They may be the same.
    pub tensors: [Operand; 2],
}

/// Joins `start` and a function of each element, in any order.
#[inline(always)]
fn fold(row: &[f32], start: f32, term: impl Fn(f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = row.as_chunks::<PARTIALS>();
    let mut partials = [start; PARTIALS];
    for chunk in chunks {
        partials.iter_mut().zip(chunk).for_each(|(partial, &x)| *partial = join(*partial, term(x)));
    }
    // Seeing how they are joined, the compiler would keep each partial in a scalar register.
    let partials = std::hint::black_box(partials);
    let lanes: [f32; 8] = std::array::from_fn(|lane| {
        join(join(partials[lane], partials[lane + 8]), join(partials[lane + 16], partials[lane + 24]))
    });
    let [a, b, c, d]: [f32; 4] = std::array::from_fn(|lane| join(lanes[lane], lanes[lane + 4]));
    join(join(join(a, c), join(b, d)), rest.iter().fold(start, |joined, &x| join(joined, term(x))))
}

#[inline(always)]
fn sum(row: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    fold(row, 0.0, term, |a, b| a + b)
}

impl RowFunction {
    #[inline(always)]
    fn apply(self, row: &mut [f32]) {
        match self {
            Self::Norm(kind, epsilon) => {
                let length = row.len() as f32;
                let middle = if kind == Normalization::Layer { sum(row, |x| x) / length } else { 0.0 };
                let factor = (sum(row, |x| (x - middle) * (x - middle)) / length + epsilon).sqrt().recip();
                row.iter_mut().for_each(|x| *x = (*x - middle) * factor);
            }
            Self::Softmax => {
                // A NaN is passed over here, and reaches the whole row through the sum.
                let peak = fold(row, f32::NEG_INFINITY, |x| x, |a, b| if b > a { b } else { a });
                for x in &mut *row {
                    *x = exp_up_to_zero(*x - peak);
                }
                let factor = sum(row, |x| x).recip();
                row.iter_mut().for_each(|x| *x *= factor);
            }
        }
    }
}

impl Loop for Rowwise {
    fn name(&self) -> &'static str {
        match self.function {
            RowFunction::Norm(..) => "norm",
            RowFunction::Softmax => "softmax",
        }
    }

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
                vectorised(
                    #[inline(always)]
                    || self.function.apply(row),
                );
            }
        });
    }
}
