// Attention's two products on the 8-bit tensor cores, with exact integer sums.
//
// The operands are multiplied as they are stored. Their zero points are then taken out with the sums of the rows, which
// come from a product with ones, and with a product by the query's negated zero point.
#pragma once
#include "attention/scores.cuh"
#include "mma/instructions.cuh"

constexpr u32 FOUR_ONES = 0x01010101;

// Two instructions side by side, whose accumulators make up an `MmaTile`.
struct IntegerTile {
  s32 halves[2][4];

  DEVICE explicit IntegerTile(const s32 (&of_rows)[2]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) halves[i / 4][i % 4] = of_rows[i / 2 % 2];
  }

  template <class A, class B> DEVICE void add_product(const u32 (&a)[4], const u32 (&b)[4]) {
    mma_sync<A, B>(halves[0], a, b[0], b[1]), mma_sync<A, B>(halves[1], a, b[2], b[3]);
  }
};

// Gives `factor * sum + offset` for the sum of each of a lane's two rows.
template <class T, int STEPS> DEVICE void row_sums(const u32 (&a)[STEPS][4], s32 factor, s32 offset, s32 (&rows)[2]) {
  s32 sums[4] = {};
#pragma unroll
  for (int step = 0; step < STEPS; ++step) mma_sync<T, s8>(sums, a[step], FOUR_ONES, FOUR_ONES);
  rows[0] = factor * sums[0] + offset, rows[1] = factor * sums[2] + offset;
}

// The negated zero point of the query is taken as the sum of ZERO_POINT_TERMS signed bytes: none, itself, or its two
// halves.
template <int ZERO_POINT_TERMS, class QueryTile, class KeyTile>
DEVICE void multiply_bytes(const QueryTile& queries, s32 query_zero_point, const KeyTile& keys, s32 key_zero_point,
                           s32 depth, ScoreFragment& fragment) {
  using Query = typename QueryTile::Element;
  using Key = typename KeyTile::Element;
  constexpr int STEPS = ceil_div(DEPTH, MMA_K);
  u32 left[STEPS][4], right[1][4];
#pragma unroll
  for (int step = 0; step < STEPS; ++step) queries.fragments(threadIdx.x / WARP, step, (u32(&)[1][4])left[step]);
  s32 initial[2];
  row_sums<Query>(left, -key_zero_point, depth * query_zero_point * key_zero_point, initial);
#pragma unroll
  for (int tile = 0; tile < ScoreFragment::MMA_TILES; ++tile) {
    IntegerTile sums(initial);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      keys.fragments(tile, step, right);
      sums.add_product<Query, Key>(left[step], right[0]);
#pragma unroll
      for (int term = 0; term < ZERO_POINT_TERMS; ++term) {
        const u32 word = u8((term - query_zero_point) >> ZERO_POINT_TERMS / 2) * FOUR_ONES;
        sums.add_product<s8, Key>({word, word, word, word}, right[0]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) fragment.tiles[tile][i / 2 % 2][i / 4 * 2 + i % 2] = f32(sums.halves[i / 4][i % 4]);
  }
}

// Rounds the fragment to the type Probability, and multiplies it with the values. Of each `MmaTile` of the result, a lane
// gets four neighbouring columns.
template <class Probability, class ValueTile, int TILES>
DEVICE void accumulate_bytes(const ScoreFragment& fragment, const ValueTile& values, s32 value_zero_point,
                             MmaTile (&acc)[TILES]) {
  constexpr int STEPS = ceil_div(KEYS, MMA_K);
  u32 left[STEPS][4], stored[1][4];
#pragma unroll
  for (int i = 0; i < 4 * STEPS; ++i)
    left[i / 4][i % 4] = Packet<Probability, 4>::of(fragment.tiles[i / 2][i % 2]).words[0];
  s32 initial[2];
  row_sums<Probability>(left, -value_zero_point, 0, initial);
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    IntegerTile sums(initial);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      // `ldmatrix` transposes pairs of bytes, so a word holds two features of two keys. One instruction takes the even
      // features, and the other the odd ones.
      values.fragments(step, tile, stored);
      const u32* words = stored[0];
      sums.add_product<Probability, typename ValueTile::Element>(
          left[step], {__byte_perm(words[0], words[1], 0x6420), __byte_perm(words[2], words[3], 0x6420),
                       __byte_perm(words[0], words[1], 0x7531), __byte_perm(words[2], words[3], 0x7531)});
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) acc[tile][i / 2 % 2][i % 2 * 2 + i / 4] += f32(sums.halves[i / 4][i % 4]);
  }
}
