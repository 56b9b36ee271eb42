// Convolutions and linear layers on Hopper's tensor cores, as an implicit GEMM.
//
// Two threads stream the operands into rings of shared memory. Teams of warpgroups multiply them, and finish each
// tile straight from their accumulators. The copy engine pads with zero bytes, so the sums are those of the stored
// values, and the zero point times the weights that met a real pixel is taken off afterwards.
//
// Up to three layers share the kernel, and pass their results on in registers:
//   Before  a product that Main's chain reads: a projection shortcut, or a gate. A gate shares Main's source.
//   Main    the product itself.
//   After   a 1x1 convolution or linear layer whose source is Main's result.
//
// Given: those layers, and the constants that src/backend/cuda/templates/wgmma/emit.rs defines.
// With GATHERS_RANGE, the result's dynamic scale and zero point are stored too.
#include "wgmma/loaders.cuh"
#include "wgmma/main_loop.cuh"
#include "wgmma/results.cuh"

template <class L> struct Operands {
  TensorMap source;
  typename L::Epilogue epilogue;
  const u8* packed_weights;
  const typename L::Source* zero_point_at;
  u32 fixed_zero_point;

  DEVICE u32 zero_point() const { return L::ZERO_POINT_IS_LOADED ? *zero_point_at : fixed_zero_point; }
};

struct Params {
#if HAS_BEFORE
  Operands<Before> before;
#endif
  Operands<Main> main;
#if HAS_AFTER
  Operands<After> after;
#endif
  u32 positions;
  Grid grid;
#ifdef GATHERS_RANGE
  RangeResults range;
#endif
};

struct Nothing {};

struct Consumer {
  const Shared& shared;
  const Schedule& schedule;
  const Params& params;
  // Its place in its team.
  int warp;
  Range seen;

  // `earlier(sums, constants)` gives the results that the layer's chain is handed.
  template <class L, class Earlier>
  DEVICE void compute_tile(const Operands<L>& operands, const Turn& turn, Held<L>& held, Earlier earlier) {
    u32 number = turn.round_start + turn.team;
    Tile tile = schedule.tile(number, turn.column);
    Rows<L> rows(operands.epilogue, tile, warp, finishes_here(warp));
    Columns<L> columns;
    columns.fetch(rows);
    u32 zero_point = operands.zero_point();
    if (L::LOOKAHEAD < L::COLUMNS && (!PREFETCH || turn.round_start == 0)) rows.prefetch();
    if (PREFETCH && number + TEAMS < schedule.turns)
      Rows<L>(operands.epilogue, schedule.tile(number + TEAMS, turn.column), warp).prefetch();

    Sums<L> sums[SIDE_BY_SIDE];
    auto constants = sum_tile<L>(shared, turn, warp / 4, sums);
    if constexpr (SPLIT_K > 1) {
      if (tile.first_position + first_row_of(warp) >= params.positions) return;
      exchange_shares(shared, warp, sums[0]);
      if (!finishes_here(warp)) return;
    }
    u32 address = shared.constants.address(constants);
    const auto& handed = earlier(sums[TWINS], address + MOST_CONSTANT_BYTES);
    columns.finish(rows, sums[0], address, zero_point, handed, held, seen);
    __syncwarp();
    shared.constants.release_by_thread(constants);
  }

  // For a layer whose sums were computed beside or after Main's.
  template <class L>
  DEVICE void finish(const Operands<L>& operands, Tile tile, const Sums<L>& sums, u32 constants, Held<L>& held) {
    Columns<L>().finish(Rows<L>(operands.epilogue, tile, warp), sums, constants, operands.zero_point(), Nothing(),
                        held, seen);
  }

  DEVICE void compute_layers(const Turn& turn, Held<Main>& results) {
    [[maybe_unused]] auto nothing = [](const auto&, u32) { return Nothing(); };
#if HAS_BEFORE
    Held<Before> earlier;
    if constexpr (!TWINS) compute_tile(params.before, turn, earlier, nothing);
    compute_tile(params.main, turn, results, [&](const Sums<Before>& sums, u32 constants) -> const Held<Before>& {
      if constexpr (TWINS)
        finish(params.before, schedule.tile(turn.round_start + turn.team, turn.column), sums, constants, earlier);
      return earlier;
    });
#else
    compute_tile(params.main, turn, results, nothing);
#endif
  }

  DEVICE void take_turn(Turn turn) {
    Held<Main> results;
#if HAS_AFTER
    Sums<After> sums;
    u32 weights;
#pragma unroll 1
    for (; turn.column < SWEEP; ++turn.column) {
      compute_layers(turn, results);
      weights = shared.follower.receive(Shared::Follower::Cursor(0), turn.round_start + turn.column > 0);
      sum_results<After>(weights, turn.column, results, sums);
    }
    Held<After> unused;
    Tile tile = schedule.tile(turn.round_start + turn.team, 0);
    finish(params.after, tile, sums, weights + AFTER_BYTES - CONSTANT_BYTES<After>, unused);
#else
    compute_layers(turn, results);
#endif
  }

  DEVICE void run(u32 team) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (u32 first = 0; first + team < schedule.turns; first += TEAMS)
      take_turn({first, team, schedule.teams_in_round(first), 0, first + TEAMS >= schedule.turns});
#ifdef GATHERS_RANGE
    params.range.report_warp(seen, CONSUMER_WARPS);
#endif
  }
};

extern "C" __global__ __launch_bounds__(THREADS, OCCUPANCY) CLUSTER_ATTRIBUTE
void wgmma(const __grid_constant__ Params params) {
  extern __shared__ __align__(SWIZZLE_PERIOD) u8 shared_memory[];
  const Shared shared(shared_address(shared_memory));
  const Schedule schedule(params.grid);
  // The shuffle tells the compiler that a warp's lanes agree, which keeps descriptors in uniform registers.
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;
  let_next_kernel_start();
  shared.initialise(warp, lane);

  if (warp >= CONSUMER_WARPS) {
    if constexpr (CONSUMER_REGISTERS > 0) give_up_registers<PRODUCER_REGISTERS>();
    if (lane == 0 && warp == CONSUMER_WARPS) load_sources(shared, schedule, params);
    if (lane == 0 && warp == CONSUMER_WARPS + 1) load_weights(shared, schedule, params);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) take_registers<CONSUMER_REGISTERS>();
    Consumer{shared, schedule, params, int(warp % TEAM_WARPS)}.run(TEAMS > 1 ? warp / TEAM_WARPS : 0);
  }
}
