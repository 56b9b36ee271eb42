// The scale or the zero point that maps the range of all elements and 0 onto u8.

void run(uint workgroup) {
  bool is_inside = find_row(workgroup);
  float low = 0, high = 0;
  EACH_COLUMN(column) {
    float value = source(row, column);
    low = op_min(low, value);
    high = op_max(high, value);
  }
  low = group_min(low);
  float span = op_sub(group_max(high), low), scale = is_zero(span) ? 1.0 : op_div(span, 255.0);
  if (is_inside && lane == 0) finish_one(0, IS_SCALE ? scale : op_div(-low, scale));
}
