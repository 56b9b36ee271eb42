// For kernels whose threads each make one vector of the result, and need its position along every axis.
#pragma once
#include "source.cuh"

template <class Epilogue, int AXES, int THREADS, int WIDTH> struct WalkOf {
  using Index = typename Epilogue::Index;

  Epilogue epilogue;
  Divisor extents[AXES], vectors_in_row;

  // `make(at, values)` gives the first values at a position along the rows' axes and then the columns.
  template <class Make> DEVICE void run(Make make) const {
    let_next_kernel_start();
    Index row = Index(blockIdx.x) * THREADS + threadIdx.x, at[AXES + 1];
    at[AXES] = vectors_in_row.peel(row) * WIDTH;
    unravel(row, extents, at);
    typename Epilogue::Row place = epilogue.place(row);
    wait_for_previous_kernel();
    if (place.columns == 0) return;

    auto fetched = epilogue.template fetch<WIDTH>(place, at[AXES]);
    typename Epilogue::Number values[WIDTH] = {};
    make(at, values);
    epilogue.template finish<WIDTH>(place, at[AXES], fetched, values);
  }

  // Reads a source that has `columns` at such a position.
  template <class Source, class Number, int COUNT>
  DEVICE static void read(const Source& source, const Index (&at)[AXES + 1], Index columns, Number (&values)[COUNT]) {
    Place<AXES, Index> place{{}, columns};
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) place.along[axis] = at[axis];
    source.read(place, at[AXES], values);
  }
};
