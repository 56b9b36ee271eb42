// A chain with nothing before it: its source is one of its loads.
//
// Given: Epilogue, THREADS, WIDTH (columns in a vector) and VECTORS (for each thread).

struct Params {
  Epilogue epilogue;
  Divisor vectors_in_row;
  u32 backwards;
};

extern "C" __global__ __launch_bounds__(THREADS) void pointwise(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  const Epilogue& epilogue = params.epilogue;
  let_next_kernel_start();

  Epilogue::Row places[VECTORS];
  Index columns[VECTORS];
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) {
    Index vector = (Index(block_in_order(params.backwards)) * VECTORS + i) * THREADS + threadIdx.x;
    columns[i] = params.vectors_in_row.peel(vector) * WIDTH;
    places[i] = epilogue.place(vector);
  }
  wait_for_previous_kernel();

  // All loads are in flight before the first is used.
  Epilogue::Fetched<WIDTH> fetched[VECTORS];
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) fetched[i] = epilogue.fetch<WIDTH>(places[i], columns[i]);
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) {
    Epilogue::Number values[WIDTH] = {};
    epilogue.finish<WIDTH>(places[i], columns[i], fetched[i], values);
  }
}
