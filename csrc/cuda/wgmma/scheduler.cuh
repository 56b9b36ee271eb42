// Which tiles a block computes, in which order, and which pixels their rows are.
#pragma once
#include "wgmma/block.cuh"

// Rows are positions in a grid of PITCH_Y x PITCH_X for each image. That is the result's own size, unless a patch
// is loaded: then the grid includes the padding, so that every tap is the same rows further on.
template <class L> struct Pixel {
  u32 image, y, x;

  DEVICE explicit Pixel(u32 position)
      : image(position / (L::PITCH_Y * L::PITCH_X)), y(position / L::PITCH_X % L::PITCH_Y), x(position % L::PITCH_X) {}

  DEVICE bool is_result() const { return y < L::RESULT_Y && x < L::RESULT_X; }
  DEVICE u32 row() const { return (image * L::RESULT_Y + y) * L::RESULT_X + x; }

  // The kind of border that the pixel's window meets, which selects a row of the table of sums of weights. Along each
  // axis, each of the first HEAD and the last TAIL windows is its own kind, and the rest are one kind.
  DEVICE int border() const {
    auto along = [](int at, int size, int head, int tail) {
      return least(at, head) + least(greatest(at - (size - 1 - tail), 0), tail);
    };
    return along(y, L::RESULT_Y, L::HEAD_Y, L::TAIL_Y) * (L::HEAD_X + L::TAIL_X + 1) +
           along(x, L::RESULT_X, L::HEAD_X, L::TAIL_X);
  }
};

// A tile's first row, and its index along N.
struct Tile {
  u32 first_position, column_tile;
};

struct Grid {
  // The tiles along M. Those that share their weights by multicast count as one.
  u32 tiles_m;
  // Whether M is taken backwards. Launches alternate, so that each starts on what the previous one left in L2.
  u32 reversed;
};

// The persistent tile scheduler. A work tile is one tile, or for a back-to-back GEMM all TILES_IN_WORK tiles of the
// same rows. A block numbers its work tiles from 0, and computes them in waves that have one for each consumer. The
// pipelines carry a wave's tiles ordered by column, then by layer, then by consumer.
struct TileScheduler {
  static constexpr u32 WORK_TILES_N = TILES_N / TILES_IN_WORK;
  Grid grid;
  // How many this block computes.
  u32 work_tiles;

  DEVICE static u32 cluster() { return blockIdx.x / CLUSTER; }
  DEVICE static u32 clusters() { return gridDim.x / CLUSTER; }

  DEVICE explicit TileScheduler(Grid grid)
      : grid(grid), work_tiles(SPLIT_K > 1 ? 1 : ceil_div(grid.tiles_m * WORK_TILES_N - cluster(), clusters())) {}

  // The last wave may not have a work tile for every consumer.
  DEVICE u32 consumers_in_wave(u32 first_work) const { return least<u32>(CONSUMERS, work_tiles - first_work); }

  // The tile at position `column` within the block's work tile number `work`. Tiles are rasterized in groups of
  // RASTER_M rows of tiles, so that those that run together share both operands in L2.
  DEVICE Tile tile(u32 work, u32 column) const {
    u32 index = cluster() + work * clusters();
    u32 top = index / (RASTER_M * WORK_TILES_N) * RASTER_M, inside = index % (RASTER_M * WORK_TILES_N);
    u32 height = RASTER_M == 1 ? 1 : least<u32>(grid.tiles_m - top, RASTER_M), row = top + inside % height;
    if (grid.reversed) row = grid.tiles_m - 1 - row;
    if constexpr (MULTICAST > 1) row = row * MULTICAST + rank_in_cluster();
    return {row * TILE_M, (RESIDENT ? cluster() % WORK_TILES_N : inside / height) * TILES_IN_WORK + column};
  }

  // Calls `visit(layer, operands, tile)` in the pipelines' order, for the waves that start before the work tile `end`.
  template <class Params, class Visit>
  DEVICE void for_each_pass(const Params& params, u32 end, u32 max_consumers, Visit visit) const {
    for (u32 first = 0; first < end; first += CONSUMERS) {
      u32 last = first + least(max_consumers, consumers_in_wave(first));
#pragma unroll 1
      for (u32 column = 0; column < TILES_IN_WORK; ++column) {
#if HAS_DUAL && !SHARES_SOURCE
#pragma unroll 1
        for (u32 work = first; work < last; ++work) visit(Dual(), params.dual, tile(work, column));
#endif
#pragma unroll 1
        for (u32 work = first; work < last; ++work) visit(Main(), params.main, tile(work, column));
      }
    }
  }

  // This block's index in a split-K cluster, and the range of loads along K that it gets.
  DEVICE static u32 split() { return SPLIT_K > 1 ? rank_in_cluster() : 0; }
  template <class Layer> DEVICE static u32 first_load() { return split() * Layer::LOADS / SPLIT_K; }
  template <class Layer> DEVICE static u32 loads() {
    return (split() + 1) * Layer::LOADS / SPLIT_K - first_load<Layer>();
  }
};

// A consumer's position in the pipelines' order while it computes one tile.
struct WorkTile {
  // The wave starts at the block's work tile `wave_start`, and has work for this many `consumers`. `column` counts the
  // tiles within a work tile.
  u32 wave_start, consumer, consumers, column;
  bool is_last_wave;

  // The number of the layer's first item, in a pipeline that carries `all` items for each tile. The layer has `own` of
  // those, and the layers before it have `earlier`.
  DEVICE u32 item(u32 all, u32 earlier, u32 own) const {
    return (wave_start * TILES_IN_WORK + column * consumers) * all + consumers * earlier + consumer * own;
  }

  // As `item`, in a resident pipeline, where all waves and consumers read the same items.
  DEVICE u32 resident_item(u32 all, u32 earlier) const { return column * all + earlier; }

  // The ping-pong order: `begin` and `end` make the consumers run their main loops one after another, so that one's
  // epilogue overlaps the others' MMAs. It also keeps a consumer from waiting on a stage that is more than a phase
  // ahead of the producer. Consumer `i` waits at the named barrier `1 + i`, where the one before it arrives.
  static constexpr int BARRIER_THREADS = 2 * CONSUMER_WARPS * WARP;

  template <class Layer> DEVICE void begin() const {
    bool opens_wave = Layer::INDEX == 0 && column == 0;
    if (CONSUMERS > 1 && (consumer > 0 || (opens_wave ? wave_start > 0 : consumers > 1)))
      named_barrier_sync<BARRIER_THREADS>(1 + consumer);
  }

  template <class Layer> DEVICE void end() const {
    bool closes_wave = Layer::INDEX == STREAMED_LAYERS - 1 && column == TILES_IN_WORK - 1,
         wraps = consumer + 1 == consumers;
    if (CONSUMERS > 1 && (!wraps || (closes_wave ? !is_last_wave : consumers > 1)))
      named_barrier_arrive<BARRIER_THREADS>(wraps ? 1 : 2 + consumer);
  }
};
