// Reducers, which take the sum, maximum or minimum of many rows of a source, at WIDTH neighbouring columns.
//
// A reducer takes each row with `add`. `merge` combines its `parts` with those of a reducer that took other rows.
// `finish` is told how many rows went in, and gives the results.
#pragma once
#include "source.cuh"

enum class ReduceOp { SUM, MAX, MIN, ABS_MAX };

template <ReduceOp REDUCE_OP> DEVICE f32 reduce_pair(f32 a, f32 b) {
  return REDUCE_OP == ReduceOp::SUM ? a + b : REDUCE_OP == ReduceOp::MIN ? real::min(a, b) : real::max(a, b);
}

template <ReduceOp REDUCE_OP> DEVICE s64 reduce_pair(s64 a, s64 b) {
  return REDUCE_OP == ReduceOp::SUM ? integer::add(a, b) : REDUCE_OP == ReduceOp::MAX ? greatest(a, b) : least(a, b);
}

// Adds the rows that `other` took to those of `reducer`.
template <class Reducer> DEVICE void merge_into(Reducer& reducer, const Reducer& other) {
#pragma unroll
  for (int i = 0; i < sizeof(other.parts) / sizeof(other.parts[0]); ++i)
    reducer.parts[i] = Reducer::merge(reducer.parts[i], other.parts[i]);
}

// The result of reducing no numbers.
template <ReduceOp REDUCE_OP, class Number> DEVICE Number identity() {
  constexpr s64 HIGHEST = ~0ull >> 1;
  if constexpr (REDUCE_OP == ReduceOp::SUM || REDUCE_OP == ReduceOp::ABS_MAX) return 0;
  else if constexpr (is_same<Number, s64>) return REDUCE_OP == ReduceOp::MAX ? ~HIGHEST : HIGHEST;
  else return __uint_as_float(REDUCE_OP == ReduceOp::MAX ? 0xff800000 : 0x7f800000);
}

// Reduces dequantized values, so it takes any source.
template <ReduceOp REDUCE_OP, class Source, class Number, int WIDTH> struct NumberReducer {
  Number parts[WIDTH];

  DEVICE NumberReducer() {
#pragma unroll
    for (Number& part : parts) part = identity<REDUCE_OP, Number>();
  }

  DEVICE static Number merge(Number a, Number b) { return reduce_pair<REDUCE_OP>(a, b); }

  DEVICE void add(const Source& source, const typename Source::template Fetched<WIDTH>& row) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      Number number = source.template number<Number>(row, i);
      if constexpr (REDUCE_OP == ReduceOp::ABS_MAX) number = fabsf(number);
      parts[i] = merge(parts[i], number);
    }
  }

  DEVICE void finish(const Source&, u32, Number (&values)[WIDTH]) const {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = parts[i];
  }
};

// Sums bytes that share a scale and a zero point, which are applied once, to the result.
template <class Source, int WIDTH> struct ByteSum {
  s32 parts[WIDTH] = {};

  DEVICE static s32 merge(s32 a, s32 b) { return a + b; }

  DEVICE void add(const Source&, const typename Source::template Fetched<WIDTH>& row) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i)
      parts[i] = dp4a<typename Source::Element>(row.stored.words[i / 4], 1 << i % 4 * 8, parts[i]);
  }

  DEVICE void finish(const Source& source, u32 rows, f32 (&values)[WIDTH]) const {
    s32 zero = s32(source.zero_points.value) * s32(rows);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = f32(parts[i] - zero) * source.scales.value;
  }
};

// The extremes of the stored values of at least one row.
//
// The extreme of 16-bit halves has the extreme of their high bytes, whatever the low bytes hold. So each word
// is compared as it is for its odd bytes, and shifted by a byte for its even ones.
template <ReduceOp REDUCE_OP, class T, int WIDTH> struct ExtremeBytes {
  using Bytes = Packet<T, WIDTH>;
  static constexpr bool SIGNED = is_same<T, s8>;
  u32 parts[2 * Bytes::WORDS];

  DEVICE explicit ExtremeBytes(const Bytes& row) {
#pragma unroll
    for (int word = 0; word < Bytes::WORDS; ++word)
      parts[2 * word] = row.words[word] << 8, parts[2 * word + 1] = row.words[word];
  }

  DEVICE ExtremeBytes() {
#pragma unroll
    for (u32& part : parts) part = (REDUCE_OP == ReduceOp::MAX ? 0 : ~0u) ^ (SIGNED ? 0x80008000 : 0);
  }

  DEVICE static u32 merge(u32 a, u32 b) {
    if constexpr (REDUCE_OP == ReduceOp::MAX) return SIGNED ? __vmaxs2(a, b) : __vmaxu2(a, b);
    else return SIGNED ? __vmins2(a, b) : __vminu2(a, b);
  }

  DEVICE void add(const Bytes& row) {
    const ExtremeBytes other(row);
#pragma unroll
    for (int i = 0; i < 2 * Bytes::WORDS; ++i) parts[i] = merge(parts[i], other.parts[i]);
  }

  DEVICE Bytes bytes() const {
    Bytes row;
#pragma unroll
    for (int word = 0; word < Bytes::WORDS; ++word)
      row.words[word] = __byte_perm(parts[2 * word], parts[2 * word + 1], 0x7351);
    return row;
  }
};

// Takes the maximum or minimum of bytes that share a scale and a zero point. REDUCE_OP applies to the stored values, so
// the host reverses it for a negative scale.
template <ReduceOp REDUCE_OP, class Source, int WIDTH>
struct ByteExtreme : ExtremeBytes<REDUCE_OP, typename Source::Element, WIDTH> {
  using Fetched = typename Source::template Fetched<WIDTH>;

  DEVICE void add(const Source&, const Fetched& row) { ByteExtreme::ExtremeBytes::add(row.stored); }

  DEVICE void finish(const Source& source, u32, f32 (&values)[WIDTH]) const {
    const Fetched row{this->bytes()};
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = source.template number<f32>(row, i);
  }
};
