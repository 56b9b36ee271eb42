//! Layer norm and RMS norm. A row is passed over three times, the last two in cache.

use std::slice;

use super::{Frame, GRAIN, Loop, vectorised};
use crate::op::{Normalization, Operand};

pub(in super::super) struct Norm {
    pub kind: Normalization,
    pub epsilon: f32,
    /// The source and the result, both row-major `f32`.
    pub tensors: [Operand; 2],
}

/// The mean of a function of each element. Several partial sums fill the vectors.
#[inline(always)]
fn mean(row: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (chunks, rest) = row.as_chunks::<32>();
    let mut partial = [0.0; 32];
    for chunk in chunks {
        partial.iter_mut().zip(chunk).for_each(|(sum, &x)| *sum += term(x));
    }
    partial.iter_mut().zip(rest).for_each(|(sum, &x)| *sum += term(x));
    partial.iter().sum::<f32>() / row.len() as f32
}

impl Norm {
    #[inline(always)]
    fn row(&self, src: &[f32], dst: &mut [f32]) {
        let middle = if self.kind == Normalization::Layer { mean(src, |x| x) } else { 0.0 };
        let factor = (mean(src, |x| (x - middle) * (x - middle)) + self.epsilon).sqrt().recip();
        dst.iter_mut().zip(src).for_each(|(y, x)| *y = (x - middle) * factor);
    }
}

impl Loop for Norm {
    fn name(&self) -> &'static str {
        "norm"
    }

    fn tensors(&self) -> &[Operand] {
        &self.tensors
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let [src, dst] = self.tensors.each_ref().map(|each| frame.address(&each.source));
        let desc = &self.tensors[0].desc;
        let length = desc.dims()[desc.rank() - 1];
        frame.threads.share(desc.len() / length, GRAIN / length, &|rows| {
            for start in rows.map(|row| row * length) {
                // SAFETY: the caller vouches for both tensors, and each row is one thread's.
                let (src, dst) = unsafe {
                    (
                        slice::from_raw_parts((src as *const f32).add(start), length),
                        slice::from_raw_parts_mut((dst as *mut f32).add(start), length),
                    )
                };
                vectorised(
                    #[inline(always)]
                    || self.row(src, dst),
                );
            }
        });
    }
}
