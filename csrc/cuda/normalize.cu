// Layer norm and RMS norm, and the quantization of each row with a scale of its own. A thread group reads a row once and
// keeps it in registers. It rereads only what does not fit.
//
// The host defines ThreadGroup, THREADS, WIDTH (which divides the columns), AXES (of the source's rows), and:
//   Epilogue, Source  Their columns are the normalized axis.
//   HELD, HOLDS_ROW   The vectors that each thread keeps, and whether that covers the row.
//   NORMALIZES        False if the rows are only quantized. SUBTRACTS_MEAN is true for layer norm.
//   STORES_NORM       False if only the follower needs the norm's result.
//   HAS_FOLLOWER      Optional. Follower is a pointwise problem that reads the result, such as its quantization.
//   SCALE_LOAD        Optional. RowScale turns the largest magnitude in a row of the result into this load of the
//                     follower's. The kernel also stores it if it STORES_SCALE.
//   GATHERS_RANGE     Optional. The kernel also reports the result's range; see range.cuh.
#include "range.cuh"

struct Params {
  Epilogue epilogue;
  Source source;
#ifdef HAS_FOLLOWER
  Follower follower;
#endif
#ifdef SCALE_LOAD
  RowScale row_scale;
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
  f32 factor = NORMALIZES ? rsqrtf(mean([&](f32 x) { return (x - row_mean) * (x - row_mean); }) + params.epsilon) : 1;

  auto compute = [&](Index column, const Source::Fetched<WIDTH>& fetched) {
    f32 values[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = (params.source.number<f32>(fetched, i) - row_mean) * factor;
    return epilogue.compute(epilogue.fetch<WIDTH>(coord, column), values);
  };
  // No store comes between the loads of the gains and biases, so they can all be in flight at once.
  Epilogue::Results<WIDTH> results[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) results[i] = compute(first + i * STEP, held[i]);

#ifdef SCALE_LOAD
  f32 largest[] = {0};
  auto raise = [&](const Epilogue::Results<WIDTH>& vector) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) largest[0] = real::max(largest[0], fabsf(vector.real(i, 0)));
  };
#pragma unroll
  for (int i = 0; i < HELD; ++i)
    if (first + i * STEP < coord.columns) raise(results[i]);
  for_vectors_not_held([&](Index column, const auto& fetched) { raise(compute(column, fetched)); });
  ThreadGroup::all_reduce(largest, [](f32 a, f32 b) { return real::max(a, b); });
  const RowScale::Row scale_coord = params.row_scale.coord(row);
  const auto scale = params.row_scale.compute(params.row_scale.fetch<1>(scale_coord, 0), largest);
  if (STORES_SCALE && first == 0) params.row_scale.store(scale_coord, 0, scale);
#endif

  StoredRange seen;
  auto store = [&](Index column, const Epilogue::Results<WIDTH>& vector) {
    if constexpr (STORES_NORM) seen.store(epilogue, coord, column, vector);
#ifdef HAS_FOLLOWER
    const Follower::Row follower_coord = params.follower.coord(row);
    auto fetched = params.follower.fetch<WIDTH>(follower_coord, column);
#ifdef SCALE_LOAD
    get<SCALE_LOAD>(fetched) = scale;
#endif
    params.follower.follow(follower_coord, column, fetched, vector);
#endif
  };
#pragma unroll
  for (int i = 0; i < HELD; ++i) store(first + i * STEP, results[i]);
  for_vectors_not_held([&](Index column, const auto& fetched) { store(column, compute(column, fetched)); });
#ifdef GATHERS_RANGE
  seen.range().report_block(params.reports);
#endif
}
