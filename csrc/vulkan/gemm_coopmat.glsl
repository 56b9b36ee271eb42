// The integer GEMM's accumulators as cooperative matrices. Four subgroups each take a quarter of the tile.

#define Accumulator coopmat<int, gl_ScopeSubgroup, MMA_M, MMA_N, gl_MatrixUseAccumulator>
const uint FRAGMENTS_M = TILE_M / 2 / MMA_M, FRAGMENTS_N = TILE_N / 2 / MMA_N;
Accumulator accumulators[FRAGMENTS_M][FRAGMENTS_N];

uint top() { return gl_SubgroupID / 2 * (TILE_M / 2); }
uint left() { return gl_SubgroupID % 2 * (TILE_N / 2); }

void clear_accumulators() { UNROLLED(i, FRAGMENTS_M) UNROLLED(j, FRAGMENTS_N) accumulators[i][j] = Accumulator(0); }

void multiply() {
  UNROLLED_ON_GPU(k, TILE_K / MMA_K) {
    uint start = k * MMA_K * UNITS / 16;
    coopmat<int8_t, gl_ScopeSubgroup, MMA_K, MMA_N, gl_MatrixUseB> b[FRAGMENTS_N];
    UNROLLED(j, FRAGMENTS_N) {
      uint at = start + (TILE_M + left() + j * MMA_N) * PITCH * UNITS;
      coopMatLoad(b[j], tiles, at, PITCH * UNITS, gl_CooperativeMatrixLayoutColumnMajor);
    }
    UNROLLED(i, FRAGMENTS_M) {
      coopmat<int8_t, gl_ScopeSubgroup, MMA_M, MMA_K, gl_MatrixUseA> a;
      uint at = start + (top() + i * MMA_M) * PITCH * UNITS;
      coopMatLoad(a, tiles, at, PITCH * UNITS, gl_CooperativeMatrixLayoutRowMajor);
      UNROLLED(j, FRAGMENTS_N) accumulators[i][j] = coopMatMulAdd(a, b[j], accumulators[i][j]);
    }
  }
}

void share_accumulators(uint pass) {
  UNROLLED(i, FRAGMENTS_M) {
    uint m = top() + i * MMA_M;
    if (m / PASS_M != pass) continue;
    UNROLLED(j, FRAGMENTS_N) {
      uint at = m % PASS_M * SUMS_PITCH + (left() + j * MMA_N) / 4;
      coopMatStore(accumulators[i][j], tiles, at * UNITS, SUMS_PITCH * UNITS, gl_CooperativeMatrixLayoutRowMajor);
    }
  }
}
