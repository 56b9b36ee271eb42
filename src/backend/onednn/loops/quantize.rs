//! Rounding floats to bytes with AVX2's saturating packs, which the compiler does not find by itself.

use std::arch::x86_64::*;
use std::slice;

use bytemuck::{bytes_of, cast_slice, pod_read_unaligned};

use super::frame::{Frame, GRAIN, Loop};
use crate::op::Operand;
use crate::tensor::{DType, Quant};

/// The bytes in a vector.
pub(in super::super) const PACKED: usize = 32;

/// Turns values that have been divided by a scale into the bytes of an 8-bit type.
#[derive(Clone, Copy)]
pub(super) struct Packer {
    /// An `s8` is packed as the `u8` that is 128 more, and then an XOR with this flips its top bit.
    flip: u8,
    /// The zero point of that `u8`.
    zero_point: u8,
}

impl Packer {
    /// `zero_point` is the byte that stores it in `dtype`.
    pub fn new(dtype: DType, zero_point: u8) -> Self {
        let flip = u8::from(dtype == DType::S8) << 7;
        Self { flip, zero_point: zero_point ^ flip }
    }

    /// Rounds, adds the zero point and saturates. A NaN gives the zero point.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn pack(self, [a, b, c, d]: [__m256; 4]) -> __m256i {
        let round = |steps: __m256| {
            let steps = _mm256_and_ps(steps, _mm256_cmp_ps::<_CMP_ORD_Q>(steps, steps));
            // Any number out of range converts to the lowest integer, which is right only for negative ones.
            _mm256_cvtps_epi32(_mm256_min_ps(steps, _mm256_set1_ps(255.0)))
        };
        let zero_point = _mm256_set1_epi16(self.zero_point.into());
        let words = |low, high| _mm256_adds_epi16(_mm256_packs_epi32(round(low), round(high)), zero_point);
        let packed = _mm256_packus_epi16(words(a, b), words(c, d));
        let ordered = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        _mm256_xor_si256(ordered, _mm256_set1_epi8(self.flip as i8))
    }

    /// Packs the `steps` of at least [`PACKED`] values.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn pack_all(self, values: &[f32], steps: impl Fn(__m256) -> __m256, bytes: &mut [u8]) {
        // The last vector ends where the values do, so it may repeat some.
        for vector in 0..values.len().div_ceil(PACKED) {
            let start = (PACKED * vector).min(values.len() - PACKED);
            let [a, b, c, d] = pod_read_unaligned(cast_slice(&values[start..][..PACKED]));
            let packed = self.pack([steps(a), steps(b), steps(c), steps(d)]);
            bytes[start..][..PACKED].copy_from_slice(bytes_of(&packed));
        }
    }
}

/// Quantizes at least [`PACKED`] values with a fixed scale.
#[target_feature(enable = "avx2")]
pub(super) fn quantize(values: &[f32], quant: Quant, dtype: DType, bytes: &mut [u8]) {
    let inverse = _mm256_set1_ps(1.0 / quant.scale);
    Packer::new(dtype, quant.zero_point as u8).pack_all(values, |x| _mm256_mul_ps(x, inverse), bytes);
}

/// The same with a scale that comes from the data. That puts values on ties far more often than chance, and
/// multiplying by its reciprocal would round those the other way.
#[target_feature(enable = "avx2")]
fn quantize_by_division(values: &[f32], scale: f32, packer: Packer, bytes: &mut [u8]) {
    packer.pack_all(values, |x| _mm256_div_ps(x, _mm256_set1_ps(scale)), bytes);
}

/// Quantizes a tensor in one pass, with one scale and one zero point that come with each run.
pub(in super::super) struct Quantize([Operand; 4]);

impl Quantize {
    /// The tensors are an `f32` source, an 8-bit result, an `f32` scale, and a zero point in the result's range. The
    /// first two are dense in one layout, with at least [`PACKED`] elements.
    ///
    /// # Panics
    /// If the processor lacks AVX2.
    pub fn new(tensors: [Operand; 4]) -> Self {
        assert!(is_x86_feature_detected!("avx2"));
        Self(tensors)
    }
}

impl Loop for Quantize {
    fn tensors(&self) -> &[Operand] {
        &self.0
    }

    unsafe fn run(&self, frame: &Frame<'_>) {
        let [src, dst, scale, zero_point] = self.0.each_ref().map(|tensor| frame.address(&tensor.source));
        // SAFETY: the caller vouches for both. x86 is little-endian, so a zero point starts with its 8-bit form.
        let (scale, zero_point) =
            unsafe { ((scale as *const f32).read_unaligned(), *(zero_point as *const u8)) };
        let (packer, total) = (Packer::new(self.0[1].dtype(), zero_point), self.0[1].desc.len());
        frame.threads.share(total / PACKED, GRAIN / PACKED, &|vectors| {
            let start = vectors.start * PACKED;
            let count = if vectors.end == total / PACKED { total - start } else { vectors.len() * PACKED };
            // SAFETY: `new` found AVX2, these elements are one thread's, and the caller vouches for the tensors.
            unsafe {
                let values = slice::from_raw_parts((src as *const f32).add(start), count);
                let bytes = slice::from_raw_parts_mut((dst as *mut u8).add(start), count);
                quantize_by_division(values, scale, packer, bytes);
            }
        });
    }
}
