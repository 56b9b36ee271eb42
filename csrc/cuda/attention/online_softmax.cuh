// The online softmax of one row of scores, which arrive a tile at a time and are spread over the four lanes of a quad.
#pragma once
#include "functions.cuh"

DEVICE f32 minus_infinity() { return __uint_as_float(0xff800000); }

template <class Merge> DEVICE f32 quad_reduce(f32 value, Merge merge) {
  value = merge(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return merge(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// In each call, `score(i)` is a reference to the `i`-th of this lane's COUNT scores, and `scale` turns a score into a
// power of two. Scores that MAY_BE_HUGE, as masked ones are, would overflow if they were scaled before the subtraction.
struct OnlineSoftmax {
  // `row_sum` is this lane's part of the sum.
  f32 row_max = minus_infinity(), row_sum = 0;

  // While every key is masked there is no maximum to subtract.
  DEVICE f32 subtrahend() const { return row_max == minus_infinity() ? 0 : row_max; }

  // Takes a new tile into the maximum. The result is the factor that makes earlier exponentials relative to it.
  template <int COUNT, bool MAY_BE_HUGE, class Score> DEVICE f32 raise_max(Score score, f32 scale) {
    f32 maxima[2] = {row_max, score(0)}, before = row_max;
#pragma unroll
    for (int i = 1; i < COUNT; ++i) maxima[i % 2] = fmaxf(maxima[i % 2], score(i));
    row_max = quad_reduce(fmaxf(maxima[0], maxima[1]), [](f32 a, f32 b) { return fmaxf(a, b); });
    const f32 shift = MAY_BE_HUGE ? scale * __fsub_rn(before, subtrahend())
                                  : __fsub_rn(__fmul_rn(before, scale), __fmul_rn(subtrahend(), scale));
    const f32 correction = real::power_of_two(shift);
    row_sum *= correction;
    return correction;
  }

  // Replaces scores by their exponentials relative to the maximum so far, and gives this lane's sum of those.
  template <int COUNT, bool MAY_BE_HUGE, class Score> DEVICE f32 exponentiate(Score score, f32 scale) const {
    const f32 base = subtrahend(), offset = -__fmul_rn(base, scale);
    f32 sums[2];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      score(i) = real::power_of_two(MAY_BE_HUGE ? scale * __fsub_rn(score(i), base) : fmaf(score(i), scale, offset));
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
