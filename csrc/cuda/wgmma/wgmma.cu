// Convolutions and linear layers on Hopper's tensor cores, as an implicit GEMM.
//
// Two threads stream the operands into rings of shared memory. Teams of warpgroups multiply them, and finish each
// tile straight from their accumulators. The copy engine pads with zero bytes, so the sums are those of the stored
// values, and the zero point times the weights that met a real pixel is taken off afterwards.
//
// Given: the constants that src/backend/cuda/templates/wgmma/ defines, Source and Epilogue.
#include "wgmma/loaders.cuh"
#include "wgmma/main_loop.cuh"
#include "wgmma/results.cuh"

struct Params {
  TensorMap source;
  Epilogue epilogue;
  const u8* packed_weights;
  const Source* zero_point_at;
  u32 zero_point, positions;
  Schedule schedule;
};

DEVICE void compute_tiles(const Shared& shared, const Params& params, int team, int warp) {
  const Epilogue& epilogue = params.epilogue;
  const Schedule& schedule = params.schedule;
  wait_for_previous_kernel();
  u32 zero_point = ZERO_POINT_IS_LOADED ? *params.zero_point_at : params.zero_point;

  for (u32 turn = team; schedule.has(turn); turn += TEAMS) {
    Tile tile = schedule.tile(turn);
    Rows rows(epilogue, tile, warp, finishes_here(warp));
    Columns<> columns;
    columns.fetch<0, LOOKAHEAD>(epilogue, rows);
    if (LOOKAHEAD < TILE_N && (!PREFETCH || turn == team)) rows.prefetch(epilogue);
    if (PREFETCH && schedule.has(turn + TEAMS)) Rows(epilogue, schedule.tile(turn + TEAMS), warp, true).prefetch(epilogue);

    Sums sums;
    u32 constants = sum_tile(shared, schedule, turn, warp / 4, sums);
    if constexpr (SPLIT_K > 1) {
      if (tile.first_position + Rows::first_of_warp(warp) >= params.positions) return;
      exchange_parts(shared, warp, sums);
      if (!finishes_here(warp)) return;
    }
    columns.finish(epilogue, rows, sums, constants + threadIdx.x % 4 * 16, zero_point);
    __syncwarp();
    shared.constants.release(turn);
    if constexpr (SPLIT_K > 1) return;
  }
}

extern "C" __global__ __launch_bounds__(THREADS, OCCUPANCY) CLUSTER_ATTRIBUTE
void wgmma(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  const Shared shared(shared_address(shared_memory));
  // The shuffle tells the compiler that a warp's lanes agree, which keeps descriptors in uniform registers.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;
  let_next_kernel_start();
  shared.initialise(warp, lane);

  if (warp >= CONSUMER_WARPS) {
    if constexpr (CONSUMER_REGISTERS > 0) give_up_registers<PRODUCER_REGISTERS>();
    if (lane == 0 && warp == CONSUMER_WARPS) load_sources(shared, params.schedule, params.source);
    if (lane == 0 && warp == CONSUMER_WARPS + 1) load_weights(shared, params.schedule, params.packed_weights);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) take_registers<CONSUMER_REGISTERS>();
    compute_tiles(shared, params, warp / TEAM_WARPS, warp % TEAM_WARPS);
  }
}
