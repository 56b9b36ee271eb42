// Rows of the query, the key or the value in shared memory, as planes of 16-bit floats.
//
// An 8-bit element is held less its zero point, which either kind of float does exactly.
#pragma once
#include "attention/squares.cuh"
#include "mma/instructions.cuh"
#include "source.cuh"

enum class Role { QUERY, KEY, VALUE };

// IS_COPY says that the source already is aligned vectors of `Half`.
template <Role ROLE, class Half, int PLANES, int ROWS, int COLUMNS, bool IS_COPY> struct Tile {
  // A pitch of an odd number of vectors keeps the rows of a fragment in different banks.
  static constexpr int VECTOR = 8, PITCH = 2 * (COLUMNS + VECTOR), PLANE_BYTES = ROWS * PITCH;
  static constexpr int BYTES = PLANES * PLANE_BYTES, VECTORS = COLUMNS / VECTOR;
  u8* start;

  // Keys are shuffled within each square, so that a lane's four scores belong to neighbouring keys.
  DEVICE static u32 slot(u32 row) {
    return ROLE == Role::QUERY ? row : (row & ~14u) | (row & 2) << 2 | (row & 12) >> 1;
  }

  // Takes the rows from `place` on, and zeros for those from `end` on. Copies are only started.
  template <class Source> DEVICE void load(const Source& source, const Place<AXES, u32>& place, u32 end) const {
    constexpr int PASSES = divide_up(ROWS * VECTORS, THREADS), IN_FLIGHT = IS_COPY ? PASSES : least(PASSES, 4);
#pragma unroll 1
    for (int first = 0; first < PASSES; first += IN_FLIGHT) {
      auto for_own_vectors = [&](auto visit) {
#pragma unroll
        for (int pass = 0; pass < IN_FLIGHT; ++pass) {
          u32 vector = (first + pass) * THREADS + threadIdx.x, row = vector / VECTORS,
              column = vector % VECTORS * VECTOR;
          Place<AXES, u32> from = place;
          if ((from.along[AXES - 1] += row) >= end) from.columns = 0;
          if (ROWS * VECTORS % (IN_FLIGHT * THREADS) == 0 || row < ROWS)
            visit(pass, from, column, start + slot(row) * PITCH + 2 * column);
        }
      };
      if constexpr (IS_COPY) {
        for_own_vectors([&](int, const auto& from, u32 column, u8* to) {
          start_copy<16, true>(to, (const u8*)source.stored.at(from, column), column < from.columns);
        });
      } else {
        Packet<typename Source::Element, VECTOR> held[IN_FLIGHT] = {};
        for_own_vectors([&](int pass, const auto& from, u32 column, u8*) {
          held[pass] = source.stored.template read<VECTOR>(from, column);
        });
        for_own_vectors([&](int pass, const auto& from, u32 column, u8* to) {
          store(held[pass], source.zero_points.value, as_signed(from.columns - column), to);
        });
      }
    }
  }

  // Only the first `count` elements exist. The others were read as zeros, which a zero point would spoil.
  template <class T> DEVICE static void store(const Packet<T, VECTOR>& held, f32 zero_point, s32 count, u8* to) {
    auto steps = [&](int index) { return sizeof(T) > 1 || index < count ? held.real(index, zero_point) : 0; };
    u32 planes[PLANES][4];
#pragma unroll
    for (int word = 0; word < 4; ++word) split<Half>(steps(2 * word), steps(2 * word + 1), planes, word);
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) {
      const u32* words = planes[plane];
      *(uint4*)(to + plane * PLANE_BYTES) = make_uint4(words[0], words[1], words[2], words[3]);
    }
  }

  // The square at a row and a column of squares, as the factor that its role makes it.
  DEVICE void fragments(int row, int column, u32 (&planes)[PLANES][4]) const {
    u32 lane = threadIdx.x % WARP, second = lane / 8 % 2, third = lane / 16;
    u32 down = ROLE == Role::KEY ? third : second, right = ROLE == Role::KEY ? second : third;
    u32 own = shared_address(start) + (8 * down + lane % 8) * PITCH + 16 * right;
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) {
      u32 address = own + plane * PLANE_BYTES + SIDE * (row * PITCH + 2 * column), (&words)[4] = planes[plane];
      if constexpr (ROLE == Role::VALUE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(address)
                     : "memory");
      } else {
        load_fragments(words, address);
      }
    }
  }
};
