// How a block is organised: its layers, its warps and its shared memory.
#pragma once
#include "wgmma/pipeline.cuh"

constexpr int WARPGROUP = 4 * WARP;

// A consumer of WARPGROUPS warpgroups computes a tile, and each warpgroup MMAS_M instructions' worth of its rows.
constexpr int WGMMA_M = 64, MMAS_M = TILE_M / WGMMA_M / WARPGROUPS;
constexpr int CONSUMER_WARPS = 4 * WARPGROUPS, ALL_CONSUMER_WARPS = CONSUMERS * CONSUMER_WARPS;

// Of each instruction's accumulators a thread holds two rows, and a quarter of their columns. If the product IS_FLOAT,
// they are the bits of f32s.
constexpr int THREAD_ROWS = 2 * MMAS_M;
template <class Layer> using Accumulators = u32[MMAS_M][Layer::COLUMNS / 2];

// The blocks of a cluster either share their weights by TMA multicast, or split K among them.
constexpr int CLUSTER = MULTICAST * SPLIT_K;

// A step of the main loop multiplies TILE_K bytes of the channels of one tap. A row in shared memory is at most as long
// as the widest swizzle, so each operand of a step is K_PARTS matrices.
constexpr int SWIZZLE_BYTES = TILE_K < 128 ? TILE_K : 128, K_PARTS = TILE_K / SWIZZLE_BYTES;

// One load of the source normally serves one step. A PATCH is the tile's pixels with their halo, and serves every tap.
constexpr int STEPS_PER_LOAD = PATCH ? Main::KERNEL_Y * Main::KERNEL_X : 1;

// For each tile, the pipelines carry the dual GEMM, if there is one, and then `Main`. If the two share their source
// they go together instead, and each stage of weights and of constants holds Main's and then Dual's.
constexpr int GEMMS_IN_STEP = 1 + SHARES_SOURCE, STREAMED_LAYERS = 1 + HAS_DUAL - SHARES_SOURCE,
              ALL_LOADS = Main::EARLIER_LOADS + Main::LOADS;

// The epilogue's constants for a tile, as arrays with an entry for each column: the scale, the offset, the negated sum
// of weights for each kind of border (see `Pixel::border`), and any constants that the chain reads by column.
template <class Layer>
constexpr int CONSTANT_BYTES = (2 + Layer::BORDERS + Layer::COLUMN_CONSTANTS) * Layer::COLUMNS * 4;

// The widest swizzle repeats after this many bytes, so each matrix starts at a multiple of it.
constexpr int SWIZZLE_PERIOD = 1024;
constexpr int SOURCE_PART_BYTES = (SOURCE_ROWS * SWIZZLE_BYTES + SWIZZLE_PERIOD - 1) / SWIZZLE_PERIOD * SWIZZLE_PERIOD;
constexpr int WEIGHT_BYTES = TILE_N * TILE_K;

// With split-K, one block of the cluster finishes each warp's rows. It has a buffer for the others' partial
// accumulators.
constexpr int REDUCTION_BUFFERS = SPLIT_K > 1 ? (CONSUMER_WARPS + SPLIT_K - 1) / SPLIT_K : 0;
constexpr int PARTIAL_BYTES = WARP * sizeof(Accumulators<Main>), REDUCTION_BYTES = (SPLIT_K - 1) * PARTIAL_BYTES;

struct SharedStorage {
  using Sources = Pipeline<SOURCE_STAGES, K_PARTS * SOURCE_PART_BYTES, CONSUMER_WARPS>;
  using Weights = Pipeline<WEIGHT_STAGES, GEMMS_IN_STEP * WEIGHT_BYTES, CONSUMER_WARPS, MULTICAST, RESIDENT>;
  using BackToBackWeights = Pipeline<HAS_BACK_TO_BACK, BACK_TO_BACK_BYTES, CONSUMER_WARPS, 1, true>;
  using Constants = Pipeline<CONSTANT_STAGES, GEMMS_IN_STEP * MAX_CONSTANT_BYTES, CONSUMER_WARPS * WARP, 1, RESIDENT>;

  static constexpr int DATA_BYTES = Sources::BYTES + Weights::BYTES + BackToBackWeights::BYTES + Constants::BYTES +
                                    REDUCTION_BUFFERS * REDUCTION_BYTES;
  static_assert(DATA_BYTES + Sources::BARRIER_BYTES + Weights::BARRIER_BYTES + BackToBackWeights::BARRIER_BYTES +
                    Constants::BARRIER_BYTES + REDUCTION_BUFFERS * Barrier::BYTES <=
                SHARED_BYTES);

  Sources sources;
  Weights weights;
  // One stage that holds all of the back-to-back GEMM's weights, and then its constants.
  BackToBackWeights back_to_back;
  Constants constants;

  DEVICE explicit SharedStorage(u32 start)
      : sources{start, start + DATA_BYTES},
        weights{sources.stages + Sources::BYTES, sources.barriers + Sources::BARRIER_BYTES},
        back_to_back{weights.stages + Weights::BYTES, weights.barriers + Weights::BARRIER_BYTES},
        constants{back_to_back.stages + BackToBackWeights::BYTES,
                  back_to_back.barriers + BackToBackWeights::BARRIER_BYTES} {}

  DEVICE CopyTarget reduction(int index) const {
    return {constants.stages + Constants::BYTES + index * REDUCTION_BYTES,
            {constants.barriers + Constants::BARRIER_BYTES + index * Barrier::BYTES}};
  }

  DEVICE void initialise(int warp, int lane) const {
    if (warp == 0) sources.initialise(lane);
    if (warp == 1) weights.initialise(lane);
    if (warp == 2) constants.initialise(lane);
    if (warp == 3) back_to_back.initialise(lane);
    if (warp == 4 && lane < REDUCTION_BUFFERS) reduction(lane).barrier.initialise(1);
    publish_barriers<(CLUSTER > 1)>();
  }
};
