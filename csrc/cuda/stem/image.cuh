// Positions in a stem's results.
#pragma once
#include "prelude.cuh"

// A corner in the image, which wraps below zero.
struct Corner {
  u32 image, y, x;
};

// The epilogue of a result with a row for each pixel.
template <class Ending> struct Image {
  Ending epilogue;
  u32 height, width;

  DEVICE typename Ending::Row place(u32 image, u32 y, u32 x, bool is_in_tile) const {
    return epilogue.place((image * height + y) * width + x, is_in_tile & (y < height) & (x < width));
  }
};
