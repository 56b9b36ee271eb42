// A product with a float factor, in f32. Each thread keeps THREAD_M rows of four columns in registers.

const uint TILE_K = 16, ACROSS = TILE_N / 4, THREAD_M = TILE_M * ACROSS / THREADS;
shared float tile_a[TILE_K][TILE_M + 1], tile_b[TILE_K][TILE_N + 1];

void stage(uint first_k) {
  for (uint slot = THREAD; slot < TILE_M * TILE_K; slot += THREADS) {
    uint m = slot / TILE_K, k = slot % TILE_K, row, column;
    float value = 0;
    if (first_m + m < M && first_k + k < K && find_source(first_m + m, first_k + k, row, column)) {
      value = source(row, column);
    }
    tile_a[k][m] = value;
  }
  for (uint slot = THREAD; slot < TILE_N * TILE_K; slot += THREADS) {
    uint n = WEIGHTS_RUN_ALONG_N ? slot % TILE_N : slot / TILE_K;
    uint k = WEIGHTS_RUN_ALONG_N ? slot / TILE_N : slot % TILE_K;
    float value = 0;
    if (first_n + n < N && first_k + k < K) value = weights(gemm * N + first_n + n, first_k + k);
    tile_b[k][n] = value;
  }
}

void run(uint workgroup) {
  find_tile(workgroup);
  uint top = THREAD / ACROSS * THREAD_M, left = THREAD % ACROSS * 4;
  vec4 accumulators[THREAD_M];
  UNROLLED(i, THREAD_M) accumulators[i] = vec4(0);
  for (uint first_k = 0; first_k < K; first_k += TILE_K) {
    barrier();
    stage(first_k);
    barrier();
    for (uint k = 0; k < TILE_K; k++) {
      vec4 b = vec4(tile_b[k][left], tile_b[k][left + 1], tile_b[k][left + 2], tile_b[k][left + 3]);
      UNROLLED(i, THREAD_M) accumulators[i] += tile_a[k][top + i] * b;
    }
  }
  // The loop below has one copy of the chain. It indexes a copy, so that the accumulators can stay in registers.
  float sums[THREAD_M * 4];
  UNROLLED(i, THREAD_M * 4) sums[i] = accumulators[i / 4][i % 4];
  for (uint j = 0; j < 4 && first_n + left + j < N; j += WIDTH) {
    uint column = result_column(first_n + left + j);
    load_column_constants(column);
    for (uint i = 0; i < THREAD_M && first_m + top + i < M; i++) {
      float values[WIDTH];
      UNROLLED(each, WIDTH) values[each] = sums[i * 4 + j + each];
      finish(result_row(first_m + top + i), column, values);
    }
  }
}
