// Pooling. A thread folds one window at WIDTH neighbouring channels.
//
// Given: Epilogue, Source (rows are image, y, x; columns are channels), Fold, THREADS, WIDTH, BATCH (loads in
// flight), KERNEL, STRIDE, DILATION, PAD (before), AVERAGES, COUNTS_PADDING, CHANNELS_LAST and REPEATS_EDGE.
// WIDTH divides the channels. With REPEATS_EDGE a tap in the padding reads the nearest pixel instead, which
// changes no dense window's maximum and saves every branch.

struct Params {
  Epilogue epilogue;
  Source source;
  Divisor vectors_in_pixel, result_height, result_width;
  u32 height, width;
  // With the padding on both sides.
  u32 padded_height, padded_width;
  u32 backwards;
};

// How many taps from `start` lie before `end`, which is past `start`.
template <int KERNEL, int DILATION> DEVICE u32 taps_before(u32 start, u32 end) {
  return least<u32>(KERNEL, divide_up<u32>(end - start, DILATION));
}

// Positions before the image are clamped, or wrap to large ones.
DEVICE u32 position(s32 along, s32 length) { return REPEATS_EDGE ? greatest(0, least(along, length - 1)) : along; }

extern "C" __global__ __launch_bounds__(THREADS) void pool(const __grid_constant__ Params params) {
  using Index = Epilogue::Index;
  constexpr u32 TAPS = u32(KERNEL_Y) * KERNEL_X;
  const Epilogue& epilogue = params.epilogue;
  let_next_kernel_start();

  // Neighbouring threads go along the axis that is fastest in memory.
  Index image = Index(block_in_order(params.backwards)) * THREADS + threadIdx.x, channel = 0;
  if constexpr (CHANNELS_LAST) channel = params.vectors_in_pixel.peel(image) * WIDTH;
  u32 x = params.result_width.peel(image), y = params.result_height.peel(image);
  if constexpr (!CHANNELS_LAST) channel = params.vectors_in_pixel.peel(image) * WIDTH;
  Index line = image * Index(params.result_height.value) + y;
  Epilogue::Row place = epilogue.place(line * Index(params.result_width.value) + x);
  wait_for_previous_kernel();
  if (place.columns == 0) return;

  auto fetched = epilogue.fetch<WIDTH>(place, channel);
  Fold fold;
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
      Place<3, Index> pixel{{image, tap_y, tap_x}, channel + (inside[i] ? WIDTH : 0)};
      taps[i] = params.source.fetch<WIDTH>(pixel, channel);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (inside[i]) fold.add(params.source, taps[i]), ++pixels;
  }

  f32 values[WIDTH];
  fold.finish(params.source, pixels, values);
  if constexpr (COUNTS_PADDING) {
    pixels = taps_before<KERNEL_Y, DILATION_Y>(y * STRIDE_Y, params.padded_height) *
             taps_before<KERNEL_X, DILATION_X>(x * STRIDE_X, params.padded_width);
  }
  if constexpr (AVERAGES) {
#pragma unroll
    for (f32& value : values) value *= real::reciprocal(pixels);
  }
  epilogue.finish<WIDTH>(place, channel, fetched, values);
}
