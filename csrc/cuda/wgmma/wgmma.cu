// Convolutions and linear layers on Hopper's tensor cores: a persistent, warp-specialized implicit GEMM.
//
// The result is a matrix with a row for each pixel and a column for each output channel, cut into tiles of TILE_M x
// TILE_N. The source (the activations) is operand A, and the weights are B. K runs over the input channels and over
// the taps, which are the filter's positions. Two producer threads use TMA to stream both operands, TILE_K bytes at a
// time, through pipelines in shared memory. A consumer is WARPGROUPS warpgroups, which multiply one tile with `wgmma`
// and run the epilogue straight from their accumulators: it applies the chain of post-ops, and stores. With several
// CONSUMERS the schedule is ping-pong: each has its own tile, and one multiplies while the others are in their
// epilogues.
//
// TMA pads an image with zero bytes, not with the zero point. The accumulators therefore hold sums of stored values,
// and the epilogue subtracts the zero point times the sum of the weights that met a real pixel.
//
// The operands are 8-bit integers or 16-bit floats, which differ only in the instruction: all else counts bytes.
// Several groups of a grouped convolution share a tile, whose weights are then block-diagonal.
//
// Up to three layers share the kernel, and pass their results on in registers:
//   Dual        A dual GEMM: a product of the same shape that Main's chain reads, such as a projection shortcut or the
//               other half of a gated linear layer. If it SHARES_SOURCE with Main, each step multiplies both.
//   Main        The product itself.
//   BackToBack  A back-to-back GEMM: a 1x1 convolution or linear layer whose source is Main's result.
//
// src/backend/cuda/templates/wgmma/emit.rs defines those three structs (an `L` or a `Layer` in a template) and the
// constants, and says what each means. These options change the kernel's structure:
//   MULTICAST      The blocks of a cluster that take tiles of the same columns, and share one load of the weights.
//   SPLIT_K        The blocks of a cluster that divide one tile's K, and reduce through distributed shared memory.
//   RESIDENT       A block keeps to the same columns, and loads their weights into shared memory only once.
//   PATCH          A tile's pixels are loaded once with their halo, and each tap reads them from another row on.
//   PREFETCH       The tensors that the chain reads, such as a residual, are prefetched into L2 one wave early.
//   GATHERS_RANGE  The kernel also finds the result's minimum and maximum, for a dynamic quantization; see range.cuh.
//   HAS_AUX_OUTPUT The kernel also stores a pointwise function of the result, such as a residual's quantized copy.
//   HAS_SHUFFLE    The result is stored through a pixel shuffle; see shuffle.cuh.
#include "wgmma/loaders.cuh"
#include "wgmma/main_loop.cuh"
#include "wgmma/split_k.cuh"
#include "wgmma/tile_epilogue.cuh"

// One layer's arguments.
template <class L> struct Operands {
  TensorMap source;
  typename L::Epilogue epilogue;
  const u8* packed_weights;
  // The source's zero point, which is in memory if it comes with the run.
  const typename L::Source* zero_point_at;
  u32 fixed_zero_point;

  DEVICE u32 zero_point() const { return L::ZERO_POINT_IS_LOADED ? *zero_point_at : fixed_zero_point; }
};

struct Params {
#if HAS_DUAL
  Operands<Dual> dual;
#endif
  Operands<Main> main;
#if HAS_BACK_TO_BACK
  Operands<BackToBack> back_to_back;
#endif
  // The GEMM's M; see `Pixel`.
  u32 positions;
  Grid grid;
#ifdef GATHERS_RANGE
  Range* reports;
#endif
#ifdef HAS_AUX_OUTPUT
  AuxOutput aux_output;
#endif
#ifdef HAS_SHUFFLE
  Shuffle shuffle;
#endif
};

#ifdef HAS_AUX_OUTPUT
// Stores Main's results, and then what the auxiliary output makes of them. They are its chain's only load.
struct AuxStores {
  const AuxOutput& aux_output;

  template <class T, int WIDTH>
  DEVICE void store(const Main::Epilogue& epilogue, const AuxOutput::Row& coord, u32 column,
                    const Packet<T, WIDTH>& results, int skip) const {
    epilogue.store(coord, column, results, skip);
    const AuxOutput::Number unused[WIDTH] = {};
    aux_output.store(coord, column, aux_output.compute(AuxOutput::Fetched<WIDTH>{results}, unused), skip);
  }
};
#endif

// What a layer gets in place of a dual GEMM's results, if it reads none.
struct Nothing {};

struct Consumer {
  const SharedStorage& shared;
  const TileScheduler& scheduler;
  const Params& params;
  // The warp's index within its consumer.
  int warp;
  // The range of the results that this thread has stored.
  StoredRange seen;

  // Runs one layer's main loop and epilogue on one tile. `earlier(acc, constants)` gives the results of the dual GEMM,
  // which are forwarded to the layer's chain. Its arguments are the dual GEMM's only if that SHARES_SOURCE.
  template <class L, class Earlier>
  DEVICE void compute_tile(const Operands<L>& operands, const WorkTile& work, ResultFragment<L>& results,
                           Earlier earlier) {
    u32 number = work.wave_start + work.consumer;
    Tile tile = scheduler.tile(number, work.column);
    Rows<L> rows(operands.epilogue, tile, warp, finishes_here(warp));
    Columns<L> columns;
    // The chain's first loads start before the main loop, which hides their latency.
    columns.fetch(rows);
    u32 zero_point = operands.zero_point();
    if (L::LOOKAHEAD < L::COLUMNS && (!PREFETCH || work.wave_start == 0)) rows.prefetch();
    if (PREFETCH && number + CONSUMERS < scheduler.work_tiles)
      Rows<L>(operands.epilogue, scheduler.tile(number + CONSUMERS, work.column), warp).prefetch();

    Accumulators<L> acc[GEMMS_IN_STEP];
    auto constants = main_loop<L>(shared, work, warp / 4, acc);
    if constexpr (SPLIT_K > 1) {
      // A warp whose rows all lie past the end has nothing to reduce.
      if (tile.first_position + first_row_of(warp) >= params.positions) return;
      reduce_in_cluster<SPLIT_K, IS_FLOAT>(shared.reduction(warp / SPLIT_K), warp % SPLIT_K, acc[0]);
      if (!finishes_here(warp)) return;
    }
    u32 address = shared.constants.address(constants);
    const auto& forwarded = earlier(acc[SHARES_SOURCE], address + MAX_CONSTANT_BYTES);
#ifdef HAS_AUX_OUTPUT
    columns.finish(rows, acc[0], address, zero_point, forwarded, results, AuxStores{params.aux_output});
#elif defined(HAS_SHUFFLE)
    columns.finish(rows, acc[0], address, zero_point, forwarded, results, ShuffledStores{params.shuffle});
#else
    columns.finish(rows, acc[0], address, zero_point, forwarded, results, seen);
#endif
    __syncwarp();
    shared.constants.consumer_release_by_thread(constants);
  }

  // The epilogue of a layer that has no main loop of its own: a dual GEMM that shares its source, or a back-to-back
  // GEMM.
  template <class L>
  DEVICE void finish(const Operands<L>& operands, Tile tile, const Accumulators<L>& acc, u32 constants,
                     ResultFragment<L>& results) {
    Columns<L>().finish(Rows<L>(operands.epilogue, tile, warp), acc, constants, operands.zero_point(), Nothing(),
                        results, seen);
  }

  // Computes one tile of the dual GEMM, if there is one, and then the same tile of Main.
  DEVICE void compute_layers(const WorkTile& work, ResultFragment<Main>& results) {
    [[maybe_unused]] auto nothing = [](const auto&, u32) { return Nothing(); };
#if HAS_DUAL
    ResultFragment<Dual> earlier;
    if constexpr (!SHARES_SOURCE) compute_tile(params.dual, work, earlier, nothing);
    compute_tile(
        params.main, work, results, [&](const Accumulators<Dual>& acc, u32 constants) -> const ResultFragment<Dual>& {
          if constexpr (SHARES_SOURCE)
            finish(params.dual, scheduler.tile(work.wave_start + work.consumer, work.column), acc, constants, earlier);
          return earlier;
        });
#else
    compute_tile(params.main, work, results, nothing);
#endif
  }

  // Each tile of Main's results is one slice of a back-to-back GEMM's K, so that GEMM ends after a whole row of tiles.
  DEVICE void compute_work_tile(WorkTile work) {
    ResultFragment<Main> results;
#if HAS_BACK_TO_BACK
    Accumulators<BackToBack> acc;
    u32 weights;
#pragma unroll 1
    for (; work.column < TILES_IN_WORK; ++work.column) {
      compute_layers(work, results);
      weights = shared.back_to_back.consumer_wait(SharedStorage::BackToBackWeights::State(0),
                                                  work.wave_start + work.column > 0);
      back_to_back_gemm<BackToBack>(weights, work.column, results, acc);
    }
    ResultFragment<BackToBack> unused;
    Tile tile = scheduler.tile(work.wave_start + work.consumer, 0);
    finish(params.back_to_back, tile, acc, weights + BACK_TO_BACK_BYTES - CONSTANT_BYTES<BackToBack>, unused);
#else
    compute_layers(work, results);
#endif
  }

  DEVICE void run(u32 consumer) {
    pdl_wait();
#pragma unroll 1
    for (u32 first = 0; first + consumer < scheduler.work_tiles; first += CONSUMERS)
      compute_work_tile(
          {first, consumer, scheduler.consumers_in_wave(first), 0, first + CONSUMERS >= scheduler.work_tiles});
#ifdef GATHERS_RANGE
    seen.range().report_warp(params.reports, ALL_CONSUMER_WARPS);
#endif
  }
};

extern "C" __global__ __launch_bounds__(THREADS, OCCUPANCY)
CLUSTER_ATTRIBUTE void wgmma(const __grid_constant__ Params params) {
  extern __shared__ __align__(SWIZZLE_PERIOD) u8 shared_memory[];
  const SharedStorage shared(shared_address(shared_memory));
  const TileScheduler scheduler(params.grid);
  // The shuffle tells the compiler that a warp's lanes agree, which keeps descriptors in uniform registers.
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;
  pdl_launch_dependents();
  // These do nothing unless a chain has a lookup table; see `Tabulated` in epilogue.cuh.
#if HAS_DUAL
  params.dual.epilogue.chain.fill_table();
#endif
  params.main.epilogue.chain.fill_table();
#if HAS_BACK_TO_BACK
  params.back_to_back.epilogue.chain.fill_table();
#endif
  shared.initialise(warp, lane);

  if (warp >= ALL_CONSUMER_WARPS) {
    if constexpr (CONSUMER_REGISTERS > 0) setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (lane == 0 && warp == ALL_CONSUMER_WARPS) load_sources(shared, scheduler, params);
    if (lane == 0 && warp == ALL_CONSUMER_WARPS + 1) load_weights(shared, scheduler, params);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer{shared, scheduler, params, int(warp % CONSUMER_WARPS)}.run(CONSUMERS > 1 ? warp / CONSUMER_WARPS : 0);
  }
}
