// A pointwise chain, whose source is one of its loads. Each thread computes VECTORS vectors of WIDTH columns.
//
// The host defines those, THREADS and Epilogue.

struct Params {
  Epilogue epilogue;
  FastDivmod vectors_in_row;
  u32 reversed;
};

extern "C" __global__ __launch_bounds__(THREADS) void pointwise(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  const Epilogue& epilogue = params.epilogue;
  pdl_launch_dependents();

  Epilogue::Row coords[VECTORS];
  Index columns[VECTORS];
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) {
    Index vector = (Index(block_index(params.reversed)) * VECTORS + i) * THREADS + threadIdx.x;
    columns[i] = params.vectors_in_row.divmod(vector) * WIDTH;
    coords[i] = epilogue.coord(vector);
  }
  pdl_wait();

  // All loads are in flight before the first is used.
  Epilogue::Fetched<WIDTH> fetched[VECTORS];
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) fetched[i] = epilogue.fetch<WIDTH>(coords[i], columns[i]);
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) {
    Epilogue::Number values[WIDTH] = {};
    epilogue.finish<WIDTH>(coords[i], columns[i], fetched[i], values);
  }
}
