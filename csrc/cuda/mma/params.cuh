// The kernel's argument, and the tile that each block takes.
#pragma once
#include "mma/operand.cuh"

struct Tile {
  Epilogue::Index group, row, column;
};

// A group is one product of `rows` by `columns`: a convolution's group, or a matrix of a batch.
struct Params {
  using Index = Epilogue::Index;

  Epilogue epilogue;
  Source source;
  Weights weights;
  // These have an entry for each column of the result, and are padded by a tile.
  const f32 *scales, *offsets;
  const s32* corrections;
  u64 rows, columns;
  FastDivmod column_tiles, row_tiles;
  u32 reversed;
#ifdef HAS_SHUFFLE
  Shuffle shuffle;
#endif

  // Neighbouring blocks share their rows, so the source comes from memory once.
  DEVICE Tile tile() const {
    u32 index = reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    Index column = column_tiles.divmod(index), row = row_tiles.divmod(index);
    return {index, row * TILE_M, column * TILE_N};
  }

  // A tile that overhangs the result repeats the last line. Those accumulators are never stored.
  DEVICE Index source_line(Index group, Index row) const { return group * Index(rows) + least(row, Index(rows) - 1); }

  DEVICE Index weights_line(Index group, Index column) const {
    return group * Index(columns) + least(column, Index(columns) - 1);
  }
};
