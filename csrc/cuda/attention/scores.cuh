// A warp's score fragment: 16 queries against one tile of keys, in registers. It turns into exponentials, and then into
// probabilities.
#pragma once
#include "attention/mma_tile.cuh"
#include "attention/online_softmax.cuh"
#include "epilogue.cuh"

// A lane's rows of the scores are `upper` and the one 8 below, if they come before `end`.
struct Rows {
  u32 upper, end, keys;
};

struct ScoreFragment {
  static constexpr int MMA_TILES = KEYS / MMA_SIDE;
  // A lane has no more scores in a row than these. The compiler drops all work on the others.
  static constexpr int SCORES = greatest(KEYS_IN_TILE / MMA_SIDE * 4 + least(KEYS_IN_TILE % MMA_SIDE, 4), 2);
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
    if constexpr (!TILES_ARE_WHOLE) {
      const s32 keys_left = rows.keys - first_key;
#pragma unroll
      for (int tile = MMA_TILES - 1; tile >= 0; --tile) {
        if (keys_left >= (tile + 1) * MMA_SIDE) break;
#pragma unroll
        for (int i = 0; i < 8; ++i)
          if (tile * MMA_SIDE + i % 4 >= keys_left - s32(own_key())) tiles[tile][i / 4][i % 4] = fill;
      }
    }
  }

  // Turns a row's scores into exponentials. A tile that `is_new` also updates the row's maximum and sum, and the result
  // is then the factor by which earlier exponentials shrink.
  DEVICE f32 exponentiate(int row, OnlineSoftmax& softmax, bool is_new) {
    auto own = [&](int index) -> f32& { return tiles[index / 4][row][index % 4]; };
    const f32 correction = is_new ? softmax.raise_max<SCORES, true>(own, real::LOG2_E) : 1;
    const f32 sum = softmax.exponentiate<SCORES, true>(own, real::LOG2_E);
    if (is_new) softmax.row_sum += sum;
    return correction;
  }
};
