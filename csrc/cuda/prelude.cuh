// Types and helpers that every kernel needs, since NVRTC has no standard library.
#pragma once

#define DEVICE __device__ __forceinline__

// Before sm_90, ptxas would spill a few registers to fit one more block on a multiprocessor, unless it is told that one
// block is enough.
#if __CUDA_ARCH__ < 900
#define LAUNCH_BOUNDS(threads) __launch_bounds__(threads, 1)
#else
#define LAUNCH_BOUNDS(threads) __launch_bounds__(threads)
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

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <class T> DEVICE constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE constexpr T greatest(T a, T b) { return a > b ? a : b; }
template <class T> DEVICE constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }
DEVICE constexpr bool has_bit(u32 mask, int bit) { return bit < 32 && (mask >> bit & 1); }

DEVICE s32 as_signed(u32 n) { return n; }
DEVICE s64 as_signed(u64 n) { return n; }

template <int VALUE> struct Int {
  static constexpr int value = VALUE;
  DEVICE constexpr operator int() const { return VALUE; }
};

// An unrolled loop whose index is an `Int`, so that the body can use it as a template argument.
template <int COUNT, int INDEX = 0, class Body> DEVICE void static_for(Body&& body) {
  if constexpr (INDEX < COUNT) {
    body(Int<INDEX>());
    static_for<COUNT, INDEX + 1>(body);
  }
}

// Division by a launch argument, after Granlund and Montgomery. Below 2^31 it is a multiplication and a shift.
struct FastDivmod {
  u64 value;
  u32 multiplier, shift;

  DEVICE u32 divide(u32 n) const { return (__umulhi(n, multiplier) + n) >> shift; }
  DEVICE u64 divide(u64 n) const { return n / value; }

  // Leaves the quotient in `n`, and returns the remainder.
  template <class Index> DEVICE Index divmod(Index& n) const {
    Index quotient = divide(n), remainder = n - quotient * Index(value);
    n = quotient;
    return remainder;
  }
};

// Programmatic dependent launch (PDL): from sm_90 on, a kernel starts while the previous one in the stream still runs.
// Until `pdl_wait` returns, a thread may read constants and must touch no other global memory. Every kernel must call
// it, because the next kernel waits only for this one.
DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The block's index. Consecutive launches count in opposite directions, so that a kernel starts on the data that the
// previous one left in L2.
DEVICE u32 block_index(u32 reversed) { return reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x; }

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }
