// Any convolution or matrix product of 8-bit integers or 16-bit floats, as an implicit GEMM on `mma.sync`, for sm_80 and later.
//
// Each block computes one TILE_M x TILE_N tile, and each warp WARP_M x WARP_N of that. A multistage `cp.async` pipeline
// brings TILE_K of the summed axis at a time through STAGES buffers of shared memory.
//
// The host defines those, THREADS, Epilogue, the operands Source and Weights, and:
//   IS_FLOAT              Whether the accumulators hold the bits of an f32. Everything else counts bytes.
//   THREAD_COLUMNS        The neighbouring columns that a thread holds.
//   WIDTH, FETCHED_ROWS   The columns and rows that a thread takes through the epilogue at once.
//   SPLITS_COLUMNS        Whether groups lie side by side in the result, as a convolution's do, or one below another.
//   HAS_CORRECTIONS       Whether the source's zero point was multiplied by the weights in advance.
//   SUMS_ROWS             Whether the kernel must sum the source's rows, to subtract the weights' zero points.
//   SUMS_COLUMNS          Whether it must sum the weights' columns, to subtract the source's zero points.
//   HAS_CONSTANT_WEIGHTS  Whether the weights may be read before the previous kernel ends.
//   HAS_SHUFFLE           Optional. The result is stored through a pixel shuffle; see shuffle.cuh.
#include "mma/params.cuh"
#include "mma/tile_epilogue.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void mma(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 stages[];
  pdl_launch_dependents();
  params.epilogue.chain.fill_table();

  const Tile tile = params.tile();
  const int steps = ceil_div<int>(params.source.depth, TILE_K);
  const Loader<Source, TILE_M> source(params.source,
                                      [&](u32 line) { return params.source_line(tile.group, tile.row + line); });
  const Loader<Weights, TILE_N> weights(
      params.weights, [&](u32 line) { return params.weights_line(tile.group, tile.column + column_of_line(line)); });
  const auto load_weights = [&](u8* stage, int step) { weights.start_copies(stage + TILE_M * TILE_K, step, 0); };
  const TileEpilogue epilogue(params, tile);

  if (HAS_CONSTANT_WEIGHTS && steps > 0) load_weights(stages, 0);
  pdl_wait();
  const u32 padding = params.source.padding();
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < steps) {
      source.start_copies(stages + step * STAGE_BYTES, step, padding);
      if (step > 0 || !HAS_CONSTANT_WEIGHTS) load_weights(stages + step * STAGE_BYTES, step);
    }
    cp_async_commit();
  }
  epilogue.prefetch();

  Accumulators acc = epilogue.initial_accumulators();
  main_loop(acc, stages, steps, [&](u8* stage, int step) {
    source.start_copies(stage, step, padding);
    load_weights(stage, step);
  });
  if (tile.column + warp_column() >= params.columns) return;
  epilogue.subtract_zero_points(acc);
  epilogue.finish(acc);
}
