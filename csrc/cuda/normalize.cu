// Layer norm and RMS norm, and the quantization of each row with a scale of its own. A thread group reads a row once and
// keeps it in registers. What does not fit goes to shared memory, or else is read again.
//
// The host defines ThreadGroup, THREADS, WIDTH, AXES (of the source's rows), and:
//   Epilogue, Source  Their columns are the normalized axis.
//   PEELS             True if WIDTH does not divide the columns. The rows then lie end to end, and the elements before
//                     a row's first aligned vector and after its last are peeled off, one for a thread.
//   HELD, HOLDS_ROW   The vectors that each thread keeps, and whether that covers the row.
//   STAGES_ROW        Whether shared memory holds the other vectors, after the reduction's own.
//   NORMALIZES        False if the rows are only quantized. SUBTRACTS_MEAN is true for layer norm.
//   STORES_NORM       False if only the auxiliary output needs the norm's result.
//   HAS_AUX_OUTPUT    Optional. AuxOutput is a pointwise problem that reads the result, such as its quantization.
//   SCALE_LOAD        Optional. RowScale turns the largest magnitude in a row of the result into this load of the
//                     auxiliary output's. The kernel also stores it if it STORES_SCALE.
//   GATHERS_RANGE     Optional. The kernel also reports the result's range; see range.cuh.
//   HAS_GATHER        Optional. The result's rows are reordered: row `i` of Gathered is the norm of row `source_rows[i]`.
#include "range.cuh"

struct Params {
  Epilogue epilogue;
  Source source;
#ifdef HAS_AUX_OUTPUT
  AuxOutput aux_output;
#endif
#ifdef SCALE_LOAD
  RowScale row_scale;
#endif
  FastDivmod extents[AXES];
  f32 epsilon, reciprocal;
#ifdef GATHERS_RANGE
  Range* reports;
#endif
#ifdef HAS_GATHER
  Gathered gathered;
  const u32* source_rows;
#endif
};

extern "C" __global__ LAUNCH_BOUNDS(THREADS) void normalize(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  constexpr int STEP = ThreadGroup::SIZE * WIDTH;
  const Epilogue& epilogue = params.epilogue;
  pdl_launch_dependents();

  Index row = ThreadGroup::number<Index>(), first = ThreadGroup::rank() * WIDTH;
#ifdef HAS_GATHER
  const Gathered::Row gathered_coord = params.gathered.coord(row);
  if (gathered_coord.columns > 0) row = params.source_rows[row];
#endif
  Epilogue::Row coord = epilogue.coord(row);
  RowCoord<AXES, Index> from{{}, coord.columns};
  unravel(row, params.extents, from.along);
  Epilogue::Row whole = coord;
  Index peeled = 0;
  if (PEELS && coord.columns > 0) {
    const Index head = -(row * coord.columns) % WIDTH, body = (coord.columns - head) / WIDTH * WIDTH;
    peeled = ThreadGroup::rank() + (ThreadGroup::rank() < head ? 0 : body);
    first += head, coord.columns = head + body;
  }
  const bool has_peeled = PEELS && peeled < whole.columns;
  pdl_wait();

  Source::Fetched<1> edge{};
  if (has_peeled) edge = params.source.fetch<1>(from, peeled);
  from.columns = coord.columns;
  Source::Fetched<WIDTH> held[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) held[i] = params.source.fetch<WIDTH>(from, first + i * STEP);

  // Each thread stages only its own vectors, so no barrier is needed.
  extern __shared__ __align__(16) f32 norm_memory[];
  auto staged = [&](Index column) {
    return (Source::Element*)(norm_memory + THREADS) + ((column / STEP - HELD) * THREADS + threadIdx.x) * WIDTH;
  };
  auto for_vectors_after = [&](bool is_staged, auto visit) {
#pragma unroll 1
    for (Index start = first + HELD * STEP; !HOLDS_ROW && start < coord.columns; start += HELD * STEP) {
      Source::Fetched<WIDTH> batch[HELD];
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const Index column = start + i * STEP;
        batch[i] = params.source.fetch<WIDTH>(from, column);
        if (is_staged) batch[i].stored.read<WIDTH>(0, staged(column < coord.columns ? column : start));
      }
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        if (start + i * STEP < coord.columns) visit(start + i * STEP, batch[i]);
    }
  };
  if constexpr (STAGES_ROW)
    for_vectors_after(false,
                      [&](Index at, const Source::Fetched<WIDTH>& own) { own.stored.write<WIDTH>(0, staged(at)); });
  auto for_vectors_not_held = [&](auto visit) { for_vectors_after(STAGES_ROW, visit); };
  auto mean = [&](auto term) {
    f32 sum[] = {has_peeled ? term(params.source.number<f32>(edge, 0)) : 0};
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

  [[maybe_unused]] StoredRange seen;
  auto store = [&](Index column, const Epilogue::Results<WIDTH>& vector) {
#ifdef HAS_GATHER
    if constexpr (STORES_NORM) params.gathered.store(gathered_coord, column, vector);
#else
    if constexpr (STORES_NORM) seen.store(epilogue, coord, column, vector);
#endif
#ifdef HAS_AUX_OUTPUT
    const AuxOutput::Row aux_coord = params.aux_output.coord(row);
    auto fetched = params.aux_output.fetch<WIDTH>(aux_coord, column);
#ifdef SCALE_LOAD
    get<SCALE_LOAD>(fetched) = scale;
#endif
    params.aux_output.finish_from(aux_coord, column, fetched, vector);
#endif
  };
#pragma unroll
  for (int i = 0; i < HELD; ++i) store(first + i * STEP, results[i]);
  for_vectors_not_held([&](Index column, const auto& fetched) { store(column, compute(column, fetched)); });
  if (has_peeled) {
    const f32 value[] = {(params.source.number<f32>(edge, 0) - row_mean) * factor};
    seen.store(epilogue, whole, peeled, epilogue.compute(epilogue.fetch<1>(whole, peeled), value));
  }
#ifdef GATHERS_RANGE
  seen.range().report_block(params.reports);
#endif
}
