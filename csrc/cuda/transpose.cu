// A pointwise chain whose source and result are contiguous along different axes. A block reads a tile along the source's
// axis, and transposes it through shared memory, so that both the loads and the stores are coalesced.
//
// The host defines THREADS, TILE_ROWS, TILE_COLUMNS, and:
//   Epilogue     Its rows run over AXES outer axes, and then along the source's fastest axis. Its load number FORWARDED is
//                the source, and a thread finishes WIDTH of its columns at once.
//   Source       The same matrices transposed, of which a thread loads LOADED elements at once.

struct Params {
  Epilogue epilogue;
  Source source;
  FastDivmod extents[AXES], row_tiles, column_tiles;
  u32 rows, reversed;
};

using Element = Source::Element;
constexpr int TILE = TILE_ROWS * TILE_COLUMNS;

// The tile lies column by column. A gap after each WIDTH columns puts the elements that a warp reads in different banks.
constexpr int GAP = greatest<int>(LOADED, 4 / sizeof(Element));
DEVICE u32 position(u32 row, u32 column) { return column * TILE_ROWS + column / WIDTH * GAP + row; }

extern "C" __global__ __launch_bounds__(THREADS) void transpose(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) u8 shared[];
  Element* tile = (Element*)shared;
  const Epilogue& epilogue = params.epilogue;
  pdl_launch_dependents();

  u32 matrix = block_index(params.reversed);
  const u32 first_column = params.column_tiles.divmod(matrix) * TILE_COLUMNS,
            first_row = params.row_tiles.divmod(matrix) * TILE_ROWS, columns = epilogue.columns;
  Epilogue::Row coord;
  unravel(matrix, params.extents, coord.along);
  auto line = [&](u32 index, u32 lines, u32 length) {
    coord.along[AXES] = index, coord.columns = index < lines ? length : 0;
    return coord;
  };
  pdl_wait();

  constexpr int LOADS = TILE / LOADED / THREADS;
  Packet<Element, LOADED> loaded[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    const u32 index = (i * THREADS + threadIdx.x) * LOADED;
    loaded[i] = params.source.stored.read<LOADED>(line(first_column + index / TILE_ROWS, columns, params.rows),
                                                  first_row + index % TILE_ROWS);
  }
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    const u32 index = (i * THREADS + threadIdx.x) * LOADED;
    loaded[i].write<LOADED>(0, tile + position(index % TILE_ROWS, index / TILE_ROWS));
  }
  __syncthreads();

#pragma unroll 4
  for (int i = 0; i < TILE / WIDTH / THREADS; ++i) {
    const u32 index = (i * THREADS + threadIdx.x) * WIDTH, row = index / TILE_COLUMNS, column = index % TILE_COLUMNS;
    const Epilogue::Row to = line(first_row + row, params.rows, columns);
    auto fetched = epilogue.fetch<WIDTH>(to, first_column + column);
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) get<FORWARDED>(fetched).read<1>(j, tile + position(row, column) + j * TILE_ROWS);
    Epilogue::Number values[WIDTH] = {};
    epilogue.finish<WIDTH>(to, first_column + column, fetched, values);
  }
}
