// The sum or the extreme of many rows of a source, at WIDTH neighbouring columns.
//
// A fold takes each row with `add`. Its `parts` `merge` with those of a fold of other rows,
// and `finish` gives its numbers when it is told how many rows went in.
#pragma once
#include "source.cuh"

enum class Take { SUM, MAX, MIN };

template <Take TAKE> DEVICE f32 take(f32 a, f32 b) {
  return TAKE == Take::SUM ? a + b : TAKE == Take::MAX ? real::max(a, b) : real::min(a, b);
}

template <Take TAKE> DEVICE s64 take(s64 a, s64 b) {
  return TAKE == Take::SUM ? integer::add(a, b) : TAKE == Take::MAX ? greatest(a, b) : least(a, b);
}

// What is taken of no numbers.
template <Take TAKE, class Number> DEVICE Number neutral() {
  constexpr s64 HIGHEST = ~0ull >> 1;
  if constexpr (TAKE == Take::SUM) return 0;
  else if constexpr (same<Number, s64>) return TAKE == Take::MAX ? ~HIGHEST : HIGHEST;
  else return __uint_as_float(TAKE == Take::MAX ? 0xff800000 : 0x7f800000);
}

// For any source.
template <Take TAKE, class Source, class Number, int WIDTH> struct NumberFold {
  Number parts[WIDTH];

  DEVICE NumberFold() {
#pragma unroll
    for (Number& part : parts) part = neutral<TAKE, Number>();
  }

  DEVICE static Number merge(Number a, Number b) { return take<TAKE>(a, b); }

  DEVICE void add(const Source& source, const typename Source::template Fetched<WIDTH>& row) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) parts[i] = merge(parts[i], source.template number<Number>(row, i));
  }

  DEVICE void finish(const Source&, u32, Number (&values)[WIDTH]) const {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = parts[i];
  }
};

// For bytes that share a scale and a zero point, which are applied once, to the result.
template <class Source, int WIDTH> struct ByteSum {
  s32 parts[WIDTH] = {};

  DEVICE static s32 merge(s32 a, s32 b) { return a + b; }

  DEVICE void add(const Source&, const typename Source::template Fetched<WIDTH>& row) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i)
      parts[i] = dot_bytes<typename Source::Element>(row.stored.words[i / 4], 1 << i % 4 * 8, parts[i]);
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
template <Take TAKE, class T, int WIDTH> struct ExtremeBytes {
  using Bytes = Packet<T, WIDTH>;
  static constexpr bool SIGNED = same<T, s8>;
  u32 parts[2 * Bytes::WORDS];

  DEVICE explicit ExtremeBytes(const Bytes& row) {
#pragma unroll
    for (int word = 0; word < Bytes::WORDS; ++word)
      parts[2 * word] = row.words[word] << 8, parts[2 * word + 1] = row.words[word];
  }

  DEVICE ExtremeBytes() {
#pragma unroll
    for (u32& part : parts) part = (TAKE == Take::MAX ? 0 : ~0u) ^ (SIGNED ? 0x80008000 : 0);
  }

  DEVICE static u32 merge(u32 a, u32 b) {
    if constexpr (TAKE == Take::MAX) return SIGNED ? __vmaxs2(a, b) : __vmaxu2(a, b);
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

// For bytes that share a scale and a zero point. TAKE is of the stored values, so a negative scale reverses it.
template <Take TAKE, class Source, int WIDTH> struct ByteExtreme : ExtremeBytes<TAKE, typename Source::Element, WIDTH> {
  using Fetched = typename Source::template Fetched<WIDTH>;

  DEVICE void add(const Source&, const Fetched& row) { ByteExtreme::ExtremeBytes::add(row.stored); }

  DEVICE void finish(const Source& source, u32, f32 (&values)[WIDTH]) const {
    const Fetched row{this->bytes()};
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = source.template number<f32>(row, i);
  }
};
