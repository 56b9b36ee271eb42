// The integer GEMM's accumulators in each thread's registers: four neighbouring columns of every DOWN-th row.

const uint ACROSS = TILE_N / 4, DOWN = THREADS / ACROSS, THREAD_M = TILE_M / DOWN;
ivec4 accumulators[THREAD_M];

void clear_accumulators() { UNROLLED(i, THREAD_M) accumulators[i] = ivec4(0); }

void multiply() {
  for (uint k = 0; k < CHUNKS_K; k++) {
    uvec4 b[4];
    UNROLLED(j, 4) b[j] = read_chunk((TILE_M + THREAD / DOWN * 4 + j) * PITCH + k);
    UNROLLED(i, THREAD_M) {
      uvec4 a = read_chunk((THREAD % DOWN + i * DOWN) * PITCH + k);
      UNROLLED(j, 4) accumulators[i][j] += dot16(a, b[j]);
    }
  }
}

void share_accumulators(uint pass) {
  UNROLLED(i, THREAD_M) {
    uint m = THREAD % DOWN + i * DOWN;
    if (m / PASS_M == pass) write_chunk(m % PASS_M * SUMS_PITCH + THREAD / DOWN, uvec4(accumulators[i]));
  }
}
