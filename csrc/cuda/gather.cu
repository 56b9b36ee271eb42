// Looks up each vector of the result in a table. An index outside the table raises the stream's fault.
//
// Given: Walk, Source and Indices (along the walk's axes), AXES, WIDTH and LOOKED_UP (among the walk's axes).
// The columns of a vector share their index.

struct Params {
  Walk walk;
  Source source;
  Indices indices;
  s64 length;
  u32* fault;
};

extern "C" __global__ __launch_bounds__(THREADS) void gather(const __grid_constant__ Params params) {
  using Index = Walk::Index;
  params.walk.run([&](Index (&at)[AXES + 1], Epilogue::Number (&values)[WIDTH]) {
    Index columns = params.walk.epilogue.columns, from[AXES + 1];
    s64 index[1];
    Walk::read(params.indices, at, columns, index);
    s64 position = index[0] < 0 ? index[0] + params.length : index[0];
    if (u64(position) >= u64(params.length)) {
      *params.fault = 1;
      return;
    }
#pragma unroll
    for (int axis = 0; axis <= AXES; ++axis) from[axis] = axis == LOOKED_UP ? Index(position) : at[axis];
    Walk::read(params.source, from, LOOKED_UP == AXES ? Index(params.length) : columns, values);
  });
}
