// ResNet's stem on Hopper: a direct convolution of stride 2 on `wgmma`, fused with its 3x3 max pooling. The chain is
// monotonic, so the accumulators are pooled first, and only a quarter of them go through it.
//
// The kernel is persistent and warp-specialized, with tiles as wide as the image. A producer warpgroup loads input
// patches into two buffers of shared memory, and a consumer warpgroup convolves and pools them.
//
// The host defines what stem.cu has, with THREADS counting one warpgroup, and:
//   PoolEpilogue  Stores the pooled pixels.
//   PATCH_BYTES   The size of one buffer.
//   PIXEL_PITCH   The bytes between pooled pixels in shared memory.
//   STEPS_IN_ROW  The instructions for each two rows of the window.
#include "stem/image.cuh"
#include "stem/strip.cuh"

struct Params {
  PatchLoader<Reader> loader;
  Image<Epilogue> conv;
  FilterBank filters;
  Image<PoolEpilogue> result;
  FastDivmod tiles_down;
  u32 tiles;

  DEVICE Corner corner(u32 tile) const {
    u32 y = tiles_down.divmod(tile) * TILE_Y;
    return {tile, y, 0};
  }
};

// The named barriers. FULL and EMPTY are each two barriers, one for each buffer.
constexpr int FULL = 1, EMPTY = 3, POOLED = 5;

DEVICE void load_patches(const Params& params, u8* patches) {
  for (u32 tile = blockIdx.x, buffer = 0; tile < params.tiles; tile += gridDim.x, buffer ^= 1) {
    if (tile >= 2 * gridDim.x) named_barrier_sync<2 * THREADS>(EMPTY + buffer);
    Corner corner = params.corner(tile);
    u32 top = (2 * corner.y - 1) * 2 - PAD_Y, left = u32(-PAD_X - MARGIN);
    params.loader.load(corner.image, top, left, [&](u32 quad, uint4 words) {
      u32 y = quad / (PATCH_X / QUAD), cell = quad % (PATCH_X / QUAD) * 2;
      u8* to = patches + buffer * PATCH_BYTES + y / 2 * CELL_ROW_BYTES + cell * CELL_BYTES + y % 2 * 8;
      *(uint2*)to = make_uint2(words.x, words.y);
      *(uint2*)(to + CELL_BYTES) = make_uint2(words.z, words.w);
    });
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    named_barrier_arrive<2 * THREADS>(FULL + buffer);
  }
}

// Leaves the tile's pooled bytes in `pixels`.
DEVICE void pool_tile(const Params& params, const Filters& filters, const u8* patch, bool is_at_top, u8* pixels) {
  StripPool pool;
  Strip strip;
#pragma unroll 1
  for (u32 x = 0; x < 2 * TILE_X; x += STRIP_X) {
    strip.convolve(filters, shared_address(patch) + (MARGIN / 2 + x) * CELL_BYTES);
    u8* column = pixels + (x / 2 + threadIdx.x % 4) * PIXEL_PITCH + filters.first_channel;
#pragma unroll
    for (int y = 0; y < TILE_Y; ++y) {
      f32 values[THREAD_CHANNELS];
#pragma unroll
      for (int i = 0; i < THREAD_CHANNELS; ++i) {
        s32 sum = pool.largest(strip, y, i, is_at_top) + filters.corrections[2 * i];
        values[i] = scale_accumulator<f32>(sum, filters.scales[i], filters.offsets[i]);
      }
      auto bytes = params.conv.epilogue.compute(Epilogue::Fetched<THREAD_CHANNELS>{}, values);
      *(u16*)(column + y * TILE_X * PIXEL_PITCH) = bytes.words[0];
    }
  }
}

DEVICE void store_tile(const Params& params, Corner corner, const u8* pixels) {
  constexpr int WIDTH = 16, VECTORS = 4 * WARP_N / WIDTH;
#pragma unroll 2
  for (u32 index = threadIdx.x % THREADS; index < TILE_Y * TILE_X * VECTORS; index += THREADS) {
    u32 pixel = index / VECTORS, channel = index % VECTORS * WIDTH;
    uint4 words = *(const uint4*)(pixels + pixel * PIXEL_PITCH + channel);
    auto coord = params.result.coord(corner.image, corner.y + pixel / TILE_X, pixel % TILE_X, true);
    params.result.epilogue.store<WIDTH>(coord, channel, {{words.x, words.y, words.z, words.w}});
  }
}

extern "C" __global__ __launch_bounds__(2 * THREADS, 2) void stem_wgmma(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 patches[];
  u8* pixels = patches + 2 * PATCH_BYTES;
  pdl_launch_dependents();
  params.conv.epilogue.chain.fill_table();

  // The shuffle tells the compiler that a warp's threads agree.
  if (__shfl_sync(ALL_LANES, threadIdx.x / THREADS, 0) == 0) {
    pdl_wait();
    load_patches(params, patches);
    return;
  }
  const Filters filters(params.filters, threadIdx.x % THREADS / WARP);
  pdl_wait();
  for (u32 tile = blockIdx.x, buffer = 0; tile < params.tiles; tile += gridDim.x, buffer ^= 1) {
    Corner corner = params.corner(tile);
    // Every thread has also stored the tile before by now, so `pixels` is free.
    named_barrier_sync<2 * THREADS>(FULL + buffer);
    pool_tile(params, filters, patches + buffer * PATCH_BYTES, corner.y == 0, pixels);
    if (tile + 2 * gridDim.x < params.tiles) named_barrier_arrive<2 * THREADS>(EMPTY + buffer);
    named_barrier_sync<THREADS>(POOLED);
    store_tile(params, corner, pixels);
  }
}
