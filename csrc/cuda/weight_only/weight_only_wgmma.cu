// A linear layer with float activations and packed weights, on Hopper's tensor cores, for more than a few rows.
//
// `wgmma` takes only its A operand from registers, so the product is transposed: A is the widened weights, and B is
// TILE_M rows of activations. Two producer threads use TMA to stream the activations and the packed weights through
// pipelines of their own. Each of WARPGROUPS consumer warpgroups has its own part of the tile's TILE_N columns, and widens
// its next weights while the tensor cores multiply the last.
//
// With 16-bit activations the weights are scaled and rounded in that type. With f32, a first launch has split the
// activations into terms, `term_bytes` apart, and each group's sum is promoted: scaled and added in f32.
//
// Blocks are persistent, unless the SPLIT_K blocks of a cluster divide one tile's K. The epilogue loads BATCH of a
// thread's rows at once, except for the COLUMN_LOADS, which are the same in every row.
#include "weight_only/weight_tile.cuh"
#include "wgmma/pipeline.cuh"
#include "wgmma/split_k.cuh"

struct Params {
  TensorMap source;
  Layer<Main> main;
  TileGrid grid;
  u32 steps, term_bytes;
};

constexpr int CONSUMER_WARPS = 4 * WARPGROUPS, WARP_N = TILE_N / CONSUMER_WARPS, TILES = WARP_N / WEIGHT_TILE_N;
constexpr bool PROMOTES = TERMS > 1;

// A load of the source is as deep as the widest swizzle. RUN_K of that is committed at once.
constexpr int SWIZZLE_BYTES = 128, LOAD_K = SWIZZLE_BYTES / sizeof(Half), TERM_BYTES = TILE_M * SWIZZLE_BYTES;
constexpr int RUN_K = PROMOTES ? least(GROUP, LOAD_K) : LOAD_K / (TILES > 1 ? 2 : 1);

// The bits of f32s. Number `4 * j + 2 * c + r` is the thread's column `c`, in its row `r` of the `j`-th eight.
using Accumulators = u32[TILES][TILE_M / 2];

constexpr int REDUCTION_BUFFERS = SPLIT_K > 1 ? ceil_div(CONSUMER_WARPS, SPLIT_K) : 0;
constexpr int REDUCTION_BYTES = (SPLIT_K - 1) * WARP * sizeof(Accumulators);

struct SharedStorage {
  using Sources = Pipeline<SOURCE_STAGES, TERMS * TERM_BYTES, CONSUMER_WARPS>;
  using Weights = Pipeline<WEIGHT_STAGES, TILE_N / WEIGHT_TILE_N * WEIGHT_TILE_BYTES, CONSUMER_WARPS>;
  static constexpr int DATA_BYTES = Sources::BYTES + Weights::BYTES + REDUCTION_BUFFERS * REDUCTION_BYTES;
  static_assert(DATA_BYTES + Sources::BARRIER_BYTES + Weights::BARRIER_BYTES + REDUCTION_BUFFERS * Barrier::BYTES <=
                SHARED_BYTES);

  Sources sources;
  Weights weights;

  DEVICE explicit SharedStorage(u32 start)
      : sources{start, start + DATA_BYTES},
        weights{start + Sources::BYTES, sources.barriers + Sources::BARRIER_BYTES} {}

  DEVICE CopyTarget reduction(int index) const {
    return {weights.stages + Weights::BYTES + index * REDUCTION_BYTES,
            {weights.barriers + Weights::BARRIER_BYTES + index * Barrier::BYTES}};
  }

  DEVICE void initialise(int warp, int lane) const {
    if (warp == 0) sources.initialise(lane);
    if (warp == 1) weights.initialise(lane);
    if (warp == 2 && lane < REDUCTION_BUFFERS) reduction(lane).barrier.initialise(1);
    publish_barriers<(SPLIT_K > 1)>();
  }
};

DEVICE u32 split() { return SPLIT_K > 1 ? rank_in_cluster() : 0; }

// Calls `visit(corner, first_step, end_step)` for each of the block's tiles.
template <class Visit> DEVICE void for_each_tile(const Params& params, Visit visit) {
  const u32 first_step = split() * params.steps / SPLIT_K, end_step = (split() + 1) * params.steps / SPLIT_K;
  u32 index = blockIdx.x / SPLIT_K;
#pragma unroll 1
  do visit(params.grid.corner(index), first_step, end_step);
  while (SPLIT_K == 1 && (index += gridDim.x) < params.grid.tiles_m * params.grid.tiles_n);
}

DEVICE void load_sources(const Params& params, const SharedStorage& shared) {
  prefetch(params.source);
  pdl_wait();
  SharedStorage::Sources::State state(0);
  for_each_tile(params, [&](uint2 corner, u32 first_step, u32 end_step) {
#pragma unroll 1
    for (u32 k = first_step * STEP_K; k < end_step * STEP_K; k += LOAD_K) {
      const CopyTarget to = shared.sources.producer_acquire(state);
#pragma unroll
      for (int term = 0; term < TERMS; ++term)
        tma_load_2d(to + term * TERM_BYTES, params.source, term * params.term_bytes + k * sizeof(Half), corner.x);
    }
  });
}

// Weights do not depend on the previous kernel, so the first of them arrive while it still runs.
DEVICE void load_weights(const Params& params, const SharedStorage& shared) {
  SharedStorage::Weights::State state(0);
  for_each_tile(params, [&](uint2 corner, u32 first_step, u32 end_step) {
#pragma unroll 1
    for (u32 step = first_step; step < end_step; ++step)
      tma_load_bulk(shared.weights.producer_acquire(state), params.main.tiles(step, corner.y),
                    SharedStorage::Weights::BYTES / WEIGHT_STAGES);
  });
}

DEVICE void wait_for_accumulators(Accumulators& acc) {
  wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < TILES * TILE_M / 2; ++i) fence_operand(acc[i / (TILE_M / 2)][i % (TILE_M / 2)]);
}

struct Consumer {
  const Params& params;
  const SharedStorage& shared;
  u32 warp;
  SharedStorage::Sources::State source{0};
  SharedStorage::Weights::State weights{0};

  // Widens the RUN_K weights from depth `first` of a step on, and starts their multiplication.
  DEVICE void start_run(WeightTile (&tiles)[TILES], int first, SharedMatrix<SWIZZLE_BYTES> b, Accumulators& sums,
                        bool accumulates) const {
    constexpr int FRAGMENTS = RUN_K / FRAGMENT_K;
    u32 a[FRAGMENTS * TILES][4];
#pragma unroll
    for (int i = 0; i < FRAGMENTS * TILES; ++i) {
      tiles[i % TILES].widen_fragment(first + i / TILES * FRAGMENT_K, params.main.zero_point, a[i]);
      if constexpr (!PROMOTES) tiles[i % TILES].dequantize(a[i]);
    }
#pragma unroll
    for (int i = 0; i < FRAGMENTS * TILES * 4; ++i) fence_operand(a[i / 4][i % 4]);
    wgmma_fence();
#pragma unroll
    for (int term = 0; term < TERMS; ++term)
#pragma unroll
      for (int i = 0; i < FRAGMENTS * TILES; ++i) {
        const int byte = (first % LOAD_K + i / TILES * FRAGMENT_K) * sizeof(Half);
        Instruction::wgmma(sums[i % TILES], {a[i][0], a[i][1], a[i][2], a[i][3]}, b.descriptor(term * TILE_M, byte),
                           accumulates || term > 0 || i >= TILES);
      }
    wgmma_commit();
  }

  DEVICE static void promote(const WeightTile (&tiles)[TILES], Accumulators& sums, Accumulators& acc) {
    wait_for_accumulators(sums);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
      for (int i = 0; i < TILE_M / 2; ++i)
        acc[tile][i] = __float_as_uint(
            fmaf(__uint_as_float(sums[tile][i]), tiles[tile].scale(i / 2 % 2), __uint_as_float(acc[tile][i])));
  }

  DEVICE void main_loop(u32 steps, Accumulators& acc) {
    SharedStorage::Sources::State last_source = source;
    Accumulators group_sums;
#pragma unroll
    for (int i = 0; i < PROMOTES * TILES * TILE_M / 2; ++i) acc[i / (TILE_M / 2)][i % (TILE_M / 2)] = 0;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
      const u8* stage = (const u8*)__cvta_shared_to_generic(shared.weights.consumer_wait(weights));
      WeightTile tiles[TILES];
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) tiles[tile].start = stage + (warp * TILES + tile) * WEIGHT_TILE_BYTES;
#pragma unroll
      for (int load = 0; load < STEP_K; load += LOAD_K) {
        const SharedMatrix<SWIZZLE_BYTES> b(shared.sources.consumer_wait(source));
#pragma unroll
        for (int k = load; k < load + LOAD_K; k += RUN_K) {
          if constexpr (PROMOTES) {
            start_run(tiles, k, b, group_sums, false);
            promote(tiles, group_sums, acc);
          } else {
            start_run(tiles, k, b, acc, k > 0 || step > 0);
            wgmma_wait<1>();
          }
          // At most this run's MMAs are in flight, so the previous load has been read.
          if (k == load && (k > 0 || step > 0)) shared.sources.consumer_release(last_source);
        }
        last_source = source, source.advance();
      }
      __syncwarp();
      shared.weights.consumer_release(weights);
      weights.advance();
    }
    if constexpr (!PROMOTES) wait_for_accumulators(acc);
    shared.sources.consumer_release(last_source);
  }

  // Runs the epilogue on the thread's rows from `row` on. In a tile that IS_INSIDE the result, every row is given a number
  // of columns that the compiler can compare with, so no access is guarded.
  template <bool IS_INSIDE>
  DEVICE void finish(u32 row, u32 column, const Main::Fetched<2> (&by_column)[TILES], const Accumulators& acc) const {
    const Main& epilogue = params.main.epilogue;
#pragma unroll
    for (int first = 0; first < TILE_M / 4; first += BATCH) {
      Main::Row coords[BATCH];
      Main::Fetched<2> fetched[BATCH][TILES];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        coords[i] = epilogue.coord(row + (first + i) / 2 * 8 + (first + i) % 2);
        if constexpr (IS_INSIDE) coords[i].columns = column + WARP_N;
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile)
          fetched[i][tile] =
              epilogue.refetch<2, COLUMN_LOADS>(by_column[tile], coords[i], column + tile * WEIGHT_TILE_N);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
          const u32* sums = acc[tile] + (first + i) / 2 * 4 + (first + i) % 2;
          auto value = [&](int at) { return fmaf(__uint_as_float(sums[at]), params.main.scale, params.main.offset); };
          const f32 values[] = {value(0), value(2)};
          epilogue.store(coords[i], column, epilogue.compute(fetched[i][tile], values), tile * WEIGHT_TILE_N);
        }
    }
  }

  DEVICE void compute_tile(uint2 corner, u32 steps) {
    const Main& epilogue = params.main.epilogue;
    const u32 lane = threadIdx.x % WARP, warp_column = corner.y + warp * WARP_N, column = warp_column + lane / 4 * 2;
    const bool finishes_here = warp % SPLIT_K == split();
    // The chain's loads start before the main loop, which hides their latency.
    Main::Fetched<2> by_column[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      by_column[tile] = epilogue.fetch<2>(epilogue.coord(corner.x, finishes_here), column + tile * WEIGHT_TILE_N);
#pragma unroll 1
    for (u32 row = lane; PREFETCHES && finishes_here && row < TILE_M; row += WARP)
      epilogue.prefetch<WARP_N, 1>(epilogue.coord(corner.x + row), warp_column, 0);

    Accumulators acc;
    main_loop(steps, acc);
    if constexpr (SPLIT_K > 1) {
      reduce_in_cluster<SPLIT_K, true>(shared.reduction(warp / SPLIT_K), warp % SPLIT_K, acc);
      if (!finishes_here) return;
    }

    const bool is_inside = corner.x + TILE_M <= epilogue.rows && warp_column + WARP_N <= epilogue.columns;
    if (is_inside) finish<true>(corner.x + lane % 4 * 2, column, by_column, acc);
    else finish<false>(corner.x + lane % 4 * 2, column, by_column, acc);
  }
};

extern "C" __global__ __launch_bounds__(THREADS, OCCUPANCY)
CLUSTER_ATTRIBUTE void weight_only_wgmma(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  const SharedStorage shared(shared_address(shared_memory));
  // The shuffle tells the compiler that a warp's lanes agree, which keeps descriptors in uniform registers.
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;
  pdl_launch_dependents();
  shared.initialise(warp, lane);

  if (warp >= CONSUMER_WARPS) {
    if constexpr (CONSUMER_REGISTERS > 0) setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (lane == 0 && warp == CONSUMER_WARPS) load_sources(params, shared);
    if (lane == 0 && warp == CONSUMER_WARPS + 1) load_weights(params, shared);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) setmaxnreg_inc<CONSUMER_REGISTERS>();
    pdl_wait();
    Consumer consumer{params, shared, warp};
    for_each_tile(params, [&](uint2 corner, u32 first, u32 end) { consumer.compute_tile(corner, end - first); });
  }
}
