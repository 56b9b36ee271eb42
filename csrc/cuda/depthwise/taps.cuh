// Transposes a window's bytes into words of one channel, so that one `dp4a` takes up to four taps.
//
// A row group is up to four rows of the window, and has a word for each column. If the last row would be a group by
// itself, it is packed horizontally instead, in column groups of up to four. In both cases a group's last tap is the
// high byte of its word.
#pragma once
#include "elements.cuh"

constexpr int ROW_GROUPS = ceil_div(Y::KERNEL - LAST_ROW_IS_HORIZONTAL, 4),
              COLUMN_GROUPS = LAST_ROW_IS_HORIZONTAL ? ceil_div(X::KERNEL, 4) : 0;
constexpr int FILTER_WORDS = ROW_GROUPS * X::KERNEL + COLUMN_GROUPS;

// The last tap of a row group or a column group.
DEVICE constexpr int last_tap(int group, int taps) { return least(4 * group + 4, taps) - 1; }

// For each channel, the bytes of the last four pixels of a column or a row.
struct TapWords {
  u32 words[WIDTH];

  // Moves on to `pixel(INDEX)`, which costs one permutation a channel. No word is used before FIRST, and the
  // channels share the permutations that lead up to it. From the low byte, for channels a and b of pixels 0 to 3:
  //   pair(0) = a0 b0 a1 b1, and pair(2) = a2 b2 a3 b3; a first word is a0 a1 a2 a3, or for three taps __ a0 a1 a2.
  template <int INDEX, int FIRST, class Pixel> DEVICE void advance(Pixel pixel) {
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
      auto pair = [&](int first) { return __byte_perm(pixel(first), pixel(first + 1), c < 2 ? 0x5140 : 0x7362); };
      if constexpr (INDEX > FIRST || FIRST < 2) words[c] = __byte_perm(words[c], pixel(INDEX), 0x4321 + c * 0x1000);
      else if constexpr (INDEX == 3) words[c] = __byte_perm(pair(0), pair(2), c % 2 ? 0x7632 : 0x5410);
      else if constexpr (INDEX == FIRST) words[c] = __byte_perm(pair(0), pixel(2), 0x4100 + c * 0x1000 + c % 2 * 0x220);
    }
  }
};
