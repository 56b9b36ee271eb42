// The main loop: a warp's accumulators, and the multistage pipeline that feeds them.
#pragma once
#include "mma/loader.cuh"

constexpr int STAGE_BYTES = (TILE_M + TILE_N) * TILE_K, MMAS_K = TILE_K / MMA_K;
constexpr int MMAS_M = WARP_M / MMA_M, MMAS_N = WARP_N / MMA_N;

// The first row and column of this warp within the tile.
DEVICE u32 warp_row() { return threadIdx.x / WARP / (TILE_N / WARP_N) * WARP_M; }
DEVICE u32 warp_column() { return threadIdx.x / WARP % (TILE_N / WARP_N) * WARP_N; }

// A warp's operands for MMA_K of the depth. One `ldmatrix` brings the weights of two instructions.
struct Fragments {
  u32 source[MMAS_M][4], weights[MMAS_N / 2][4];

  DEVICE void load(const u8* stage, int k) {
    u32 lane = threadIdx.x % WARP, start = shared_address(stage);
    u32 rows = start + chunk_offset(warp_row() + lane % 16, 2 * k + lane / 16);
    u32 column = warp_column() + lane / 16 * 8 + lane % 8;
    u32 columns = start + TILE_M * TILE_K + chunk_offset(column, 2 * k + lane / 8 % 2);
#pragma unroll
    for (int m = 0; m < MMAS_M; ++m) ldmatrix(source[m], rows + m * MMA_M * TILE_K);
#pragma unroll
    for (int n = 0; n < MMAS_N / 2; ++n) ldmatrix(weights[n], columns + n * 2 * MMA_N * TILE_K);
  }
};

// Subtracting a zero point that is not known in advance takes the other operand's row or column sums. The tensor cores
// compute those too, as products with ones.
struct Accumulators {
  s32 products[MMAS_M][MMAS_N][4], of_rows[MMAS_M][4], of_columns[MMAS_N][4];

  DEVICE void add(const Fragments& fragments) {
    using A = Source::Element;
    using B = Weights::Element;
    constexpr u32 ONES = 0x01010101;
#pragma unroll
    for (int n = 0; n < MMAS_N; ++n) {
      u32 low = fragments.weights[n / 2][n % 2 * 2], high = fragments.weights[n / 2][n % 2 * 2 + 1];
#pragma unroll
      for (int m = 0; m < MMAS_M; ++m) mma_sync<A, B>(products[m][n], fragments.source[m], low, high);
      if constexpr (SUMS_COLUMNS) mma_sync<A, B>(of_columns[n], {ONES, ONES, ONES, ONES}, low, high);
    }
    if constexpr (SUMS_ROWS) {
#pragma unroll
      for (int m = 0; m < MMAS_M; ++m) mma_sync<A, B>(of_rows[m], fragments.source[m], ONES, ONES);
    }
  }
};

// The caller has committed a group of copies for each stage but the last, and `refill(stage, step)` starts the copies
// for a later step. Fragments are loaded one instruction ahead, so the wait for a stage comes before the last
// instruction of the previous stage.
template <class Refill> DEVICE void main_loop(Accumulators& acc, u8* stages, int steps, Refill refill) {
  const auto wait_for_stage = [] {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
  };
  wait_for_stage();
  Fragments next;
  next.load(stages, 0);
  int reading = 0, writing = (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    // Steps past the end read nothing. A branch around them would keep the copies apart from the multiplications.
    refill(stages + writing, step + STAGES - 1);
    cp_async_commit();
#pragma unroll
    for (int k = 0; k < MMAS_K; ++k) {
      Fragments current = next;
      if (k == MMAS_K - 1) {
        writing = reading;
        reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
        wait_for_stage();
      }
      next.load(stages + reading, (k + 1) % MMAS_K);
      acc.add(current);
    }
  }
  cp_async_wait<0>();
}
