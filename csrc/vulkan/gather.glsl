// Columns run along the axis that is looked up.

void compute(uint row, uint column, out Number values[WIDTH]) {
  uint position;
  values[0] = 0;
  if (resolve(indices(row, column), position)) values[0] = source(row, position);
}
