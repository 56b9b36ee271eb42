// Concatenation.
//
// Given: Walk, Sources (a List of COUNT), AXES, and JOINED: the axis of the rows that they are joined along,
// or AXES for the columns. Then no vector spans two sources.

struct Params {
  Walk walk;
  Sources sources;
  // Along the joined axis, and then the end of the last.
  u64 starts[COUNT + 1];
};

extern "C" __global__ __launch_bounds__(THREADS) void concat(const __grid_constant__ Params params) {
  using Index = Walk::Index;
  params.walk.run([&](Index (&at)[AXES + 1], auto& values) {
    repeat<COUNT>([&](auto source) {
      constexpr int SOURCE = decltype(source)::value;
      Index start = params.starts[SOURCE], length = Index(params.starts[SOURCE + 1]) - start;
      Index from[AXES + 1];
#pragma unroll
      for (int axis = 0; axis <= AXES; ++axis) from[axis] = at[axis] - (axis == JOINED ? start : 0);
      if (from[JOINED] < length)
        Walk::read(item<SOURCE>(params.sources), from, JOINED == AXES ? length : params.walk.epilogue.columns, values);
    });
  });
}
