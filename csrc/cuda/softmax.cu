// Softmax. A team of threads passes over a row three times, the last two in cache.
//
// Given: Epilogue and Source (their columns are the softmax's axis), AXES (of the source's rows), Team, THREADS
// and WIDTH, which divides the columns.
#include "fold.cuh"

struct Params {
  Epilogue epilogue;
  Source source;
  Divisor extents[AXES];
};

extern "C" __global__ __launch_bounds__(THREADS) void softmax(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  let_next_kernel_start();

  Index row = Team::number<Index>();
  Epilogue::Row place = params.epilogue.place(row);
  Place<AXES, Index> from{{}, place.columns};
  unravel(row, params.extents, from.along);
  wait_for_previous_kernel();

  auto for_own_vectors = [&](auto visit) {
    for (Index column = Team::member() * WIDTH; column < place.columns; column += Team::MEMBERS * WIDTH) {
      f32 values[WIDTH];
      params.source.read(from, column, values);
      visit(column, values);
    }
  };
  auto over_row = [&](f32 start, auto merge, auto term) {
    f32 folded[] = {start};
    for_own_vectors([&](Index, const f32 (&values)[WIDTH]) {
#pragma unroll
      for (f32 value : values) folded[0] = merge(folded[0], term(value));
    });
    Team::combine(folded, merge);
    return folded[0];
  };

  f32 peak = over_row(neutral<Take::MAX, f32>(), [](f32 a, f32 b) { return real::max(a, b); }, [](f32 x) { return x; });
  auto exponential = [&](f32 x) { return real::exp(__fsub_rn(x, peak)); };
  f32 share = real::reciprocal(over_row(0, [](f32 a, f32 b) { return a + b; }, exponential));
  for_own_vectors([&](Index column, f32 (&values)[WIDTH]) {
#pragma unroll
    for (f32& value : values) value = exponential(value) * share;
    params.epilogue.finish<WIDTH>(place, column, values);
  });
}
