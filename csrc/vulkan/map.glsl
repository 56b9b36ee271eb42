// Gives each thread WIDTH neighbouring columns of one row of the result. The file that follows defines `compute`.
//
// INNER rows lie between one column and the next in memory, so neighbouring threads take those first.

void compute(uint row, uint column, out Number values[WIDTH]);

void run(uint workgroup) {
  const uint VECTORS = COLUMNS / WIDTH;
  uint position = workgroup * THREADS + THREAD;
  if (position >= ROWS * VECTORS) return;
  uint row = position / (INNER * VECTORS) * INNER + position % INNER, column = position / INNER % VECTORS * WIDTH;
  Number values[WIDTH];
  compute(row, column, values);
  load_column_constants(column);
  finish(row, column, values);
}
