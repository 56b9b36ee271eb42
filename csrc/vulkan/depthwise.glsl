// A depthwise convolution. Each thread computes WIDTH channels of PIXELS neighbouring pixels, and loads each pixel
// of the span under their windows once. Sums of 8-bit products stay below 2^24 here, where f32 is exact.

void run(uint workgroup) {
  const uint VECTORS = COLUMNS / WIDTH, STRIPS = CEIL_DIV(OUTPUT_X, PIXELS);
  const uint SPAN = (PIXELS - 1) * STRIDE_X + (KERNEL_X - 1) * DILATION_X + 1;
  uint position = workgroup * THREADS + THREAD;
  if (position >= ROWS / OUTPUT_X * STRIPS * VECTORS) return;
  uint column = position % VECTORS * WIDTH, x = position / VECTORS % STRIPS * PIXELS;
  uint row = position / (VECTORS * STRIPS) * OUTPUT_X + x;
  Corner corner = corner_of(row);

  float sums[PIXELS][WIDTH];
  UNROLLED(p, PIXELS) UNROLLED(i, WIDTH) sums[p][i] = 0;
  for (uint y = 0; y < KERNEL_Y; y++) {
    float taps[KERNEL_X][WIDTH];
    UNROLLED(tap, KERNEL_X) weights(y * KERNEL_X + tap, column, taps[tap]);
    UNROLLED(across, SPAN) {
      float read[WIDTH];
      uint pixel;
      UNROLLED(i, WIDTH) read[i] = 0;
      if (find_pixel(corner, y * DILATION_Y, across, pixel)) source(pixel, column, read);
      UNROLLED(p, PIXELS) {
        uint reach = across - p * STRIDE_X, tap = reach / DILATION_X;
        if (across >= p * STRIDE_X && reach % DILATION_X == 0 && tap < KERNEL_X) {
          UNROLLED(i, WIDTH) sums[p][i] += read[i] * taps[tap][i];
        }
      }
    }
  }

  load_column_constants(column);
  UNROLLED(p, PIXELS) {
    if (x + p >= OUTPUT_X) return;
    Number values[WIDTH];
#ifdef SUM_SCALE
    UNROLLED(i, WIDTH) values[i] = scaled(int(sums[p][i]), integer_bias(0, column + i));
#else
    values = sums[p];
#endif
    finish(row + p, column, values);
  }
}
