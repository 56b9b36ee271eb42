// Reduces each row to one value with COMBINE, starting from IDENTITY.

ALL_REDUCE(group_total, Number, partials, COMBINE)

void run(uint workgroup) {
  bool is_inside = find_row(workgroup);
  Number total = IDENTITY;
  EACH_COLUMN(column) {
    Number value = source(row, column);
    total = COMBINE(total, OF_MAGNITUDES ? op_abs(value) : value);
  }
  total = group_total(total);
  if (is_inside && lane == 0) finish_one(0, IS_MEAN ? op_div(total, Number(COLUMNS)) : total);
}
