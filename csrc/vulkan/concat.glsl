// Columns run along the joined axis. SOURCES lists each source's reader with the columns where it starts and ends.

void compute(uint row, uint column, out Number values[WIDTH]) {
  UNROLLED(i, WIDTH) values[i] = 0;
#define SOURCE(read, start, end) if (column >= start && column < end) read(row, column - start, values);
  SOURCES
}
