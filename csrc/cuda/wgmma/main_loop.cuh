// A tile's exact sums.
#pragma once
#include "wgmma/schedule.cuh"

// One slab, 32 deep. The instruction's text depends on the tile's width, so the host spells it.
DEVICE void multiply(u32 (&sums)[TILE_N / 2], u64 source, u64 weights, bool accumulate) {
  asm volatile(WGMMA : WGMMA_SUMS(sums) : "l"(source), "l"(weights), "r"(u32(accumulate)));
}

// Teams take turns at the tensor cores, so one team's epilogue hides behind the others' sums.
// The order also keeps a team from waiting on a ring that is more than a lap behind it.
struct Turns {
  static constexpr int THREADS = 2 * TEAM_WARPS * WARP;
  DEVICE static int name(u32 turn) { return 1 + turn % TEAMS; }

  DEVICE static void begin(u32 turn) {
    if (TEAMS > 1 && turn > 0) await<THREADS>(name(turn));
  }

  DEVICE static void end(const Schedule& schedule, u32 turn) {
    if (TEAMS > 1 && schedule.has(turn + 1)) signal<THREADS>(name(turn + 1));
  }
};

// Returns the address of the tile's constants. `group` is the warpgroup's place in its team.
DEVICE u32 sum_tile(const Shared& shared, const Schedule& schedule, u32 turn, int group, Sums& sums) {
  u32 first_item = turn * LOADS, last_item = first_item + schedule.loads() - 1;
  Turns::begin(turn);
#pragma unroll 1
  for (u32 item = first_item; item <= last_item; ++item) {
    Matrix<TILE_K> source(shared.sources.receive(item) + group * SLABS * SLAB_ROWS * TILE_K);
#pragma unroll(STEPS_PER_LOAD <= 9 ? STEPS_PER_LOAD : 1)
    for (int tap = 0; tap < STEPS_PER_LOAD; ++tap) {
      u32 step = item * STEPS_PER_LOAD + tap;
      int shift = tap / KERNEL_X * DILATION_Y * PITCH_X + tap % KERNEL_X * DILATION_X;
      bool is_first = item == first_item && tap == 0;
      Matrix<TILE_K> weights(shared.weights.receive(step));
      begin_multiplies();
#pragma unroll
      for (int k = 0; k < TILE_K; k += 32)
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab)
          multiply(sums[slab], source.descriptor(slab * SLAB_ROWS + shift, k), weights.descriptor(0, k), !is_first || k);
      commit_multiplies();

      // The step before is done once only this one runs.
      if (STEPS > 1 && (tap == 0 || !RESIDENT)) wait_for_multiplies<1>();
      if (!is_first) shared.weights.release(step - 1);
      if (!is_first && tap == 0) shared.sources.release(item - 1);
    }
  }
  u32 constants = shared.constants.receive(turn);
  Turns::end(schedule, turn);
  wait_for_multiplies<0>();
#pragma unroll
  for (int i = 0; i < SLABS * TILE_N / 2; ++i) pin(sums[i / (TILE_N / 2)][i % (TILE_N / 2)]);
  shared.weights.release((last_item + 1) * STEPS_PER_LOAD - 1);
  shared.sources.release(last_item);
  return constants;
}

DEVICE bool finishes_here(int warp) { return warp % SPLIT_K == Schedule::split(); }

// Sends a warp's part of a split sum to the block that finishes it, or there adds the other parts to its own.
DEVICE void exchange_parts(const Shared& shared, int warp, Sums& sums) {
  constexpr int VECTORS = sizeof(Sums) / 16;
  auto vector = [&](int index) { return &sums[index / (TILE_N / 8)][index % (TILE_N / 8) * 4]; };
  Landing inbox = shared.inbox(warp / SPLIT_K);
  u32 owner = warp % SPLIT_K, lane = threadIdx.x % WARP;
  inbox.address += lane * 16;
  if (!finishes_here(warp)) {
    u32 part = Schedule::split() - (Schedule::split() > owner);
    Landing to{in_block(inbox.address + part * PART_BYTES, owner), {in_block(inbox.barrier.address, owner)}};
#pragma unroll
    for (int i = 0; i < VECTORS; ++i)
      send({to.address + i * WARP * 16, to.barrier}, vector(i)[0], vector(i)[1], vector(i)[2], vector(i)[3]);
    return;
  }
  if (lane == 0) inbox.barrier.arrive_expecting(INBOX_BYTES);
  inbox.barrier.wait(0);
#pragma unroll
  for (int i = 0; i < (SPLIT_K - 1) * VECTORS; ++i) {
    uint4 part = read_shared<uint4>(inbox.address + i * WARP * 16);
    u32* own = vector(i % VECTORS);
    own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
  }
}
