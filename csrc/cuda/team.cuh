// Threads of a block that work on one result.
#pragma once
#include "prelude.cuh"

// A team's SIZE members are SPACING threads apart, so that neighbouring teams can read neighbouring memory.
// All are powers of two, and SPACING is at most a warp.
template <int THREADS, int SIZE, int SPACING> struct TeamOf {
  static constexpr int MEMBERS = SIZE, SPAN = SIZE * SPACING;

  DEVICE static u32 member() { return threadIdx.x / SPACING % SIZE; }

  // The team's number in the grid.
  template <class Index> DEVICE static Index number() {
    return Index(blockIdx.x) * (THREADS / SIZE) + threadIdx.x / SPAN * SPACING + threadIdx.x % SPACING;
  }

  // Leaves every member with the merge of all members' values. The whole block must call it.
  // A team that spans several warps takes shared memory for every thread's values.
  template <class T, int COUNT, class Merge> DEVICE static void combine(T (&values)[COUNT], Merge merge) {
#pragma unroll
    for (int lanes = SPACING; lanes < least(WARP, SPAN); lanes *= 2) {
#pragma unroll
      for (T& value : values) value = merge(value, __shfl_xor_sync(ALL_LANES, value, lanes));
    }
    if constexpr (SPAN > WARP) {
      extern __shared__ u64 team_memory[];
      auto slots = (T(*)[THREADS])team_memory;
#pragma unroll
      for (int i = 0; i < COUNT; ++i) slots[i][threadIdx.x] = values[i];
      __syncthreads();
      u32 first = threadIdx.x / SPAN * SPAN + threadIdx.x % WARP;
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        values[i] = slots[i][first];
#pragma unroll
        for (int other = WARP; other < SPAN; other += WARP) values[i] = merge(values[i], slots[i][first + other]);
      }
      __syncthreads();
    }
  }
};
