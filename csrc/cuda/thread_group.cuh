// A group of threads in one block that share a reduction.
#pragma once
#include "prelude.cuh"

// The threads of a group are SPACING apart, so that neighbouring groups can read neighbouring memory. All three
// parameters are powers of two, and SPACING is at most a warp.
template <int THREADS, int GROUP_SIZE, int SPACING> struct ThreadGroupOf {
  static constexpr int SIZE = GROUP_SIZE, SPAN = SIZE * SPACING;

  DEVICE static u32 rank() { return threadIdx.x / SPACING % SIZE; }

  // The group's index, if it is in this block.
  template <class Index> DEVICE static Index number(u32 block = blockIdx.x) {
    return Index(block) * (THREADS / SIZE) + threadIdx.x / SPAN * SPACING + threadIdx.x % SPACING;
  }

  // Leaves every thread of the group with the merge of all their values. The whole block must call it. A group that
  // spans several warps needs shared memory for every thread's values.
  template <class T, int COUNT, class Merge> DEVICE static void all_reduce(T (&values)[COUNT], Merge merge) {
#pragma unroll
    for (int lanes = SPACING; lanes < least(WARP, SPAN); lanes *= 2) {
#pragma unroll
      for (T& value : values) value = merge(value, __shfl_xor_sync(ALL_LANES, value, lanes));
    }
    if constexpr (SPAN > WARP) {
      extern __shared__ u64 group_memory[];
      auto slots = (T(*)[THREADS])group_memory;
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
