// The scale and zero point of a dynamic quantization, gathered by whichever kernel has the values in registers. It is a
// single-pass grid reduction: each block merges its minimum and maximum into global memory with atomics, and the last
// one to finish computes the results.
//
// The lowest negative float has the greatest bits as an unsigned integer, and the highest positive one as a signed
// integer. So two integer maxima give the range. Both start from zero bits, and keep a NaN on the side of its sign.
#pragma once
#include "epilogue.cuh"

// The minimum and the maximum of 0 and the values that one thread has seen.
struct Range {
  u32 low = 0;
  s32 high = 0;

  DEVICE void add(f32 value) {
    low = greatest(low, __float_as_uint(value)), high = greatest(high, __float_as_int(value));
  }

  // Calls the epilogue's `store`. With GATHERS_RANGE it also adds the stored values, but not the padding of a tile.
  template <class Epilogue, class T, int WIDTH>
  DEVICE void store(const Epilogue& epilogue, const typename Epilogue::Row& coord, typename Epilogue::Index column,
                    const Packet<T, WIDTH>& results, int skip = 0) {
    epilogue.store(coord, column, results, skip);
#ifdef GATHERS_RANGE
    epilogue.tensors.first.template for_each_access<WIDTH>(coord, column, skip, [&](auto run, int first, T*) {
#pragma unroll
      for (int i = 0; i < run; ++i) add(results.real(first + i, 0));
    });
    // This keeps the compiler from deferring the comparisons, which would hold every result in a register until then.
    asm volatile("" : "+r"(low), "+r"(high));
#endif
  }

  DEVICE void widen_to_warp() { low = __reduce_max_sync(ALL_LANES, low), high = __reduce_max_sync(ALL_LANES, high); }
};

// Scratch words in the run's workspace. The host zeroes them before the first kernel of a run that needs them, and each
// kernel leaves them zeroed for the next. A kernel must call `pdl_wait` before it reports, so that two never overlap.
struct RangeScratch {
  Range range;
  u32 reports;
};

// Where a kernel reports its range. Either result may be null, if nothing reads it.
struct RangeResults {
  RangeScratch* scratch;
  f32* scale;
  u8* zero_point;

  // Every lane of a warp calls this, and `warps` warps of each block do. The last of them writes the results.
  DEVICE void report_warp(Range range, u32 warps) const {
    range.widen_to_warp();
    if (threadIdx.x % WARP != 0) return;
    Range& all = scratch->range;
    atomicMax(&all.low, range.low), atomicMax(&all.high, range.high);
    __threadfence();
    // The count wraps to 0 at the last report.
    u32 last = gridDim.x * warps - 1;
    if (atomicInc(&scratch->reports, last) != last) return;
    __threadfence();
    f32 lowest = __uint_as_float(greatest(atomicExch(&all.low, 0u), 0x80000000u));
    f32 span = __int_as_float(atomicExch(&all.high, 0)) - lowest, step = span == 0 ? 1 : __fdiv_rn(span, 255);
    if (scale) *scale = step;
    if (zero_point) *zero_point = u8(push_bytes<u8>(0, __fdiv_rn(-lowest, step), 0));
  }

  // Every thread of a block calls this. It overwrites the start of the dynamic shared memory.
  DEVICE void report_block(Range range) const {
    extern __shared__ uint2 ranges_of_warps[];
    range.widen_to_warp();
    __syncthreads();
    if (threadIdx.x % WARP == 0) ranges_of_warps[threadIdx.x / WARP] = make_uint2(range.low, range.high);
    __syncthreads();
    if (threadIdx.x >= WARP) return;
    uint2 other = ranges_of_warps[threadIdx.x % (THREADS / WARP)];
    report_warp({other.x, s32(other.y)}, 1);
  }
};
