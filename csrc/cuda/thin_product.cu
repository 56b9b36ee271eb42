// A matrix product with so few terms and columns that a tensor-core tile would be mostly padding, as where a
// transformer mixes its heads. Each thread computes ROWS whole rows, in f32, which holds such short integer sums exactly.
//
// The host defines THREADS, ROWS, DEPTH, COLUMNS, Epilogue, and:
//   IS_FLOAT       Whether the operands are dequantized first. Otherwise only their zero points are subtracted.
//   LOADED, WIDTH  DEPTH and COLUMNS, rounded up to powers of two.
//   Source         Its rows are the result's, and run over AXES axes.
//   Weights        Its rows run over BATCH_AXES axes, with a matrix for each product, and then over the terms.

struct Params {
  Epilogue epilogue;
  Source source;
  Weights weights;
  FastDivmod extents[AXES], batch_extents[BATCH_AXES], blocks_in_product;
  const f32 *scales, *offsets;
  // The rows of one product.
  u32 rows;
};

template <class Operand, class Fetched> DEVICE f32 factor(const Operand& operand, const Fetched& fetched, int index) {
  return IS_FLOAT ? operand.template number<f32>(fetched, index) : operand.template steps<f32>(fetched, index);
}

extern "C" __global__ LAUNCH_BOUNDS(THREADS) void thin_product(const __grid_constant__ Params params) {
  // The weights, and then each column's scale and offset.
  extern __shared__ __align__(16) f32 table[][WIDTH];
  const Epilogue& epilogue = params.epilogue;
  pdl_launch_dependents();

  u32 product = blockIdx.x;
  const u32 first_row = params.blocks_in_product.divmod(product) * ROWS * THREADS + threadIdx.x;
  if (threadIdx.x < WIDTH)
    table[DEPTH][threadIdx.x] = params.scales[threadIdx.x], table[DEPTH + 1][threadIdx.x] = params.offsets[threadIdx.x];
  pdl_wait();

  Epilogue::Row coords[ROWS];
  Source::Fetched<LOADED> terms[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const u32 own = first_row + i * THREADS, row = product * params.rows + own;
    RowCoord<AXES, u32> from{{}, own < params.rows ? u32(DEPTH) : 0};
    unravel(row, params.extents, from.along);
    terms[i] = params.source.fetch<LOADED>(from, 0u);
    coords[i] = epilogue.coord(row, own < params.rows);
  }
  if (const u32 term = threadIdx.x / WIDTH, column = threadIdx.x % WIDTH; term < DEPTH) {
    RowCoord<BATCH_AXES + 1, u32> from{{}, COLUMNS};
    unravel(product, params.batch_extents, from.along);
    from.along[BATCH_AXES] = term;
    table[term][column] = factor(params.weights, params.weights.fetch<1>(from, column), 0);
  }
  __syncthreads();

  f32 sums[ROWS][WIDTH] = {};
#pragma unroll
  for (int term = 0; term < DEPTH; ++term) {
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i)
      sums[i / COLUMNS][i % COLUMNS] += factor(params.source, terms[i / COLUMNS], term) * table[term][i % COLUMNS];
  }
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    Epilogue::Number values[WIDTH];
#pragma unroll
    for (int column = 0; column < WIDTH; ++column) {
      if constexpr (is_same<Epilogue::Number, s64>) values[column] = s32(sums[i][column]);
      else values[column] = fmaf(sums[i][column], table[DEPTH][column], table[DEPTH + 1][column]);
    }
    epilogue.finish<WIDTH>(coords[i], 0, values);
  }
}
