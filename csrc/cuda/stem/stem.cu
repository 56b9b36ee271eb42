// A network's stem: a direct convolution of at most four channels on `mma.sync`, optionally fused with the quantization
// before it and the max pooling after it.
//
// A block computes one TILE of the result. It loads the input PATCH into shared memory once, convolves it into the CONV
// pixels that the tile needs, and pools those. There is no pipeline: other blocks on the multiprocessor hide its waits.
//
// The host defines those sizes, Epilogue, THREADS, the windows (KERNEL, STRIDE, DILATION, PAD and their POOL_ forms),
// and:
//   Pixel, CHANNELS, OUTPUTS  The source's element type, and the numbers of input and output channels.
//   Reader, BATCH, MARGIN     How patch.cuh reads the image, and the pixels by which it starts early to be aligned.
//   Destination, PLANE_BYTES  Where results.cuh sends the convolved pixels.
//   WARP_N, GROUPS            The output channels that a warp computes at once, and the number of such groups.
//   GROUPS_AT_ONCE            The groups that the block's warps work on at the same time.
//   STEPS, PAIRS_IN_ROW, FIRST_TAP, HAS_ALIGNED_PAIRS  How convolver.cuh takes the window's taps.
//   HAS_CORRECTIONS           Whether the source has a zero point.
//   HAS_WHOLE_QUADS           Whether the image's width is a multiple of four.
#include "stem/convolver.cuh"

struct Params {
  PatchLoader<Reader> loader;
  Image<Epilogue> conv;
  FilterBank filters;
  Destination destination;
  FastDivmod tiles_across, tiles_down;
};

extern "C" __global__ LAUNCH_BOUNDS(THREADS) void stem(const __grid_constant__ Params params) {
  extern __shared__ uint4 patch[];
  u8* pixels = (u8*)(patch + PatchLoader<Reader>::QUADS);
  pdl_launch_dependents();
  params.conv.epilogue.chain.fill_table();

  Corner tile{blockIdx.x};
  tile.x = params.tiles_across.divmod(tile.image) * TILE_X;
  tile.y = params.tiles_down.divmod(tile.image) * TILE_Y;
  const u32 top = tile.y * POOL_STRIDE_Y - POOL_PAD_Y, left = tile.x * POOL_STRIDE_X - POOL_PAD_X;
  pdl_wait();
  params.loader.load(tile.image, top * STRIDE_Y - PAD_Y, left * STRIDE_X - PAD_X - MARGIN,
                     [&](u32 quad, uint4 words) { patch[quad] = words; });

  constexpr int GROUP_WARPS = THREADS / WARP / GROUPS_AT_ONCE;
  const u32 warp = threadIdx.x / WARP;
  const Epilogue& epilogue = params.conv.epilogue;
#pragma unroll 1
  for (u32 first_group = 0; first_group < GROUPS; first_group += GROUPS_AT_ONCE) {
    const u32 group = first_group + warp % GROUPS_AT_ONCE;
    const Convolver filters(params.filters, least<u32>(group, GROUPS - 1));
    // The first weights are on their way while the patch is completed.
    if (first_group == 0) __syncthreads();
    if (GROUPS % GROUPS_AT_ONCE && group >= GROUPS) break;
#pragma unroll 1
    for (u32 first = warp / GROUPS_AT_ONCE * 16; first < PIXELS; first += GROUP_WARPS * 16) {
      filters.convolve((const u32*)patch, first, [&](u32 pixel, const Epilogue::Number(&values)[THREAD_CHANNELS]) {
        auto coord = params.conv.coord(tile.image, top + pixel / CONV_X, left + pixel % CONV_X, pixel < PIXELS);
        auto results = epilogue.compute(epilogue.fetch<THREAD_CHANNELS>(coord, filters.first_channel), values);
        params.destination.take(epilogue, pixels, pixel, coord, filters.first_channel, results);
      });
    }
  }
  params.destination.finish(params.conv, pixels, tile);
}
