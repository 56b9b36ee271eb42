// The online softmax of one row of scores, which arrive a tile at a time and are spread over the four lanes of a quad.
#pragma once
#include "functions.cuh"

DEVICE f32 minus_infinity() { return __uint_as_float(0xff800000); }

template <class Merge> DEVICE f32 quad_reduce(f32 value, Merge merge) {
  value = merge(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return merge(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// In each call, `score(i)` is a reference to the `i`-th of this lane's COUNT scores, and `scale` turns a score into a
// power of two. One FMA scales a score and subtracts the scaled maximum. That would overflow for scores that
// MAY_BE_HUGE, as masked ones are, so a huge maximum is subtracted beforehand.
struct OnlineSoftmax {
  // `row_sum` is this lane's part of the sum.
  f32 row_max = minus_infinity(), row_sum = 0;

  // While every key is masked there is no maximum to subtract.
  DEVICE f32 subtrahend() const { return row_max == minus_infinity() ? 0 : row_max; }

  // The part of a maximum that the FMA subtracts.
  template <bool MAY_BE_HUGE> DEVICE static f32 moderate(f32 max) {
    return !MAY_BE_HUGE || fabsf(max) < 0x1p16f ? max : 0;
  }

  // Takes a new tile into the maximum. The result is the factor that makes earlier exponentials relative to it.
  template <int COUNT, bool MAY_BE_HUGE, class Score> DEVICE f32 raise_max(Score score, f32 scale) {
    f32 maxima[2] = {row_max, score(0)}, before = row_max;
#pragma unroll
    for (int i = 1; i < COUNT; ++i) maxima[i % 2] = fmaxf(maxima[i % 2], score(i));
    row_max = quad_reduce(fmaxf(maxima[0], maxima[1]), [](f32 a, f32 b) { return fmaxf(a, b); });
    const f32 was = moderate<MAY_BE_HUGE>(before), is = moderate<MAY_BE_HUGE>(subtrahend());
    const f32 shift = __fsub_rn(__fmul_rn(was, scale), __fmul_rn(is, scale));
    const f32 huge_shift = __fsub_rn(__fsub_rn(before, was), __fsub_rn(subtrahend(), is));
    const f32 correction = real::power_of_two(MAY_BE_HUGE ? fmaf(huge_shift, scale, shift) : shift);
    row_sum *= correction;
    return correction;
  }

  // Replaces scores by their exponentials relative to the maximum so far, and gives this lane's sum of those.
  template <int COUNT, bool MAY_BE_HUGE, class Score> DEVICE f32 exponentiate(Score score, f32 scale) const {
    const f32 base = moderate<MAY_BE_HUGE>(subtrahend()), offset = -__fmul_rn(base, scale);
    if (MAY_BE_HUGE && __any_sync(ALL_LANES, base != subtrahend())) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) score(i) -= subtrahend() - base;
    }
    f32 sums[2];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      score(i) = real::power_of_two(fmaf(score(i), scale, offset));
      sums[i % 2] = i < 2 ? score(i) : sums[i % 2] + score(i);
    }
    return sums[0] + sums[1];
  }

  DEVICE f32 reciprocal_sum() const {
    return real::reciprocal(quad_reduce(row_sum, [](f32 a, f32 b) { return a + b; }));
  }
};

// Normalizes a sum of values that were weighted by exponentials. Where the reciprocal of the row's sum is not finite,
// the probabilities are NaN, and a graph that GUARDS_NAN has replaced them by zeros.
template <bool GUARDS_NAN> DEVICE f32 normalized(f32 sum, f32 reciprocal_sum) {
  return GUARDS_NAN && !(reciprocal_sum < -minus_infinity()) ? 0 : sum * reciprocal_sum;
}
