// Layer norm, RMS norm and softmax in three passes: for the mean or the maximum, for the variance or the sum, and for the
// result. A thread group normalizes WIDTH lines that lie side by side in memory, as in an instance norm of channels-last
// images. If IS_CONTIGUOUS it has one line instead, which is long enough to be spread over several blocks.
//
// The host defines those, what slices.cuh needs, IS_SOFTMAX, SUBTRACTS_MEAN, BATCH (the loads that a thread has in
// flight), and:
//   Epilogue, Source  Their columns are the fastest axis, which WIDTH divides. Their rows run over other axes, of which
//                     the source has AXES, and then along the normalized one, unless that is the columns.
#include "reducer.cuh"
#include "slices.cuh"

struct Params {
  Epilogue epilogue;
  Source source;
  FastDivmod extents[AXES], vectors_in_row;
  Slices slices;
  // The length is in vectors.
  u64 length, outer_rows;
  f32 epsilon, reciprocal;
};

constexpr int LINES = IS_CONTIGUOUS ? 1 : WIDTH;

extern "C" __global__ LAUNCH_BOUNDS(THREADS) void strided_norm(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  const Slices& slices = params.slices;
  pdl_launch_dependents();

  Index outer = ThreadGroup::number<Index>(slices.block());
  const Index first_column = params.vectors_in_row.divmod(outer) * WIDTH,
              length = outer < params.outer_rows ? params.length : 0;
  auto column_of = [&](Index position) { return IS_CONTIGUOUS ? position * WIDTH : first_column; };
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
        const Index position = first + i * ThreadGroup::SIZE;
        from.along[AXES] = IS_CONTIGUOUS ? 0 : position;
        from.columns = position < length ? column_of(position) + WIDTH : 0;
        fetched[i] = params.source.fetch<WIDTH>(from, column_of(position));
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
  // It is false if the block has done its part in this launch.
  auto reduce = [&](u32 index, f32(&parts)[LINES], auto merge, auto term) {
    return slices.reduce(index, parts, merge, [&] {
      for_each_vector([&](Index, const f32(&values)[WIDTH]) {
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) parts[j % LINES] = merge(parts[j % LINES], term(values[j], j % LINES));
      });
    });
  };
  auto add = [](f32 a, f32 b) { return a + b; };
  auto merge_centres = [](f32 a, f32 b) { return IS_SOFTMAX ? real::max(a, b) : a + b; };
  constexpr bool IS_CENTRED = IS_SOFTMAX || SUBTRACTS_MEAN;
  f32 centres[LINES], factors[LINES] = {};
#pragma unroll
  for (f32& centre : centres) centre = IS_SOFTMAX ? identity<ReduceOp::MAX, f32>() : 0;
  if (IS_CENTRED && !reduce(0, centres, merge_centres, [](f32 x, int) { return x; })) return;
#pragma unroll
  for (f32& centre : centres) centre *= IS_SOFTMAX ? 1 : params.reciprocal;

  auto unscaled = [&](f32 x, int j) { return IS_SOFTMAX ? real::exp(__fsub_rn(x, centres[j])) : x - centres[j]; };
  auto term = [&](f32 x, int j) { return IS_SOFTMAX ? unscaled(x, j) : unscaled(x, j) * unscaled(x, j); };
  if (!reduce(IS_CENTRED, factors, add, term)) return;
#pragma unroll
  for (f32& factor : factors)
    factor = IS_SOFTMAX ? real::reciprocal(factor) : rsqrtf(factor * params.reciprocal + params.epsilon);

  const Epilogue& epilogue = params.epilogue;
  const auto by_column = epilogue.fetch<WIDTH>(epilogue.coord(0, length > 0), first_column);
  for_each_vector([&](Index position, f32(&values)[WIDTH]) {
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) values[j] = unscaled(values[j], j % LINES) * factors[j % LINES];
    const Epilogue::Row coord = epilogue.coord(IS_CONTIGUOUS ? outer : outer * Index(params.length) + position);
    const Index column = column_of(position);
    epilogue.finish<WIDTH>(coord, column, epilogue.refetch<WIDTH, COLUMN_LOADS>(by_column, coord, column), values);
  });
}
