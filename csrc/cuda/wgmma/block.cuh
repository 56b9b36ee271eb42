// How a block is organised: its layers, its warps and its shared memory.
#pragma once
#include "wgmma/ring.cuh"

constexpr int WARPGROUP = 4 * WARP;

// A team of GROUPS warpgroups computes a tile, and each warpgroup SLABS slabs of 64 rows.
constexpr int SLAB_ROWS = 64, SLABS = TILE_M / SLAB_ROWS / GROUPS;
constexpr int TEAM_WARPS = 4 * GROUPS, CONSUMER_WARPS = TEAMS * TEAM_WARPS;

// A thread holds two rows of each slab, and a quarter of their columns.
constexpr int THREAD_ROWS = 2 * SLABS;
template <class Layer> using Sums = u32[SLABS][Layer::COLUMNS / 2];

// Blocks of a cluster either share weights or share out the summed axis.
constexpr int CLUSTER = MULTICAST * SPLIT_K;

// A step multiplies TILE_K channels of one tap, in PARTS matrices that are each as deep as a swizzle can be.
constexpr int DEPTH = TILE_K < 128 ? TILE_K : 128, PARTS = TILE_K / DEPTH;

// A source tile serves one step, and a patch serves every tap.
constexpr int STEPS_PER_LOAD = PATCH ? Main::KERNEL_Y * Main::KERNEL_X : 1;

// Each tile streams `Before`, if there is one, and then `Main` through the rings. If they are TWINS, with one source,
// they go together instead: each slot of weights and of constants holds Main's and then Before's.
constexpr int SIDE_BY_SIDE = 1 + TWINS, STREAMED_LAYERS = 1 + HAS_BEFORE - TWINS,
    ALL_LOADS = Main::EARLIER_LOADS + Main::LOADS;

// For each column: its scale, its offset, and its negated sum of weights for each kind of border.
template <class Layer> constexpr int CONSTANT_BYTES = (2 + Layer::BORDERS) * Layer::COLUMNS * 4;

constexpr int SWIZZLE_PERIOD = 1024;
constexpr int SOURCE_PART_BYTES = (SOURCE_ROWS * DEPTH + SWIZZLE_PERIOD - 1) / SWIZZLE_PERIOD * SWIZZLE_PERIOD;
constexpr int WEIGHT_BYTES = TILE_N * TILE_K;

// With a split sum, each warp's rows are finished by one block, which has an inbox for the others' shares.
constexpr int INBOXES = SPLIT_K > 1 ? (TEAM_WARPS + SPLIT_K - 1) / SPLIT_K : 0;
constexpr int SHARE_BYTES = WARP * sizeof(Sums<Main>), INBOX_BYTES = (SPLIT_K - 1) * SHARE_BYTES;

struct Shared {
  using Sources = Ring<SOURCE_SLOTS, PARTS * SOURCE_PART_BYTES, TEAM_WARPS>;
  using Weights = Ring<WEIGHT_SLOTS, SIDE_BY_SIDE * WEIGHT_BYTES, TEAM_WARPS, MULTICAST, RESIDENT>;
  using Follower = Ring<HAS_AFTER, AFTER_BYTES, TEAM_WARPS, 1, true>;
  using Constants = Ring<CONSTANT_SLOTS, SIDE_BY_SIDE * MOST_CONSTANT_BYTES, TEAM_WARPS * WARP, 1, RESIDENT>;

  static constexpr int DATA_BYTES =
      Sources::BYTES + Weights::BYTES + Follower::BYTES + Constants::BYTES + INBOXES * INBOX_BYTES;
  static_assert(DATA_BYTES + Sources::BARRIER_BYTES + Weights::BARRIER_BYTES + Follower::BARRIER_BYTES +
                Constants::BARRIER_BYTES + INBOXES * Barrier::BYTES <= SHARED_BYTES);

  Sources sources;
  Weights weights;
  // All of `After`'s weights, then its constants.
  Follower follower;
  Constants constants;

  DEVICE explicit Shared(u32 start)
      : sources{start, start + DATA_BYTES},
        weights{sources.slots + Sources::BYTES, sources.barriers + Sources::BARRIER_BYTES},
        follower{weights.slots + Weights::BYTES, weights.barriers + Weights::BARRIER_BYTES},
        constants{follower.slots + Follower::BYTES, follower.barriers + Follower::BARRIER_BYTES} {}

  DEVICE Landing inbox(int index) const {
    return {constants.slots + Constants::BYTES + index * INBOX_BYTES,
            {constants.barriers + Constants::BARRIER_BYTES + index * Barrier::BYTES}};
  }

  DEVICE void initialise(int warp, int lane) const {
    if (warp == 0) sources.initialise(lane);
    if (warp == 1) weights.initialise(lane);
    if (warp == 2) constants.initialise(lane);
    if (warp == 3) follower.initialise(lane);
    if (warp == 4 && lane < INBOXES) inbox(lane).barrier.initialise(1);
    publish_barriers<(CLUSTER > 1)>();
  }
};
