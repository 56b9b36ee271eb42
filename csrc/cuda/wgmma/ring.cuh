// A queue of tiles in shared memory, from one thread that starts copies to the warps that read them.
#pragma once
#include "wgmma/ptx.cuh"

// Both sides count items from 0. READERS warps or threads in each of BLOCKS blocks release an item.
// A KEPT ring is filled once, and its items are never released.
template <int SLOTS, int SLOT_BYTES, int READERS, int BLOCKS = 1, bool KEPT = false> struct Ring {
  static constexpr int BYTES = SLOTS * SLOT_BYTES, BARRIER_BYTES = 2 * SLOTS * Barrier::BYTES;
  u32 slots, barriers;

  struct Cursor {
    u32 slot, lap;

    DEVICE explicit Cursor(u32 item) : slot(KEPT ? item : item % SLOTS), lap(KEPT ? 0 : item / SLOTS % 2) {}

    DEVICE void advance() {
      if (++slot == SLOTS && !KEPT) slot = 0, lap ^= 1;
    }
  };

  DEVICE u32 address(Cursor at) const { return slots + at.slot * SLOT_BYTES; }
  DEVICE Barrier filled(u32 slot) const { return {barriers + slot * Barrier::BYTES}; }
  DEVICE Barrier drained(u32 slot) const { return {barriers + (SLOTS + slot) * Barrier::BYTES}; }

  DEVICE void initialise(int lane) const {
    for (int slot = lane; slot < SLOTS; slot += WARP) {
      filled(slot).initialise(1);
      drained(slot).initialise(READERS * BLOCKS);
    }
  }

  // To a new barrier, the lap before the first is over.
  DEVICE void wait_until_free(Cursor at) const { drained(at.slot).wait(at.lap ^ 1); }

  DEVICE Landing claim(Cursor& at, u32 bytes = SLOT_BYTES) const {
    wait_until_free(at);
    Landing landing{address(at), filled(at.slot)};
    landing.barrier.arrive_expecting(bytes);
    at.advance();
    return landing;
  }

  // A block must outlive the other blocks' last releases, which land in its memory.
  DEVICE void close(Cursor end) const {
    if constexpr (BLOCKS > 1)
      for (int slot = 0; slot < SLOTS; ++slot, end.advance()) wait_until_free(end);
  }

  // A kept item needs no wait once it has been `seen`.
  DEVICE u32 receive(Cursor at, bool seen = false) const {
    if (!(KEPT && seen)) filled(at.slot).wait(at.lap);
    return address(at);
  }

  // For an item that threads loaded from themselves. To racecheck, one lane's arrival covers no other lane's loads.
  DEVICE void release_by_thread(Cursor at) const {
    if constexpr (!KEPT) drained(at.slot).arrive();
  }

  // For a whole warp, once the tensor cores have read the item.
  DEVICE void release(Cursor at) const {
    if (KEPT || threadIdx.x % WARP >= BLOCKS) return;
    if constexpr (BLOCKS == 1) drained(at.slot).arrive();
    else drained(at.slot).arrive_in_block(threadIdx.x % WARP);
  }
};
