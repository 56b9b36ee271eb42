// The positions of each row's COUNT most extreme elements. Each pass over the row finds the next one.

shared int64_t key_partials[THREADS];
ALL_REDUCE(group_least, int64_t, key_partials, min)

// Integers that rise with the elements. NaN is above every number, and the two zeros are equal.
int64_t rising(int64_t x) { return x; }

int64_t rising(float x) {
  int magnitude = int(BITS(x) & ~SIGN_BIT);
  return isnan(x) ? 0x7fffffff : is_negative(x) ? -magnitude : magnitude;
}

void run(uint workgroup) {
  bool is_inside = find_row(workgroup);
  int64_t last_key = INT64_MIN;
  int last_position = -1;
  for (uint rank = 0; rank < COUNT; rank++) {
    int64_t best_key = INT64_MAX;
    uint best_position = COLUMNS;
    EACH_COLUMN(column) {
      int64_t key = rising(source(row, column)) ^ (WANTS_LARGEST ? -1l : 0l);
      bool is_left = key > last_key || key == last_key && int(column) > last_position;
      if (is_left && (key < best_key || best_position == COLUMNS)) {
        best_key = key;
        best_position = column;
      }
    }
    last_key = group_least(best_key);
    last_position = int(group_least(int64_t(best_key == last_key ? best_position : COLUMNS)));
    if (is_inside && lane == 0) finish_one(rank, Number(last_position));
  }
}
