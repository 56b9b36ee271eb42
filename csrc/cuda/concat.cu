// Concatenation. Each thread copies one vector of the result from the source that it lies in, through the chain.
//
// The host defines:
//   OutputIndexer, AXES  The result's row axes; see output_indexer.cuh.
//   Sources, COUNT       A tuple of the sources.
//   CONCAT_AXIS          A row axis, or AXES for the columns. No vector spans two sources.

struct Params {
  OutputIndexer output;
  Sources sources;
  // Where each source starts along CONCAT_AXIS, and then where the last one ends.
  u64 starts[COUNT + 1];
};

extern "C" __global__ __launch_bounds__(THREADS) void concat(const __grid_constant__ Params params) {
  using Index = OutputIndexer::Index;
  params.output.run([&](Index(&at)[AXES + 1], auto& values) {
    static_for<COUNT>([&](auto source) {
      constexpr int SOURCE = decltype(source)::value;
      Index start = params.starts[SOURCE], length = Index(params.starts[SOURCE + 1]) - start;
      Index from[AXES + 1];
#pragma unroll
      for (int axis = 0; axis <= AXES; ++axis) from[axis] = at[axis] - (axis == CONCAT_AXIS ? start : 0);
      if (from[CONCAT_AXIS] < length)
        OutputIndexer::read(get<SOURCE>(params.sources), from,
                            CONCAT_AXIS == AXES ? length : params.output.epilogue.columns, values);
    });
  });
}
