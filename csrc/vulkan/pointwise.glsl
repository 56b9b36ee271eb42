// The chain loads the source itself, so the kernel supplies nothing.

void compute(uint row, uint column, out Number values[WIDTH]) { UNROLLED(i, WIDTH) values[i] = 0; }
