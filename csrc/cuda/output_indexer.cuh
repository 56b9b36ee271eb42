// The frame of the kernels that move data (gather, concat, resample and bilinear). Each thread makes one vector of the result,
// from its position along every axis.
#pragma once
#include "source.cuh"

// ROW_RUN neighbouring threads take neighbouring rows. Or else a thread takes RUN neighbouring positions of the last row
// axis in turn.
template <class Epilogue, int AXES, int THREADS, int WIDTH, int ROW_RUN, int RUN> struct OutputIndexerOf {
  using Index = typename Epilogue::Index;

  Epilogue epilogue;
  FastDivmod extents[AXES], vectors_in_row, runs_in_line;

  // `make(at, values)` supplies the chain's first values. `at` is the position along each row axis, and then the
  // column. In a run it also gets whether this is the first position. That parameter needs a default, since NVRTC 12.1
  // checks the call that `if constexpr` discards.
  template <class Make> DEVICE void run(Make make) const {
    pdl_launch_dependents();
    Index row = (Index(blockIdx.x) * THREADS + threadIdx.x) / ROW_RUN, at[AXES + 1];
    at[AXES] = vectors_in_row.divmod(row) * WIDTH;
    [[maybe_unused]] Index left = 1;
    if constexpr (RUN > 1) {
      const Index length = extents[AXES - 1].value, first = runs_in_line.divmod(row) * RUN;
      row = row * length + first, left = least<Index>(length - first, RUN);
    } else {
      row = row * ROW_RUN + threadIdx.x % ROW_RUN;
    }
    unravel(row, extents, at);
    const typename Epilogue::Row start = epilogue.coord(row);
    pdl_wait();
    if (start.columns == 0) return;

    auto finish = [&](const typename Epilogue::Row& coord, auto is_first) {
      auto fetched = epilogue.template fetch<WIDTH>(coord, at[AXES]);
      typename Epilogue::Number values[WIDTH] = {};
      if constexpr (RUN > 1) make(at, values, is_first);
      else make(at, values);
      epilogue.template finish<WIDTH>(coord, at[AXES], fetched, values);
    };
    finish(start, Int<true>());
    if constexpr (RUN > 1) {
#pragma unroll 1
      for (Index step = 1; step < left; ++step) ++at[AXES - 1], finish(epilogue.coord(row + step, true), Int<false>());
    }
  }

  // Reads the vector at such a position from a source with this many `columns`.
  template <class Source, class Number, int COUNT>
  DEVICE static void read(const Source& source, const Index (&at)[AXES + 1], Index columns, Number (&values)[COUNT]) {
    RowCoord<AXES, Index> coord{{}, columns};
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) coord.along[axis] = at[axis];
    source.read(coord, at[AXES], values);
  }
};
