// The consumers' main loop, and the back-to-back GEMM.
#pragma once
#include "wgmma/scheduler.cuh"

template <int HALF_COLUMNS> DEVICE void wait_for_accumulators(u32 (&acc)[MMAS_M][HALF_COLUMNS]) {
  wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < MMAS_M * HALF_COLUMNS; ++i) fence_operand(acc[i / HALF_COLUMNS][i % HALF_COLUMNS]);
}

// Multiplies one layer's tile. `warpgroup` counts within the consumer. The result is the pipeline stage that holds the
// tile's constants, which the caller releases.
template <class L>
DEVICE SharedStorage::Constants::State main_loop(const SharedStorage& shared, const WorkTile& work, int warpgroup,
                                                 Accumulators<L> (&acc)[GEMMS_IN_STEP]) {
  u32 first_load = work.item(ALL_LOADS, L::EARLIER_LOADS, L::LOADS);
  SharedStorage::Sources::State source(first_load), last_source = source;
  SharedStorage::Weights::State weights(STEPS_PER_LOAD *
                                        (RESIDENT ? work.resident_item(ALL_LOADS, L::EARLIER_LOADS) : first_load));
  SharedStorage::Weights::State last_weights = weights;
  SharedStorage::Constants::State constants(RESIDENT ? work.resident_item(STREAMED_LAYERS, L::INDEX)
                                                     : work.item(STREAMED_LAYERS, L::INDEX, 1));
  // Resident weights and constants arrive during the first wave, so later waves skip the wait.
  bool has_arrived = work.wave_start > 0;

  work.begin<L>();
#pragma unroll(L::LOADS* STEPS_PER_LOAD <= 2 ? 2 : 1)
  for (u32 load = 0; load < TileScheduler::loads<L>(); ++load) {
    SharedMatrix<SWIZZLE_BYTES> a(shared.sources.consumer_wait(source) + warpgroup * MMAS_M * WGMMA_M * SWIZZLE_BYTES);
#pragma unroll(STEPS_PER_LOAD <= 9 ? STEPS_PER_LOAD : 1)
    for (int tap = 0; tap < STEPS_PER_LOAD; ++tap) {
      // The row of the patch at which this tap starts.
      int shift = tap / L::KERNEL_X * L::DILATION_Y * L::PITCH_X + tap % L::KERNEL_X * L::DILATION_X;
      bool is_first = load == 0 && tap == 0;
      SharedMatrix<SWIZZLE_BYTES> b(shared.weights.consumer_wait(weights, has_arrived));
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < TILE_K; k += 32)
#pragma unroll
        for (int i = 0; i < GEMMS_IN_STEP * MMAS_M; ++i) {
          int gemm = i / MMAS_M, m = i % MMAS_M, part = k / SWIZZLE_BYTES;
          L::wgmma(acc[gemm][m], a.descriptor(m * WGMMA_M + shift, part * SOURCE_PART_BYTES + k % SWIZZLE_BYTES),
                   b.descriptor((gemm * K_PARTS + part) * TILE_N, k % SWIZZLE_BYTES), !is_first || k);
        }
      wgmma_commit();

      // Once only this step's MMAs are in flight, the previous step's stages can be released.
      if (L::LOADS * STEPS_PER_LOAD > 1 && (tap == 0 || !RESIDENT)) wgmma_wait<1>();
      if (!is_first) shared.weights.consumer_release(last_weights);
      if (!is_first && tap == 0) shared.sources.consumer_release(last_source);
      last_weights = weights, weights.advance();
    }
    last_source = source, source.advance();
  }
  shared.constants.consumer_wait(constants, has_arrived);
  work.end<L>();
#pragma unroll
  for (auto& gemm : acc) wait_for_accumulators(gemm);
  shared.weights.consumer_release(last_weights);
  shared.sources.consumer_release(last_source);
  return constants;
}

// Multiplies a tile of 8-bit results, which are still in registers, into the accumulators of the next layer. That
// layer's weights are permuted along K to match the 16 channels that a thread holds of each 64.
template <class L, class Results>
DEVICE void back_to_back_gemm(u32 weights, u32 column_tile, const Results (&results)[THREAD_ROWS],
                              Accumulators<L>& acc) {
  SharedMatrix<64> b(weights + column_tile * TILE_N * L::COLUMNS);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < TILE_N; k += 32)
#pragma unroll
    for (int m = 0; m < MMAS_M; ++m) {
      const u32 *upper = results[2 * m].words + k / 16, *lower = results[2 * m + 1].words + k / 16;
      L::wgmma(acc[m], {upper[0], lower[0], upper[1], lower[1]}, b.descriptor(k / 64 * L::COLUMNS, k % 64),
               column_tile || k);
    }
  wgmma_commit();
  wait_for_accumulators(acc);
}

// Whether this block of a split-K cluster runs the epilogue for the warp's rows. Without split-K it always does.
DEVICE bool finishes_here(int warp) { return warp % SPLIT_K == TileScheduler::split(); }
