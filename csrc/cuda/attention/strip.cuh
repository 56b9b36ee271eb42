// A warp's 16 queries against one tile of keys, in registers: scores, then exponentials, then probabilities.
#pragma once
#include "attention/squares.cuh"
#include "epilogue.cuh"

DEVICE f32 minus_infinity() { return __uint_as_float(0xff800000); }

// Combines what the four lanes that share a row hold.
template <class Merge> DEVICE f32 over_row(f32 value, Merge merge) {
  value = merge(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return merge(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// What is known of one row's softmax from the tiles so far. `total` is this lane's part of the sum.
struct Normalizer {
  f32 peak = minus_infinity(), total = 0;

  // While every key is masked there is no peak to subtract. The difference comes first, as a mask may be huge.
  DEVICE f32 exponential(f32 score) const {
    return real::power_of_two(real::LOG2_E * __fsub_rn(score, peak == minus_infinity() ? 0 : peak));
  }

  DEVICE void raise(f32 to) {
    f32 before = peak;
    peak = fmaxf(peak, to);
    total *= exponential(before);
  }

  DEVICE f32 share() const { return real::reciprocal(over_row(total, [](f32 a, f32 b) { return a + b; })); }
};

// A lane's rows of the scores are `upper` and the one 8 below, if they come before `end`.
struct Rows {
  u32 upper, end, keys;
};

struct Strip {
  static constexpr int SQUARES = KEYS / SIDE;
  // A lane's four columns of each square are neighbouring keys; see `Tile::slot`.
  Square squares[SQUARES];

  DEVICE static u32 own_key() { return threadIdx.x % 4 * 4; }

  // Calls `visit(value, key)` for the lane's part of one of its two rows. Keys count from `own_key`.
  template <class Visit> DEVICE void for_row(int row, Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * SQUARES; ++i) visit(squares[i / 4][row][i % 4], i / 4 * SIDE + i % 4);
  }

  // Applies a chain. Keys that do not exist get `fill`.
  template <class Steps> DEVICE void apply(const Steps& steps, const Rows& rows, u32 first_key, f32 fill) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      auto place = steps.place(rows.upper + 8 * row, rows.upper + 8 * row < rows.end && rows.keys > 0);
#pragma unroll
      for (int square = 0; square < SQUARES; ++square) {
        auto fetched = steps.template fetch<4>(place, first_key + own_key(), square * SIDE);
        auto results = steps.compute(fetched, squares[square][row]);
#pragma unroll
        for (int i = 0; i < 4; ++i) squares[square][row][i] = results.real(i, 0);
      }
    }
    s32 keys_left = rows.keys - first_key - own_key();
#pragma unroll
    for (int row = 0; row < 2; ++row)
      for_row(row, [&](f32& value, int key) { value = TILES_ARE_WHOLE || key < keys_left ? value : fill; });
  }

  // Turns scores into exponentials. A tile that is seen for the first time also counts towards the normalizer.
  DEVICE void exponentiate(int row, Normalizer& normalizer, bool is_new) {
    if (is_new) {
      f32 peaks[4] = {minus_infinity(), minus_infinity(), minus_infinity(), minus_infinity()};
      for_row(row, [&](f32 score, int key) { peaks[key % 4] = fmaxf(peaks[key % 4], score); });
      f32 peak = fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3]));
      normalizer.raise(over_row(peak, [](f32 a, f32 b) { return fmaxf(a, b); }));
    }
    f32 totals[2] = {};
    for_row(row, [&](f32& value, int key) { totals[key % 2] += value = normalizer.exponential(value); });
    if (is_new) normalizer.total += totals[0] + totals[1];
  }
};
