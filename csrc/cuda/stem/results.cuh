// Where a tile's convolved pixels go: to memory, or through shared memory into a max pooling.
#pragma once
#include "reducer.cuh"
#include "stem/filters.cuh"
#include "stem/image.cuh"

struct Unpooled {
  template <class Row, class Results>
  DEVICE void take(const Epilogue& conv, u8*, u32, const Row& coord, u32 channel, const Results& results) const {
    conv.store(coord, channel, results);
  }

  DEVICE void finish(const Image<Epilogue>&, const u8*, Corner) const {}
};

// Max pooling of stored bytes, which needs no requantization.
//
// Pixels wait in shared memory, in planes of 32 channels that start a quarter of the banks apart. That avoids bank
// conflicts both for the neighbouring pixels that a warp writes and for those at a stride of two that it reads.
template <class EpilogueType> struct Pooled {
  static constexpr int PLANE = 32, WIDTH = 16, VECTORS = ceil_div(OUTPUTS, WIDTH);
  using Element = typename decltype(EpilogueType::tensors.first)::Element;

  Image<EpilogueType> result;

  DEVICE static u32 offset(u32 pixel, u32 channel) {
    return channel / PLANE * PLANE_BYTES + pixel * PLANE + channel % PLANE;
  }

  template <class Row>
  DEVICE void take(const Epilogue&, u8* pixels, u32 pixel, const Row&, u32 channel,
                   const Packet<Element, THREAD_CHANNELS>& results) const {
    results.template write<THREAD_CHANNELS>(0, (Element*)(pixels + offset(pixel, channel)));
  }

  // A tap in the padding moves to the nearest pixel, which is in the same window.
  DEVICE static u32 nearest(s32 in_tile, s32 corner, s32 extent) {
    return least(greatest(in_tile, -corner), extent - 1 - corner);
  }

  DEVICE void finish(const Image<Epilogue>& conv, const u8* pixels, Corner tile) const {
    s32 top = tile.y * POOL_STRIDE_Y - POOL_PAD_Y, left = tile.x * POOL_STRIDE_X - POOL_PAD_X;
    __syncthreads();
#pragma unroll 1
    for (u32 index = threadIdx.x; index < TILE_Y * TILE_X * VECTORS; index += THREADS) {
      u32 channel = index % VECTORS * WIDTH, x = index / VECTORS % TILE_X, y = index / VECTORS / TILE_X;
      const auto read = [&](int tap) {
        u32 tap_y = nearest(y * POOL_STRIDE_Y + tap / POOL_KERNEL_X, top, conv.height);
        u32 tap_x = nearest(x * POOL_STRIDE_X + tap % POOL_KERNEL_X, left, conv.width);
        Packet<Element, WIDTH> bytes;
        bytes.template read<WIDTH>(0, (const Element*)(pixels + offset(tap_y * CONV_X + tap_x, channel)));
        return bytes;
      };
      ExtremeBytes<ReduceOp::MAX, Element, WIDTH> largest(read(0));
#pragma unroll
      for (int tap = 1; tap < POOL_KERNEL_Y * POOL_KERNEL_X; ++tap) largest.add(read(tap));
      result.epilogue.store(result.coord(tile.image, tile.y + y, tile.x + x, true), channel, largest.bytes());
    }
  }
};
