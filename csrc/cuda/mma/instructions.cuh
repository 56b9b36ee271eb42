// The asynchronous copies and tensor-core instructions that every GPU has from sm_80 on.
#pragma once
#include "elements.cuh"

// One instruction multiplies 16 rows by 8 columns over a depth of 32 bytes.
constexpr int MMA_M = 16, MMA_N = 8, MMA_K = 32;

// Lane `4 * g + t` holds the depths from `4 * t` and from `16 + 4 * t`: of rows `g` and `g + 8` in `a`, the rows
// alternating, and of column `g` in `b`. Its sums are columns `2 * t` and `2 * t + 1` of row `g`, then of `g + 8`.
// Depths count bytes. For 16-bit floats, the accumulators hold the bits of an f32.
template <class A, class B> DEVICE void mma_sync(s32 (&acc)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
#define MMA_SYNC(TYPES)                                                                  \
  asm("mma.sync.aligned." TYPES " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
  if constexpr (is_same<A, f16>) MMA_SYNC("m16n8k16.row.col.f32.f16.f16.f32");
  else if constexpr (is_same<A, bf16>) MMA_SYNC("m16n8k16.row.col.f32.bf16.bf16.f32");
  else if constexpr (is_same<A, s8> && is_same<B, s8>) MMA_SYNC("m16n8k32.row.col.s32.s8.s8.s32");
  else if constexpr (is_same<A, s8>) MMA_SYNC("m16n8k32.row.col.s32.s8.u8.s32");
  else if constexpr (is_same<B, s8>) MMA_SYNC("m16n8k32.row.col.s32.u8.s8.s32");
  else MMA_SYNC("m16n8k32.row.col.s32.u8.u8.s32");
#undef MMA_SYNC
}

// Lanes `8 * i` to `8 * i + 7` each point at 16 bytes, and lane `4 * g + t` gets word `t` of the `g`-th as `words[i]`.
DEVICE void ldmatrix(u32 (&words)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// The copies below use predicates rather than branches, so that ptxas can schedule them among the MMA instructions.

// Starts to copy BYTES to shared memory if they exist. If not, it stores zeros (OR_ZEROS) or nothing. A single byte is
// copied synchronously, since `cp.async` has no such size.
template <int BYTES, bool OR_ZEROS> DEVICE void cp_async(u8* shared, const u8* global, bool exists) {
#define START_COPY(INSTRUCTION)                                                                                       \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; " INSTRUCTION "; }" ::"r"(shared_address(shared)), "l"(global), \
               "r"(u32(exists)), "n"(BYTES))
  if constexpr (BYTES == 16 && OR_ZEROS) START_COPY("cp.async.cg.shared.global.L2::128B [%0], [%1], %3, p");
  else if constexpr (BYTES == 16) START_COPY("@!p cp.async.cg.shared.global.L2::128B [%0], [%1], %3");
  else if constexpr (BYTES > 1 && OR_ZEROS) START_COPY("cp.async.ca.shared.global [%0], [%1], %3, p");
  else if constexpr (BYTES > 1) START_COPY("@!p cp.async.ca.shared.global [%0], [%1], %3");
  else if (exists || OR_ZEROS) *shared = exists ? *global : 0;
#undef START_COPY
}

// Starts to copy the first `bytes` of 16, and stores zeros in place of the others. It reads nothing past them.
DEVICE void cp_async_part(u8* shared, const u8* global, u32 bytes) {
  const u32 whole = bytes / 4 * 4;
  u32 last = 0;
#pragma unroll
  for (u32 byte = 0; byte < 3; ++byte) last |= whole + byte < bytes ? global[whole + byte] << 8 * byte : 0;
#pragma unroll
  for (u32 word = 0; word < 16; word += 4) {
    cp_async<4, false>(shared + word, global + word, word < whole);
    if (word >= whole) *(u32*)(shared + word) = word == whole ? last : 0;
  }
}

template <int BYTES> DEVICE void fill_unless(bool exists, u8* shared, u32 word) {
#define FILL(STORE)                                                                                             \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; @p st.shared." STORE "; }" ::"r"(shared_address(shared)), \
               "r"(word), "r"(u32(exists)))
  if constexpr (BYTES == 16) FILL("v4.b32 [%0], {%1,%1,%1,%1}");
  else if constexpr (BYTES == 8) FILL("v2.b32 [%0], {%1,%1}");
  else if constexpr (BYTES == 4) FILL("b32 [%0], %1");
  else if (!exists) *shared = word;
#undef FILL
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until only this thread's latest PENDING groups of copies may be in flight.
template <int PENDING> DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
