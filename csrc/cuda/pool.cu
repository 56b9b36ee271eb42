// Max and average pooling. Each thread reduces one window at WIDTH neighbouring channels, where WIDTH divides the
// channels.
//
// The host defines Epilogue, Reducer, THREADS, the window (KERNEL, STRIDE, DILATION and PAD, the padding before), and:
//   Source          The image. Its rows are (image, y, x), and its columns are the channels.
//   BATCH           The loads that a thread has in flight.
//   AVERAGES        Whether the sum is divided by the number of pixels, which includes the padding if COUNTS_PADDING.
//   CHANNELS_LAST   Whether the channels are the fastest axis in memory.
//   REPEATS_EDGE    Whether a tap in the padding reads the nearest pixel instead. That saves every branch, and does not
//                   change the maximum of a window without dilation.

struct Params {
  Epilogue epilogue;
  Source source;
  FastDivmod vectors_in_pixel, result_height, result_width;
  u32 height, width;
  // The image's size with the padding on both sides.
  u32 padded_height, padded_width;
  u32 reversed;
};

// How many taps from `start` lie before `end`, which is past `start`.
template <int KERNEL, int DILATION> DEVICE u32 taps_before(u32 start, u32 end) {
  return least<u32>(KERNEL, ceil_div<u32>(end - start, DILATION));
}

// A position outside the image is clamped to its edge, or else wraps to a large number if it is negative.
DEVICE u32 position(s32 along, s32 length) { return REPEATS_EDGE ? greatest(0, least(along, length - 1)) : along; }

extern "C" __global__ __launch_bounds__(THREADS) void pool(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  constexpr u32 TAPS = u32(KERNEL_Y) * KERNEL_X;
  const Epilogue& epilogue = params.epilogue;
  pdl_launch_dependents();

  // Neighbouring threads go along the axis that is fastest in memory.
  Index image = Index(block_index(params.reversed)) * THREADS + threadIdx.x, channel = 0;
  if constexpr (CHANNELS_LAST) channel = params.vectors_in_pixel.divmod(image) * WIDTH;
  u32 x = params.result_width.divmod(image), y = params.result_height.divmod(image);
  if constexpr (!CHANNELS_LAST) channel = params.vectors_in_pixel.divmod(image) * WIDTH;
  Index line = image * Index(params.result_height.value) + y;
  Epilogue::Row coord = epilogue.coord(line * Index(params.result_width.value) + x);
  pdl_wait();
  if (coord.columns == 0) return;

  auto fetched = epilogue.fetch<WIDTH>(coord, channel);
  Reducer reducer;
  u32 pixels = 0;
#pragma unroll 1
  for (u32 first = 0; first < TAPS; first += BATCH) {
    Source::Fetched<WIDTH> taps[BATCH];
    bool inside[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      u32 tap = least(first + i, TAPS - 1);
      u32 tap_y = position(y * STRIDE_Y + tap / KERNEL_X * DILATION_Y - PAD_Y, params.height);
      u32 tap_x = position(x * STRIDE_X + tap % KERNEL_X * DILATION_X - PAD_X, params.width);
      inside[i] = REPEATS_EDGE || first + i < TAPS && tap_y < params.height && tap_x < params.width;
      RowCoord<3, Index> pixel{{image, tap_y, tap_x}, channel + (inside[i] ? WIDTH : 0)};
      taps[i] = params.source.fetch<WIDTH>(pixel, channel);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (inside[i]) reducer.add(params.source, taps[i]), ++pixels;
  }

  f32 values[WIDTH];
  reducer.finish(params.source, pixels, values);
  if constexpr (COUNTS_PADDING) {
    pixels = taps_before<KERNEL_Y, DILATION_Y>(y * STRIDE_Y, params.padded_height) *
             taps_before<KERNEL_X, DILATION_X>(x * STRIDE_X, params.padded_width);
  }
  if constexpr (AVERAGES) {
#pragma unroll
    for (f32& value : values) value *= real::reciprocal(pixels);
  }
  epilogue.finish<WIDTH>(coord, channel, fetched, values);
}
