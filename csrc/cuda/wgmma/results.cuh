// From a thread's accumulators to memory, through the shared epilogue.
#pragma once
#include "range.cuh"
#include "wgmma/schedule.cuh"

// `warp` is the warp's place in its team.
DEVICE u32 first_row_of(int warp) { return warp / 4 * SLABS * SLAB_ROWS + warp % 4 * 16; }

// A thread's results of one tile. They take registers only if another layer reads them.
template <class L> using Held = typename L::Epilogue::template Results<L::COLUMNS / 4>[THREAD_ROWS];

// A thread's rows of a tile. The four threads of a quad share them.
template <class L> struct Rows {
  const typename L::Epilogue& epilogue;
  typename L::Epilogue::Row places[THREAD_ROWS];
  int borders[THREAD_ROWS];
  u32 first_column;

  DEVICE Rows(const typename L::Epilogue& epilogue, Tile tile, int warp, bool wanted = true)
      : epilogue(epilogue), first_column(tile.column_tile * L::COLUMNS) {
    u32 first = tile.first_position + first_row_of(warp) + threadIdx.x % WARP / 4;
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) {
      u32 position = first + row / 2 * SLAB_ROWS + row % 2 * 8;
      Pixel<L> pixel(position);
      u32 index = PATCH ? pixel.row() : position;
      places[row] = epilogue.place(index, wanted && pixel.is_result() && index < u32(epilogue.rows));
      borders[row] = L::BORDERS > 1 ? pixel.border() : 0;
    }
  }

  DEVICE void prefetch() const {
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row)
      epilogue.template prefetch<L::COLUMNS, 4>(places[row], first_column, threadIdx.x % 4);
  }
};

// The tile's columns from FIRST on, block by block. The weights are ordered so that a thread's accumulators
// in a block are RUN neighbouring columns; see `column_order` in templates/sums.rs.
template <class L, int FIRST = 0, bool IS_PAST_END = FIRST == L::COLUMNS> struct Columns {
  using Epilogue = typename L::Epilogue;
  static constexpr int LEFT = L::COLUMNS - FIRST;
  static constexpr int BLOCK = least(L::WIDEST_BLOCK, LEFT >= 64 ? 64 : LEFT >= 32 ? 32 : 16), RUN = BLOCK / 4;

  typename Epilogue::template Fetched<RUN> fetched[THREAD_ROWS];
  Columns<L, FIRST + BLOCK> rest;

  DEVICE static u32 column(const Rows<L>& rows) { return rows.first_column + threadIdx.x % 4 * RUN; }

  // Starts the loads of the blocks that begin in [FROM, TO).
  template <int FROM = 0, int TO = L::LOOKAHEAD> DEVICE void fetch(const Rows<L>& rows) {
    if constexpr (FROM <= FIRST && FIRST < TO) {
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row)
        fetched[row] = rows.epilogue.template fetch<RUN>(rows.places[row], column(rows), FIRST);
    }
    rest.template fetch<FROM, TO>(rows);
  }

  // The loads run LOOKAHEAD columns ahead. One of them may be FORWARDED over by the `earlier` layer.
  template <class Earlier>
  DEVICE void finish(const Rows<L>& rows, const Sums<L>& sums, u32 constants, u32 zero_point, const Earlier& earlier,
                     Held<L>& held, Range& seen) {
    fetch<FIRST + L::LOOKAHEAD, FIRST + BLOCK + L::LOOKAHEAD>(rows);
#pragma unroll
    for (int first = 0; first < RUN; first += 4) {
      constexpr int ARRAY_BYTES = 4 * L::COLUMNS;
      u32 at = constants + 4 * (FIRST + 4 * first + threadIdx.x % 4 * 4);
      float4 scales = read_shared<float4>(at), offsets = read_shared<float4>(at + ARRAY_BYTES);
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row) {
        uint4 minus_weights = L::BORDERS ? read_shared<uint4>(at + (2 + rows.borders[row]) * ARRAY_BYTES) : uint4{};
        typename Epilogue::Number values[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          u32 raw = sums[row / 2][FIRST / 2 + (first + i) / 2 * 4 + row % 2 * 2 + i % 2];
          s32 sum = raw + zero_point * (&minus_weights.x)[i];
          values[i] = first_value<typename Epilogue::Number>(sum, (&scales.x)[i], (&offsets.x)[i]);
        }
        if constexpr (L::FORWARDED >= 0) item<L::FORWARDED>(fetched[row]) = earlier[row].template part<RUN>(FIRST / 4);
        auto four = rows.epilogue.compute(fetched[row], values, first);
        // Otherwise the chain moves down to the store's branch, and its inputs wait in registers.
#pragma unroll
        for (u32& word : four.words) pin(word);
        held[row].put(FIRST / 4 + first, four);
      }
    }
#pragma unroll
    for (int row = 0; row < THREAD_ROWS * L::IS_STORED; ++row)
      seen.store(rows.epilogue, rows.places[row], column(rows), held[row].template part<RUN>(FIRST / 4), FIRST);
    rest.finish(rows, sums, constants, zero_point, earlier, held, seen);
  }
};

template <class L, int FIRST> struct Columns<L, FIRST, true> {
  template <int, int> DEVICE void fetch(const Rows<L>&) {}
  template <class... Arguments> DEVICE void finish(const Arguments&...) {}
};
