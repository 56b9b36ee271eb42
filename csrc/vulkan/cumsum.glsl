// Prefix sums. Each thread sums its own stretch of the row, and then repeats it from the total of those before it.

void run(uint workgroup) {
  const uint STRETCH = CEIL_DIV(COLUMNS, LANES);
  bool is_inside = find_row(workgroup);
  uint start = lane * STRETCH, end = min(start + STRETCH, COLUMNS);
  Number total = 0;
  if (LANES > 1) {
    for (uint column = start; column < end; column++) total += source(row, column);
    partials[THREAD] = total;
    barrier();
    total = 0;
    for (uint earlier = 0; earlier < lane; earlier++) total += partials[THREAD - (lane - earlier) * LANE_STEP];
  }
  if (!is_inside) return;
  for (uint column = start; column < end; column++) {
    total += source(row, column);
    finish_one(column, total);
  }
}
