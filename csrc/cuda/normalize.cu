// Layer norm and RMS norm. A team of threads reads a row once and holds it in registers, as far as they go.
//
// Given: Epilogue and Source (their columns are the last axis), AXES (of the source's rows), Team, THREADS, WIDTH
// (which divides the columns), HELD (vectors in each thread), HOLDS_ROW and CENTRES.
// With FOLLOWER, the Epilogue of a pointwise problem that reads the result, that is stored too.
// With GATHERS_RANGE, the result's dynamic scale and zero point are.
#include "range.cuh"

struct Params {
  Epilogue epilogue;
  Source source;
#ifdef FOLLOWER
  FOLLOWER follower;
#endif
  Divisor extents[AXES];
  f32 epsilon, share;
#ifdef GATHERS_RANGE
  RangeResults range;
#endif
};

extern "C" __global__ UNSPILLED_BOUNDS(THREADS) void normalize(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  constexpr int STEP = Team::MEMBERS * WIDTH;
  const Epilogue& epilogue = params.epilogue;
  let_next_kernel_start();

  Index row = Team::number<Index>(), first = Team::member() * WIDTH;
  Epilogue::Row place = epilogue.place(row);
  Place<AXES, Index> from{{}, place.columns};
  unravel(row, params.extents, from.along);
  wait_for_previous_kernel();

  Source::Fetched<WIDTH> held[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) held[i] = params.source.fetch<WIDTH>(from, first + i * STEP);

  auto for_vectors_not_held = [&](auto visit) {
    if constexpr (!HOLDS_ROW) {
      for (Index column = first + HELD * STEP; column < place.columns; column += STEP)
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
      if (first + i * STEP < place.columns) add(first + i * STEP, held[i]);
    for_vectors_not_held(add);
    Team::combine(sum, [](f32 a, f32 b) { return a + b; });
    return sum[0] * params.share;
  };
  f32 middle = CENTRES ? mean([](f32 x) { return x; }) : 0;
  f32 factor = rsqrtf(mean([&](f32 x) { return (x - middle) * (x - middle); }) + params.epsilon);

  auto compute = [&](Index column, const Source::Fetched<WIDTH>& fetched) {
    f32 values[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = (params.source.number<f32>(fetched, i) - middle) * factor;
    return epilogue.compute(epilogue.fetch<WIDTH>(place, column), values);
  };
  Range seen;
  auto store = [&](Index column, const Epilogue::Results<WIDTH>& results) {
    seen.store(epilogue, place, column, results);
#ifdef FOLLOWER
    f32 values[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = results.real(i, 0);
    params.follower.finish<WIDTH>(params.follower.place(row), column, values);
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
  params.range.report_block(seen);
#endif
}
