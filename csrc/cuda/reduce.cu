// Sum, mean, maximum and minimum. A thread group shares the terms of WIDTH neighbouring results, or of one result if
// the columns are reduced too. WIDTH divides the columns.
//
// The host defines Epilogue, Reducer, ThreadGroup, REDUCE_OP, what slices.cuh needs, and:
//   Source          Its rows run over KEPT axes and then over REDUCED axes.
//   COLUMNS_REDUCE  Whether the columns are a reduced axis.
//   BATCH           The loads that a thread has in flight.
#include "slices.cuh"

struct Params {
  Epilogue epilogue;
  Source source;
  FastDivmod kept[KEPT], reduced[REDUCED], vectors_in_row;
  Slices slices;
  // The number of vectors of WIDTH columns that a thread group reduces.
  u64 terms;
  // The reciprocal of the number of elements for a mean, and otherwise 1.
  f32 factor;
};

extern "C" __global__ __launch_bounds__(THREADS) void reduce(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  using Number = Epilogue::Number;
  constexpr int RESULTS = COLUMNS_REDUCE ? 1 : WIDTH;
  const Epilogue& epilogue = params.epilogue;
  pdl_launch_dependents();

  Index row = ThreadGroup::number<Index>(params.slices.block()),
        column = COLUMNS_REDUCE ? 0 : params.vectors_in_row.divmod(row) * WIDTH;
  Epilogue::Row coord = epilogue.coord(row);
  RowCoord<KEPT + REDUCED, Index> from;
  unravel(row, params.kept, from.along);
  Index terms = coord.columns ? params.terms : 0;
  pdl_wait();

  Reducer reducer;
  auto accumulate = [&] {
#pragma unroll 1
    for (Index first = params.slices.first_term(BATCH); first < terms; first += params.slices.step(BATCH)) {
      Source::Fetched<WIDTH> fetched[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        Index term = first + i * ThreadGroup::SIZE;
        Index present = term < terms ? WIDTH : 0;
        Index from_column = COLUMNS_REDUCE ? params.vectors_in_row.divmod(term) * WIDTH : column;
        from.columns = from_column + present;
        unravel(term, params.reduced, from.along + KEPT);
        fetched[i] = params.source.fetch<WIDTH>(from, from_column);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i * ThreadGroup::SIZE < terms) reducer.add(params.source, fetched[i]);
    }
  };
  auto merge = [](auto a, auto b) { return Reducer::merge(a, b); };
  if (!params.slices.reduce(0, reducer.parts, merge, accumulate) || ThreadGroup::rank() != 0) return;

  Number values[WIDTH], results[RESULTS];
  reducer.finish(params.source, terms, values);
#pragma unroll
  for (int i = 0; i < WIDTH; ++i)
    results[i % RESULTS] = i < RESULTS ? values[i] : reduce_pair<REDUCE_OP>(results[0], values[i]);
  if constexpr (REDUCE_OP == ReduceOp::SUM && is_same<Number, f32>) {
#pragma unroll
    for (Number& result : results) result *= params.factor;
  }
  epilogue.finish<RESULTS>(coord, column, results);
}
