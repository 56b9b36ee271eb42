//! Turns a layer's integer sums into real values.

use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::cast;

use super::gemm::{Accumulators, COLUMNS};

/// The scales and the bias of one panel's output channels.
#[derive(Clone, Copy)]
pub(super) struct Dequantizer {
    scales: [__m256; 2],
    bias: [__m256; 2],
    pub count: usize,
}

impl Dequantizer {
    pub fn new(scaling: [&[f32]; 2], columns: Range<usize>) -> Self {
        let [scales, bias] = scaling.map(|all| match all[columns.start..].first_chunk::<COLUMNS>() {
            Some(&values) => cast(values),
            None => cast::<[f32; COLUMNS], _>(std::array::from_fn(|at| {
                all[(columns.start + at).min(all.len() - 1)]
            })),
        });
        Self { scales, bias, count: columns.len() }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn real(&self, sums: &Accumulators) -> [__m256; 2] {
        let half = |at: usize| {
            _mm256_add_ps(_mm256_mul_ps(_mm256_cvtepi32_ps(sums[at]), self.scales[at]), self.bias[at])
        };
        [half(0), half(1)]
    }

    /// Stores each row's real values, `pitch` apart.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn store(&self, rows: &[Accumulators], values: &mut [f32], pitch: usize) {
        // A copy of a constant length is a plain store.
        match self.count {
            COLUMNS => self.store_first(COLUMNS, rows, values, pitch),
            8 => self.store_first(8, rows, values, pitch),
            count => self.store_first(count, rows, values, pitch),
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn store_first(&self, count: usize, rows: &[Accumulators], values: &mut [f32], pitch: usize) {
        for (row, sums) in rows.iter().enumerate() {
            let real: [f32; COLUMNS] = cast(self.real(sums));
            values[row * pitch..][..count].copy_from_slice(&real[..count]);
        }
    }
}
