// Neighbouring elements held in registers as they lie in memory, and their conversion to and from numbers.
#pragma once
#include "prelude.cuh"

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct boolean {
  u8 bits;
};

DEVICE f32 widen(f16 half) {
  f32 value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half.bits));
  return value;
}

DEVICE f32 widen(bf16 half) { return __uint_as_float(u32(half.bits) << 16); }

template <class T> DEVICE u32 narrow_pair(f32 low, f32 high) {
  u32 word;
  if constexpr (is_same<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// Splits two neighbouring numbers into sums of 16-bit floats, and writes each pair of their terms as one word.
template <class Half, int TERMS, int WORDS>
DEVICE void split_pair(f32 low, f32 high, u32 (&terms)[TERMS][WORDS], int word) {
#pragma unroll
  for (int term = 0; term < TERMS; ++term) {
    u32 pair = terms[term][word] = narrow_pair<Half>(low, high);
    low -= widen(Half{u16(pair)}), high -= widen(Half{u16(pair >> 16)});
  }
}

// Rounds and saturates two values, and shifts them into `word` from below. ptxas makes one instruction of this.
template <class T> DEVICE u32 push_bytes(u32 word, f32 low, f32 high) {
  s32 a = __float2int_rn(high), b = __float2int_rn(low);
  if constexpr (is_same<T, s8>) asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(a), "r"(b));
  else asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(a), "r"(b));
  return word;
}

// Adds the products of four bytes of type T with four signed ones.
template <class T> DEVICE s32 dp4a(u32 bytes, u32 weights, s32 sum) {
  if constexpr (is_same<T, s8>) asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bytes), "r"(weights));
  else asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bytes), "r"(weights));
  return sum;
}

// COUNT elements, packed into registers. Every index must be a constant after unrolling, or the packet is placed in
// local memory.
template <class T, int COUNT> struct Packet {
  static constexpr int SIZE = sizeof(T), WORDS = (COUNT * SIZE + 3) / 4;
  u32 words[WORDS];

  // Reads VECTOR elements with one aligned access, into the positions from `first` on. Calls must come in rising order
  // of `first`.
  template <int VECTOR> DEVICE void read(int first, const T* from) {
    constexpr int BYTES = VECTOR * SIZE;
    u32* to = words + first * SIZE / 4;
    if constexpr (BYTES == 16) {
      uint4 vector = *(const uint4*)from;
      to[0] = vector.x, to[1] = vector.y, to[2] = vector.z, to[3] = vector.w;
    } else if constexpr (BYTES == 8) {
      uint2 vector = *(const uint2*)from;
      to[0] = vector.x, to[1] = vector.y;
    } else if constexpr (BYTES == 4) {
      to[0] = *(const u32*)from;
    } else {
      u32 part = BYTES == 2 ? *(const u16*)from : *(const u8*)from, shift = first * SIZE % 4 * 8;
      to[0] = shift ? to[0] | part << shift : part;
    }
  }

  template <int VECTOR> DEVICE void write(int first, T* to) const {
    constexpr int BYTES = VECTOR * SIZE;
    const u32* from = words + first * SIZE / 4;
    if constexpr (BYTES == 16) *(uint4*)to = make_uint4(from[0], from[1], from[2], from[3]);
    else if constexpr (BYTES == 8) *(uint2*)to = make_uint2(from[0], from[1]);
    else if constexpr (BYTES == 4) *(u32*)to = from[0];
    else if constexpr (BYTES == 2) *(u16*)to = u16(bits(first));
    else *(u8*)to = u8(bits(first));
  }

  // The word that holds an element, shifted so that the element is lowest.
  DEVICE u32 bits(int index) const { return words[index * SIZE / 4] >> index * SIZE % 4 * 8; }

  DEVICE s64 integer(int index) const {
    if constexpr (is_same<T, s64>) return s64(u64(words[2 * index + 1]) << 32 | words[2 * index]);
    else if constexpr (is_same<T, boolean>) return u8(bits(index)) != 0;
    else return T(bits(index));
  }

  // The element less its zero point, which is a value of its type.
  DEVICE f32 real(int index, f32 zero_point) const {
    if constexpr (is_same<T, s8> || is_same<T, u8>) {
      // An integer-to-float conversion is slow, so the byte is placed in the mantissa of 2^23, which is then
      // subtracted.
      constexpr u32 TO_UNSIGNED = is_same<T, s8> ? 0x80808080 : 0;
      f32 zero = 0x1p23f + (TO_UNSIGNED & 0xff) + zero_point;
      return __uint_as_float(__byte_perm(words[index / 4] ^ TO_UNSIGNED, __float_as_uint(zero), 0x7650 + index % 4)) -
             zero;
    } else if constexpr (is_same<T, f16> || is_same<T, bf16>) {
      return widen(T{u16(bits(index))});
    } else if constexpr (is_same<T, f32>) {
      return __uint_as_float(words[index]);
    } else {
      return f32(integer(index)) - zero_point;
    }
  }

  template <class Number> DEVICE Number number(int index, f32 zero_point) const {
    if constexpr (is_same<Number, f32>) return real(index, zero_point);
    else return integer(index);
  }

  // Stores `part` at the position `first`. A part that does not fill its last word must be the whole packet.
  template <int PART> DEVICE void put(int first, const Packet<T, PART>& part) {
#pragma unroll
    for (int word = 0; word < part.WORDS; ++word) words[first * SIZE / 4 + word] = part.words[word];
  }

  template <int PART> DEVICE Packet<T, PART> part(int first) const {
    Packet<T, PART> part;
#pragma unroll
    for (int word = 0; word < part.WORDS; ++word) part.words[word] = words[first * SIZE / 4 + word];
    if constexpr (PART * SIZE < 4) part.words[0] = bits(first);
    return part;
  }

  // Packs integers, which wrap to the width of T.
  DEVICE static Packet of(const s64 (&values)[COUNT]) {
    Packet packet{};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      u64 value = is_same<T, boolean> ? values[i] != 0 : values[i];
      packet.words[i * SIZE / 4] |= (SIZE == 1 ? u8(value) : u32(value)) << i * SIZE % 4 * 8;
      if constexpr (SIZE == 8) packet.words[2 * i + 1] = u32(value >> 32);
    }
    return packet;
  }

  // Packs floats. For an integer T they are rounded to nearest even and saturate, and NaN becomes 0.
  DEVICE static Packet of(const f32 (&values)[COUNT]) {
    if constexpr (is_same<T, boolean> || is_same<T, s64>) {
      s64 integers[COUNT];
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        integers[i] = is_same<T, boolean> ? values[i] != 0 : values[i] == values[i] ? __float2ll_rn(values[i]) : 0;
      return of(integers);
    } else {
      Packet packet;
#pragma unroll
      for (int word = 0; word < WORDS; ++word) {
        auto at = [&](int index) { return values[least(word * 4 / SIZE + index, COUNT - 1)]; };
        if constexpr (SIZE == 1) packet.words[word] = push_bytes<T>(push_bytes<T>(0, at(2), at(3)), at(0), at(1));
        else if constexpr (SIZE == 2) packet.words[word] = narrow_pair<T>(at(0), at(1));
        else packet.words[word] = is_same<T, s32> ? u32(__float2int_rn(at(0))) : __float_as_uint(at(0));
      }
      return packet;
    }
  }
};
