// The range of a tensor whose producer does not gather it, in one pass.
//
// Given: Source (one row), THREADS, WIDTH (columns in a vector) and VECTORS (loads in flight).
#include "range.cuh"

struct Params {
  Source source;
  u64 columns;
  RangeResults range;
};

extern "C" __global__ __launch_bounds__(THREADS) void range(const __grid_constant__ Params params) {
  constexpr int BLOCK_COLUMNS = THREADS * VECTORS * WIDTH;
  const RowCoord<1, u64> row{{0}, params.columns};
  pdl_launch_dependents();
  pdl_wait();

  Range seen;
  for (u64 start = u64(blockIdx.x) * BLOCK_COLUMNS; start < row.columns; start += u64(gridDim.x) * BLOCK_COLUMNS) {
    // Columns past the end are fetched as zeros.
    Source::Fetched<WIDTH> fetched[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; ++i)
      fetched[i] = params.source.fetch<WIDTH>(row, start + (i * THREADS + threadIdx.x) * WIDTH);
#pragma unroll
    for (int i = 0; i < VECTORS * WIDTH; ++i) seen.add(params.source.number<f32>(fetched[i / WIDTH], i % WIDTH));
  }
  params.range.report_block(seen);
}
