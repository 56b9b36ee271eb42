// A depthwise convolution in floats. Each thread computes WIDTH neighbouring channels of PIXELS neighbouring results in
// one row, so that it reads each weight once and shares the overlapping windows.
//
// The host defines those, THREADS, the window, Epilogue, and:
//   Source   The image. Its rows are (image, y, x), and its columns are the channels, which WIDTH divides.
//   Weights  Its rows are the window's (y, x).
//   Bias     One row.

struct Params {
  Epilogue epilogue;
  Source source;
  Weights weights;
  Bias bias;
  FastDivmod vectors_in_pixel, runs_in_row, result_height;
  u32 result_width, height, width;
};

// The pixels in a row of the image that a thread's windows cover.
constexpr int SPAN = (PIXELS - 1) * STRIDE_X + (KERNEL_X - 1) * DILATION_X + 1;

constexpr bool IS_FLOAT =
    is_same<Source::Element, f32> || is_same<Source::Element, f16> || is_same<Source::Element, bf16>;

extern "C" __global__ LAUNCH_BOUNDS(THREADS) void float_depthwise(const __grid_constant__ Params params) {
  const Epilogue& epilogue = params.epilogue;
  pdl_launch_dependents();

  u32 image = blockIdx.x * THREADS + threadIdx.x;
  const u32 channel = params.vectors_in_pixel.divmod(image) * WIDTH, end = channel + WIDTH;
  const u32 x = params.runs_in_row.divmod(image) * PIXELS, first_result = image * params.result_width + x;
  const u32 y = params.result_height.divmod(image);
  pdl_wait();
  if (first_result >= epilogue.rows) return;

  f32 sums[PIXELS][WIDTH] = {};
#pragma unroll 1
  for (u32 tap_y = 0; tap_y < KERNEL_Y; ++tap_y) {
    // A position in the padding before the image wraps to a large number.
    const u32 from_y = y * STRIDE_Y + tap_y * DILATION_Y - PAD_Y;
    f32 pixels[SPAN][WIDTH];
#pragma unroll
    for (int i = 0; i < SPAN; ++i) {
      const u32 from_x = x * STRIDE_X + i - PAD_X;
      const bool is_inside = from_y < params.height && from_x < params.width;
      params.source.read(RowCoord<3, u32>{{image, from_y, from_x}, is_inside ? end : 0}, channel, pixels[i]);
      // What is not read comes as stored zeros, which are real zeros only in a float type.
#pragma unroll
      for (f32& value : pixels[i]) value = is_inside || IS_FLOAT ? value : 0;
    }
#pragma unroll
    for (u32 tap_x = 0; tap_x < KERNEL_X; ++tap_x) {
      f32 weights[WIDTH];
      params.weights.read(RowCoord<2, u32>{{tap_y, tap_x}, end}, channel, weights);
#pragma unroll
      for (int i = 0; i < PIXELS * WIDTH; ++i)
        sums[i / WIDTH][i % WIDTH] += pixels[i / WIDTH * STRIDE_X + tap_x * DILATION_X][i % WIDTH] * weights[i % WIDTH];
    }
  }

  f32 bias[WIDTH];
  params.bias.read(RowCoord<1, u32>{{0}, end}, channel, bias);
#pragma unroll
  for (int pixel = 0; pixel < PIXELS; ++pixel) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sums[pixel][i] += bias[i];
    epilogue.finish<WIDTH>(epilogue.coord(first_result + pixel, x + pixel < params.result_width), channel, sums[pixel]);
  }
}
