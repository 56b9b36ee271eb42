// A window over an image. A row of the source or of the result is one pixel, and its columns are the channels.

struct Corner {
  uint image;
  int y, x;
};

// The first tap of the window of one row of the result. It may lie in the padding.
Corner corner_of(uint row) {
  int y = int(row / OUTPUT_X % OUTPUT_Y), x = int(row % OUTPUT_X);
  return Corner(row / (OUTPUT_Y * OUTPUT_X), y * int(STRIDE_Y) - int(PAD_Y), x * int(STRIDE_X) - int(PAD_X));
}

// Finds the source's row at a distance from a corner, and gives false if that is padding.
bool find_pixel(Corner corner, uint down, uint across, out uint row) {
  uint y = uint(corner.y) + down, x = uint(corner.x) + across;
  row = (corner.image * IMAGE_Y + y) * IMAGE_X + x;
  return y < IMAGE_Y && x < IMAGE_X;
}

bool find_tap(Corner corner, uint tap, out uint row) {
  return find_pixel(corner, tap / KERNEL_X * DILATION_Y, tap % KERNEL_X * DILATION_X, row);
}
