// A warp's output channels, whose weights stay in its registers while it goes over a tile's pixels.
//
// The weights are the instruction's rows and eight pixels are its columns, so a word of the patch is a fragment.
// A step takes four pairs of neighbouring taps, one for each lane of a quad.
#pragma once
#include "mma/instructions.cuh"

// A thread's neighbouring channels.
constexpr int RUN = WARP_N / 8;
constexpr int PIXELS = CONV_Y * CONV_X;

// The weights in the order of the fragments, and a number for each output channel. All are padded to whole groups.
struct FilterBank {
  const uint4* weights;
  const f32 *scales, *offsets;
  // Each twice over, as the instruction takes its first sums: copying them would cost a move for each value.
  const s32* corrections;
};

struct Filters {
  static constexpr int MMAS = WARP_N / MMA_M;

  u32 first_channel;
  u32 weights[MMAS][STEPS][4];
  f32 scales[RUN], offsets[RUN];
  s32 corrections[2 * RUN];

  DEVICE Filters(const FilterBank& bank, u32 group) {
    u32 lane = threadIdx.x % WARP;
    first_channel = group * WARP_N + lane / 4 * RUN;
#pragma unroll
    for (int i = 0; i < MMAS * STEPS; ++i) {
      uint4 words = __ldg(bank.weights + (group * MMAS * STEPS + i) * WARP + lane);
      u32* fragment = weights[i / STEPS][i % STEPS];
      fragment[0] = words.x, fragment[1] = words.y, fragment[2] = words.z, fragment[3] = words.w;
    }
#pragma unroll
    for (int i = 0; i < RUN; i += 2) {
      u32 channel = first_channel + i;
      float2 scale = __ldg((const float2*)(bank.scales + channel));
      float2 offset = __ldg((const float2*)(bank.offsets + channel));
      scales[i] = scale.x, scales[i + 1] = scale.y, offsets[i] = offset.x, offsets[i + 1] = offset.y;
      int4 sums = HAS_CORRECTIONS ? __ldg((const int4*)(bank.corrections + 2 * channel)) : int4{};
      s32* first_sums = corrections + 2 * i;
      first_sums[0] = sums.x, first_sums[1] = sums.y, first_sums[2] = sums.z, first_sums[3] = sums.w;
    }
  }

  // From a window's corner to this lane's pair of taps. Pairs past the window have weights of 0.
  DEVICE static u32 pair_offset(int step) {
    u32 pair = least<u32>(4 * step + threadIdx.x % 4, KERNEL_Y * PAIRS_IN_ROW - 1);
    return pair / PAIRS_IN_ROW * DILATION_Y * PATCH_X + pair % PAIRS_IN_ROW * 2 * DILATION_X + FIRST_TAP;
  }

  // Convolves the 16 pixels of the tile from `first`, and calls `take(pixel, values)` for this thread's four.
  template <class Receiver> DEVICE void convolve(const u32* patch, u32 first, Receiver take) const {
    u32 lane = threadIdx.x % WARP;
    s32 sums[2][MMAS][4];
    const u32* corners[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // In this order of the columns, the lanes of a quad end up with neighbouring pixels.
      u32 pixel = least<u32>(first + 8 * half + lane / 8 + lane / 4 % 2 * 4, PIXELS - 1);
      corners[half] = patch + pixel / CONV_X * STRIDE_Y * PATCH_X + pixel % CONV_X * STRIDE_X;
#pragma unroll
      for (int i = 0; i < 4 * MMAS; ++i) sums[half][i / 4][i % 4] = corrections[i];
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32* pair = corners[half] + pair_offset(step);
        uint2 taps = HAS_ALIGNED_PAIRS ? *(const uint2*)pair : make_uint2(pair[0], pair[DILATION_X]);
#pragma unroll
        for (int m = 0; m < MMAS; ++m) multiply_add<s8, Pixel>(sums[half][m], weights[m][step], taps.x, taps.y);
      }
    }
#pragma unroll
    for (int held = 0; held < 4; ++held) {
      Epilogue::Number values[RUN];
#pragma unroll
      for (int i = 0; i < RUN; ++i)
        values[i] = first_value<Epilogue::Number>(sums[held / 2][i / 2][i % 2 * 2 + held % 2], scales[i], offsets[i]);
      take(first + 4 * held + lane % 4, values);
    }
  }
};
