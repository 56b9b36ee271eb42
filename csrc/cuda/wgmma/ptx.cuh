// Hopper's asynchronous instructions. Shared memory is named by 32-bit addresses.
#pragma once
#include "prelude.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE u32 rank_in_cluster() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The same address in another block of the cluster.
DEVICE u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Makes freshly initialised barriers visible to TMA, and to every thread that may use them.
template <bool IN_CLUSTER> DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if constexpr (IN_CLUSTER) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  __syncthreads();
}

// An mbarrier. A phase ends when its arrivals and its expected bytes have all come.
struct Barrier {
  static constexpr int BYTES = 8;
  u32 address;

  DEVICE void initialise(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  DEVICE void arrive_in_block(u32 rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, rank)) : "memory");
  }

  DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  DEVICE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
        :
        : "r"(address), "r"(parity)
        : "memory");
  }
};

// The destination of an asynchronous copy, and the barrier that counts its bytes.
struct CopyTarget {
  u32 address;
  Barrier barrier;

  DEVICE CopyTarget operator+(u32 bytes) const { return {address + bytes, barrier}; }
};

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void tma_load_bulk(CopyTarget to, const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(to.address), "l"(from), "r"(bytes), "r"(to.barrier.address)
               : "memory");
}

// Reads L2 once, and writes to the same address in each of the cluster's blocks.
template <int BLOCKS> DEVICE void tma_load_multicast(CopyTarget to, const void* from, u32 bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
      :
      : "r"(to.address), "l"(from), "r"(bytes), "r"(to.barrier.address), "h"(u16((1 << BLOCKS) - 1))
      : "memory");
}

DEVICE void tma_load_2d(CopyTarget to, const TensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               :
               : "r"(to.address), "l"(&map), "r"(to.barrier.address), "r"(column), "r"(row)
               : "memory");
}

DEVICE void tma_load_5d(CopyTarget to, const TensorMap& map, int x0, int x1, int x2, int x3, int x4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6, %7}], "
      "[%2];"
      :
      : "r"(to.address), "l"(&map), "r"(to.barrier.address), "r"(x0), "r"(x1), "r"(x2), "r"(x3), "r"(x4)
      : "memory");
}

// Steps through the windows' origins from (x, y, image) on, and copies the pixel at the offset (tap_x, tap_y) from
// each.
DEVICE void tma_load_im2col(CopyTarget to, const TensorMap& map, int channel, int x, int y, int image, u16 tap_x,
                            u16 tap_y) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
      :
      : "r"(to.address), "l"(&map), "r"(to.barrier.address), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(tap_x),
        "h"(tap_y)
      : "memory");
}

// Stores four words in another block of the cluster.
DEVICE void send(CopyTarget to, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               :
               : "r"(to.address), "r"(to.barrier.address), "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

template <class Vector> DEVICE Vector read_shared(u32 address) {
  return *(const Vector*)__cvta_shared_to_generic(address);
}

// A named barrier joins THREADS threads. Those that arrive go on, and those that sync wait for all.
template <int THREADS> DEVICE void named_barrier_arrive(int name) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "n"(THREADS) : "memory");
}
template <int THREADS> DEVICE void named_barrier_sync(int name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(THREADS) : "memory");
}

template <int COUNT> DEVICE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Keeps the compiler from moving a use of `value` across this point, such as an accumulator's read above its wait.
DEVICE void fence_operand(u32& value) { asm volatile("" : "+r"(value)); }
DEVICE void fence_operand(f32& value) { asm volatile("" : "+f"(value)); }

// A matrix in shared memory whose rows hold ROW_BYTES of the summed axis, swizzled by that width.
template <int ROW_BYTES> struct SharedMatrix {
  // The low word of a `wgmma` descriptor: the address in units of 16 bytes, and an unused leading offset of 1.
  u32 start_field;

  DEVICE explicit SharedMatrix(u32 address) : start_field((address & 0x3ffff) >> 4 | 1 << 16) {}

  // The swizzle is a function of the address, so a matrix can start at any row.
  DEVICE u64 descriptor(int row, int byte) const {
    constexpr u64 EIGHT_ROWS = 8 * ROW_BYTES >> 4, SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
    return SWIZZLE << 62 | EIGHT_ROWS << 32 | (start_field + (row * ROW_BYTES + byte) / 16);
  }
};
