// Rows of the query, the key or the value in shared memory: the stored bytes for an integer product, and otherwise one
// matrix of 16-bit floats for each term.
//
// As a float, an 8-bit element is held less its zero point, which both f16 and bf16 represent exactly.
#pragma once
#include "attention/mma_tile.cuh"
#include "mma/instructions.cuh"
#include "source.cuh"

// Converts two bytes at a time: each is placed in the mantissa of 1024, which is then subtracted with the zero point.
template <class T> DEVICE uint4 bytes_as_halves(const Packet<T, 8>& bytes, f32 zero_point) {
  constexpr u32 TO_UNSIGNED = is_same<T, s8> ? 0x80808080 : 0;
  const f32 zero = 1024 + (TO_UNSIGNED & 0xff) + zero_point;
  u32 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 biased = __byte_perm(bytes.words[i / 2] ^ TO_UNSIGNED, 0x64, i % 2 ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %1, %2;" : "=r"(pairs[i]) : "r"(biased), "r"(narrow_pair<f16>(zero, zero)));
  }
  return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

enum class Role { QUERY, KEY, VALUE };

// IS_COPY says that the source already is aligned vectors of the type Held. If it IS_TRANSPOSED, its rows are its fastest
// axis, so neighbouring threads take neighbouring rows to keep the loads coalesced.
template <Role ROLE, class Held, int TERMS, int ROWS, int COLUMNS, bool IS_COPY, bool IS_TRANSPOSED> struct Tile {
  using Element = Held;
  static constexpr int VECTOR = 16 / sizeof(Held), VECTORS = COLUMNS / VECTOR;
  // A pitch of an odd number of vectors keeps the rows of a fragment in different banks.
  static constexpr int PITCH = 16 * (VECTORS | 1), TERM_BYTES = ROWS * PITCH, BYTES = TERMS * TERM_BYTES;
  u8* start;

  // Keys are permuted within each 16, so that a lane's four scores belong to neighbouring keys.
  DEVICE static u32 slot(u32 row) {
    return ROLE == Role::QUERY ? row : (row & ~14u) | (row & 2) << 2 | (row & 12) >> 1;
  }

  // Loads the rows from `coord` on, and zeros for those from `end` on. Asynchronous copies are only started.
  template <class Source> DEVICE void load(const Source& source, const RowCoord<AXES, u32>& coord, u32 end) const {
    constexpr int PASSES = ceil_div(ROWS * VECTORS, THREADS),
                  IN_FLIGHT = IS_COPY ? PASSES : least(PASSES, sizeof(typename Source::Element) == 1 ? 8 : 4);
#pragma unroll 1
    for (int first = 0; first < PASSES; first += IN_FLIGHT) {
      auto for_own_vectors = [&](auto visit) {
#pragma unroll
        for (int pass = 0; pass < IN_FLIGHT; ++pass) {
          u32 vector = (first + pass) * THREADS + threadIdx.x, row = IS_TRANSPOSED ? vector % ROWS : vector / VECTORS,
              column = (IS_TRANSPOSED ? vector / ROWS : vector % VECTORS) * VECTOR;
          RowCoord<AXES, u32> from = coord;
          if ((from.along[AXES - 1] += row) >= end) from.columns = 0;
          if (ROWS * VECTORS % (IN_FLIGHT * THREADS) == 0 || (IS_TRANSPOSED ? column < COLUMNS : row < ROWS))
            visit(pass, from, column, start + slot(row) * PITCH + sizeof(Held) * column);
        }
      };
      if constexpr (IS_COPY) {
        for_own_vectors([&](int, const auto& from, u32 column, u8* to) {
          cp_async<16, true>(to, (const u8*)source.stored.at(from, column), column < from.columns);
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
    if constexpr (sizeof(T) == 1 && is_same<Held, f16>) {
      if (count >= VECTOR || count <= 0) {
        *(uint4*)to = count > 0 ? bytes_as_halves(held, zero_point) : uint4{};
        return;
      }
    }
    auto steps = [&](int index) { return sizeof(T) > 1 || index < count ? held.real(index, zero_point) : 0; };
    u32 terms[TERMS][4];
#pragma unroll
    for (int word = 0; word < 4; ++word) split_pair<Held>(steps(2 * word), steps(2 * word + 1), terms, word);
#pragma unroll
    for (int term = 0; term < TERMS; ++term) {
      const u32* words = terms[term];
      *(uint4*)(to + term * TERM_BYTES) = make_uint4(words[0], words[1], words[2], words[3]);
    }
  }

  // Loads the MMA tile at this row and column of tiles, in the layout of the operand that its role makes it. A tile is
  // 16 rows of 32 bytes, but of 8-bit values it is 32 rows of 16.
  DEVICE void fragments(int row, int column, u32 (&terms)[TERMS][4]) const {
    constexpr int TILE_ROWS = ROLE == Role::VALUE && sizeof(Held) == 1 ? 32 : 16, TILE_BYTES = 512 / TILE_ROWS;
    u32 lane = threadIdx.x % WARP, second = lane / 8 % 2, third = lane / 16;
    u32 down = ROLE == Role::KEY ? third : second, right = ROLE == Role::KEY ? second : third;
    if constexpr (TILE_ROWS == 32) down = lane / 8, right = 0;
    u32 own = shared_address(start) + (8 * down + lane % 8) * PITCH + 16 * right;
#pragma unroll
    for (int term = 0; term < TERMS; ++term) {
      u32 address = own + term * TERM_BYTES + row * TILE_ROWS * PITCH + column * TILE_BYTES, (&words)[4] = terms[term];
      if constexpr (ROLE == Role::VALUE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(address)
                     : "memory");
      } else {
        ldmatrix(words, address);
      }
    }
  }
};
