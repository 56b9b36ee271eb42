// Layer norm and RMS norm. A thread group reads a row once and keeps it in registers. It rereads only what does not
// fit.
//
// The host defines ThreadGroup, THREADS, WIDTH (which divides the columns), AXES (of the source's rows), and:
//   Epilogue, Source  Their columns are the normalized axis.
//   HELD, HOLDS_ROW   The vectors that each thread keeps, and whether that covers the row.
//   SUBTRACTS_MEAN    True for layer norm.
//   SECOND_EPILOGUE   Optional. A pointwise problem that reads the result, such as its quantization, and is stored too.
//   GATHERS_RANGE     Optional. The kernel also reports the result's range; see range.cuh.
#include "range.cuh"

struct Params {
  Epilogue epilogue;
  Source source;
#ifdef SECOND_EPILOGUE
  SECOND_EPILOGUE second;
#endif
  FastDivmod extents[AXES];
  f32 epsilon, reciprocal;
#ifdef GATHERS_RANGE
  Range* reports;
#endif
};

extern "C" __global__ LAUNCH_BOUNDS(THREADS) void normalize(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  constexpr int STEP = ThreadGroup::SIZE * WIDTH;
  const Epilogue& epilogue = params.epilogue;
  pdl_launch_dependents();

  Index row = ThreadGroup::number<Index>(), first = ThreadGroup::rank() * WIDTH;
  Epilogue::Row coord = epilogue.coord(row);
  RowCoord<AXES, Index> from{{}, coord.columns};
  unravel(row, params.extents, from.along);
  pdl_wait();

  Source::Fetched<WIDTH> held[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) held[i] = params.source.fetch<WIDTH>(from, first + i * STEP);

  auto for_vectors_not_held = [&](auto visit) {
    if constexpr (!HOLDS_ROW) {
      for (Index column = first + HELD * STEP; column < coord.columns; column += STEP)
        visit(column, params.source.fetch<WIDTH>(from, column));
    }
  };
  auto mean = [&](auto term) {
    f32 sum[] = {0};
    auto add = [&](Index, const Source::Fetched<WIDTH>& fetched) {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) sum[0] += term(params.source.number<f32>(fetched, i));
    };
#pragma unroll
    for (int i = 0; i < HELD; ++i)
      if (first + i * STEP < coord.columns) add(first + i * STEP, held[i]);
    for_vectors_not_held(add);
    ThreadGroup::all_reduce(sum, [](f32 a, f32 b) { return a + b; });
    return sum[0] * params.reciprocal;
  };
  f32 row_mean = SUBTRACTS_MEAN ? mean([](f32 x) { return x; }) : 0;
  f32 factor = rsqrtf(mean([&](f32 x) { return (x - row_mean) * (x - row_mean); }) + params.epsilon);

  auto compute = [&](Index column, const Source::Fetched<WIDTH>& fetched) {
    f32 values[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = (params.source.number<f32>(fetched, i) - row_mean) * factor;
    return epilogue.compute(epilogue.fetch<WIDTH>(coord, column), values);
  };
  StoredRange seen;
  auto store = [&](Index column, const Epilogue::Results<WIDTH>& results) {
    seen.store(epilogue, coord, column, results);
#ifdef SECOND_EPILOGUE
    f32 values[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = results.real(i, 0);
    params.second.finish<WIDTH>(params.second.coord(row), column, values);
#endif
  };
  // No store comes between the loads of the gains and biases, so they can all be in flight at once.
  Epilogue::Results<WIDTH> results[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) results[i] = compute(first + i * STEP, held[i]);
#pragma unroll
  for (int i = 0; i < HELD; ++i) store(first + i * STEP, results[i]);
  for_vectors_not_held([&](Index column, const auto& fetched) { store(column, compute(column, fetched)); });
#ifdef GATHERS_RANGE
  seen.range().report_block(params.reports);
#endif
}
