// Three-pass softmax. A thread group reads a row for its maximum, for its sum and for its results, the last two times
// from the cache.
//
// The host defines ThreadGroup, THREADS, WIDTH (which divides the columns), AXES (of the source's rows), and Epilogue
// and Source, whose columns are the softmax's axis.
#include "reducer.cuh"

struct Params {
  Epilogue epilogue;
  Source source;
  FastDivmod extents[AXES];
};

extern "C" __global__ __launch_bounds__(THREADS) void softmax(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  pdl_launch_dependents();

  Index row = ThreadGroup::number<Index>();
  Epilogue::Row coord = params.epilogue.coord(row);
  RowCoord<AXES, Index> from{{}, coord.columns};
  unravel(row, params.extents, from.along);
  pdl_wait();

  auto for_own_vectors = [&](auto visit) {
    for (Index column = ThreadGroup::rank() * WIDTH; column < coord.columns; column += ThreadGroup::SIZE * WIDTH) {
      f32 values[WIDTH];
      params.source.read(from, column, values);
      visit(column, values);
    }
  };
  auto over_row = [&](f32 start, auto merge, auto term) {
    f32 reduced[] = {start};
    for_own_vectors([&](Index, const f32(&values)[WIDTH]) {
#pragma unroll
      for (f32 value : values) reduced[0] = merge(reduced[0], term(value));
    });
    ThreadGroup::all_reduce(reduced, merge);
    return reduced[0];
  };

  f32 row_max =
      over_row(identity<ReduceOp::MAX, f32>(), [](f32 a, f32 b) { return real::max(a, b); }, [](f32 x) { return x; });
  auto exponential = [&](f32 x) { return real::exp(__fsub_rn(x, row_max)); };
  f32 reciprocal = real::reciprocal(over_row(0, [](f32 a, f32 b) { return a + b; }, exponential));
  for_own_vectors([&](Index column, f32(&values)[WIDTH]) {
#pragma unroll
    for (f32& value : values) value = exponential(value) * reciprocal;
    params.epilogue.finish<WIDTH>(coord, column, values);
  });
}
