// Takes a thread's accumulators to the epilogue: finds their rows and columns, subtracts zero points, and scales them.
#pragma once
#include "mma/main_loop.cuh"

using Index = Epilogue::Index;

// The column of a tile that a line of its weights is loaded from. This permutation gives each thread THREAD_COLUMNS
// neighbouring columns, where the instruction's own layout would give it two.
DEVICE u32 column_of_line(u32 line) {
  u32 within = line % (4 * THREAD_COLUMNS);
  return line - within + within % 8 / 2 * THREAD_COLUMNS + within / 8 * 2 + within % 2;
}

// A thread's part of a tile. Its rows and columns count from the start of the group.
struct TileEpilogue {
  static constexpr int ROWS = 2 * MMAS_M, COLUMNS = 2 * MMAS_N;

  const Params& params;
  Index group, first_row, first_column;

  DEVICE TileEpilogue(const Params& params, const Tile& tile)
      : params(params),
        group(tile.group),
        first_row(tile.row + warp_row() + threadIdx.x % WARP / 4),
        first_column(tile.column + warp_column() + threadIdx.x % 4 * THREAD_COLUMNS) {}

  DEVICE Index row(int i) const { return first_row + 8 * i; }
  DEVICE Index column(int j) const {
    return first_column + j / THREAD_COLUMNS * 4 * THREAD_COLUMNS + j % THREAD_COLUMNS;
  }

  // A convolution's groups lie side by side in the result, and a batch's matrices below each other.
  DEVICE Index group_column() const { return SPLITS_COLUMNS ? group * Index(params.columns) : 0; }

  DEVICE Epilogue::Row coord(int i) const {
    Index rows = params.rows;
    Epilogue::Row coord = params.epilogue.coord((SPLITS_COLUMNS ? 0 : group * rows) + row(i), row(i) < rows);
    if constexpr (SPLITS_COLUMNS) coord.columns = least(coord.columns, group_column() + Index(params.columns));
    return coord;
  }

  template <class T> DEVICE Packet<T, WIDTH> read_columns(const T* table, int j) const {
    constexpr int STEP = least(WIDTH, 4);
    Packet<T, WIDTH> packet;
#pragma unroll
    for (int k = 0; k < WIDTH; k += STEP) packet.template read<STEP>(k, table + group_column() + column(j) + k);
    return packet;
  }

  // Accumulators start at their column's correction for a zero point that is known in advance.
  DEVICE Accumulators initial_accumulators() const {
    Accumulators acc{};
    if constexpr (HAS_CORRECTIONS) {
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j) {
        s32 correction = read_columns(params.corrections, j / WIDTH * WIDTH).words[j % WIDTH];
#pragma unroll
        for (int i = 0; i < ROWS; ++i) acc.products[i / 2][j / 2][i % 2 * 2 + j % 2] = correction;
      }
    }
    return acc;
  }

  DEVICE void prefetch() const {
    Index column = group_column() + first_column - threadIdx.x % 4 * THREAD_COLUMNS;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) params.epilogue.prefetch<WARP_N, 4>(coord(i), column, threadIdx.x % 4);
  }

  // With zero points `p` and `q`, the sum of `(a - p) * (b - q)` is that of `a * b`, less `p` times that of `b`,
  // less `q` times that of `a - p`. The terms may wrap, since the total fits.
  DEVICE void subtract_zero_points(Accumulators& acc) const {
    u32 weights_zero_points[COLUMNS];
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j)
      weights_zero_points[j] = SUMS_ROWS ? params.weights.zero_point(params.weights_line(group, column(j))) : 0;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      u32 zero_point = SUMS_COLUMNS ? params.source.zero_point(params.source_line(group, row(i))) : 0;
      u32 row_sum = acc.of_rows[i / 2][i % 2 * 2] - params.source.depth * zero_point;
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j) {
        s32& sum = acc.products[i / 2][j / 2][i % 2 * 2 + j % 2];
        sum = sum - zero_point * acc.of_columns[j / 2][j % 2] - weights_zero_points[j] * row_sum;
      }
    }
  }

  // The chain's loads for FETCHED_ROWS rows are in flight before the first is used.
  DEVICE void finish(const Accumulators& acc) const {
    const Epilogue& epilogue = params.epilogue;
#pragma unroll
    for (int j = 0; j < COLUMNS; j += WIDTH) {
      Index at = group_column() + column(j);
      auto scales = read_columns(params.scales, j), offsets = read_columns(params.offsets, j);
#pragma unroll
      for (int first = 0; first < ROWS; first += FETCHED_ROWS) {
        Epilogue::Fetched<WIDTH> fetched[FETCHED_ROWS];
#pragma unroll
        for (int i = 0; i < FETCHED_ROWS; ++i) fetched[i] = epilogue.fetch<WIDTH>(coord(first + i), at);
#pragma unroll
        for (int i = first; i < first + FETCHED_ROWS; ++i) {
          Epilogue::Number values[WIDTH];
#pragma unroll
          for (int k = 0; k < WIDTH; ++k) {
            s32 sum = acc.products[i / 2][(j + k) / 2][i % 2 * 2 + (j + k) % 2];
            values[k] = scale_accumulator<Epilogue::Number, IS_FLOAT>(sum, scales.real(k, 0), offsets.real(k, 0));
          }
#ifdef HAS_SHUFFLE
          ShuffledStores{params.shuffle}.store(epilogue, coord(i), at, epilogue.compute(fetched[i - first], values));
#else
          epilogue.finish<WIDTH>(coord(i), at, fetched[i - first], values);
#endif
        }
      }
    }
  }
};
