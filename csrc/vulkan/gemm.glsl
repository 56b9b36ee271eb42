// The implicit GEMM of an integer product. The file before it supplies the accumulators of one tier.
//
// Both operands are multiplied as s8: a u8 has its top bit flipped on the way in, and its zero point moved by 128.
// Padding is the source's zero point, and the epilogue takes the zero points out in wrapping arithmetic:
//   sum (a - za)(b - zb) = sum ab - zb * sum a - za * (sum b - K * zb).

// Each thread loads one chunk of every LOAD_ROWS-th row.
const uint LOAD_ROWS = THREADS / CHUNKS_K, LOADS_A = CEIL_DIV(TILE_M, LOAD_ROWS), LOADS_B = CEIL_DIV(TILE_N, LOAD_ROWS);
uvec4 next_a[LOADS_A], next_b[LOADS_B];

// The sums along K of each row of the tiles, where the other operand's zero point needs them.
shared int operand_sums[TILE_M + TILE_N];
int sums_a[LOADS_A], sums_b[LOADS_B];

uint load_row(uint i) { return THREAD / CHUNKS_K + i * LOAD_ROWS; }
bool is_in_tile(uint i, uint rows) { return rows % LOAD_ROWS == 0 || load_row(i) < rows; }

// Puts a piece of `bytes` into a chunk, at the byte `at`.
void insert(inout uvec4 chunk, uvec4 piece, uint at, uint bytes) {
  if (bytes < 4) chunk[at / 4] = bitfieldInsert(chunk[at / 4], piece.x, int(at % 4 * 8), int(bytes * 8));
  UNROLLED(word, bytes / 4) chunk[at / 4 + word] = piece[word];
}

// Loads the next tiles into registers, as they are stored. Rows past the end repeat the last one, and bytes past K
// are those that the flip turns into 0.
void prefetch(uint first_k, uint padding) {
  uint start = first_k + THREAD % CHUNKS_K * 16;
  UNROLLED_ON_GPU(i, LOADS_A) {
    next_a[i] = uvec4(SOURCE_FLIP);
    UNROLLED_ON_GPU(piece, 16 / SOURCE_PIECE) {
      uint k = start + piece * SOURCE_PIECE, row, column;
      if (K % TILE_K != 0 && k >= K) continue;
      uvec4 bytes = uvec4(padding);
      if (find_source(min(first_m + load_row(i), M - 1), k, row, column)) bytes = source_bytes(row, column);
      insert(next_a[i], bytes, piece * SOURCE_PIECE, SOURCE_PIECE);
    }
  }
  UNROLLED_ON_GPU(i, LOADS_B) {
    next_b[i] = uvec4(WEIGHTS_FLIP);
    UNROLLED_ON_GPU(piece, 16 / WEIGHTS_PIECE) {
      uint k = start + piece * WEIGHTS_PIECE;
      if (WEIGHTS_K % TILE_K != 0 && k >= WEIGHTS_K) continue;
      insert(next_b[i], weights_bytes(gemm * N + min(first_n + load_row(i), N - 1), k), piece * WEIGHTS_PIECE, WEIGHTS_PIECE);
    }
  }
}

void stage_tiles() {
  const uvec4 ONES = uvec4(0x01010101);
  UNROLLED(i, LOADS_A) {
    uvec4 chunk = next_a[i] ^ SOURCE_FLIP;
    if (is_in_tile(i, TILE_M)) write_chunk(load_row(i) * PITCH + THREAD % CHUNKS_K, chunk);
    if (SUMS_SOURCE) sums_a[i] += dot16(chunk, ONES);
  }
  UNROLLED(i, LOADS_B) {
    uvec4 chunk = next_b[i] ^ WEIGHTS_FLIP;
    if (is_in_tile(i, TILE_N)) write_chunk((TILE_M + load_row(i)) * PITCH + THREAD % CHUNKS_K, chunk);
    if (SUMS_WEIGHTS) sums_b[i] += dot16(chunk, ONES);
  }
}

// The last step is peeled off. Under a condition, the prefetch would go through copies that wait for its loads.
void main_loop() {
  uint padding = (uint(source_zero_point(result_row(first_m), 0)) & 0xff) * 0x01010101u;
  clear_accumulators();
  UNROLLED(i, LOADS_A) sums_a[i] = 0;
  UNROLLED(i, LOADS_B) sums_b[i] = 0;
  if (K == 0) return;
  prefetch(0, padding);
  [[dont_unroll]] for (uint k = TILE_K; k < K; k += TILE_K) {
    stage_tiles();
    prefetch(k, padding);
    barrier();
    multiply();
    barrier();
  }
  stage_tiles();
  barrier();
  multiply();
}

void share_operand_sums() {
  for (uint i = THREAD; i < TILE_M + TILE_N; i += THREADS) operand_sums[i] = 0;
  barrier();
  UNROLLED(i, LOADS_A) {
    if (is_in_tile(i, TILE_M)) atomicAdd(operand_sums[load_row(i)], sums_a[i], gl_ScopeWorkgroup, 0, 0);
  }
  UNROLLED(i, LOADS_B) {
    if (is_in_tile(i, TILE_N)) atomicAdd(operand_sums[TILE_M + load_row(i)], sums_b[i], gl_ScopeWorkgroup, 0, 0);
  }
  barrier();
}

// Each thread takes WIDTH columns of the shared accumulators down the rows, so it loads the columns' constants once.
// The chain's other loads are in flight for BATCH rows at a time, and start before the accumulators are shared.
void epilogue() {
  const uint VECTORS = TILE_N / WIDTH, ROW_STEP = THREADS / VECTORS, OWN_ROWS = CEIL_DIV(PASS_M, ROW_STEP);
  const uint BATCH = min(OWN_ROWS, FETCHED_ACCESSES == 1 ? 4 : FETCHED_ACCESSES <= 4 ? 2 : 1);
  const uint BATCH_M = min(BATCH * ROW_STEP, PASS_M);
  uint n = THREAD % VECTORS * WIDTH, first_row = result_row(first_m);
  bool has_columns = N % TILE_N == 0 || first_n + n < N;
  if (!has_columns) n = 0;
  uint column = result_column(first_n + n);
  int zero_points[WIDTH], centred_sums[WIDTH], biases[WIDTH];
  UNROLLED(i, WIDTH) {
    int sum = SUMS_WEIGHTS ? operand_sums[TILE_M + n + i] : packed_sum(0, gemm * N + first_n + n + i);
    zero_points[i] = SUMS_SOURCE ? weights_zero_point(first_row, column + i) + WEIGHTS_SHIFT : 0;
    centred_sums[i] = sum - int(K) * zero_points[i];
    biases[i] = integer_bias(first_row, column + i);
  }
  load_column_constants(column);

  [[dont_unroll]] for (uint top = 0; top < TILE_M && first_m + top < M; top += BATCH_M) {
    bool exists[BATCH];
    Fetched fetched[BATCH];
    UNROLLED(each, BATCH) {
      uint down = THREAD / VECTORS + each * ROW_STEP, m = first_m + top + down;
      exists[each] = has_columns && (ROW_STEP <= PASS_M || down < PASS_M) && (M % BATCH_M == 0 || m < M);
      if (exists[each]) fetched[each] = fetch(result_row(m), column);
    }
    if (top % PASS_M == 0) {
      barrier();
      share_accumulators(top / PASS_M);
      barrier();
    }
    UNROLLED_ON_GPU(each, BATCH) {
      if (!exists[each]) continue;
      uint m = top + THREAD / VECTORS + each * ROW_STEP, row = result_row(first_m + m);
      int zero_point = source_zero_point(row, 0) + SOURCE_SHIFT, row_sum = SUMS_SOURCE ? operand_sums[m] : 0;
      uvec4 chunks[CEIL_DIV(WIDTH, 4)];
      UNROLLED(i, CEIL_DIV(WIDTH, 4)) chunks[i] = read_chunk(m % PASS_M * SUMS_PITCH + n / 4 + i);
      Number values[WIDTH];
      UNROLLED(i, WIDTH) {
        int sum = int(chunks[i / 4][WIDTH < 4 ? n % 4 + i : i % 4]);
        values[i] = scaled(sum - zero_points[i] * row_sum - zero_point * centred_sums[i], biases[i]);
      }
      finish(row, column, fetched[each], values);
    }
  }
}

void run(uint workgroup) {
  find_tile(workgroup);
  main_loop();
  if (SUMS_SOURCE || SUMS_WEIGHTS) share_operand_sums();
  epilogue();
}
