// Products of 16 by 16 squares on the 16-bit tensor cores.
//
// A number that one 16-bit float does not hold is a sum of PLANES of them: three bf16 hold an f32 exactly.
#pragma once
#include "elements.cuh"

constexpr int SIDE = 16;

// Lane `4 * g + t` holds, of rows `g` and `g + 8`, the columns `2 * t` and `2 * t + 1`, then those 8 further on.
using Square = f32[2][4];

// Writes each plane of two neighbours as one word.
template <class Half, int PLANES, int WORDS>
DEVICE void split(f32 low, f32 high, u32 (&planes)[PLANES][WORDS], int word) {
#pragma unroll
  for (int plane = 0; plane < PLANES; ++plane) {
    u32 pair = planes[plane][word] = narrow_pair<Half>(low, high);
    low -= widen(Half{u16(pair)}), high -= widen(Half{u16(pair >> 16)});
  }
}

// The sums of one product, as the left factor of the next.
template <class Half, int PLANES> DEVICE void as_factor(const Square& square, f32 scale, u32 (&planes)[PLANES][4]) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const f32* pair = square[word % 2] + word / 2 * 2;
    split<Half>(pair[0] * scale, pair[1] * scale, planes, word);
  }
}

template <class Half> DEVICE void multiply_plane(Square& sums, const u32 (&a)[4], const u32 (&b)[4]) {
#define MULTIPLY_ADD(TYPES)                                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0][at]), "+f"(sums[0][at + 1]), "+f"(sums[1][at]), "+f"(sums[1][at + 1])                      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[at]), "r"(b[at + 1]))
#pragma unroll
  for (int at = 0; at < 4; at += 2) {
    if constexpr (same<Half, f16>) MULTIPLY_ADD("f16.f16");
    else MULTIPLY_ADD("bf16.bf16");
  }
#undef MULTIPLY_ADD
}

// Tensor cores truncate each time that they add. So several planes are summed apart, from the smallest up, and join
// the total with one proper rounding. Products of planes that lie below f32's last bit are left out.
template <class Half, int A, int B>
DEVICE void multiply_square(Square& sums, const u32 (&a)[A][4], const u32 (&b)[B][4]) {
  if constexpr (A * B == 1) {
    multiply_plane<Half>(sums, a[0], b[0]);
  } else {
    Square part{};
#pragma unroll
    for (int order = 2; order >= 0; --order) {
#pragma unroll
      for (int i = 0; i < A; ++i)
        if (i <= order && order - i < B) multiply_plane<Half>(part, a[i], b[order - i]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] += part[i / 4][i % 4];
  }
}
