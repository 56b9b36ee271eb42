// The softmax of each row, in three passes.

void run(uint workgroup) {
  bool is_inside = find_row(workgroup);
  float largest = -INFINITY, total = 0;
  EACH_COLUMN(column) largest = op_max(largest, source(row, column));
  largest = group_max(largest);
  EACH_COLUMN(column) total += op_exp(op_sub(source(row, column), largest));
  float inverse = op_div(1.0, group_sum(total));
  if (!is_inside) return;
  EACH_COLUMN(column) finish_one(column, op_mul(op_exp(op_sub(source(row, column), largest)), inverse));
}
