// Gather. Each thread looks up one vector of the result. An index outside the table sets the stream's fault flag.
//
// The host defines:
//   OutputIndexer, AXES  The result's row axes; see output_indexer.cuh.
//   Source, Indices      The table and the indices, along the same axes.
//   GATHER_AXIS          A row axis, or AXES for the columns.
//   RUN                  The neighbouring columns that share an index: WIDTH or 1.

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
    s64 indices[WIDTH / RUN];
    OutputIndexer::read(params.indices, at, columns, indices);
    bool is_outside = false;
#pragma unroll
    for (s64& index : indices) {
      index += index < 0 ? params.length : 0;
      is_outside |= u64(index) >= u64(params.length);
    }
    if (is_outside) {
      *params.fault = 1;
      return;
    }
#pragma unroll
    for (int run = 0; run < WIDTH / RUN; ++run) {
#pragma unroll
      for (int axis = 0; axis <= AXES; ++axis)
        from[axis] = axis == GATHER_AXIS ? Index(indices[run]) : at[axis] + (axis == AXES ? run : 0);
      OutputIndexer::read(params.source, from, GATHER_AXIS == AXES ? Index(params.length) : columns,
                          (Epilogue::Number(&)[RUN])values[run * RUN]);
    }
  });
}
