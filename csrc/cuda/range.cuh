// The scale and zero point of a dynamic quantization, gathered by whichever kernel has the values in registers.
//
// The lowest negative float has the greatest bits as an unsigned integer, and the highest positive one as a signed
// integer. Zero bits are neutral to both, and a NaN wins on the side of its sign.
#pragma once
#include "epilogue.cuh"

// Of the values that one thread has seen, and 0.
struct Range {
  u32 low = 0;
  s32 high = 0;

  DEVICE void add(f32 value) {
    low = greatest(low, __float_as_uint(value)), high = greatest(high, __float_as_int(value));
  }

  // As the epilogue's `store`. With GATHERS_RANGE, it adds what is stored and nothing that pads a tile.
  template <class Epilogue, class T, int WIDTH>
  DEVICE void store(const Epilogue& epilogue, const typename Epilogue::Row& coord, typename Epilogue::Index column,
                    const Packet<T, WIDTH>& results, int skip = 0) {
    epilogue.store(coord, column, results, skip);
#ifdef GATHERS_RANGE
    epilogue.tensors.first.template for_each_access<WIDTH>(coord, column, skip, [&](auto run, int first, T*) {
#pragma unroll
      for (int i = 0; i < run; ++i) add(results.real(first + i, 0));
    });
    // Otherwise the comparisons move to the kernel's end, and the results wait for them in registers.
    asm volatile("" : "+r"(low), "+r"(high));
#endif
  }

  DEVICE void widen_to_warp() { low = __reduce_max_sync(ALL_LANES, low), high = __reduce_max_sync(ALL_LANES, high); }
};

// The stream's, and all zeros between kernels.
struct Tallies {
  Range range;
  u32 reports;
};

// Whoever reports last writes the scale and the zero point.
struct RangeResults {
  Tallies* tallies;
  f32* scale;
  u8* zero_point;

  // For a whole warp, of which each block has `warps` that report.
  DEVICE void report_warp(Range range, u32 warps) const {
    range.widen_to_warp();
    if (threadIdx.x % WARP != 0) return;
    Range& all = tallies->range;
    atomicMax(&all.low, range.low), atomicMax(&all.high, range.high);
    __threadfence();
    // The count wraps to 0 at the last report.
    u32 last = gridDim.x * warps - 1;
    if (atomicInc(&tallies->reports, last) != last) return;
    __threadfence();
    f32 lowest = __uint_as_float(greatest(atomicExch(&all.low, 0u), 0x80000000u));
    f32 span = __int_as_float(atomicExch(&all.high, 0)) - lowest, step = span == 0 ? 1 : __fdiv_rn(span, 255);
    *scale = step;
    *zero_point = u8(push_bytes<u8>(0, __fdiv_rn(-lowest, step), 0));
  }

  // For a whole block. It takes over the start of the shared memory.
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
