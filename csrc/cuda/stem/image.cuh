// Positions in a stem's results.
#pragma once
#include "prelude.cuh"

// The top left pixel of a tile.
struct Corner {
  u32 image, y, x;
};

// The epilogue of a result with a row for each pixel.
template <class EpilogueType> struct Image {
  EpilogueType epilogue;
  u32 height, width;

  DEVICE typename EpilogueType::Row coord(u32 image, u32 y, u32 x, bool is_in_tile) const {
    return epilogue.coord((image * height + y) * width + x, is_in_tile & (y < height) & (x < width));
  }
};
