// How a block is organised: its warps and its shared memory.
#pragma once
#include "wgmma/ring.cuh"

constexpr int WARPGROUP = 4 * WARP;

// A team of GROUPS warpgroups computes a tile, and each warpgroup SLABS slabs of 64 rows.
constexpr int SLAB_ROWS = 64, SLABS = TILE_M / SLAB_ROWS / GROUPS;
constexpr int TEAM_WARPS = 4 * GROUPS, CONSUMER_WARPS = TEAMS * TEAM_WARPS;

// A thread holds two rows of each slab, and a quarter of their columns.
using Sums = u32[SLABS][TILE_N / 2];

// Blocks of a cluster either share weights or share out the summed axis.
constexpr int CLUSTER = MULTICAST * SPLIT_K;

// A step multiplies TILE_K channels of one tap. A source tile serves one step; a patch serves every tap.
constexpr int TAPS = KERNEL_Y * KERNEL_X, STEPS = CHUNKS * TAPS;
constexpr int STEPS_PER_LOAD = PATCH ? TAPS : 1, LOADS = STEPS / STEPS_PER_LOAD;

constexpr int SOURCE_BYTES = SOURCE_ROWS * TILE_K, WEIGHT_BYTES = TILE_N * TILE_K;

// For each column: its scale, its offset, and its negated sum of weights for each kind of border.
constexpr int CONSTANT_BYTES = (2 + BORDERS) * TILE_N * 4;

// With a split sum, each warp's rows are finished by one block, which has an inbox for the others' parts.
constexpr int INBOXES = SPLIT_K > 1 ? (TEAM_WARPS + SPLIT_K - 1) / SPLIT_K : 0;
constexpr int PART_BYTES = WARP * sizeof(Sums), INBOX_BYTES = (SPLIT_K - 1) * PART_BYTES;

struct Shared {
  static constexpr int SWIZZLE_PERIOD = 1024;
  using Sources = Ring<SOURCE_SLOTS, (SOURCE_BYTES + SWIZZLE_PERIOD - 1) / SWIZZLE_PERIOD * SWIZZLE_PERIOD, TEAM_WARPS>;
  using Weights = Ring<WEIGHT_SLOTS, WEIGHT_BYTES, TEAM_WARPS, MULTICAST, RESIDENT>;
  using Constants = Ring<CONSTANT_SLOTS, CONSTANT_BYTES, TEAM_WARPS, 1, RESIDENT>;

  static constexpr int DATA_BYTES = Sources::BYTES + Weights::BYTES + Constants::BYTES + INBOXES * INBOX_BYTES;
  static_assert(DATA_BYTES + Sources::BARRIER_BYTES + Weights::BARRIER_BYTES + Constants::BARRIER_BYTES +
                INBOXES * Barrier::BYTES <= SHARED_BYTES);

  Sources sources;
  Weights weights;
  Constants constants;

  DEVICE explicit Shared(u32 start)
      : sources{start, start + DATA_BYTES},
        weights{sources.slots + Sources::BYTES, sources.barriers + Sources::BARRIER_BYTES},
        constants{weights.slots + Weights::BYTES, weights.barriers + Weights::BARRIER_BYTES} {}

  DEVICE Landing inbox(int index) const {
    return {constants.slots + Constants::BYTES + index * INBOX_BYTES,
            {constants.barriers + Constants::BARRIER_BYTES + index * Barrier::BYTES}};
  }

  DEVICE void initialise(int warp, int lane) const {
    if (warp == 0) sources.initialise(lane);
    if (warp == 1) weights.initialise(lane);
    if (warp == 2) constants.initialise(lane);
    if (warp == 3 && lane < INBOXES) inbox(lane).barrier.initialise(1);
    publish_barriers<(CLUSTER > 1)>();
  }
};
