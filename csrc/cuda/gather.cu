// Gather. Each thread looks up one vector of the result, whose WIDTH columns share their index. An index outside the
// table sets the stream's fault flag.
//
// The host defines:
//   OutputIndexer, AXES  The result's row axes; see output_indexer.cuh.
//   Source, Indices      The table and the indices, along the same axes.
//   GATHER_AXIS          A row axis, or AXES for the columns.

struct Params {
  OutputIndexer output;
  Source source;
  Indices indices;
  s64 length;
  u32* fault;
};

extern "C" __global__ __launch_bounds__(THREADS) void gather(const __grid_constant__ Params params) {
  using Index = OutputIndexer::Index;
  params.output.run([&](Index(&at)[AXES + 1], Epilogue::Number(&values)[WIDTH]) {
    Index columns = params.output.epilogue.columns, from[AXES + 1];
    s64 index[1];
    OutputIndexer::read(params.indices, at, columns, index);
    s64 position = index[0] < 0 ? index[0] + params.length : index[0];
    if (u64(position) >= u64(params.length)) {
      *params.fault = 1;
      return;
    }
#pragma unroll
    for (int axis = 0; axis <= AXES; ++axis) from[axis] = axis == GATHER_AXIS ? Index(position) : at[axis];
    OutputIndexer::read(params.source, from, GATHER_AXIS == AXES ? Index(params.length) : columns, values);
  });
}
