// From a thread's accumulators to memory, through the shared epilogue.
#pragma once
#include "range.cuh"
#include "wgmma/scheduler.cuh"

// The first of a warp's rows within the tile. `warp` counts within the consumer.
DEVICE u32 first_row_of(int warp) { return warp / 4 * MMAS_M * WGMMA_M + warp % 4 * 16; }

// A thread's results of one tile. They take registers only if another layer reads them.
template <class L> using ResultFragment = typename L::Epilogue::template Results<L::COLUMNS / 4>[THREAD_ROWS];

DEVICE Packet<f32, 4> read_shared_four(u32 address) {
  const uint4 words = read_shared<uint4>(address);
  return {{words.x, words.y, words.z, words.w}};
}

// A thread's rows of a tile. The four threads of a quad share them. Rows that are not `wanted`, because another block
// finishes them, are neither read nor written.
template <class L> struct Rows {
  const typename L::Epilogue& epilogue;
  typename L::Epilogue::Row coords[THREAD_ROWS];
  int borders[THREAD_ROWS];
  u32 first_column;

  DEVICE Rows(const typename L::Epilogue& epilogue, Tile tile, int warp, bool wanted = true)
      : epilogue(epilogue), first_column(tile.column_tile * L::COLUMNS) {
    u32 first = tile.first_position + first_row_of(warp) + threadIdx.x % WARP / 4;
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) {
      u32 position = first + row / 2 * WGMMA_M + row % 2 * 8;
      Pixel<L> pixel(position);
      u32 index = PATCH ? pixel.row() : position;
      coords[row] = epilogue.coord(index, wanted && pixel.is_result() && index < u32(epilogue.rows));
      borders[row] = L::BORDERS > 1 ? pixel.border() : 0;
    }
  }

  DEVICE void prefetch() const {
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row)
      epilogue.template prefetch<L::COLUMNS, 4>(coords[row], first_column, threadIdx.x % 4);
  }
};

// The tile's columns from FIRST on, as a list of blocks that are finished one after another. The weights are permuted
// so that a thread's accumulators in a block are THREAD_COLUMNS neighbouring columns, which it stores as one vector.
// See `column_order` in templates/product.rs.
template <class L, int FIRST = 0, bool IS_PAST_END = FIRST == L::COLUMNS> struct Columns {
  using Epilogue = typename L::Epilogue;
  static constexpr int LEFT = L::COLUMNS - FIRST;
  static constexpr int BLOCK = least(L::MAX_BLOCK, LEFT >= 64 ? 64 : LEFT >= 32 ? 32 : 16), THREAD_COLUMNS = BLOCK / 4;

  typename Epilogue::template Fetched<THREAD_COLUMNS> fetched[THREAD_ROWS];
  Columns<L, FIRST + BLOCK> rest;

  DEVICE static u32 column(const Rows<L>& rows) { return rows.first_column + threadIdx.x % 4 * THREAD_COLUMNS; }

  // Starts the chain's loads from global memory, for the blocks that begin in the columns [FROM, TO).
  template <int FROM = 0, int TO = L::LOOKAHEAD> DEVICE void fetch(const Rows<L>& rows) {
    if constexpr (FROM <= FIRST && FIRST < TO) {
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row)
        fetched[row] = rows.epilogue.template fetch<THREAD_COLUMNS>(rows.coords[row], column(rows), FIRST);
    }
    rest.template fetch<FROM, TO>(rows);
  }

  // Finishes this block and the rest. The chain's loads run LOOKAHEAD columns ahead. One of them may instead be
  // FORWARDED from the `earlier` layer's results.
  template <class Earlier, class Stores>
  DEVICE void finish(const Rows<L>& rows, const Accumulators<L>& acc, u32 constants, u32 zero_point,
                     const Earlier& earlier, ResultFragment<L>& results, Stores&& stores) {
    fetch<FIRST + L::LOOKAHEAD, FIRST + BLOCK + L::LOOKAHEAD>(rows);
#pragma unroll
    for (int first = 0; first < THREAD_COLUMNS; first += 4) {
      constexpr int ARRAY_BYTES = 4 * L::COLUMNS;
      u32 at = constants + 4 * (FIRST + 4 * first + threadIdx.x % 4 * 4);
      float4 scales = read_shared<float4>(at), offsets = read_shared<float4>(at + ARRAY_BYTES);
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row) {
        uint4 minus_weights = L::BORDERS ? read_shared<uint4>(at + (2 + rows.borders[row]) * ARRAY_BYTES) : uint4{};
        typename Epilogue::Number values[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          u32 raw = acc[row / 2][FIRST / 2 + (first + i) / 2 * 4 + row % 2 * 2 + i % 2];
          s32 sum = raw + zero_point * (&minus_weights.x)[i];
          values[i] = scale_accumulator<typename Epilogue::Number, IS_FLOAT>(sum, (&scales.x)[i], (&offsets.x)[i]);
        }
        if constexpr (L::FORWARDED >= 0)
          get<L::FORWARDED>(fetched[row]) = earlier[row].template part<THREAD_COLUMNS>(FIRST / 4);
        // The chain's constants by column came with the weights, and follow the sums of weights in shared memory.
        u32 array = 2 + L::BORDERS;
        static_for<Epilogue::LOADS>([&](auto load) {
          if constexpr (has_bit(L::COLUMN_LOADS, decltype(load)::value))
            get<decltype(load)::value>(fetched[row]).put(first, read_shared_four(at + array++ * ARRAY_BYTES));
        });
        auto four = rows.epilogue.compute(fetched[row], values, first);
        // Without this fence the compiler sinks the chain into the store's branch, and keeps its inputs in registers
        // until then.
#pragma unroll
        for (u32& word : four.words) fence_operand(word);
        results[row].put(FIRST / 4 + first, four);
      }
    }
#pragma unroll
    for (int row = 0; row < THREAD_ROWS * L::IS_STORED; ++row)
      stores.store(rows.epilogue, rows.coords[row], column(rows), results[row].template part<THREAD_COLUMNS>(FIRST / 4),
                   FIRST);
    rest.finish(rows, acc, constants, zero_point, earlier, results, stores);
  }
};

template <class L, int FIRST> struct Columns<L, FIRST, true> {
  template <int, int> DEVICE void fetch(const Rows<L>&) {}
  template <class... Arguments> DEVICE void finish(const Arguments&...) {}
};
