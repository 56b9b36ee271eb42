// A separable weighted lookup. The source is one column in logical order. `tap_indices` and `tap_weights` hold the
// tables of all axes, each from its entry in STARTS on. An axis with 0 in TAPS has no table, and is copied.

void compute(uint row, uint column, out Number values[WIDTH]) {
  const uint RESULT[] = RESULT_DIMS, SOURCE[] = SOURCE_DIMS, TAPS[] = TAP_COUNTS, STARTS[] = TABLE_STARTS;
  Number total = 0;
  for (uint combination = 0; combination < COMBINATIONS; combination++) {
    uint rows_left = row, taps_left = combination, position = 0, stride = 1;
    bool is_inside = true;
    float weight = 1;
    [[unroll]] for (int axis = RESULT.length() - 1; axis >= 0; axis--) {
      uint at = column;
      if (axis != COLUMN_AXIS) {
        at = rows_left % RESULT[axis];
        rows_left /= RESULT[axis];
      }
      if (TAPS[axis] > 0) {
        uint entry = STARTS[axis] + at * TAPS[axis] + taps_left % TAPS[axis];
        taps_left /= TAPS[axis];
        at = uint(tap_indices(0, entry));
        weight *= tap_weights(0, entry);
      }
      is_inside = is_inside && at < SOURCE[axis];
      position += at * stride;
      stride *= SOURCE[axis];
    }
    Number value = FILL;
    if (is_inside) value = source(position, 0);
#if IS_WEIGHTED
    total += weight * value;
#else
    total = value;
#endif
  }
  values[0] = total;
}
