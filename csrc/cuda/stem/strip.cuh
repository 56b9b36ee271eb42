// Convolves a strip of 8 by 16 pixels with `wgmma`, straight from the patch, and pools its sums in registers.
//
// The patch is in cells of 2 by 2 pixels. At a stride of 2 neighbouring windows are then 16 bytes apart, as the
// rows of an unswizzled operand are, so a descriptor picks two cells of each window and nothing is gathered.
#pragma once
#include "stem/filters.cuh"
#include "wgmma/ptx.cuh"

constexpr int CELL_BYTES = 16, CELL_ROW_BYTES = PATCH_X / 2 * CELL_BYTES;
constexpr int STRIP_X = 8, STRIP_Y = 16;

// Lane `4 * g + t` has columns `2 * t` and `2 * t + 1` of every row, in two channels.
struct Strip {
  u32 acc[4 * STRIP_Y];

  DEVICE s32 at(int row, int channel, int column) const { return acc[4 * row + 2 * channel + column]; }

  DEVICE void multiply(const u32 (&weights)[4], u64 pixels, bool accumulate) {
#define FOUR(i) "+r"(acc[i]), "+r"(acc[i + 1]), "+r"(acc[i + 2]), "+r"(acc[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define MULTIPLY(TYPE)                                                                                            \
  asm volatile(                                                                                                   \
      "{ .reg .pred p; setp.ne.u32 p, %69, 0; wgmma.mma_async.sync.aligned.m64n128k32.s32.s8." TYPE               \
      " "                                                                                                         \
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, "     \
      "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, " \
      "%43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, "      \
      "%63}, "                                                                                                    \
      "{%64, %65, %66, %67}, %68, p; }"                                                                           \
      : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)                                                         \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(pixels), "r"(u32(accumulate)))
    if constexpr (is_same<Pixel, s8>) MULTIPLY("s8");
    else MULTIPLY("u8");
#undef MULTIPLY
#undef SIXTEEN
#undef FOUR
  }

  // `corner` is the shared address of the first window's first cell.
  DEVICE void convolve(const Filters& filters, u32 corner) {
    // In units of 16 bytes: from a step's first cell to its second, and from a row of the strip to the next.
    constexpr u64 STRIDES = u64(1) << 16 | u64(CELL_ROW_BYTES / 16) << 32;
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      u32 cells = step / STEPS_IN_ROW * CELL_ROW_BYTES + step % STEPS_IN_ROW * 2 * CELL_BYTES;
      multiply(filters.weights[0][step], STRIDES | (corner / 16 + cells / 16), step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (u32& sum : acc) fence_operand(sum);
  }
};

// A 3x3 max pooling with a stride of 2 and a padding of 1, over strips from left to right.
// Lane `4 * g + t` gets the strip's `t`-th pooled column.
struct StripPool {
  static constexpr s32 LOWEST = -0x7fffffff - 1;

  // The largest of three rows in this lane's second column, in the strip before.
  s32 before[TILE_Y][THREAD_CHANNELS];

  DEVICE StripPool() {
#pragma unroll
    for (int i = 0; i < TILE_Y * THREAD_CHANNELS; ++i) before[i / THREAD_CHANNELS][i % THREAD_CHANNELS] = LOWEST;
  }

  // The largest accumulator in the window of pooled row `y`. A strip that `is_at_top` starts with a row of padding.
  DEVICE s32 largest(const Strip& strip, int y, int channel, bool is_at_top) {
    s32 columns[2];
#pragma unroll
    for (int x = 0; x < 2; ++x) {
      s32 above = y == 0 && is_at_top ? LOWEST : strip.at(2 * y, channel, x);
      columns[x] = max(max(above, strip.at(2 * y + 1, channel, x)), strip.at(2 * y + 2, channel, x));
    }
    // Each lane passes its second column to the right, and a quad's last lane the one that it had before.
    u32 lane = threadIdx.x % 4;
    s32 left = __shfl_sync(ALL_LANES, lane == 3 ? before[y][channel] : columns[1], (lane + 3) % 4, 4);
    before[y][channel] = columns[1];
    return max(max(left, columns[0]), columns[1]);
  }
};
