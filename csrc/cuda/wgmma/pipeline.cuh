// A pipeline of shared memory stages, from one producer thread that starts TMA copies to the consumers that read them.
// Each stage has a full and an empty mbarrier.
#pragma once
#include "wgmma/ptx.cuh"

// Both sides number the items from 0. An item is released by READERS warps or threads in each of BLOCKS blocks. A
// pipeline that IS_RESIDENT is filled once, and its items are never released.
template <int STAGES, int STAGE_BYTES, int READERS, int BLOCKS = 1, bool IS_RESIDENT = false> struct Pipeline {
  static constexpr int BYTES = STAGES * STAGE_BYTES, BARRIER_BYTES = 2 * STAGES * Barrier::BYTES;
  u32 stages, barriers;

  struct State {
    u32 stage, phase;

    DEVICE explicit State(u32 item)
        : stage(IS_RESIDENT ? item : item % STAGES), phase(IS_RESIDENT ? 0 : item / STAGES % 2) {}

    DEVICE void advance() {
      if (++stage == STAGES && !IS_RESIDENT) stage = 0, phase ^= 1;
    }
  };

  DEVICE u32 address(State state) const { return stages + state.stage * STAGE_BYTES; }
  DEVICE Barrier full(u32 stage) const { return {barriers + stage * Barrier::BYTES}; }
  DEVICE Barrier empty(u32 stage) const { return {barriers + (STAGES + stage) * Barrier::BYTES}; }

  DEVICE void initialise(int lane) const {
    for (int stage = lane; stage < STAGES; stage += WARP) {
      full(stage).initialise(1);
      empty(stage).initialise(READERS * BLOCKS);
    }
  }

  // A new barrier counts the phase before its first as complete, so the first pass over the stages does not wait.
  DEVICE void wait_until_free(State state) const { empty(state.stage).wait(state.phase ^ 1); }

  DEVICE CopyTarget producer_acquire(State& state, u32 bytes = STAGE_BYTES) const {
    wait_until_free(state);
    CopyTarget target{address(state), full(state.stage)};
    target.barrier.arrive_expecting(bytes);
    state.advance();
    return target;
  }

  // Waits for the other blocks' last releases, which arrive in this block's shared memory, so that it does not exit
  // before them.
  DEVICE void producer_tail(State end) const {
    if constexpr (BLOCKS > 1)
      for (int stage = 0; stage < STAGES; ++stage, end.advance()) wait_until_free(end);
  }

  // Waits for an item and gives its address. A resident item needs no wait if the caller knows that it `has_arrived`.
  DEVICE u32 consumer_wait(State state, bool has_arrived = false) const {
    if (!(IS_RESIDENT && has_arrived)) full(state.stage).wait(state.phase);
    return address(state);
  }

  // Releases an item that each thread read with ordinary loads. Every thread must arrive, since one lane's arrival does
  // not order another lane's loads.
  DEVICE void consumer_release_by_thread(State state) const {
    if constexpr (!IS_RESIDENT) empty(state.stage).arrive();
  }

  // Releases an item for a whole warp, once the tensor cores have read it.
  DEVICE void consumer_release(State state) const {
    if (IS_RESIDENT || threadIdx.x % WARP >= BLOCKS) return;
    if constexpr (BLOCKS == 1) empty(state.stage).arrive();
    else empty(state.stage).arrive_in_block(threadIdx.x % WARP);
  }
};
