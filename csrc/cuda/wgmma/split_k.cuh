// The split-K reduction through distributed shared memory.
#pragma once
#include "wgmma/ptx.cuh"

// Adds up the accumulators of the same warp in each of a cluster's BLOCKS blocks, and leaves the sums in block `owner`.
// `buffer` has room for the other blocks' accumulators, and its barrier expects one arrival. It serves only once.
template <int BLOCKS, bool ARE_FLOATS, int MMAS, int COUNT>
DEVICE void reduce_in_cluster(CopyTarget buffer, u32 owner, u32 (&acc)[MMAS][COUNT]) {
  constexpr int VECTORS = sizeof(acc) / 16, BLOCK_BYTES = WARP * sizeof(acc);
  auto vector = [&](int index) { return &acc[index / (COUNT / 4)][index % (COUNT / 4) * 4]; };
  auto add = [](u32& sum, u32 other) {
    sum = ARE_FLOATS ? __float_as_uint(__uint_as_float(sum) + __uint_as_float(other)) : sum + other;
  };
  u32 lane = threadIdx.x % WARP;
  buffer.address += lane * 16;
  if (owner != rank_in_cluster()) {
    u32 partial = rank_in_cluster() - (rank_in_cluster() > owner);
    CopyTarget to{in_block(buffer.address + partial * BLOCK_BYTES, owner), {in_block(buffer.barrier.address, owner)}};
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) send(to + i * WARP * 16, vector(i)[0], vector(i)[1], vector(i)[2], vector(i)[3]);
    return;
  }
  if (lane == 0) buffer.barrier.arrive_expecting((BLOCKS - 1) * BLOCK_BYTES);
  buffer.barrier.wait(0);
#pragma unroll 1
  for (int partial = 0; partial < BLOCKS - 1; ++partial) {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      uint4 other = read_shared<uint4>(buffer.address + partial * BLOCK_BYTES + i * WARP * 16);
      add(vector(i)[0], other.x), add(vector(i)[1], other.y), add(vector(i)[2], other.z), add(vector(i)[3], other.w);
    }
  }
}
