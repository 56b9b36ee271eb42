// The kernel's argument, and the tile that each block takes.
#pragma once
#include "mma/factor.cuh"

struct Tile {
  Epilogue::Index group, row, column;
};

// A group is one product of `rows` by `columns`: a convolution's group, or a matrix of a batch.
struct Params {
  using Index = Epilogue::Index;

  Epilogue epilogue;
  Source source;
  Weights weights;
  // For each column of the result, and a tile more.
  const f32 *scales, *offsets;
  const s32* corrections;
  u64 rows, columns;
  Divisor column_tiles, row_tiles;
  u32 backwards;

  // Neighbouring blocks share their rows, so the source comes from memory once.
  DEVICE Tile tile() const {
    u32 index = backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    Index column = column_tiles.peel(index), row = row_tiles.peel(index);
    return {index, row * TILE_M, column * TILE_N};
  }

  // A tile that overhangs repeats the last line, whose sums are never stored.
  DEVICE Index source_line(Index group, Index row) const { return group * Index(rows) + least(row, Index(rows) - 1); }

  DEVICE Index weights_line(Index group, Index column) const {
    return group * Index(columns) + least(column, Index(columns) - 1);
  }
};
