// The range of a dynamic quantization, for a tensor whose producer does not gather it. A
// grid-stride loop reads each element once, and range.cuh reduces the threads' minima and maxima.
//
// Given: Source, AXES (of its rows), HAS_ROWS (false if the whole tensor is one row), THREADS, WIDTH (columns in a
// vector) and VECTORS (loads in flight in each thread).
#include "range.cuh"

struct Params {
  Source source;
  FastDivmod extents[AXES];
  u64 columns;
  // The vectors in all rows together. The last one of each row may be partial.
  u64 vectors;
  Range* reports;
};

// Columns that lie outside the tensor are fetched as zeros, which every range includes anyway.
DEVICE Source::Fetched<WIDTH> fetch_vector(const Params& params, u64 vector) {
  RowCoord<AXES, u64> row{{}, params.columns};
  if constexpr (HAS_ROWS) {
    u64 vectors_in_row = ceil_div<u64>(params.columns, WIDTH);
    if (vector >= params.vectors) row.columns = 0;
    unravel(vector / vectors_in_row, params.extents, row.along);
    vector %= vectors_in_row;
  }
  return params.source.fetch<WIDTH>(row, vector * WIDTH);
}

extern "C" __global__ __launch_bounds__(THREADS) void range(const __grid_constant__ Params params) {
  constexpr u64 BLOCK_VECTORS = THREADS * VECTORS;
  pdl_launch_dependents();
  pdl_wait();

  Range seen;
  for (u64 start = blockIdx.x * BLOCK_VECTORS; start < params.vectors; start += gridDim.x * BLOCK_VECTORS) {
    Source::Fetched<WIDTH> fetched[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) fetched[i] = fetch_vector(params, start + i * THREADS + threadIdx.x);
#pragma unroll
    for (int i = 0; i < VECTORS * WIDTH; ++i) seen.add(params.source.number<f32>(fetched[i / WIDTH], i % WIDTH));
  }
  seen.report_block(params.reports);
}
