// What depthwise.cu reports to mean.cu.
#pragma once
#include "elements.cuh"

// The sums of a tile's results at four channels, in 16 bits each, which is enough for 257 pixels. Each byte counts from
// the lowest value of its type.
struct alignas(8) TileSums {
  // Channels 0 and 2, and channels 1 and 3.
  u32 even, odd;

  template <class T> DEVICE void add(const Packet<T, 4>& pixel) {
    const u32 bytes = pixel.words[0] ^ (is_same<T, s8> ? 0x80808080 : 0);
    even += bytes & 0x00ff00ff, odd += __byte_perm(bytes, 0, 0x4341);
  }

  DEVICE u32 of(int channel) const { return u16((channel % 2 ? odd : even) >> channel / 2 * 16); }
};
