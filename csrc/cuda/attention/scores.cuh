// A warp's score fragment: 16 queries against one tile of keys, in registers. It turns into exponentials, and then into
// probabilities.
#pragma once
#include "attention/mma_tile.cuh"
#include "epilogue.cuh"

DEVICE f32 minus_infinity() { return __uint_as_float(0xff800000); }

// Combines what the four lanes that share a row hold.
template <class Merge> DEVICE f32 quad_reduce(f32 value, Merge merge) {
  value = merge(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return merge(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// One row's online softmax over the tiles so far. `row_sum` is this lane's part of the sum.
struct OnlineSoftmax {
  f32 row_max = minus_infinity(), row_sum = 0;

  // While every key is masked there is no maximum to subtract. The subtraction comes before the scaling, since a mask
  // may be huge.
  DEVICE f32 exponential(f32 score) const {
    return real::power_of_two(real::LOG2_E * __fsub_rn(score, row_max == minus_infinity() ? 0 : row_max));
  }

  DEVICE void update_max(f32 to) {
    f32 before = row_max;
    row_max = fmaxf(row_max, to);
    row_sum *= exponential(before);
  }

  DEVICE f32 reciprocal_sum() const {
    return real::reciprocal(quad_reduce(row_sum, [](f32 a, f32 b) { return a + b; }));
  }
};

// A lane's rows of the scores are `upper` and the one 8 below, if they come before `end`.
struct Rows {
  u32 upper, end, keys;
};

struct ScoreFragment {
  static constexpr int MMA_TILES = KEYS / MMA_SIDE;
  // A lane's four columns of each MMA tile are neighbouring keys; see `Tile::slot`.
  MmaTile tiles[MMA_TILES];

  DEVICE static u32 own_key() { return threadIdx.x % 4 * 4; }

  // Calls `visit(value, key)` for the lane's part of one of its two rows. Keys count from `own_key`.
  template <class Visit> DEVICE void for_row(int row, Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * MMA_TILES; ++i) visit(tiles[i / 4][row][i % 4], i / 4 * MMA_SIDE + i % 4);
  }

  // Applies a chain. Keys that do not exist get `fill`.
  template <class Steps> DEVICE void apply(const Steps& steps, const Rows& rows, u32 first_key, f32 fill) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      auto coord = steps.coord(rows.upper + 8 * row, rows.upper + 8 * row < rows.end && rows.keys > 0);
#pragma unroll
      for (int tile = 0; tile < MMA_TILES; ++tile) {
        auto fetched = steps.template fetch<4>(coord, first_key + own_key(), tile * MMA_SIDE);
        auto results = steps.compute(fetched, tiles[tile][row]);
#pragma unroll
        for (int i = 0; i < 4; ++i) tiles[tile][row][i] = results.real(i, 0);
      }
    }
    s32 keys_left = rows.keys - first_key - own_key();
#pragma unroll
    for (int row = 0; row < 2; ++row)
      for_row(row, [&](f32& value, int key) { value = TILES_ARE_WHOLE || key < keys_left ? value : fill; });
  }

  // Turns scores into exponentials. A tile that `is_new` also updates the row's maximum and sum.
  DEVICE void exponentiate(int row, OnlineSoftmax& softmax, bool is_new) {
    if (is_new) {
      f32 maxima[4] = {minus_infinity(), minus_infinity(), minus_infinity(), minus_infinity()};
      for_row(row, [&](f32 score, int key) { maxima[key % 4] = fmaxf(maxima[key % 4], score); });
      f32 row_max = fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3]));
      softmax.update_max(quad_reduce(row_max, [](f32 a, f32 b) { return fmaxf(a, b); }));
    }
    f32 partial_sums[2] = {};
    for_row(row, [&](f32& value, int key) { partial_sums[key % 2] += value = softmax.exponential(value); });
    if (is_new) softmax.row_sum += partial_sums[0] + partial_sums[1];
  }
};
