// Layer norm and RMS norm along an axis that is not the fastest in memory, as in an instance norm of channels-last
// images. A thread group normalizes WIDTH neighbouring lines at once. It reads them for the mean, again for the variance,
// and again for the result.
//
// The host defines those, what slices.cuh needs, SUBTRACTS_MEAN, BATCH (the loads that a thread has in flight), and:
//   Epilogue, Source  Their columns are the fastest axis, which WIDTH divides. The source's rows run over AXES other
//                     axes, and then along the normalized one.
#include "slices.cuh"

struct Params {
  Epilogue epilogue;
  Source source;
  FastDivmod extents[AXES], vectors_in_row;
  Slices slices;
  u64 length, outer_rows;
  f32 epsilon, reciprocal;
};

extern "C" __global__ LAUNCH_BOUNDS(THREADS) void strided_norm(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  const Slices& slices = params.slices;
  pdl_launch_dependents();

  Index outer = ThreadGroup::number<Index>(slices.block());
  const Index column = params.vectors_in_row.divmod(outer) * WIDTH,
              length = outer < params.outer_rows ? params.length : 0;
  RowCoord<AXES + 1, Index> from;
  unravel(outer, params.extents, from.along);
  pdl_wait();

  // Calls `visit(position, values)` for each of the thread's positions along the normalized axis.
  auto for_each_vector = [&](auto visit) {
#pragma unroll 1
    for (Index first = slices.first_term(BATCH); first < length; first += slices.step(BATCH)) {
      Source::Fetched<WIDTH> fetched[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        from.along[AXES] = first + i * ThreadGroup::SIZE;
        from.columns = from.along[AXES] < length ? column + WIDTH : 0;
        fetched[i] = params.source.fetch<WIDTH>(from, column);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        f32 values[WIDTH];
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) values[j] = params.source.number<f32>(fetched[i], j);
        if (first + i * ThreadGroup::SIZE < length) visit(first + i * ThreadGroup::SIZE, values);
      }
    }
  };
  auto average = [&](u32 index, f32(&means)[WIDTH], auto term) {
    const bool goes_on = slices.reduce(
        index, means, [](f32 a, f32 b) { return a + b; },
        [&] {
          for_each_vector([&](Index, const f32(&values)[WIDTH]) {
#pragma unroll
            for (int j = 0; j < WIDTH; ++j) means[j] += term(values[j], j);
          });
        });
#pragma unroll
    for (f32& mean : means) mean *= params.reciprocal;
    return goes_on;
  };
  f32 means[WIDTH] = {}, factors[WIDTH] = {};
  if (SUBTRACTS_MEAN && !average(0, means, [](f32 x, int) { return x; })) return;
  if (!average(SUBTRACTS_MEAN, factors, [&](f32 x, int j) { return (x - means[j]) * (x - means[j]); })) return;
#pragma unroll
  for (f32& factor : factors) factor = rsqrtf(factor + params.epsilon);

  const Epilogue& epilogue = params.epilogue;
  const auto by_column = epilogue.fetch<WIDTH>(epilogue.coord(0, length > 0), column);
  for_each_vector([&](Index position, f32(&values)[WIDTH]) {
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) values[j] = (values[j] - means[j]) * factors[j];
    const Epilogue::Row coord = epilogue.coord(outer * Index(params.length) + position);
    epilogue.finish<WIDTH>(coord, column, epilogue.refetch<WIDTH, COLUMN_LOADS>(by_column, coord, column), values);
  });
}
