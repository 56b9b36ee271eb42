// A convolution or a matrix product as GEMMs of M x K by K x N: one for each group, or for each matrix of a batch.
// K runs over the taps, and within each over CHANNELS. The weights have a row for each GEMM and column of the result.

uint gemm, first_m, first_n;

// Workgroups go down a band of eight tiles before they move right, so that those that run together share operands.
void find_tile(uint workgroup) {
  const uint TILES_M = CEIL_DIV(M, TILE_M), TILES_N = CEIL_DIV(N, TILE_N), BAND = 8;
  uint tile = workgroup % (TILES_M * TILES_N), top = tile / (BAND * TILES_N) * BAND;
  uint height = min(BAND, TILES_M - top), in_band = tile % (BAND * TILES_N);
  gemm = workgroup / (TILES_M * TILES_N);
  first_m = (top + in_band % height) * TILE_M;
  first_n = in_band / height * TILE_N;
}

// `find_source` locates element (m, k) of the left operand, and gives false if it is padding.
#ifdef KERNEL_X
uint result_row(uint m) { return m; }
uint result_column(uint n) { return gemm * N + n; }

bool find_source(uint m, uint k, out uint row, out uint column) {
  column = gemm * CHANNELS + k % max(CHANNELS, 1u);
  return find_tap(corner_of(m), k / max(CHANNELS, 1u), row) || !IS_PADDED;
}
#else
uint result_row(uint m) { return gemm * M + m; }
uint result_column(uint n) { return n; }

bool find_source(uint m, uint k, out uint row, out uint column) {
  row = result_row(m);
  column = k;
  return true;
}
#endif
