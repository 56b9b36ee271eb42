// Scans an additive mask that several heads share, so that attention_wgmma.cu can skip the tiles that it hides and need
// not load those where it is 0. A block takes ROWS queries of one matrix, and a warp one query at a time.
//
// The host defines Mask (the element type), THREADS and ROWS.
#include "attention/key_ranges.cuh"

struct Params {
  const Mask* mask;
  // Of the mask's matrices along each axis of the heads, the fastest first.
  FastDivmod extents[HEAD_AXES];
  s64 strides[HEAD_AXES], query_stride, key_stride;
  FastDivmod groups;
  KeyRanges* ranges;
  u32 queries, keys;
  // Beside any visible score, one with a mask at or below this has an exponential of exactly 0.
  f32 hidden;
};

DEVICE KeyRanges scan_row(const Params& params, const Mask* row) {
  constexpr int IN_FLIGHT = 8;
  u32 first = ~0u, end = 0, first_zero = ~0u, end_zero = 0, zeros = 0;
  for (u32 start = threadIdx.x % WARP; start < params.keys; start += IN_FLIGHT * WARP) {
    Packet<Mask, 1> loaded[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      loaded[i].read<1>(0, row + least(start + i * WARP, params.keys - 1) * params.key_stride);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32 key = start + i * WARP;
      const f32 value = loaded[i].real(0, 0);
      if (key < params.keys && !(value <= params.hidden)) first = least(first, key), end = key + 1;
      if (key < params.keys && value == 0) first_zero = least(first_zero, key), end_zero = key + 1, ++zeros;
    }
  }
  KeyRanges found{__reduce_min_sync(ALL_LANES, first), __reduce_max_sync(ALL_LANES, end),
                  __reduce_min_sync(ALL_LANES, first_zero), __reduce_max_sync(ALL_LANES, end_zero)};
  // Where every key is hidden, none is negligible beside the others.
  if (found.end == 0) found.first = 0, found.end = params.keys;
  if (__reduce_add_sync(ALL_LANES, zeros) != found.end_zero - found.first_zero) found.end_zero = 0;
  return found;
}

extern "C" __global__ __launch_bounds__(THREADS) void mask_ranges(const __grid_constant__ Params params) {
  constexpr int WARPS = THREADS / WARP;
  extern __shared__ KeyRanges of_warps[];
  pdl_launch_dependents();
  u32 matrix = blockIdx.x;
  const u32 warp = threadIdx.x / WARP, first_query = params.groups.divmod(matrix) * ROWS;
  const Mask* mask = params.mask;
#pragma unroll
  for (int axis = 0; axis < HEAD_AXES; ++axis) mask += params.extents[axis].divmod(matrix) * params.strides[axis];
  pdl_wait();

  KeyRanges all = KeyRanges::of_no_query();
  for (u32 query = first_query + warp; query < least(first_query + ROWS, params.queries); query += WARPS)
    all.merge(scan_row(params, mask + query * params.query_stride));
  if (threadIdx.x % WARP == 0) of_warps[warp] = all;
  __syncthreads();
  if (threadIdx.x != 0) return;
#pragma unroll 8
  for (int other = 1; other < WARPS; ++other) all.merge(of_warps[other]);
  params.ranges[blockIdx.x] = all;
}
