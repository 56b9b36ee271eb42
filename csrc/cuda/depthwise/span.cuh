// Where a thread's tile lies along one axis of the image.
//
// With dilation, a tile's pixels are STEP apart, so that their taps still fall on one grid: that is the patch, and
// windows are ADVANCE apart in it. STEP tiles interleave.
#pragma once
#include "prelude.cuh"

// The sizes along one axis. With a FIXED_IMAGE the kernel ignores these, and has them as constants.
struct Extents {
  FastDivmod tiles;
  u32 length, results;
};

// Axis gives TILE, STEP, ADVANCE, KERNEL, STRIDE, DILATION and PAD, and for a FIXED_IMAGE TILES, LENGTH and RESULTS.
template <class Axis> struct Span {
  static constexpr int PATCH = (Axis::TILE - 1) * Axis::ADVANCE + Axis::KERNEL;
  const Extents& extents;
  u32 tile;

  // Takes the tile's index along this axis from `index`, and leaves the quotient there.
  template <class Index> DEVICE Span(const Extents& extents, Index& index) : extents(extents) {
    if constexpr (FIXED_IMAGE) tile = index % Axis::TILES, index /= Axis::TILES;
    else tile = extents.tiles.divmod(index);
  }

  DEVICE u32 results() const { return FIXED_IMAGE ? Axis::RESULTS : extents.results; }
  DEVICE u32 first_result() const { return tile / Axis::STEP * Axis::STEP * Axis::TILE + tile % Axis::STEP; }
  DEVICE s32 first_pixel() const { return first_result() * Axis::STRIDE - Axis::PAD; }

  DEVICE bool has_result(int i) const {
    if constexpr (FIXED_IMAGE) return !starts_from(Axis::RESULTS - i * Axis::STEP);
    else return first_result() + i * Axis::STEP < extents.results;
  }

  // Whether the patch's `i`-th pixel is in the image. Positions before it wrap to large ones.
  DEVICE bool has_pixel(int i) const {
    const s64 edge = Axis::PAD - s64(i) * Axis::DILATION, stride = Axis::STRIDE;
    if constexpr (!FIXED_IMAGE) return u32(first_pixel() + i * Axis::DILATION) < extents.length;
    else return starts_from(ceil_div(edge, stride)) && !starts_from(ceil_div(edge + Axis::LENGTH, stride));
  }

  // Whether `first_result() >= result`. Comparing the tile's index instead makes most of these tests constant, and many
  // of the others equal.
  DEVICE bool starts_from(s64 result) const {
    constexpr s64 STEP = Axis::STEP, GROUP = STEP * Axis::TILE;
    const s64 first = result / GROUP * STEP + least(result % GROUP, STEP);
    return result <= 0 || (first < Axis::TILES && tile >= u32(first));
  }
};
