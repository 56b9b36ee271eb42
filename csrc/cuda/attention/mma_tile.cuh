// Products of 16 x 16 MMA tiles on the 16-bit tensor cores.
//
// A number that one 16-bit float does not hold is split into a sum of TERMS of them. Three bf16 hold an f32 exactly,
// which is the bf16x3 technique.
#pragma once
#include "elements.cuh"

constexpr int MMA_SIDE = 16;

// Lane `4 * g + t` holds, of rows `g` and `g + 8`, the columns `2 * t` and `2 * t + 1`, then those 8 further on.
using MmaTile = f32[2][4];

// Converts the accumulators of one product into the A operand of the next.
template <class Half, int TERMS> DEVICE void as_operand(const MmaTile& tile, f32 scale, u32 (&terms)[TERMS][4]) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const f32* pair = tile[word % 2] + word / 2 * 2;
    split_pair<Half>(pair[0] * scale, pair[1] * scale, terms, word);
  }
}

template <class Half> DEVICE void mma_term(MmaTile& acc, const u32 (&a)[4], const u32 (&b)[4]) {
#define MMA_SYNC(TYPES)                                                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(acc[0][at]), "+f"(acc[0][at + 1]), "+f"(acc[1][at]), "+f"(acc[1][at + 1])                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[at]), "r"(b[at + 1]))
#pragma unroll
  for (int at = 0; at < 4; at += 2) {
    if constexpr (is_same<Half, f16>) MMA_SYNC("f16.f16");
    else MMA_SYNC("bf16.bf16");
  }
#undef MMA_SYNC
}

// Tensor cores truncate each time that they add. The products of several terms are therefore accumulated apart, from
// the smallest up, and join the total with one proper rounding. Products that lie below f32's last bit are left out.
template <class Half, int A, int B> DEVICE void mma_tile(MmaTile& acc, const u32 (&a)[A][4], const u32 (&b)[B][4]) {
  if constexpr (A * B == 1) {
    mma_term<Half>(acc, a[0], b[0]);
  } else {
    MmaTile part{};
#pragma unroll
    for (int order = 2; order >= 0; --order) {
#pragma unroll
      for (int i = 0; i < A; ++i)
        if (i <= order && order - i < B) mma_term<Half>(part, a[i], b[order - i]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) acc[i / 4][i % 4] += part[i / 4][i % 4];
  }
}
