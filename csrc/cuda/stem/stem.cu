// A convolution of at most four channels, with the quantization before it and the max pooling after it if it has
// them. A block loads a patch once, convolves it and pools it. Blocks in other phases hide its waits.
//
// Given: Epilogue, Pixel (the source's type), Reader (of patch.cuh) and Destination (of results.cuh);
// CHANNELS, OUTPUTS, and the windows KERNEL, STRIDE, DILATION, PAD and POOL_KERNEL, POOL_STRIDE, POOL_PAD;
// a block's TILE of the result, the CONV pixels that those need, and their PATCH, which starts MARGIN early;
// PAIRS_IN_ROW, FIRST_TAP, STEPS, WARP_N (a warp's channels), GROUPS (of those), TEAMS (of warps that share
// a group), THREADS, BATCH, PLANE_BYTES, HAS_CORRECTIONS, HAS_ALIGNED_PAIRS and HAS_WHOLE_QUADS.
#include "stem/convolver.cuh"

struct Params {
  PatchLoader<Reader> loader;
  Image<Epilogue> conv;
  FilterBank filters;
  Destination destination;
  Divisor tiles_across, tiles_down;
};

extern "C" __global__ UNSPILLED_BOUNDS(THREADS) void stem(const __grid_constant__ Params params) {
  extern __shared__ uint4 patch[];
  u8* pixels = (u8*)(patch + PatchLoader<Reader>::QUADS);
  let_next_kernel_start();

  Corner tile{blockIdx.x};
  tile.x = params.tiles_across.peel(tile.image) * TILE_X;
  tile.y = params.tiles_down.peel(tile.image) * TILE_Y;
  const u32 top = tile.y * POOL_STRIDE_Y - POOL_PAD_Y, left = tile.x * POOL_STRIDE_X - POOL_PAD_X;
  wait_for_previous_kernel();
  params.loader.load(tile.image, top * STRIDE_Y - PAD_Y, left * STRIDE_X - PAD_X - MARGIN,
                     [&](u32 quad, uint4 words) { patch[quad] = words; });

  constexpr int TEAM_WARPS = THREADS / WARP / TEAMS;
  const u32 warp = threadIdx.x / WARP;
  const Epilogue& epilogue = params.conv.epilogue;
#pragma unroll 1
  for (u32 first_group = 0; first_group < GROUPS; first_group += TEAMS) {
    const u32 group = first_group + warp % TEAMS;
    const Convolver filters(params.filters, least<u32>(group, GROUPS - 1));
    // The first weights are on their way while the patch is completed.
    if (first_group == 0) __syncthreads();
    if (GROUPS % TEAMS && group >= GROUPS) break;
#pragma unroll 1
    for (u32 first = warp / TEAMS * 16; first < PIXELS; first += TEAM_WARPS * 16) {
      filters.convolve((const u32*)patch, first, [&](u32 pixel, const Epilogue::Number(&values)[RUN]) {
        auto place = params.conv.place(tile.image, top + pixel / CONV_X, left + pixel % CONV_X, pixel < PIXELS);
        auto results = epilogue.compute(epilogue.fetch<RUN>(place, filters.first_channel), values);
        params.destination.take(epilogue, pixels, pixel, place, filters.first_channel, results);
      });
    }
  }
  params.destination.finish(params.conv, pixels, tile);
}
