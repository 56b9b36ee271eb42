// Reads an operand of any type, layout and quantization as a matrix, in the same way as the epilogue reads its tensors.
// src/backend/cuda/source.rs prints the template arguments of a `SourceOf` and writes its bytes.
#pragma once
#include "epilogue.cuh"

// One scale or zero point for a whole operand. It is read like a `Tensor`.
struct alignas(8) Uniform {
  f32 value;

  template <int WIDTH> struct Fragment {};
  template <int WIDTH, class Row, class Index> DEVICE Fragment<WIDTH> read(const Row&, Index) const { return {}; }
  template <class Number, class Nothing> DEVICE Number number(Nothing, int) const { return value; }
};

template <class T, class Stored, class Scales, class ZeroPoints> struct SourceOf {
  using Element = T;

  // WIDTH columns in their stored type, with their scales and zero points.
  template <int WIDTH> struct Fetched {
    Packet<T, WIDTH> stored;
    typename Scales::template Fragment<WIDTH> scales;
    typename ZeroPoints::template Fragment<WIDTH> zero_points;
  };

  Stored stored;
  Scales scales;
  ZeroPoints zero_points;

  // `column` is a multiple of WIDTH, counted in a peeled row from its first aligned element. Columns past
  // `coord.columns` are not read, and their numbers mean nothing.
  template <int WIDTH, class Row, class Index> DEVICE Fetched<WIDTH> fetch(const Row& coord, Index column) const {
    return {stored.template read<WIDTH>(coord, column), scales.template read<WIDTH>(coord, column),
            zero_points.template read<WIDTH>(coord, column)};
  }

  // An element less its zero point.
  template <class Number, class Columns> DEVICE Number steps(const Columns& fetched, int index) const {
    return fetched.stored.template number<Number>(index, zero_points.template number<f32>(fetched.zero_points, index));
  }

  template <class Number, class Columns> DEVICE Number number(const Columns& fetched, int index) const {
    const Number unscaled = steps<Number>(fetched, index);
    if constexpr (is_same<Number, s64> || is_same<T, f32> || is_same<T, f16> || is_same<T, bf16>) return unscaled;
    else return unscaled * scales.template number<f32>(fetched.scales, index);
  }

  template <class Number, int WIDTH, class Row, class Index>
  DEVICE void read(const Row& coord, Index column, Number (&values)[WIDTH]) const {
    Fetched<WIDTH> fetched = fetch<WIDTH>(coord, column);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = number<Number>(fetched, i);
  }
};

// Splits an index into a position along each axis, the slowest first.
template <int AXES, class Index> DEVICE void unravel(Index index, const FastDivmod (&extents)[AXES], Index* along) {
#pragma unroll
  for (int axis = AXES - 1; axis > 0; --axis) along[axis] = extents[axis].divmod(index);
  along[0] = index;
}
