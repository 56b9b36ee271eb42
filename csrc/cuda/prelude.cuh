// What every kernel needs. NVRTC has no standard library.
#pragma once

#define DEVICE __device__ __forceinline__

// For sm_80 the assembler would spill a few registers to fit in one more block, unless it is told that one will do.
#if __CUDA_ARCH__ == 800
#define UNSPILLED_BOUNDS(threads) __launch_bounds__(threads, 1)
#else
#define UNSPILLED_BOUNDS(threads) __launch_bounds__(threads)
#endif

using s8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using s32 = int;
using u32 = unsigned;
using s64 = long long;
using u64 = unsigned long long;
using f32 = float;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = ~0u;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class T> DEVICE constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE constexpr T greatest(T a, T b) { return a > b ? a : b; }
template <class T> DEVICE constexpr T divide_up(T a, T b) { return (a + b - 1) / b; }

DEVICE s32 as_signed(u32 n) { return n; }
DEVICE s64 as_signed(u64 n) { return n; }

template <int VALUE> struct Constant {
  static constexpr int value = VALUE;
  DEVICE constexpr operator int() const { return VALUE; }
};

// A loop whose index is a `Constant`, so that it can pick types.
template <int COUNT, int INDEX = 0, class Body> DEVICE void repeat(Body&& body) {
  if constexpr (INDEX < COUNT) {
    body(Constant<INDEX>());
    repeat<COUNT, INDEX + 1>(body);
  }
}

// Division by a launch argument. Below 2^31 it is a multiplication and a shift.
struct Divisor {
  u64 value;
  u32 multiplier, shift;

  DEVICE u32 divide(u32 n) const { return (__umulhi(n, multiplier) + n) >> shift; }
  DEVICE u64 divide(u64 n) const { return n / value; }

  // Leaves the quotient in `n`, and returns the remainder.
  template <class Index> DEVICE Index peel(Index& n) const {
    Index quotient = divide(n), remainder = n - quotient * Index(value);
    n = quotient;
    return remainder;
  }
};

// From sm_90 on, a kernel starts while the one before it in the stream still runs. Until
// `wait_for_previous_kernel` returns, a thread may read constants and touch no other memory.
// Every kernel must call it, or the next one would not wait for the previous one either.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The block's number, counted from the end if the kernel before this one ended there and left that part in L2.
DEVICE u32 block_in_order(u32 backwards) { return backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x; }

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }
