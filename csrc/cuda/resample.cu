// Resizing, padding and tiling, as a separable weighted lookup. Each thread makes a vector of WIDTH columns at
// RUN neighbouring positions of the last row axis. In a nearest upsampling those read the same pixels, which it keeps.
//
// The host defines:
//   OutputIndexer, AXES  The result's row axes; see output_indexer.cuh.
//   Source               The source, along the same axes.
//   TAPS, WEIGHTED       For each row axis and then the columns, the entries that its table has for a position, and
//                        whether they have weights. An axis without taps is copied.
//   FILLS                Whether any tap lies outside the source.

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
// axes before AXIS. In a run, it holds that along the last row axis too.
template <int AXIS, int COLUMNS>
DEVICE void gather(const Params& params, const Index* at, Index (&from)[AXES + 1], bool inside,
                   Number (&values)[COLUMNS]) {
  if constexpr (AXIS > AXES) {
    OutputIndexer::read(params.source, from, inside ? params.tables[AXES].length : 0, values);
#pragma unroll
    for (Number& value : values) value = inside ? value : params.fill;
  } else if constexpr (RUN > 1 && AXIS == AXES - 1) {
    gather<AXES>(params, at, from, inside, values);
  } else if constexpr (AXIS == AXES && TAPS[AXES] > 0 && COLUMNS > 1) {
    // Each column has taps of its own. Those past the end repeat the last, and are never stored.
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column) {
      Index own[AXES + 1];
      own[AXES] = least<Index>(at[AXES] + column, params.output.epilogue.columns - 1);
      gather<AXES>(params, own, from, inside, (Number(&)[1])values[column]);
    }
  } else {
    constexpr int COUNT = TAPS[AXIS];
    const Table& table = params.tables[AXIS];
    auto tap = [&](s64 position, Number(&into)[COLUMNS]) {
      bool exists = !FILLS || COUNT == 0 || u64(position) < table.length;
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
        Number terms[COLUMNS];
        tap(__ldg(table.indices + entry), terms);
#pragma unroll
        for (int column = 0; column < COLUMNS; ++column) values[column] += terms[column] * __ldg(table.weights + entry);
      }
    } else {
      tap(COUNT ? s64(__ldg(table.indices + at[AXIS])) : s64(at[AXIS]), values);
    }
  }
}

// A run goes along the last row axis, which has one tap and no weights.
struct Run {
  static constexpr int AXIS = AXES - 1;

  // The source's position that the last result read, and its values once the other axes are resampled.
  s32 last;
  Number kept[WIDTH];

  DEVICE void step(const Params& params, const Index* at, Number (&values)[WIDTH], bool is_first) {
    const Table& table = params.tables[AXIS];
    const s32 position = __ldg(table.indices + at[AXIS]);
    if (is_first || position != last) {
      const bool exists = !FILLS || u64(s64(position)) < table.length;
      Index from[AXES + 1];
      from[AXIS] = exists ? position : 0;
      gather<0>(params, at, from, exists, kept);
    }
    last = position;
#pragma unroll
    for (int column = 0; column < WIDTH; ++column) values[column] = kept[column];
  }
};

extern "C" __global__ LAUNCH_BOUNDS(THREADS) void resample(const __grid_constant__ Params params) {
  Run run;
  params.output.run([&](const Index* at, Number(&values)[WIDTH], bool is_first = true) {
    Index from[AXES + 1];
    if constexpr (RUN > 1) run.step(params, at, values, is_first);
    else gather<0>(params, at, from, true, values);
  });
}
