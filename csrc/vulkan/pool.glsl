// Max and average pooling.

// The taps along one axis that come before the end of the padding.
uint taps_within(int first, uint end, uint kernel, uint dilation) {
  return min(kernel, CEIL_DIV(uint(int(end) - first), dilation));
}

void compute(uint row, uint column, out float values[WIDTH]) {
  Corner corner = corner_of(row);
  uint count = 0;
  UNROLLED(i, WIDTH) values[i] = IS_MAX ? -INFINITY : 0.0;
  for (uint tap = 0; tap < KERNEL_Y * KERNEL_X; tap++) {
    uint pixel;
    if (!find_tap(corner, tap, pixel)) continue;
    float read[WIDTH];
    source(pixel, column, read);
    UNROLLED(i, WIDTH) values[i] = IS_MAX ? op_max(values[i], read[i]) : values[i] + read[i];
    count++;
  }
  if (IS_MAX) return;
  if (COUNTS_PADDING) {
    count = taps_within(corner.y, END_Y, KERNEL_Y, DILATION_Y) * taps_within(corner.x, END_X, KERNEL_X, DILATION_X);
  }
  float inverse = op_div(1.0, float(count));
  UNROLLED(i, WIDTH) values[i] = op_mul(values[i], inverse);
}
