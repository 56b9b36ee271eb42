// The scale and zero point of a dynamic quantization, in one pass: the block that finishes last writes them.
//
// The lowest negative float has the greatest bits as an unsigned integer, and the highest positive one as a signed
// integer. Zero bits are neutral to both, and a NaN wins on the side of its sign.
//
// Given: Source (one row), THREADS, WIDTH (columns in a vector) and VECTORS (loads in flight).

// The stream's, and all zeros between kernels.
struct Tallies {
  u32 low;
  s32 high;
  u32 finished_blocks;
};

struct Params {
  Source source;
  u64 columns;
  Tallies* tallies;
  f32* scale;
  u8* zero_point;
};

DEVICE void widen_to_warp(u32& low, s32& high) {
  low = __reduce_max_sync(ALL_LANES, low), high = __reduce_max_sync(ALL_LANES, high);
}

extern "C" __global__ __launch_bounds__(THREADS) void range(const __grid_constant__ Params params) {
  constexpr int BLOCK_COLUMNS = THREADS * VECTORS * WIDTH, WARPS = THREADS / WARP;
  const Place<1, u64> row{{0}, params.columns};
  let_next_kernel_start();
  wait_for_previous_kernel();

  u32 low = 0;
  s32 high = 0;
  for (u64 start = u64(blockIdx.x) * BLOCK_COLUMNS; start < row.columns; start += u64(gridDim.x) * BLOCK_COLUMNS) {
    // Columns past the end are fetched as zeros.
    Source::Fetched<WIDTH> fetched[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; ++i)
      fetched[i] = params.source.fetch<WIDTH>(row, start + (i * THREADS + threadIdx.x) * WIDTH);
#pragma unroll
    for (int i = 0; i < VECTORS * WIDTH; ++i) {
      u32 bits = __float_as_uint(params.source.number<f32>(fetched[i / WIDTH], i % WIDTH));
      low = greatest(low, bits), high = greatest(high, s32(bits));
    }
  }

  extern __shared__ Tallies of_warps[];
  widen_to_warp(low, high);
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = {low, high};
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  low = of_warps[threadIdx.x % WARPS].low, high = of_warps[threadIdx.x % WARPS].high;
  widen_to_warp(low, high);
  if (threadIdx.x != 0) return;

  Tallies& all = *params.tallies;
  atomicMax(&all.low, low), atomicMax(&all.high, high);
  __threadfence();
  // The count wraps to 0 at the last block.
  if (atomicInc(&all.finished_blocks, gridDim.x - 1) != gridDim.x - 1) return;
  __threadfence();
  f32 lowest = __uint_as_float(greatest(atomicExch(&all.low, 0u), 0x80000000u));
  f32 scale = __fdiv_rn(__int_as_float(atomicExch(&all.high, 0)) - lowest, 255);
  *params.scale = scale;
  *params.zero_point = u8(push_bytes<u8>(0, __fdiv_rn(-lowest, scale), 0));
}
