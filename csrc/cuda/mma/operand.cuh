// An operand of a product, seen as lines of bytes along the summed axis, which is called the depth. The source has a
// line for each row of the result, and the weights have one for each column. A convolution's depth runs over the taps
// of its window, and within a tap over the channels. src/backend/cuda/templates/mma/operand.rs prints the template
// arguments of an `Operand` and writes its bytes.
#pragma once
#include "prelude.cuh"

// Finds where a line starts, from the extent and stride of each axis that lines run over, the slowest first.
template <int AXES> struct StridedIndexer {
  const u8* start;
  FastDivmod extents[AXES];
  u64 strides[AXES];

  template <class Offset, class Index> DEVICE Offset offset(Index line) const {
    Offset offset = 0;
#pragma unroll
    for (int axis = AXES - 1; axis > 0; --axis) offset += Offset(extents[axis].divmod(line)) * Offset(strides[axis]);
    return offset + Offset(line) * Offset(strides[0]);
  }
};

struct WindowAxis {
  FastDivmod windows;
  u64 tap_stride;
  u32 stride, dilation, pad_before, image;
};

// The contribution of a line, or of an index along the depth, to a byte's offset and to its pixel. A byte's position is
// the sum of the two. In the padding before the image, the sums wrap below zero.
template <class Offset> struct Position {
  Offset offset;
  u32 y, x;
};

enum class Padding { NONE, ZEROS, ZERO_POINT };

// ACCESS_BYTES along the depth can be one aligned access. If the lines HAVE_TAILS, they end inside one.
template <class T, class OffsetType, int ACCESS_BYTES, bool HAVE_TAILS, bool HAS_TAPS, Padding PADDING, int AXES,
          int ZERO_POINT_AXES>
struct Operand {
  using Element = T;
  using Offset = OffsetType;
  static constexpr int ACCESS = ACCESS_BYTES;
  static constexpr bool HAS_TAIL = HAVE_TAILS, IS_PADDED = PADDING != Padding::NONE,
                        PADS_WITH_ZEROS = PADDING != Padding::ZERO_POINT;

  StridedIndexer<AXES> lines;
  StridedIndexer<ZERO_POINT_AXES> zero_points;
  WindowAxis down, across;
  FastDivmod channels, taps_across;
  u64 channel_stride, padding_offset;
  u32 depth;

  template <class Index> DEVICE Position<Offset> line(Index index) const {
    Offset offset = lines.template offset<Offset>(index);
    if constexpr (!IS_PADDED) return {offset};
    u32 x = across.windows.divmod(index), y = down.windows.divmod(index);
    return {offset - Offset(padding_offset), y * down.stride - down.pad_before, x * across.stride - across.pad_before};
  }

  DEVICE Position<Offset> at_depth(u32 index) const {
    Offset step = ACCESS > 1 ? 1 : channel_stride;
    if constexpr (!HAS_TAPS) return {index * step};
    u32 channel = channels.divmod(index), x = taps_across.divmod(index), y = index;
    return {channel * step + y * Offset(down.tap_stride) + x * Offset(across.tap_stride), y * down.dilation,
            x * across.dilation};
  }

  DEVICE bool is_in_image(Position<Offset> line, Position<Offset> depth) const {
    return !IS_PADDED || (line.y + depth.y < down.image) & (line.x + depth.x < across.image);
  }

  template <class Index> DEVICE s32 zero_point(Index line) const {
    const u8 byte = zero_points.start[zero_points.template offset<u64>(line)];
    return is_same<T, s8> ? s8(byte) : byte;
  }

  // A word of padding, which is four copies of the zero point. A convolution's source has only one zero point.
  DEVICE u32 padding() const { return PADS_WITH_ZEROS ? 0 : *zero_points.start * 0x01010101u; }
};
