// The frame of the kernels that move data (gather, concat and resample). Each thread makes one vector of the result,
// from its position along every axis.
#pragma once
#include "source.cuh"

// ROW_RUN neighbouring threads take neighbouring rows. Or else a thread takes RUN neighbouring rows in turn.
template <class Epilogue, int AXES, int THREADS, int WIDTH, int ROW_RUN, int RUN> struct OutputIndexerOf {
  using Index = typename Epilogue::Index;

  Epilogue epilogue;
  FastDivmod extents[AXES], vectors_in_row;

  // `make(at, values)` supplies the chain's first values. `at` is the position along each row axis, and then the
  // column.
  template <class Make> DEVICE void run(Make make) const {
    pdl_launch_dependents();
    Index row = (Index(blockIdx.x) * THREADS + threadIdx.x) / ROW_RUN, at[AXES + 1];
    at[AXES] = vectors_in_row.divmod(row) * WIDTH;
    row = row * ROW_RUN * RUN + threadIdx.x % ROW_RUN;
    unravel(row, extents, at);
    typename Epilogue::Row coord = epilogue.coord(row);
    pdl_wait();

#pragma unroll 1
    for (int step = 0; step < RUN && coord.columns > 0; ++step) {
      auto fetched = epilogue.template fetch<WIDTH>(coord, at[AXES]);
      typename Epilogue::Number values[WIDTH] = {};
      make(at, values);
      epilogue.template finish<WIDTH>(coord, at[AXES], fetched, values);
      unravel(++row, extents, at);
      coord = epilogue.coord(row);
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
