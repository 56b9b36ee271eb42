// Packed weights of 4 or 8 bits, and how a warp widens them into the A operand of a 16-bit MMA.
//
// The weights are the MMA's rows, and the activations its columns, so a few tokens waste little of the instruction.
// src/backend/cuda/templates/weight_only/format.rs packs them, and defines:
//   BITS              Of one weight. Its stored value, the level, is unsigned.
//   Half              The type that the tensor cores multiply.
//   TERMS             The Halfs whose sum is one activation: 3 for f32, and otherwise 1.
//   GROUP             The weights along K that share a scale and a zero point, within one step.
//   HAS_SCALES        Whether a tile holds a Scale for each group and column. If not, the chain applies the scales.
//   HAS_ZERO_POINTS   Whether it then holds a byte for each. If not, one zero point is a launch argument.
//   HAS_OFFSETS       Whether it holds an f32 instead, which is added to each scaled weight: a fractional zero point.
#pragma once
#include "elements.cuh"

// A tile is one warp's weights for one step along K. Its columns `2 * g` and `2 * g + 1` are the MMA's rows `g` and
// `g + 8`, so a thread's accumulators are two neighbouring columns. A fragment is one instruction's worth of it.
constexpr int WEIGHT_TILE_N = 16, STEP_K = 128, FRAGMENT_K = 16;
constexpr int LEVEL_BYTES = WEIGHT_TILE_N * STEP_K * BITS / 8, GROUP_ENTRIES = WEIGHT_TILE_N * STEP_K / GROUP;
constexpr int SCALE_BYTES = HAS_SCALES * GROUP_ENTRIES * sizeof(Scale);
constexpr int WEIGHT_TILE_BYTES = LEVEL_BYTES + SCALE_BYTES + (HAS_ZERO_POINTS + 4 * HAS_OFFSETS) * GROUP_ENTRIES;

// A layer's arguments. Its tiles lie in the order `[step][column tile]`, and are followed by padding, so a block's tile
// may overhang the last column.
template <class Epilogue> struct Layer {
  Epilogue epilogue;
  const u8* weights;
  u64 step_bytes;
  // The chain's first value is `sum * scale + offset`.
  f32 scale, offset;
  u32 zero_point;

  DEVICE const u8* tiles(u32 step, u32 column) const {
    return weights + step * step_bytes + u64(column / WEIGHT_TILE_N) * WEIGHT_TILE_BYTES;
  }
};

// `a * b + c` on pairs of Halfs. It stands in for sums and products too, which sm_80 lacks for bf16.
DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  if constexpr (is_same<Half, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// `word & mask | bits`, as one instruction.
DEVICE u32 mask_and_set(u32 word, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

constexpr u32 BOTH_HALVES = 0x00010001, SIGNS = 0x8000 * BOTH_HALVES;
constexpr u32 ONES = (is_same<Half, f16> ? 0x3c00 : 0x3f80) * BOTH_HALVES;

// A level becomes a float by being placed in the mantissa of a power of two whose unit it matches. Adding the negated
// sum of that power and the zero point then leaves their difference, exactly.
constexpr u32 F16_1024 = 0x6400 * BOTH_HALVES, F16_64 = 0x5400 * BOTH_HALVES, BF16_128 = 0x4300 * BOTH_HALVES;

// A thread's share of a tile, which it reads from shared memory as it goes along K.
struct WeightTile {
  static constexpr int FRAGMENTS_IN_VECTOR = 16 / BITS;
  const u8* start;
  uint4 levels;
  // Those of the current group, for the thread's two columns.
  Packet<Scale, 2> scales;
  Packet<f32, 2> offsets;
  u32 addends[2];

  DEVICE static u32 addend(u32 zero_point, int column) {
    if constexpr (is_same<Half, bf16> && BITS == 8) return narrow_pair<bf16>(128.f - zero_point, 128.f - zero_point);
    else if constexpr (is_same<Half, bf16>) return zero_point * BOTH_HALVES + (BF16_128 | SIGNS);
    else if (BITS == 4 && column == 1) return zero_point * 16 * BOTH_HALVES + (F16_64 | SIGNS);
    else return zero_point * BOTH_HALVES + (F16_1024 | SIGNS);
  }

  DEVICE void read_group(int group, u32 fixed_zero_point) {
    const u32 entry = group * WEIGHT_TILE_N + threadIdx.x % WARP / 4 * 2;
    const u8* after_scales = start + LEVEL_BYTES + SCALE_BYTES;
    if constexpr (HAS_SCALES) scales.read<2>(0, (const Scale*)(start + LEVEL_BYTES) + entry);
    if constexpr (HAS_OFFSETS) offsets.read<2>(0, (const f32*)after_scales + entry);
#pragma unroll
    for (int column = 0; column < 2; ++column)
      addends[column] = addend(HAS_ZERO_POINTS ? after_scales[entry + column] : fixed_zero_point, column);
  }

  // Gives the fragment at depth `k`, as levels less their zero point. `k` must be a constant after unrolling, and calls
  // must go through a step in order.
  //
  // Register `i` of a fragment holds two neighbours along K, of the thread's column `i % 2`. Their levels lie in the two
  // halves of a word, above those of the registers before it that share the word.
  DEVICE void widen_fragment(int k, u32 fixed_zero_point, u32 (&a)[4]) {
    const int fragment = k / FRAGMENT_K;
    if (k % GROUP == 0) read_group(k / GROUP, fixed_zero_point);
    if (fragment % FRAGMENTS_IN_VECTOR == 0)
      levels = ((const uint4*)start)[fragment / FRAGMENTS_IN_VECTOR * WARP + threadIdx.x % WARP];
    const u32 words[] = {levels.x, levels.y, levels.z, levels.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int position = (fragment % FRAGMENTS_IN_VECTOR * 4 + i) * BITS, shift = position % 16;
      const u32 word = words[position / 16];
      u32 pair;
      if constexpr (is_same<Half, f16> && BITS == 4) {
        pair = mask_and_set(word >> shift / 8 * 8, (i % 2 ? 0xf0 : 0x0f) * BOTH_HALVES, i % 2 ? F16_64 : F16_1024);
      } else if constexpr (is_same<Half, f16>) {
        pair = __byte_perm(word, F16_1024, i % 2 ? 0x5351 : 0x5250);
      } else if constexpr (BITS == 4) {
        pair = mask_and_set(word >> shift, 0x0f * BOTH_HALVES, BF16_128);
      } else {
        // The mantissa holds only 7 bits. The eighth, inverted, turns 128 into 256, which leaves the level less 128.
        const u32 high = mask_and_set(~word >> shift, 0x80 * BOTH_HALVES, BF16_128 | SIGNS);
        pair = fma_pair(mask_and_set(word >> shift, 0x7f * BOTH_HALVES, BF16_128), ONES, high);
      }
      a[i] = fma_pair(pair, ONES, addends[i % 2]);
    }
  }

  DEVICE f32 scale(int column) const { return HAS_SCALES ? scales.real(column, 0) : 1; }
  DEVICE f32 offset(int column) const { return offsets.real(column, 0); }

  // Turns the latest fragment into real weights, each rounded to a Half. The scales must be Halfs.
  DEVICE void dequantize(u32 (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (HAS_OFFSETS) {
        auto real = [&](u32 bits) { return fmaf(widen(Half{u16(bits)}), scale(i % 2), offset(i % 2)); };
        a[i] = narrow_pair<Half>(real(a[i]), real(a[i] >> 16));
      } else if constexpr (HAS_SCALES) {
        a[i] = fma_pair(a[i], __byte_perm(scales.words[0], 0, i % 2 ? 0x3232 : 0x1010), SIGNS);
      }
    }
  }
};

// The tiles of the result. They are numbered in bands of BAND rows of tiles, so that those that run together share both
// operands in L2.
struct TileGrid {
  static constexpr u32 BAND = 8;
  u32 tiles_m, tiles_n;

  // The first row and the first column of a tile.
  DEVICE uint2 corner(u32 index) const {
    if (tiles_m == 1) return {0, index * TILE_N};
    const u32 top = index / (BAND * tiles_n) * BAND, inside = index - top * tiles_n;
    const u32 height = least(tiles_m - top, +BAND);
    return {(top + inside % height) * TILE_M, inside / height * TILE_N};
  }
};
