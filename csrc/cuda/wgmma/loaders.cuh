// The two threads that feed a block.
#pragma once
#include "wgmma/schedule.cuh"

template <class Params> DEVICE void load_sources(const Shared& shared, const Schedule& schedule, const Params& params) {
#if HAS_BEFORE
  prefetch(params.before.source);
#endif
  prefetch(params.main.source);
  wait_for_previous_kernel();
  Shared::Sources::Cursor cursor(0);
  schedule.for_each_pass(params, schedule.turns, TEAMS, [&](auto layer, const auto& operands, Tile tile) {
    using L = decltype(layer);
    constexpr int TAPS = L::KERNEL_Y * L::KERNEL_X;
    Pixel<L> pixel(tile.first_position);
    int x = pixel.x * L::STRIDE_X - L::PAD_X, y = pixel.y * L::STRIDE_Y - L::PAD_Y;
#pragma unroll 1
    for (u32 load = Schedule::first_load<L>(), end = load + Schedule::loads<L>(); load < end; ++load) {
      u32 step = load * STEPS_PER_LOAD, channel = step / TAPS * TILE_K, tap = step % TAPS;
      u32 tap_x = tap % L::KERNEL_X * L::DILATION_X, tap_y = tap / L::KERNEL_X * L::DILATION_Y;
      Landing to = shared.sources.claim(cursor, SOURCE_ROWS * TILE_K);
#pragma unroll
      for (int part = 0; part < PARTS; ++part, to.address += SOURCE_PART_BYTES, channel += DEPTH) {
        if constexpr (L::IS_MATRIX) copy_rows(to, operands.source, channel, tile.first_position);
        else copy_pixels(to, operands.source, channel, x, y, pixel.image, tap_x, tap_y);
      }
    }
  });
}

// For each tile of columns: its weights step by step, already swizzled, then its constants.
// They do not depend on the previous kernel, so the first of them arrive while it still runs.
template <class Params> DEVICE void load_weights(const Shared& shared, const Schedule& schedule, const Params& params) {
  Shared::Weights::Cursor weights(0);
  Shared::Constants::Cursor constants(0);
  u32 end = RESIDENT ? 1 : schedule.turns, teams = RESIDENT ? 1 : TEAMS;
  schedule.for_each_pass(params, end, teams, [&](auto layer, const auto& operands, Tile tile) {
    using L = decltype(layer);
    constexpr u64 LOAD_BYTES = STEPS_PER_LOAD * WEIGHT_BYTES, ALL_BYTES = L::LOADS * LOAD_BYTES;
    const u8* from = operands.packed_weights + tile.column_tile * (ALL_BYTES + CONSTANT_BYTES<L>);
    copy_bytes(shared.constants.claim(constants, CONSTANT_BYTES<L>), from + ALL_BYTES, CONSTANT_BYTES<L>);
    from += Schedule::first_load<L>() * LOAD_BYTES;
#pragma unroll 1
    for (u32 step = 0; step < Schedule::loads<L>() * STEPS_PER_LOAD; ++step, from += WEIGHT_BYTES) {
      Landing to = shared.weights.claim(weights);
      if constexpr (MULTICAST == 1) {
        copy_bytes(to, from, WEIGHT_BYTES);
      } else {
        u32 share = WEIGHT_BYTES / MULTICAST, skip = rank_in_cluster() * share;
        broadcast_bytes<MULTICAST>({to.address + skip, to.barrier}, from + skip, share);
      }
    }
  });
#if HAS_AFTER
  Shared::Follower::Cursor follower(0);
  copy_bytes(shared.follower.claim(follower), params.after.packed_weights, AFTER_BYTES);
#endif
  shared.weights.close(weights);
}
