//! The few operations on eight 32-bit lanes that these loops need. The compiler does not find them reliably in plain code.

use std::array::from_fn;

pub(super) const LANES: usize = 8;

pub(super) type Floats = [f32; LANES];
pub(super) type Words = [u32; LANES];

/// A family of instructions. A value of the type shows that the processor has them.
pub(super) trait Simd: Copy {
    type Float: Copy;
    type Word: Copy;

    fn floats(self, lanes: Floats) -> Self::Float;
    fn words(self, lanes: Words) -> Self::Word;
    /// Gives each of the values, of which there are 1, 2 or 4, to an equal run of lanes.
    fn repeat<const COUNT: usize>(self, values: &[f32; COUNT]) -> Self::Float;
    fn xor(self, x: Self::Word, bits: u32) -> Self::Word;
    fn shift_right(self, x: Self::Word, bits: usize) -> Self::Word;
    /// The value of the bits under a mask, which leaves out the highest.
    fn masked(self, x: Self::Word, mask: u32) -> Self::Float;
    fn mul(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn mul_add(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;
    fn sum(self, x: Self::Float) -> f32;
    /// Asks for memory to be brought into the cache. Any address will do.
    fn prefetch(self, _address: *const u8) {}
}

/// Any processor.
#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Simd for Portable {
    type Float = Floats;
    type Word = Words;

    #[inline(always)]
    fn floats(self, lanes: Floats) -> Floats {
        lanes
    }

    #[inline(always)]
    fn words(self, lanes: Words) -> Words {
        lanes
    }

    #[inline(always)]
    fn repeat<const COUNT: usize>(self, values: &[f32; COUNT]) -> Floats {
        from_fn(|lane| values[lane * COUNT / LANES])
    }

    #[inline(always)]
    fn xor(self, x: Words, bits: u32) -> Words {
        from_fn(|lane| x[lane] ^ bits)
    }

    #[inline(always)]
    fn shift_right(self, x: Words, bits: usize) -> Words {
        from_fn(|lane| x[lane] >> bits)
    }

    #[inline(always)]
    fn masked(self, x: Words, mask: u32) -> Floats {
        from_fn(|lane| (x[lane] & mask) as i32 as f32)
    }

    #[inline(always)]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        from_fn(|lane| a[lane] * b[lane] + c[lane])
    }

    #[inline(always)]
    fn sum(self, x: Floats) -> f32 {
        ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]))
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) use avx2::Avx2;

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Floats, Simd, Words};

    /// AVX2 with FMA. Its methods are fast only where they are inlined into a function with those features.
    #[derive(Clone, Copy)]
    pub(in super::super) struct Avx2(());

    impl Avx2 {
        pub fn detect() -> Option<Self> {
            (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
        }
    }

    /// Defines methods whose bodies are intrinsics.
    macro_rules! intrinsics {
        ($(fn $name:ident $(<const $count:ident>)? ($($argument:ident: $type:ty),*) -> $result:ty $body:block)+) => {$(
            #[inline(always)]
            fn $name $(<const $count: usize>)? (self, $($argument: $type),*) -> $result {
                // SAFETY: `detect` found the instructions, and any bits are a valid vector or array of numbers.
                unsafe { $body }
            }
        )+};
    }

    impl Simd for Avx2 {
        type Float = __m256;
        type Word = __m256i;

        intrinsics! {
            fn floats(lanes: Floats) -> __m256 { transmute::<Floats, __m256>(lanes) }
            fn words(lanes: Words) -> __m256i { transmute::<Words, __m256i>(lanes) }
            fn repeat<const COUNT>(values: &[f32; COUNT]) -> __m256 {
                let (first, last) = (_mm256_broadcast_ss(&values[0]), _mm256_broadcast_ss(&values[COUNT - 1]));
                match &values[..] {
                    [_, b, c, _] => {
                        let low = _mm256_blend_ps::<0b1100>(first, _mm256_broadcast_ss(b));
                        _mm256_blend_ps::<0xf0>(low, _mm256_blend_ps::<0xc0>(_mm256_broadcast_ss(c), last))
                    }
                    _ => _mm256_blend_ps::<0xf0>(first, last),
                }
            }
            fn xor(x: __m256i, bits: u32) -> __m256i { _mm256_xor_si256(x, _mm256_set1_epi32(bits as i32)) }
            fn shift_right(x: __m256i, bits: usize) -> __m256i { _mm256_srl_epi32(x, _mm_cvtsi32_si128(bits as i32)) }
            fn masked(x: __m256i, mask: u32) -> __m256 {
                _mm256_cvtepi32_ps(_mm256_and_si256(x, _mm256_set1_epi32(mask as i32)))
            }
            fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
            fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
            fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
            fn sum(x: __m256) -> f32 {
                let four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
                let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
                _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
            }
        }
    }
}
