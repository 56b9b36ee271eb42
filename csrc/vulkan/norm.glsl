// Layer norm and RMS norm. The squares are taken around the mean, so that no digits cancel.

void run(uint workgroup) {
  bool is_inside = find_row(workgroup);
  float mean = 0, squares = 0;
  if (IS_CENTRED) {
    EACH_COLUMN(column) mean += source(row, column);
    mean = op_div(group_sum(mean), float(COLUMNS));
  }
  EACH_COLUMN(column) {
    float centred = op_sub(source(row, column), mean);
    squares += centred * centred;
  }
  float inverse = op_div(1.0, op_sqrt(op_add(op_div(group_sum(squares), float(COLUMNS)), EPSILON)));
  if (!is_inside) return;
  EACH_COLUMN(column) finish_one(column, op_mul(op_sub(source(row, column), mean), inverse));
}
