// A tile's exact sums.
#pragma once
#include "wgmma/schedule.cuh"

template <int HALF_COLUMNS> DEVICE void wait_for_sums(u32 (&sums)[SLABS][HALF_COLUMNS]) {
  wait_for_multiplies<0>();
#pragma unroll
  for (int i = 0; i < SLABS * HALF_COLUMNS; ++i) pin(sums[i / HALF_COLUMNS][i % HALF_COLUMNS]);
}

// `group` is the warpgroup's place in its team. Returns the tile's constants, which the caller releases.
template <class L>
DEVICE Shared::Constants::Cursor sum_tile(const Shared& shared, const Turn& turn, int group,
                                          Sums<L> (&sums)[SIDE_BY_SIDE]) {
  u32 first_load = turn.item(ALL_LOADS, L::EARLIER_LOADS, L::LOADS);
  Shared::Sources::Cursor source(first_load), last_source = source;
  Shared::Weights::Cursor weights(STEPS_PER_LOAD * (RESIDENT ? turn.kept_item(ALL_LOADS,
                                                                              L::EARLIER_LOADS) : first_load));
  Shared::Weights::Cursor last_weights = weights;
  Shared::Constants::Cursor constants(RESIDENT ? turn.kept_item(STREAMED_LAYERS, L::INDEX)
                                               : turn.item(STREAMED_LAYERS, L::INDEX, 1));
  bool seen = turn.round_start > 0;

  turn.begin<L>();
#pragma unroll(L::LOADS * STEPS_PER_LOAD <= 2 ? 2 : 1)
  for (u32 load = 0; load < Schedule::loads<L>(); ++load) {
    Matrix<DEPTH> a(shared.sources.receive(source) + group * SLABS * SLAB_ROWS * DEPTH);
#pragma unroll(STEPS_PER_LOAD <= 9 ? STEPS_PER_LOAD : 1)
    for (int tap = 0; tap < STEPS_PER_LOAD; ++tap) {
      int shift = tap / L::KERNEL_X * L::DILATION_Y * L::PITCH_X + tap % L::KERNEL_X * L::DILATION_X;
      bool is_first = load == 0 && tap == 0;
      Matrix<DEPTH> b(shared.weights.receive(weights, seen));
      begin_multiplies();
#pragma unroll
      for (int k = 0; k < TILE_K; k += 32)
#pragma unroll
        for (int i = 0; i < SIDE_BY_SIDE * SLABS; ++i) {
          int side = i / SLABS, slab = i % SLABS, part = k / DEPTH;
          L::multiply(sums[side][slab], a.descriptor(slab * SLAB_ROWS + shift, part * SOURCE_PART_BYTES + k % DEPTH),
                      b.descriptor((side * PARTS + part) * TILE_N, k % DEPTH), !is_first || k);
        }
      commit_multiplies();

      // The step before is done once only this one runs.
      if (L::LOADS * STEPS_PER_LOAD > 1 && (tap == 0 || !RESIDENT)) wait_for_multiplies<1>();
      if (!is_first) shared.weights.release(last_weights);
      if (!is_first && tap == 0) shared.sources.release(last_source);
      last_weights = weights, weights.advance();
    }
    last_source = source, source.advance();
  }
  shared.constants.receive(constants, seen);
  turn.end<L>();
#pragma unroll
  for (auto& side : sums) wait_for_sums(side);
  shared.weights.release(last_weights);
  shared.sources.release(last_source);
  return constants;
}

// Adds a tile of 8-bit results, still in registers, to the sums of the layer that follows. Its weights are ordered
// so that the 16 channels which a thread holds of each 64 are the ones that the instruction expects there.
template <class L, class Results>
DEVICE void sum_results(u32 weights, u32 column_tile, const Results (&results)[THREAD_ROWS], Sums<L>& sums) {
  Matrix<64> b(weights + column_tile * TILE_N * L::COLUMNS);
  begin_multiplies();
#pragma unroll
  for (int k = 0; k < TILE_N; k += 32)
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const u32 *upper = results[2 * slab].words + k / 16, *lower = results[2 * slab + 1].words + k / 16;
      L::multiply(sums[slab], {upper[0], lower[0], upper[1], lower[1]}, b.descriptor(k / 64 * L::COLUMNS, k % 64),
                  column_tile || k);
    }
  commit_multiplies();
  wait_for_sums(sums);
}

DEVICE bool finishes_here(int warp) { return warp % SPLIT_K == Schedule::split(); }

// Sends a warp's share of a split sum to the block that finishes it, or there adds the other shares to its own.
DEVICE void exchange_shares(const Shared& shared, int warp, Sums<Main>& sums) {
  constexpr int VECTORS = sizeof(sums) / 16;
  auto vector = [&](int index) { return &sums[index / (TILE_N / 8)][index % (TILE_N / 8) * 4]; };
  Landing inbox = shared.inbox(warp / SPLIT_K);
  u32 owner = warp % SPLIT_K, lane = threadIdx.x % WARP;
  inbox.address += lane * 16;
  if (!finishes_here(warp)) {
    u32 share = Schedule::split() - (Schedule::split() > owner);
    Landing to{in_block(inbox.address + share * SHARE_BYTES, owner), {in_block(inbox.barrier.address, owner)}};
#pragma unroll
    for (int i = 0; i < VECTORS; ++i)
      send(to + i * WARP * 16, vector(i)[0], vector(i)[1], vector(i)[2], vector(i)[3]);
    return;
  }
  if (lane == 0) inbox.barrier.arrive_expecting(INBOX_BYTES);
  inbox.barrier.wait(0);
#pragma unroll 1
  for (int share = 0; share < SPLIT_K - 1; ++share) {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      uint4 other = read_shared<uint4>(inbox.address + share * SHARE_BYTES + i * WARP * 16);
      vector(i)[0] += other.x, vector(i)[1] += other.y, vector(i)[2] += other.z, vector(i)[3] += other.w;
    }
  }
}
