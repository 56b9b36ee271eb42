// A warp's share of a tile's sums, and the pipeline of shared memory that feeds it.
#pragma once
#include "mma/loader.cuh"

constexpr int STAGE_BYTES = (TILE_M + TILE_N) * TILE_K, SLICES = TILE_K / MMA_K;
constexpr int MMAS_M = WARP_M / MMA_M, MMAS_N = WARP_N / MMA_N;

// The first row and column of this warp within the tile.
DEVICE u32 warp_row() { return threadIdx.x / WARP / (TILE_N / WARP_N) * WARP_M; }
DEVICE u32 warp_column() { return threadIdx.x / WARP % (TILE_N / WARP_N) * WARP_N; }

// A warp's operands for one slice of the depth. One load brings the weights of two instructions.
struct Fragments {
  u32 source[MMAS_M][4], weights[MMAS_N / 2][4];

  DEVICE void load(const u8* stage, int slice) {
    u32 lane = threadIdx.x % WARP, start = shared_address(stage);
    u32 rows = start + chunk_offset(warp_row() + lane % 16, 2 * slice + lane / 16);
    u32 column = warp_column() + lane / 16 * 8 + lane % 8;
    u32 columns = start + TILE_M * TILE_K + chunk_offset(column, 2 * slice + lane / 8 % 2);
#pragma unroll
    for (int m = 0; m < MMAS_M; ++m) load_fragments(source[m], rows + m * MMA_M * TILE_K);
#pragma unroll
    for (int n = 0; n < MMAS_N / 2; ++n) load_fragments(weights[n], columns + n * 2 * MMA_N * TILE_K);
  }
};

// A zero point that is not known in advance needs the other factor's sums, which are its products with ones.
struct Sums {
  s32 products[MMAS_M][MMAS_N][4], of_rows[MMAS_M][4], of_columns[MMAS_N][4];

  DEVICE void add(const Fragments& fragments) {
    using A = Source::Element;
    using B = Weights::Element;
    constexpr u32 ONES = 0x01010101;
#pragma unroll
    for (int n = 0; n < MMAS_N; ++n) {
      u32 low = fragments.weights[n / 2][n % 2 * 2], high = fragments.weights[n / 2][n % 2 * 2 + 1];
#pragma unroll
      for (int m = 0; m < MMAS_M; ++m) multiply_add<A, B>(products[m][n], fragments.source[m], low, high);
      if constexpr (SUMS_COLUMNS) multiply_add<A, B>(of_columns[n], {ONES, ONES, ONES, ONES}, low, high);
    }
    if constexpr (SUMS_ROWS) {
#pragma unroll
      for (int m = 0; m < MMAS_M; ++m) multiply_add<A, B>(of_rows[m], fragments.source[m], ONES, ONES);
    }
  }
};

// The caller has started a group of copies for each stage but the last. `refill(stage, step)` starts a later step's.
// Fragments are loaded one slice ahead, so the wait for a stage comes before the last slice of the one before it.
template <class Refill> DEVICE void main_loop(Sums& sums, u8* stages, int steps, Refill refill) {
  const auto wait_for_stage = [] {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
  };
  wait_for_stage();
  Fragments next;
  next.load(stages, 0);
  int reading = 0, free = (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    // Steps past the end read nothing. A branch around them would keep the copies apart from the multiplications.
    refill(stages + free, step + STAGES - 1);
    end_copy_group();
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      Fragments current = next;
      if (slice == SLICES - 1) {
        free = reading;
        reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
        wait_for_stage();
      }
      next.load(stages + reading, (slice + 1) % SLICES);
      sums.add(current);
    }
  }
  wait_for_copies<0>();
}
