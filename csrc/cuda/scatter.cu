// Scatter without atomics, so that repeated indices give the same bits at every run. Each thread owns a segment of a row
// of the result. It copies the source there, and then goes through all the row's updates in order and applies those that
// fall into its segment. An index outside the row sets the stream's fault flag.
//
// The host defines:
//   THREADS
//   Epilogue                  Has no post-ops. Its columns are the scattered axis.
//   Source, Indices, Updates  Along the same axes, of which AXES are the rows'.
//   combine(old, update)      The element's new value.

struct Params {
  Epilogue epilogue;
  Source source;
  Indices indices;
  Updates updates;
  FastDivmod extents[AXES], rows;
  u64 segment_length, update_count;
  u32* fault;
};

extern "C" __global__ __launch_bounds__(THREADS) void scatter(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  using Number = Epilogue::Number;
  pdl_launch_dependents();

  Index segment = Index(blockIdx.x) * THREADS + threadIdx.x, row = params.rows.divmod(segment);
  Epilogue::Row coord = params.epilogue.coord(row);
  RowCoord<AXES, Index> from{{}, coord.columns};
  unravel(row, params.extents, from.along);
  u64 start = segment * params.segment_length, end = least<u64>(start + params.segment_length, coord.columns);
  pdl_wait();
  if (start >= end) return;

  Number value[1];
  for (Index column = start; column < end; ++column) {
    params.source.read(from, column, value);
    params.epilogue.finish<1>(coord, column, value);
  }

  const auto& result = params.epilogue.tensors.first;
  from.columns = params.update_count;
  for (Index update = 0; update < from.columns; ++update) {
    s64 index[1];
    params.indices.read(from, update, index);
    u64 position = index[0] < 0 ? index[0] + s64(coord.columns) : index[0];
    if (position >= coord.columns) *params.fault = 1;
    if (position < start || position >= end) continue;
    params.updates.read(from, update, value);
    value[0] = combine(result.number<Number>(result.read<1>(coord, Index(position)), 0), value[0]);
    params.epilogue.finish<1>(coord, Index(position), value);
  }
}
