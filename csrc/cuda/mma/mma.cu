// Any product of 8-bit operands, as an implicit GEMM on `mma.sync`. Each block computes one tile.
//
// Given: Epilogue, and the factors Source and Weights;
// TILE_M, TILE_N, TILE_K, STAGES and THREADS, and each warp's share of the tile, WARP_M and WARP_N;
// RUN (a thread's neighbouring columns), WIDTH (those of them that go through the epilogue at once), FETCHED_ROWS;
// SPLITS_COLUMNS, HAS_CORRECTIONS, SUMS_ROWS, SUMS_COLUMNS and HAS_CONSTANT_WEIGHTS.
#include "mma/params.cuh"
#include "mma/finish.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void mma(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 stages[];
  let_next_kernel_start();

  const Tile tile = params.tile();
  const int steps = divide_up<int>(params.source.depth, TILE_K);
  const Loader<Source, TILE_M> source(params.source, [&](u32 line) {
    return params.source_line(tile.group, tile.row + line);
  });
  const Loader<Weights, TILE_N> weights(params.weights, [&](u32 line) {
    return params.weights_line(tile.group, tile.column + column_of_line(line));
  });
  const auto load_weights = [&](u8* stage, int step) { weights.start_copies(stage + TILE_M * TILE_K, step, 0); };
  const Share share(params, tile);

  if (HAS_CONSTANT_WEIGHTS && steps > 0) load_weights(stages, 0);
  wait_for_previous_kernel();
  const u32 padding = params.source.padding();
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < steps) {
      source.start_copies(stages + step * STAGE_BYTES, step, padding);
      if (step > 0 || !HAS_CONSTANT_WEIGHTS) load_weights(stages + step * STAGE_BYTES, step);
    }
    end_copy_group();
  }
  share.prefetch();

  Sums sums = share.starting_sums();
  main_loop(sums, stages, steps, [&](u8* stage, int step) {
    source.start_copies(stage, step, padding);
    load_weights(stage, step);
  });
  if (tile.column + warp_column() >= params.columns) return;
  share.take_out_zero_points(sums);
  share.finish(sums);
}
