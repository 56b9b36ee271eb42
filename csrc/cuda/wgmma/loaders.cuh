// The two producer threads. One loads the source, and the other the weights and the epilogue's constants.
#pragma once
#include "wgmma/scheduler.cuh"

template <class Params>
DEVICE void load_sources(const SharedStorage& shared, const TileScheduler& scheduler, const Params& params) {
#if HAS_DUAL && !SHARES_SOURCE
  prefetch(params.dual.source);
#endif
  prefetch(params.main.source);
  pdl_wait();
  SharedStorage::Sources::State state(0);
  scheduler.for_each_pass(params, scheduler.work_tiles, CONSUMERS, [&](auto layer, const auto& operands, Tile tile) {
    using L = decltype(layer);
    constexpr int TAPS = L::KERNEL_Y * L::KERNEL_X;
    Pixel<L> pixel(tile.first_position);
    int x = pixel.x * L::STRIDE_X - L::PAD_X, y = pixel.y * L::STRIDE_Y - L::PAD_Y;
    // A tile of a grouped convolution reads only the channels of its groups, from an aligned address on.
    u32 first_channel =
        L::GROUP_COLUMNS ? tile.column_tile * TILE_N / greatest(L::GROUP_COLUMNS, 1) * L::GROUP_CHANNELS & ~15 : 0;
#pragma unroll 1
    for (u32 load = TileScheduler::first_load<L>(), end = load + TileScheduler::loads<L>(); load < end; ++load) {
      // K goes over all the taps for one chunk of TILE_K bytes of channels, and then on to the next chunk. Float
      // weights that are split into terms take REPEATS such passes over the source.
      u32 step = load * STEPS_PER_LOAD, chunk = step / TAPS, tap = step % TAPS;
      u32 channel =
          first_channel + (L::REPEATS > 1 ? chunk % (L::LOADS * STEPS_PER_LOAD / TAPS / L::REPEATS) : chunk) * TILE_K;
      u32 tap_x = tap % L::KERNEL_X * L::DILATION_X, tap_y = tap / L::KERNEL_X * L::DILATION_Y;
      CopyTarget to = shared.sources.producer_acquire(state, SOURCE_ROWS * TILE_K);
#pragma unroll
      for (int part = 0; part < K_PARTS; ++part, to.address += SOURCE_PART_BYTES, channel += SWIZZLE_BYTES) {
        if constexpr (L::IS_MATRIX) tma_load_2d(to, operands.source, channel, tile.first_position);
        else tma_load_im2col(to, operands.source, channel, x, y, pixel.image, tap_x, tap_y);
      }
    }
  });
}

// A layer's packed weights. For each tile along N they hold the weights of each step, already swizzled, and then the
// constants.
struct Packed {
  const u8 *weights, *constants;
  u32 constant_bytes;

  template <class L> DEVICE Packed(L, const u8* start, Tile tile) : constant_bytes(CONSTANT_BYTES<L>) {
    constexpr u64 LOAD_BYTES = STEPS_PER_LOAD * WEIGHT_BYTES, ALL_BYTES = L::LOADS * LOAD_BYTES;
    start += tile.column_tile * (ALL_BYTES + CONSTANT_BYTES<L>);
    weights = start + TileScheduler::first_load<L>() * LOAD_BYTES, constants = start + ALL_BYTES;
  }

  DEVICE void copy_next_step(CopyTarget to) {
    if constexpr (MULTICAST == 1) {
      tma_load_bulk(to, weights, WEIGHT_BYTES);
    } else {
      u32 share = WEIGHT_BYTES / MULTICAST, skip = rank_in_cluster() * share;
      tma_load_multicast<MULTICAST>(to + skip, weights + skip, share);
    }
    weights += WEIGHT_BYTES;
  }
};

// Weights do not depend on the previous kernel, so the first of them arrive while it still runs.
template <class Params>
DEVICE void load_weights(const SharedStorage& shared, const TileScheduler& scheduler, const Params& params) {
  SharedStorage::Weights::State weights(0);
  SharedStorage::Constants::State constants(0);
  u32 end = RESIDENT ? 1 : scheduler.work_tiles, consumers = RESIDENT ? 1 : CONSUMERS;
  scheduler.for_each_pass(params, end, consumers, [&](auto layer, const auto& operands, Tile tile) {
    Packed gemms[] = {
        {layer, operands.packed_weights, tile},
#if SHARES_SOURCE
        {Dual(), params.dual.packed_weights, tile},
#endif
    };
    CopyTarget to = shared.constants.producer_acquire(
        constants, gemms[0].constant_bytes + SHARES_SOURCE * gemms[SHARES_SOURCE].constant_bytes);
#pragma unroll
    for (int gemm = 0; gemm < GEMMS_IN_STEP; ++gemm)
      tma_load_bulk(to + gemm * MAX_CONSTANT_BYTES, gemms[gemm].constants, gemms[gemm].constant_bytes);
#pragma unroll 1
    for (u32 step = 0; step < TileScheduler::loads<decltype(layer)>() * STEPS_PER_LOAD; ++step) {
      to = shared.weights.producer_acquire(weights);
#pragma unroll
      for (int gemm = 0; gemm < GEMMS_IN_STEP; ++gemm) gemms[gemm].copy_next_step(to + gemm * WEIGHT_BYTES);
    }
  });
#if HAS_BACK_TO_BACK
  SharedStorage::BackToBackWeights::State back_to_back(0);
  tma_load_bulk(shared.back_to_back.producer_acquire(back_to_back), params.back_to_back.packed_weights,
                BACK_TO_BACK_BYTES);
#endif
  shared.weights.producer_tail(weights);
}
