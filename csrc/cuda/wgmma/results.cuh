// From a thread's accumulators to memory, through the shared epilogue.
#pragma once
#include "wgmma/schedule.cuh"

constexpr int THREAD_ROWS = 2 * SLABS;

// A thread's rows of a tile. The four threads of a quad share them.
struct Rows {
  Epilogue::Row places[THREAD_ROWS];
  int borders[THREAD_ROWS];
  u32 first_column;

  // `warp` is the warp's place in its team.
  DEVICE static u32 first_of_warp(int warp) { return warp / 4 * SLABS * SLAB_ROWS + warp % 4 * 16; }

  DEVICE Rows(const Epilogue& epilogue, Tile tile, int warp, bool wanted) : first_column(tile.column_tile * TILE_N) {
    u32 first = tile.first_position + first_of_warp(warp) + threadIdx.x % WARP / 4;
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) {
      u32 position = first + row / 2 * SLAB_ROWS + row % 2 * 8;
      Pixel pixel(position);
      u32 index = PATCH ? pixel.row() : position;
      places[row] = epilogue.place(index, wanted && pixel.is_result() && index < u32(epilogue.rows));
      borders[row] = BORDERS > 1 ? pixel.border() : 0;
    }
  }

  DEVICE void prefetch(const Epilogue& epilogue) const {
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) epilogue.prefetch<TILE_N, 4>(places[row], first_column, threadIdx.x % 4);
  }
};

// The tile's columns from FIRST on, block by block. The weights are ordered so that a thread's accumulators
// in a block are RUN neighbouring columns; see `column_order` in templates/sums.rs.
template <int FIRST = 0> struct Columns {
  static constexpr int LEFT = TILE_N - FIRST, BLOCK = least(WIDEST_BLOCK, LEFT >= 64 ? 64 : LEFT >= 32 ? 32 : 16);
  static constexpr int RUN = BLOCK / 4;

  Epilogue::Fetched<RUN> fetched[THREAD_ROWS];
  Columns<FIRST + BLOCK> rest;

  DEVICE static u32 column(const Rows& rows) { return rows.first_column + threadIdx.x % 4 * RUN; }

  // Starts the loads of the blocks that begin in [FROM, TO).
  template <int FROM, int TO> DEVICE void fetch(const Epilogue& epilogue, const Rows& rows) {
    if constexpr (FROM <= FIRST && FIRST < TO) {
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row) fetched[row] = epilogue.fetch<RUN>(rows.places[row], column(rows), FIRST);
    }
    rest.template fetch<FROM, TO>(epilogue, rows);
  }

  // The loads run LOOKAHEAD columns ahead, as far as there are registers for them.
  DEVICE void finish(const Epilogue& epilogue, const Rows& rows, const Sums& sums, u32 constants, u32 zero_point) {
    fetch<FIRST + LOOKAHEAD, FIRST + BLOCK + LOOKAHEAD>(epilogue, rows);
    Epilogue::Results<RUN> results[THREAD_ROWS];
#pragma unroll
    for (int first = 0; first < RUN; first += 4) {
      u32 at = constants + 4 * (FIRST + 4 * first);
      float4 scales = read_shared<float4>(at), offsets = read_shared<float4>(at + 4 * TILE_N);
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row) {
        uint4 minus_weights = BORDERS ? read_shared<uint4>(at + (2 + rows.borders[row]) * 4 * TILE_N) : uint4{};
        Epilogue::Number values[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          u32 raw = sums[row / 2][FIRST / 2 + (first + i) / 2 * 4 + row % 2 * 2 + i % 2];
          s32 sum = raw + zero_point * (&minus_weights.x)[i];
          if constexpr (same<Epilogue::Number, s64>) values[i] = sum;
          else values[i] = fmaf(f32(sum), (&scales.x)[i], (&offsets.x)[i]);
        }
        auto four = epilogue.compute(fetched[row], values, first);
        // Otherwise the chain moves down to the store's branch, and its inputs wait in registers.
#pragma unroll
        for (u32& word : four.words) pin(word);
        results[row].put(first, four);
      }
    }
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) epilogue.store(rows.places[row], column(rows), results[row], FIRST);
    rest.finish(epilogue, rows, sums, constants, zero_point);
  }
};

template <> struct Columns<TILE_N> {
  template <int, int> DEVICE void fetch(const Epilogue&, const Rows&) {}
  DEVICE void finish(const Epilogue&, const Rows&, const Sums&, u32, u32) {}
};
