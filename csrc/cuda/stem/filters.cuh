// A warp's output channels, whose weights stay in its registers while it goes over a tile's pixels.
#pragma once
#include "mma/instructions.cuh"

// The neighbouring output channels that a thread holds.
constexpr int THREAD_CHANNELS = WARP_N / 8;

// The weights in the order of the fragments, and a number for each output channel. All are padded to whole groups.
struct FilterBank {
  const uint4* weights;
  const f32 *scales, *offsets;
  // The zero point's corrections, which are the initial accumulators. Each is stored twice, as the instruction takes
  // them, to save a move for each value.
  const s32* corrections;
};

struct Filters {
  static constexpr int MMAS = WARP_N / MMA_M;

  u32 first_channel;
  u32 weights[MMAS][STEPS][4];
  f32 scales[THREAD_CHANNELS], offsets[THREAD_CHANNELS];
  s32 corrections[2 * THREAD_CHANNELS];

  DEVICE Filters(const FilterBank& bank, u32 group) {
    u32 lane = threadIdx.x % WARP;
    first_channel = group * WARP_N + lane / 4 * THREAD_CHANNELS;
#pragma unroll
    for (int i = 0; i < MMAS * STEPS; ++i) {
      uint4 words = __ldg(bank.weights + (group * MMAS * STEPS + i) * WARP + lane);
      u32* fragment = weights[i / STEPS][i % STEPS];
      fragment[0] = words.x, fragment[1] = words.y, fragment[2] = words.z, fragment[3] = words.w;
    }
#pragma unroll
    for (int i = 0; i < THREAD_CHANNELS; i += 2) {
      u32 channel = first_channel + i;
      float2 scale = __ldg((const float2*)(bank.scales + channel));
      float2 offset = __ldg((const float2*)(bank.offsets + channel));
      scales[i] = scale.x, scales[i + 1] = scale.y, offsets[i] = offset.x, offsets[i + 1] = offset.y;
      int4 acc = HAS_CORRECTIONS ? __ldg((const int4*)(bank.corrections + 2 * channel)) : int4{};
      s32* initial = corrections + 2 * i;
      initial[0] = acc.x, initial[1] = acc.y, initial[2] = acc.z, initial[3] = acc.w;
    }
  }
};
