// Each of a row's LANES threads owns every LANES-th column. It copies those, and then applies the updates that point
// to them in order, so repeated indices need no atomics and a run repeats bit for bit.

void put(uint row, uint column, Number value) { finish(row, column, Number[1](value)); }

void run(uint workgroup) {
  if (!find_row(workgroup)) return;
  for (uint column = lane; column < COLUMNS; column += LANES) put(row, column, source(row, column));
  for (uint update = 0; update < UPDATES; update++) {
    uint column;
    if (!resolve(indices(row, update), column) || column % LANES != lane) continue;
#ifdef COMBINE
    put(row, column, COMBINE(destination(row, column), updates(row, update)));
#else
    put(row, column, updates(row, update));
#endif
  }
}
