// A factor of a product, seen as lines of bytes: the source's are the result's rows, and the weights' its columns.
// A convolution's depth runs over the taps of its window, and within a tap over the channels.
// src/backend/cuda/templates/mma/factor.rs writes the template arguments and the bytes of a `Factor`.
#pragma once
#include "prelude.cuh"

// Where each line starts, given the axes that lines run over, the slowest first.
template <int AXES> struct Walk {
  const u8* start;
  Divisor extents[AXES];
  u64 strides[AXES];

  template <class Offset, class Index> DEVICE Offset offset(Index line) const {
    Offset offset = 0;
#pragma unroll
    for (int axis = AXES - 1; axis > 0; --axis) offset += Offset(extents[axis].peel(line)) * Offset(strides[axis]);
    return offset + Offset(line) * Offset(strides[0]);
  }
};

struct WindowAxis {
  Divisor windows;
  u64 tap_stride;
  u32 stride, dilation, pad_before, image;
};

// A line or a depth. The sum of the two is a byte. Both wrap below zero in the padding.
template <class Offset> struct Position {
  Offset offset;
  u32 y, x;
};

enum class Padding { NONE, ZEROS, ZERO_POINT };

// ACCESS bytes along the depth can be one aligned access.
template <class T, class OffsetType, int ACCESS_BYTES, bool HAS_TAPS, Padding PADDING, int AXES, int ZERO_POINT_AXES>
struct Factor {
  using Element = T;
  using Offset = OffsetType;
  static constexpr int ACCESS = ACCESS_BYTES;
  static constexpr bool IS_PADDED = PADDING != Padding::NONE, PADS_WITH_ZEROS = PADDING != Padding::ZERO_POINT;

  Walk<AXES> lines;
  Walk<ZERO_POINT_AXES> zero_points;
  WindowAxis down, across;
  Divisor channels, taps_across;
  u64 channel_stride, padding_offset;
  u32 depth;

  template <class Index> DEVICE Position<Offset> line(Index index) const {
    Offset offset = lines.template offset<Offset>(index);
    if constexpr (!IS_PADDED) return {offset};
    u32 x = across.windows.peel(index), y = down.windows.peel(index);
    return {offset - Offset(padding_offset), y * down.stride - down.pad_before, x * across.stride - across.pad_before};
  }

  DEVICE Position<Offset> at_depth(u32 index) const {
    Offset step = ACCESS > 1 ? 1 : channel_stride;
    if constexpr (!HAS_TAPS) return {index * step};
    u32 channel = channels.peel(index), x = taps_across.peel(index), y = index;
    return {channel * step + y * Offset(down.tap_stride) + x * Offset(across.tap_stride), y * down.dilation,
            x * across.dilation};
  }

  DEVICE bool is_in_image(Position<Offset> line, Position<Offset> depth) const {
    return !IS_PADDED || (line.y + depth.y < down.image) & (line.x + depth.x < across.image);
  }

  template <class Index> DEVICE s32 zero_point(Index line) const {
    return T(zero_points.start[zero_points.template offset<u64>(line)]);
  }

  // Four bytes of padding. A convolution's source has one zero point.
  DEVICE u32 padding() const { return PADS_WITH_ZEROS ? 0 : *zero_points.start * 0x01010101u; }
};
