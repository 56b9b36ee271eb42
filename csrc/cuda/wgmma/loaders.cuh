// The two threads that feed a block.
#pragma once
#include "wgmma/schedule.cuh"

template <class Params> DEVICE void load_sources(const Shared& shared, const Schedule& schedule, const Params& params) {
#if HAS_BEFORE && !TWINS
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

// For each tile of columns: a layer's weights step by step, already swizzled, then its constants.
struct Packed {
  const u8 *weights, *constants;
  u32 constant_bytes;

  template <class L> DEVICE Packed(L, const u8* start, Tile tile) : constant_bytes(CONSTANT_BYTES<L>) {
    constexpr u64 LOAD_BYTES = STEPS_PER_LOAD * WEIGHT_BYTES, ALL_BYTES = L::LOADS * LOAD_BYTES;
    start += tile.column_tile * (ALL_BYTES + CONSTANT_BYTES<L>);
    weights = start + Schedule::first_load<L>() * LOAD_BYTES, constants = start + ALL_BYTES;
  }

  DEVICE void copy_next_step(Landing to) {
    if constexpr (MULTICAST == 1) {
      copy_bytes(to, weights, WEIGHT_BYTES);
    } else {
      u32 share = WEIGHT_BYTES / MULTICAST, skip = rank_in_cluster() * share;
      broadcast_bytes<MULTICAST>(to + skip, weights + skip, share);
    }
    weights += WEIGHT_BYTES;
  }
};

// Weights do not depend on the previous kernel, so the first of them arrive while it still runs.
template <class Params> DEVICE void load_weights(const Shared& shared, const Schedule& schedule, const Params& params) {
  Shared::Weights::Cursor weights(0);
  Shared::Constants::Cursor constants(0);
  u32 end = RESIDENT ? 1 : schedule.turns, teams = RESIDENT ? 1 : TEAMS;
  schedule.for_each_pass(params, end, teams, [&](auto layer, const auto& operands, Tile tile) {
    Packed sides[] = {
      {layer, operands.packed_weights, tile},
#if TWINS
      {Before(), params.before.packed_weights, tile},
#endif
    };
    Landing to = shared.constants.claim(constants, sides[0].constant_bytes + TWINS * sides[TWINS].constant_bytes);
#pragma unroll
    for (int side = 0; side < SIDE_BY_SIDE; ++side)
      copy_bytes(to + side * MOST_CONSTANT_BYTES, sides[side].constants, sides[side].constant_bytes);
#pragma unroll 1
    for (u32 step = 0; step < Schedule::loads<decltype(layer)>() * STEPS_PER_LOAD; ++step) {
      to = shared.weights.claim(weights);
#pragma unroll
      for (int side = 0; side < SIDE_BY_SIDE; ++side) sides[side].copy_next_step(to + side * WEIGHT_BYTES);
    }
  });
#if HAS_AFTER
  Shared::Follower::Cursor follower(0);
  copy_bytes(shared.follower.claim(follower), params.after.packed_weights, AFTER_BYTES);
#endif
  shared.weights.close(weights);
}
