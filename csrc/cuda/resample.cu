// Resizing, padding and tiling, as a separable weighted lookup. Each thread makes one vector of WIDTH columns.
//
// The host defines:
//   OutputIndexer, AXES  The result's row axes; see output_indexer.cuh.
//   Source               The source, along the same axes.
//   TAPS, WEIGHTED       For each row axis and then the columns, the entries that its table has for a position, and
//                        whether they have weights. An axis without taps is copied. Taps on the columns make WIDTH 1.

using Index = OutputIndexer::Index;
using Number = Epilogue::Number;

struct Table {
  const s32* indices;
  const f32* weights;
  // The source's length along this axis.
  u64 length;
};

struct Params {
  OutputIndexer output;
  Source source;
  Table tables[AXES + 1];
  Number fill;
};

// Computes the values at the result's position `at`, one axis at a time. `from` holds the source's position along the
// axes before AXIS.
template <int AXIS>
DEVICE void gather(const Params& params, const Index* at, Index (&from)[AXES + 1], bool inside,
                   Number (&values)[WIDTH]) {
  if constexpr (AXIS > AXES) {
    OutputIndexer::read(params.source, from, inside ? params.tables[AXES].length : 0, values);
#pragma unroll
    for (Number& value : values) value = inside ? value : params.fill;
  } else {
    constexpr int COUNT = TAPS[AXIS];
    const Table& table = params.tables[AXIS];
    auto tap = [&](s64 position, Number(&into)[WIDTH]) {
      bool exists = COUNT == 0 || u64(position) < table.length;
      from[AXIS] = exists ? position : 0;
      gather<AXIS + 1>(params, at, from, inside && exists, into);
    };
    if constexpr (WEIGHTED[AXIS]) {
#pragma unroll
      for (Number& value : values) value = 0;
      // Only a linear interpolation is short enough to have all of its loads in flight.
      constexpr int UNROLLED = COUNT == 2 && AXIS + 2 >= AXES ? 2 : 1;
#pragma unroll UNROLLED
      for (int i = 0; i < COUNT; ++i) {
        u64 entry = u64(at[AXIS]) * COUNT + i;
        Number terms[WIDTH];
        tap(table.indices[entry], terms);
#pragma unroll
        for (int column = 0; column < WIDTH; ++column) values[column] += terms[column] * table.weights[entry];
      }
    } else {
      tap(COUNT ? s64(table.indices[at[AXIS]]) : s64(at[AXIS]), values);
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void resample(const __grid_constant__ Params params) {
  params.output.run([&](const Index* at, Number(&values)[WIDTH]) {
    Index from[AXES + 1];
    gather<0>(params, at, from, true, values);
  });
}
