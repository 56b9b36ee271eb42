// Convolves a patch with `mma.sync`.
//
// The weights are the instruction's rows and eight pixels are its columns, so a word of the patch is a fragment.
// A step takes four pairs of neighbouring taps, one for each lane of a quad.
#pragma once
#include "stem/filters.cuh"

constexpr int PIXELS = CONV_Y * CONV_X;

struct Convolver : Filters {
  using Filters::Filters;

  // From a window's corner to this lane's pair of taps. Pairs past the window have weights of 0.
  DEVICE static u32 pair_offset(int step) {
    u32 pair = least<u32>(4 * step + threadIdx.x % 4, KERNEL_Y * PAIRS_IN_ROW - 1);
    return pair / PAIRS_IN_ROW * DILATION_Y * PATCH_X + pair % PAIRS_IN_ROW * 2 * DILATION_X + FIRST_TAP;
  }

  // Convolves the 16 pixels of the tile from `first`, and calls `take(pixel, values)` for this thread's four.
  template <class Visit> DEVICE void convolve(const u32* patch, u32 first, Visit take) const {
    u32 lane = threadIdx.x % WARP;
    s32 acc[2][MMAS][4];
    const u32* corners[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // In this order of the columns, the lanes of a quad end up with neighbouring pixels.
      u32 pixel = least<u32>(first + 8 * half + lane / 8 + lane / 4 % 2 * 4, PIXELS - 1);
      corners[half] = patch + pixel / CONV_X * STRIDE_Y * PATCH_X + pixel % CONV_X * STRIDE_X;
#pragma unroll
      for (int i = 0; i < 4 * MMAS; ++i) acc[half][i / 4][i % 4] = corrections[i];
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32* pair = corners[half] + pair_offset(step);
        uint2 taps = HAS_ALIGNED_PAIRS ? *(const uint2*)pair : make_uint2(pair[0], pair[DILATION_X]);
#pragma unroll
        for (int m = 0; m < MMAS; ++m) mma_sync<s8, Pixel>(acc[half][m], weights[m][step], taps.x, taps.y);
      }
    }
#pragma unroll
    for (int held = 0; held < 4; ++held) {
      Epilogue::Number values[THREAD_CHANNELS];
#pragma unroll
      for (int i = 0; i < THREAD_CHANNELS; ++i)
        values[i] =
            scale_accumulator<Epilogue::Number>(acc[held / 2][i / 2][i % 2 * 2 + held % 2], scales[i], offsets[i]);
      take(first + 4 * held + lane % 4, values);
    }
  }
};
