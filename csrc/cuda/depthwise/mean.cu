// Finishes the mean of each image of a depthwise convolution's result, from the sums of its tiles. The sums are integers,
// so their order does not matter.
//
// A group of neighbouring lanes shares the tiles of one image at four channels. The host defines THREADS and Epilogue,
// whose rows are the images.
#include "depthwise/tile_sums.cuh"

struct Params {
  Epilogue epilogue;
  // They are [images][tiles][vectors].
  const TileSums* sums;
  FastDivmod vectors;
  // The size of a group is 2^group_bits, and at most a warp.
  u32 tiles, group_bits;
  // The sum of an image of real zeros.
  s32 zero;
  // The convolution's scale, and the reciprocal of the number of pixels.
  f32 scale, factor;
};

extern "C" __global__ __launch_bounds__(THREADS) void mean(const __grid_constant__ Params params) {
  constexpr int IN_FLIGHT = 8;
  pdl_launch_dependents();
  const u32 group_size = 1 << params.group_bits, rank = threadIdx.x & (group_size - 1);
  u32 image = blockIdx.x * (THREADS >> params.group_bits) + (threadIdx.x >> params.group_bits);
  const u32 vector = params.vectors.divmod(image), vectors = params.vectors.value;
  const Epilogue::Row coord = params.epilogue.coord(image);
  const u32 tiles = coord.columns ? params.tiles : 0;
  const TileSums* sums = params.sums + u64(image) * params.tiles * vectors + vector;
  pdl_wait();

  s32 totals[4] = {};
#pragma unroll 1
  for (u32 first = rank; first < tiles; first += IN_FLIGHT * group_size) {
    TileSums loaded[IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (first + i * group_size < tiles) loaded[i] = sums[u64(first + i * group_size) * vectors];
#pragma unroll
    for (int i = 0; i < 4 * IN_FLIGHT; ++i) totals[i % 4] += loaded[i / 4].of(i % 4);
  }
#pragma unroll 1
  for (u32 distance = 1; distance < group_size; distance *= 2) {
#pragma unroll
    for (s32& total : totals) total += __shfl_xor_sync(ALL_LANES, total, distance);
  }
  if (rank != 0) return;

  f32 values[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = f32(totals[i] - params.zero) * params.scale * params.factor;
  params.epilogue.finish<4>(coord, 4 * vector, values);
}
