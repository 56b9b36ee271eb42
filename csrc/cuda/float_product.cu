// A convolution or a matrix product of real values, as an implicit GEMM in f32 without tensor cores. A block computes
// TILE_ROWS x TILE_COLUMNS results, and takes TILE_DEPTH of the summed axis at a time through shared memory.
//
// It is a batch of products: a convolution's groups, or the matrices of the weights.
// The host defines those sizes, Epilogue, Source, Weights, Bias, THREADS, WIDTH (a thread's columns), STORED (those
// that it finishes at once), AXES, IS_CONV, KERNEL, STRIDE, DILATION and PAD.
//
// The columns of both operands are what is summed. The rows of the source are the result's: image, y, x, or the
// batch and then M. Those of the weights are output channel, y, x, or the batch and then N.

using Index = Epilogue::Index;
using Row = RowCoord<AXES, Index>;
constexpr int Y = IS_CONV ? 1 : 0, X = IS_CONV ? 2 : 0;

struct Params {
  Epilogue epilogue;
  Source source;
  Weights weights;
  Bias bias;
  FastDivmod row_extents[AXES], column_tiles, products;
  // The input channels of one product of the batch.
  FastDivmod channels;
  u64 rows, columns;
  u32 height, width;

  DEVICE Index depth() const { return Index(channels.value) * KERNEL_Y * KERNEL_X; }
};

// Threads load a tile with TILE_DEPTH of them side by side along each of its lines.
constexpr int LINES_AT_ONCE = THREADS / TILE_DEPTH;
constexpr int SOURCE_LOADS = TILE_ROWS / LINES_AT_ONCE, WEIGHT_LOADS = ceil_div(TILE_COLUMNS, LINES_AT_ONCE);
constexpr int THREADS_IN_ROW = TILE_COLUMNS / WIDTH, HEIGHT = TILE_ROWS * THREADS_IN_ROW / THREADS;

// The padding spreads a line's elements over the banks.
struct Tiles {
  f32 source[TILE_DEPTH][TILE_ROWS + 4], weights[TILE_DEPTH][WEIGHT_LOADS * LINES_AT_ONCE + 4];
};

template <class Operand> DEVICE f32 element(const Operand& operand, Row row, Index column, bool exists) {
  f32 value[1];
  row.columns = exists ? column + 1 : 0;
  operand.read(row, column, value);
  return exists ? value[0] : 0;
}

// A thread's share of the next tiles. A `Row` without columns lies outside the product.
struct Loader {
  Row rows[SOURCE_LOADS], filters[WEIGHT_LOADS];
  Index first_channel;
  f32 source[SOURCE_LOADS], weights[WEIGHT_LOADS];

  DEVICE static int line(int load) { return load * LINES_AT_ONCE + threadIdx.x / TILE_DEPTH; }

  DEVICE void fetch(const Params& params, Index first_term) {
    Index term = first_term + threadIdx.x % TILE_DEPTH;
    bool exists = term < params.depth();
    Index channel = IS_CONV ? params.channels.divmod(term) : term;
#pragma unroll
    for (int i = 0; i < SOURCE_LOADS; ++i) {
      Row row = rows[i];
      bool inside = exists && row.columns;
      if constexpr (IS_CONV) {
        // Positions before the image wrap to large ones.
        Index &y = row.along[Y], &x = row.along[X];
        y = y * STRIDE_Y + term / KERNEL_X * DILATION_Y - PAD_Y;
        x = x * STRIDE_X + term % KERNEL_X * DILATION_X - PAD_X;
        inside = inside && y < params.height && x < params.width;
      }
      source[i] = element(params.source, row, first_channel + channel, inside);
    }
#pragma unroll
    for (int i = 0; i < WEIGHT_LOADS; ++i) {
      Row row = filters[i];
      if constexpr (IS_CONV) row.along[Y] = term / KERNEL_X, row.along[X] = term % KERNEL_X;
      weights[i] = element(params.weights, row, channel, exists && row.columns);
    }
  }

  DEVICE void store(Tiles& tiles) const {
#pragma unroll
    for (int i = 0; i < SOURCE_LOADS; ++i) tiles.source[threadIdx.x % TILE_DEPTH][line(i)] = source[i];
#pragma unroll
    for (int i = 0; i < WEIGHT_LOADS; ++i) tiles.weights[threadIdx.x % TILE_DEPTH][line(i)] = weights[i];
  }
};

extern "C" __global__ __launch_bounds__(THREADS) void float_product(const __grid_constant__ Params params) {
  extern __shared__ uint4 shared_memory[];
  Tiles& tiles = *(Tiles*)shared_memory;
  pdl_launch_dependents();

  Index row_tile = blockIdx.x, column_tile = params.column_tiles.divmod(row_tile);
  Index product = params.products.divmod(row_tile), rows = params.rows, columns = params.columns;
  // What is left of the product from the tile's corner on, and that corner in the whole result.
  Index rows_left = rows - row_tile * TILE_ROWS, columns_left = columns - column_tile * TILE_COLUMNS;
  Index first_row = (IS_CONV ? 0 : product * rows) + row_tile * TILE_ROWS;
  Index first_column = (IS_CONV ? product * columns : 0) + column_tile * TILE_COLUMNS;

  Loader loader;
  loader.first_channel = IS_CONV ? product * Index(params.channels.value) : 0;
#pragma unroll
  for (int i = 0; i < SOURCE_LOADS; ++i) {
    unravel(first_row + Loader::line(i), params.row_extents, loader.rows[i].along);
    loader.rows[i].columns = Loader::line(i) < rows_left;
  }
#pragma unroll
  for (int i = 0; i < WEIGHT_LOADS; ++i) {
    unravel(first_row, params.row_extents, loader.filters[i].along);
    loader.filters[i].along[IS_CONV ? 0 : AXES - 1] = first_column + Loader::line(i);
    loader.filters[i].columns = Loader::line(i) < least<Index>(columns_left, TILE_COLUMNS);
  }
  pdl_wait();

  const u32 own_row = threadIdx.x / THREADS_IN_ROW * HEIGHT, own_column = threadIdx.x % THREADS_IN_ROW * WIDTH;
  f32 acc[HEIGHT][WIDTH] = {};
  loader.fetch(params, 0);
  for (Index term = 0; term < params.depth(); term += TILE_DEPTH) {
    loader.store(tiles);
    __syncthreads();
    loader.fetch(params, term + TILE_DEPTH);
#pragma unroll
    for (int step = 0; step < TILE_DEPTH; ++step) {
      Packet<f32, HEIGHT> source;
      Packet<f32, WIDTH> weights;
      source.read<HEIGHT>(0, &tiles.source[step][own_row]);
      weights.read<WIDTH>(0, &tiles.weights[step][own_column]);
#pragma unroll
      for (int i = 0; i < HEIGHT * WIDTH; ++i)
        acc[i / WIDTH][i % WIDTH] += source.real(i / WIDTH, 0) * weights.real(i % WIDTH, 0);
    }
    __syncthreads();
  }

#pragma unroll
  for (int first = 0; first < WIDTH; first += STORED) {
    if (own_column + first >= columns_left) return;
    Index column = first_column + own_column + first;
    f32 bias[STORED];
    params.bias.read(RowCoord<1, Index>{{0}, Index(params.epilogue.columns)}, column, bias);
#pragma unroll
    for (int row = 0; row < HEIGHT; ++row) {
      f32 values[STORED];
#pragma unroll
      for (int i = 0; i < STORED; ++i) values[i] = acc[row][first + i] + bias[i];
      Epilogue::Row coord = params.epilogue.coord(first_row + own_row + row, own_row + row < rows_left);
      params.epilogue.finish<STORED>(coord, column, values);
    }
  }
}
