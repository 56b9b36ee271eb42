//! Getting the compiler to vectorise: code for the processor's widest instructions, and reductions over a row.

/// Whether loops have 256-bit vectors on x86, and a multiply-add that is one instruction.
#[inline]
pub(in super::super) fn has_fma() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
    #[cfg(not(target_arch = "x86_64"))]
    true
}

pub(in super::super) fn has_avx2() -> bool {
    cfg!(target_arch = "x86_64") && has_fma()
}

/// Evaluates an expression that is compiled three times on x86: for AVX-512, for AVX2 and for neither. Only what inlines
/// into it benefits.
macro_rules! vectorised {
    ($work:expr) => {
        $crate::backend::onednn::loops::simd::with_widest_vectors(
            #[inline(always)]
            || $work,
        )
    };
}
pub(super) use vectorised;

#[inline(always)]
pub(super) fn with_widest_vectors<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if has_fma() {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        let has_avx512 = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        // SAFETY: the processor has the features.
        return unsafe { if has_avx512 { with_avx512(work) } else { with_avx2(work) } };
    }
    work()
}

/// The partial results of a reduction. They fill several vectors, so that no addition waits for the one before it.
const PARTIALS: usize = 32;

/// Reduces `start` and `term` of each element with `join`, which must be associative and commutative.
#[inline(always)]
pub(super) fn fold(
    row: &[f32],
    start: f32,
    term: impl Fn(f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (chunks, rest) = row.as_chunks::<PARTIALS>();
    let mut partials = [start; PARTIALS];
    for chunk in chunks {
        partials.iter_mut().zip(chunk).for_each(|(partial, &x)| *partial = join(*partial, term(x)));
    }
    let (vectors, rest) = rest.as_chunks::<8>();
    for vector in vectors {
        partials.iter_mut().zip(vector).for_each(|(partial, &x)| *partial = join(*partial, term(x)));
    }
    // If the compiler could see how the partial results are joined, it would keep each in a scalar register.
    let partials = std::hint::black_box(partials);
    let lanes: [f32; 8] = std::array::from_fn(|lane| {
        join(join(partials[lane], partials[lane + 8]), join(partials[lane + 16], partials[lane + 24]))
    });
    let [a, b, c, d]: [f32; 4] = std::array::from_fn(|lane| join(lanes[lane], lanes[lane + 4]));
    join(join(join(a, c), join(b, d)), rest.iter().fold(start, |joined, &x| join(joined, term(x))))
}

#[inline(always)]
pub(super) fn sum(row: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    fold(row, 0.0, term, |a, b| a + b)
}
