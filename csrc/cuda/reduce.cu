// Reductions. A team of threads shares the terms of WIDTH neighbouring results, or of one if COLUMNS_REDUCE.
//
// Given: Epilogue, Source (its rows run over KEPT axes, then REDUCED ones), Fold, Team, TAKE, THREADS, WIDTH,
// BATCH (loads in flight) and COLUMNS_REDUCE. WIDTH divides the columns.

struct Params {
  Epilogue epilogue;
  Source source;
  Divisor kept[KEPT], reduced[REDUCED], vectors_in_row;
  // A term is a vector of WIDTH columns.
  u64 terms;
  // What makes a mean of the sum, or 1.
  f32 factor;
};

extern "C" __global__ __launch_bounds__(THREADS) void reduce(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  using Number = Epilogue::Number;
  constexpr int RESULTS = COLUMNS_REDUCE ? 1 : WIDTH;
  const Epilogue& epilogue = params.epilogue;
  let_next_kernel_start();

  Index row = Team::number<Index>(), column = COLUMNS_REDUCE ? 0 : params.vectors_in_row.peel(row) * WIDTH;
  Epilogue::Row place = epilogue.place(row);
  Place<KEPT + REDUCED, Index> from;
  unravel(row, params.kept, from.along);
  Index terms = place.columns ? params.terms : 0;
  wait_for_previous_kernel();

  Fold fold;
#pragma unroll 1
  for (Index first = Team::member(); first < terms; first += BATCH * Team::MEMBERS) {
    Source::Fetched<WIDTH> fetched[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      Index term = first + i * Team::MEMBERS;
      Index present = term < terms ? WIDTH : 0;
      Index from_column = COLUMNS_REDUCE ? params.vectors_in_row.peel(term) * WIDTH : column;
      from.columns = from_column + present;
      unravel(term, params.reduced, from.along + KEPT);
      fetched[i] = params.source.fetch<WIDTH>(from, from_column);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + i * Team::MEMBERS < terms) fold.add(params.source, fetched[i]);
  }
  Team::combine(fold.parts, [](auto a, auto b) { return Fold::merge(a, b); });
  if (Team::member() != 0) return;

  Number values[WIDTH], results[RESULTS];
  fold.finish(params.source, terms, values);
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) results[i % RESULTS] = i < RESULTS ? values[i] : take<TAKE>(results[0], values[i]);
  if constexpr (TAKE == Take::SUM && same<Number, f32>) {
#pragma unroll
    for (Number& result : results) result *= params.factor;
  }
  epilogue.finish<RESULTS>(place, column, results);
}
