// A pointwise chain, whose source is one of its loads. Each thread computes VECTORS vectors of WIDTH columns.
//
// The host defines those, THREADS, Epilogue, and:
//   COLUMN_LOADS  A bit for each load that is the same in all rows. A thread's vectors then lie one below another, and
//                 share those loads.
//   ROW_RUN       The neighbouring threads that take neighbouring rows. It is more than 1 in a transposition, where one
//                 tensor is contiguous along the columns and the other along the rows.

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
    constexpr bool IS_STACKED = COLUMN_LOADS != 0 || ROW_RUN > 1;
    const Index block = block_index(params.reversed);
    Index vector = ((IS_STACKED ? block : block * VECTORS + i) * THREADS + threadIdx.x) / ROW_RUN;
    columns[i] = params.vectors_in_row.divmod(vector) * WIDTH;
    coords[i] = epilogue.coord(IS_STACKED ? (vector * VECTORS + i) * ROW_RUN + threadIdx.x % ROW_RUN : vector);
  }
  pdl_wait();

  // All loads are in flight before the first is used.
  Epilogue::Fetched<WIDTH> fetched[VECTORS];
#pragma unroll
  for (int i = 0; i < VECTORS; ++i)
    fetched[i] = i == 0 ? epilogue.fetch<WIDTH>(coords[i], columns[i])
                        : epilogue.refetch<WIDTH, COLUMN_LOADS>(fetched[0], coords[i], columns[i]);
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) {
    Epilogue::Number values[WIDTH] = {};
    epilogue.finish<WIDTH>(coords[i], columns[i], fetched[i], values);
  }
}
