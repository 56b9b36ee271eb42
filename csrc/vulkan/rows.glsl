// Gives each row to a group of LANES threads, which combine their values through shared memory, so that no subgroup
// size is assumed. If rows are INTERLEAVED in memory, neighbouring threads take neighbouring rows.

const uint ROWS_AT_ONCE = THREADS / LANES, LANE_STEP = INTERLEAVED ? ROWS_AT_ONCE : 1;
uint row, lane;

// Sets `row` and `lane`. Threads past the last row must still reach each barrier, so they repeat it and get false.
bool find_row(uint workgroup) {
  uint wanted = workgroup * ROWS_AT_ONCE + (INTERLEAVED ? THREAD % ROWS_AT_ONCE : THREAD / LANES);
  lane = THREAD / LANE_STEP % LANES;
  row = min(wanted, ROWS - 1);
  return wanted < ROWS;
}

#define EACH_COLUMN(column) for (uint column = lane; column < COLUMNS; column += LANES)

// Defines a function that gives every thread the combination of its group's values, in a fixed order.
#define ALL_REDUCE(name, Type, partials, combine)                                                      \
  Type name(Type value) {                                                                              \
    if (LANES == 1) return value;                                                                      \
    barrier();                                                                                         \
    partials[THREAD] = value;                                                                          \
    for (uint reach = LANES / 2; reach > 0; reach /= 2) {                                              \
      barrier();                                                                                       \
      if (lane < reach) partials[THREAD] = combine(partials[THREAD], partials[THREAD + reach * LANE_STEP]); \
    }                                                                                                  \
    barrier();                                                                                         \
    return partials[THREAD - lane * LANE_STEP];                                                        \
  }

shared Number partials[THREADS];
ALL_REDUCE(group_sum, Number, partials, op_add)
ALL_REDUCE(group_min, Number, partials, op_min)
ALL_REDUCE(group_max, Number, partials, op_max)

void finish_one(uint column, Number value) {
  load_column_constants(column);
  finish(row, column, Number[1](value));
}
