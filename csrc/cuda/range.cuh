// The range of a tensor that is quantized dynamically, gathered by whichever kernel has the values in registers. Each
// block or warp writes its own minimum and maximum to the workspace, and range_scale.cu merges them. Atomics on one
// word would save that launch, but thousands of them at the end of a kernel take longer.
//
// The lowest negative float has the greatest bits as an unsigned integer, and the highest positive one as a signed
// integer. So two integer maxima give the range. Both start from zero bits, and keep a NaN on the side of its sign.
#pragma once
#include "epilogue.cuh"

// The minimum and the maximum of 0 and some values.
struct alignas(8) Range {
  u32 low = 0;
  s32 high = 0;

  DEVICE void merge(Range other) { low = greatest(low, other.low), high = greatest(high, other.high); }
  DEVICE void add(f32 value) { merge({__float_as_uint(value), __float_as_int(value)}); }
  DEVICE Range of_warp() const { return {__reduce_max_sync(ALL_LANES, low), __reduce_max_sync(ALL_LANES, high)}; }

  // Every thread of a block calls this, and gets the result. It overwrites the start of the dynamic shared memory.
  DEVICE Range of_block() const {
    extern __shared__ uint2 ranges_of_warps[];
    const Range own = of_warp();
    __syncthreads();
    if (threadIdx.x % WARP == 0) ranges_of_warps[threadIdx.x / WARP] = make_uint2(own.low, own.high);
    __syncthreads();
    const uint2 other = ranges_of_warps[threadIdx.x % (THREADS / WARP)];
    return Range{other.x, s32(other.y)}.of_warp();
  }

  DEVICE void report_block(Range* reports) const {
    const Range all = of_block();
    if (threadIdx.x == 0) reports[blockIdx.x] = all;
  }

  // The first `warps` warps of each block call this.
  DEVICE void report_warp(Range* reports, u32 warps) const {
    const Range all = of_warp();
    if (threadIdx.x % WARP == 0) reports[blockIdx.x * warps + threadIdx.x / WARP] = all;
  }
};

// The range of what a thread has stored through an epilogue. It is gathered only if GATHERS_RANGE is defined, as the
// type of the result.
struct StoredRange {
  Range of_floats;
  // 16-bit floats are compared in pairs, as they are stored.
  u32 lowest_pair = 0, highest_pair = 0;

  // Calls the epilogue's `store`. The padding of a tile does not count.
  template <class Epilogue, class T, int WIDTH>
  DEVICE void store(const Epilogue& epilogue, const typename Epilogue::Row& coord, typename Epilogue::Index column,
                    const Packet<T, WIDTH>& results, int skip = 0) {
    epilogue.store(coord, column, results, skip);
#ifdef GATHERS_RANGE
    epilogue.tensors.first.template for_each_access<WIDTH>(coord, column, skip, [&](auto run, int first, T*) {
#pragma unroll
      for (int i = 0; i < run; i += sizeof(T) == 2 ? 2 : 1) {
        if constexpr (sizeof(T) == 2) add_pair<T>(results.bits(first + i) & (run == 1 ? 0xffff : ~0u));
        else of_floats.add(results.real(first + i, 0));
      }
    });
    // This keeps the compiler from deferring the comparisons, which would hold every result in a register until then.
    if constexpr (sizeof(T) == 2) asm volatile("" : "+r"(lowest_pair), "+r"(highest_pair));
    else asm volatile("" : "+r"(of_floats.low), "+r"(of_floats.high));
#endif
  }

#ifdef GATHERS_RANGE
  template <class T> DEVICE void add_pair(u32 pair) {
#define EXTREMES(TYPE) \
  asm("min.NaN." TYPE " %0, %0, %2; max.NaN." TYPE " %1, %1, %2;" : "+r"(lowest_pair), "+r"(highest_pair) : "r"(pair))
    if constexpr (is_same<T, f16>) EXTREMES("f16x2");
    else EXTREMES("bf16x2");
#undef EXTREMES
  }

  template <class T = GATHERS_RANGE> DEVICE Range range() const {
    Range all = of_floats;
    if constexpr (sizeof(T) == 2) {
      const Packet<T, 4> extremes{{lowest_pair, highest_pair}};
#pragma unroll
      for (int i = 0; i < 4; ++i) all.add(extremes.real(i, 0));
    }
    return all;
  }
#endif
};
