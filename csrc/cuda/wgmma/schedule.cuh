// Which tiles a block computes, and which pixels their rows are.
#pragma once
#include "wgmma/block.cuh"

// Rows are positions in a grid of PITCH_Y x PITCH_X for each image. That is the result's own size, unless a patch
// is loaded: then the grid includes the padding, so that every tap is the same rows further on.
struct Pixel {
  u32 image, y, x;

  DEVICE explicit Pixel(u32 position)
      : image(position / (PITCH_Y * PITCH_X)), y(position / PITCH_X % PITCH_Y), x(position % PITCH_X) {}

  DEVICE bool is_result() const { return y < RESULT_Y && x < RESULT_X; }
  DEVICE u32 row() const { return (image * RESULT_Y + y) * RESULT_X + x; }

  // Each of the first HEAD and last TAIL windows along an axis meets the padding in its own way.
  DEVICE int border() const {
    auto along = [](int at, int size, int head, int tail) {
      return least(at, head) + least(greatest(at - (size - 1 - tail), 0), tail);
    };
    return along(y, RESULT_Y, HEAD_Y, TAIL_Y) * (HEAD_X + TAIL_X + 1) + along(x, RESULT_X, HEAD_X, TAIL_X);
  }
};

struct Tile {
  u32 first_position, column_tile;
};

// Blocks stay resident, and each takes one tile at each turn.
struct Schedule {
  // Tiles down the result, counting those that share their weights by multicast as one.
  u32 down;
  u32 backwards;

  DEVICE static u32 index(u32 turn) { return blockIdx.x / CLUSTER + turn * (gridDim.x / CLUSTER); }
  DEVICE bool has(u32 turn) const { return index(turn) < down * ACROSS; }

  // Tiles that run together lie in a band of BAND rows, so that they share both operands in L2.
  DEVICE Tile tile(u32 turn) const {
    u32 top = index(turn) / (BAND * ACROSS) * BAND, inside = index(turn) % (BAND * ACROSS);
    u32 height = BAND == 1 ? 1 : least<u32>(down - top, BAND), row = top + inside % height;
    if (backwards) row = down - 1 - row;
    if constexpr (MULTICAST > 1) row = row * MULTICAST + rank_in_cluster();
    return {row * TILE_M, inside / height};
  }

  // This block's share of the summed axis.
  DEVICE static u32 split() { return SPLIT_K > 1 ? rank_in_cluster() : 0; }
  DEVICE static u32 first_load() { return split() * LOADS / SPLIT_K; }
  DEVICE static u32 loads() { return (split() + 1) * LOADS / SPLIT_K - first_load(); }
};
