// Prefix sums. LANES neighbouring lanes of a warp take a row, a tile at a time: each lane adds up its own ITEMS
// columns, the lanes scan their totals with shuffles, and the tile's total is carried to the next. Floats are summed in
// double precision, so that a long row does not drift.
//
// The host defines THREADS, LANES, ITEMS, AXES (of the source's rows), and Epilogue and Source, whose columns are the
// summed axis.

struct Params {
  Epilogue epilogue;
  Source source;
  FastDivmod extents[AXES];
};

// Integers are summed without a sign, since they must wrap.
DEVICE u64 as_sum(s64 x) { return x; }
DEVICE double as_sum(f32 x) { return x; }

extern "C" __global__ __launch_bounds__(THREADS) void cumsum(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  using Number = Epilogue::Number;
  using Sum = decltype(as_sum(Number()));
  pdl_launch_dependents();

  Index row = Index(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
  u32 lane = threadIdx.x % LANES;
  Epilogue::Row coord = params.epilogue.coord(row);
  RowCoord<AXES, Index> from{{}, coord.columns};
  unravel(row, params.extents, from.along);
  pdl_wait();

  Sum carry = 0;
  // Rows past the end run the loop too, because every lane must take part in a shuffle.
  for (Index tile = 0; tile < Index(params.epilogue.columns); tile += LANES * ITEMS) {
    Index first = tile + lane * ITEMS;
    Sum sums[ITEMS], total = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      Number value[1] = {};
      if (first + i < coord.columns) params.source.read(from, first + i, value);
      sums[i] = total += as_sum(value[0]);
    }
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
      Sum earlier = __shfl_up_sync(ALL_LANES, total, distance, LANES);
      if (lane >= distance) total += earlier;
    }
    Sum earlier = __shfl_up_sync(ALL_LANES, total, 1, LANES), start = lane ? carry + earlier : carry;
    carry += __shfl_sync(ALL_LANES, total, LANES - 1, LANES);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      Number value[] = {Number(start + sums[i])};
      if (first + i < coord.columns) params.epilogue.finish<1>(coord, first + i, value);
    }
  }
}
