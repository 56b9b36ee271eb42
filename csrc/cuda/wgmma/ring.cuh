// A queue of tiles in shared memory, from one thread that starts copies to the warps that read them.
#pragma once
#include "wgmma/ptx.cuh"

// Both sides count items from 0. READERS warps in each of BLOCKS blocks release an item.
// A KEPT ring is filled once, and every lap after that reads the same items.
template <int SLOTS, int SLOT_BYTES, int READERS, int BLOCKS = 1, bool KEPT = false> struct Ring {
  static constexpr int BYTES = SLOTS * SLOT_BYTES, BARRIER_BYTES = 2 * SLOTS * Barrier::BYTES;
  u32 slots, barriers;

  DEVICE u32 slot(u32 item) const { return slots + item % SLOTS * SLOT_BYTES; }
  DEVICE Barrier filled(u32 item) const { return {barriers + item % SLOTS * Barrier::BYTES}; }
  DEVICE Barrier drained(u32 item) const { return {barriers + (SLOTS + item % SLOTS) * Barrier::BYTES}; }

  DEVICE void initialise(int lane) const {
    for (int item = lane; item < SLOTS; item += WARP) {
      filled(item).initialise(1);
      drained(item).initialise(READERS * BLOCKS);
    }
  }

  DEVICE void wait_until_free(u32 item) const {
    if (item >= SLOTS) drained(item).wait((item / SLOTS - 1) % 2);
  }

  DEVICE Landing claim(u32 item, u32 bytes = SLOT_BYTES) const {
    wait_until_free(item);
    filled(item).arrive_expecting(bytes);
    return {slot(item), filled(item)};
  }

  // A block must outlive the other blocks' last releases, which land in its memory.
  DEVICE void close(u32 items) const {
    if constexpr (BLOCKS > 1)
      for (u32 item = items; item < items + SLOTS; ++item) wait_until_free(item);
  }

  DEVICE u32 receive(u32 item) const {
    filled(item).wait(KEPT ? 0 : item / SLOTS % 2);
    return slot(item);
  }

  DEVICE void release(u32 item) const {
    if (KEPT || threadIdx.x % WARP >= BLOCKS) return;
    if constexpr (BLOCKS == 1) drained(item).arrive();
    else drained(item).arrive_in_block(threadIdx.x % WARP);
  }
};
