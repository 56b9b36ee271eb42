// The two threads that feed a block.
#pragma once
#include "wgmma/schedule.cuh"

DEVICE void load_sources(const Shared& shared, const Schedule& schedule, const TensorMap& map) {
  prefetch(map);
  wait_for_previous_kernel();
  for (u32 turn = 0, item = 0; schedule.has(turn); ++turn) {
    u32 position = schedule.tile(turn).first_position;
    Pixel pixel(position);
    int x = pixel.x * STRIDE_X - PAD_X, y = pixel.y * STRIDE_Y - PAD_Y;
#pragma unroll 1
    for (u32 load = schedule.first_load(), end = load + schedule.loads(); load < end; ++load) {
      u32 step = load * STEPS_PER_LOAD, channel = step / TAPS * TILE_K, tap = step % TAPS;
      Landing to = shared.sources.claim(item++, SOURCE_BYTES);
      if constexpr (IS_MATRIX) copy_rows(to, map, channel, position);
      else copy_pixels(to, map, channel, x, y, pixel.image, tap % KERNEL_X * DILATION_X, tap / KERNEL_X * DILATION_Y);
    }
  }
}

// For each tile of columns: its constants, then its weights step by step, already swizzled.
// They do not depend on the previous kernel, so the first of them arrive while it still runs.
DEVICE void load_weights(const Shared& shared, const Schedule& schedule, const u8* packed) {
  u32 item = 0;
  for (u32 turn = 0; schedule.has(turn) && !(RESIDENT && turn); ++turn) {
    const u8* from = packed + schedule.tile(turn).column_tile * (CONSTANT_BYTES + u64(STEPS) * WEIGHT_BYTES);
    copy_bytes(shared.constants.claim(turn), from, CONSTANT_BYTES);
    from += CONSTANT_BYTES + u64(schedule.first_load()) * STEPS_PER_LOAD * WEIGHT_BYTES;
#pragma unroll 1
    for (u32 step = 0; step < schedule.loads() * STEPS_PER_LOAD; ++step, from += WEIGHT_BYTES) {
      Landing to = shared.weights.claim(item++);
      if constexpr (MULTICAST == 1) {
        copy_bytes(to, from, WEIGHT_BYTES);
      } else {
        u32 share = WEIGHT_BYTES / MULTICAST, skip = rank_in_cluster() * share;
        broadcast_bytes<MULTICAST>({to.address + skip, to.barrier}, from + skip, share);
      }
    }
  }
  shared.weights.close(item);
}
