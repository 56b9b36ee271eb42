// Max and average pooling. Each thread reduces a tile of PIXELS_Y x PIXELS_X windows at WIDTH neighbouring channels,
// where WIDTH divides the channels. Windows that overlap share their loads, and the reductions along their lines.
//
// The host defines Epilogue, Reducer, THREADS, the window (KERNEL, STRIDE, DILATION and PAD, the padding before), and:
//   Source          The image. Its rows are (image, y, x), and its columns are the channels.
//   BATCH           The loads that a thread has in flight, if its tile is one window.
//   AVERAGES        Whether the sum is divided by the number of pixels, which includes the padding if COUNTS_PADDING.
//   CHANNELS_LAST   Whether the channels are the fastest axis in memory.
//   REPEATS_EDGE    Whether a tap in the padding reads the nearest pixel instead. That saves every branch, and does not
//                   change the maximum of a window without dilation.

struct Params {
  Epilogue epilogue;
  Source source;
  FastDivmod vectors_in_pixel, tiles_y, tiles_x;
  u32 result_height, result_width, height, width;
  // The image's size with the padding on both sides.
  u32 padded_height, padded_width;
  u32 reversed;
};

using Index = Epilogue::Index;

// How many of a window's taps along one axis lie from `first` up to `end`. All three count from the start of the padding.
template <int KERNEL, int DILATION> DEVICE u32 taps_within(u32 start, u32 first, u32 end) {
  auto before = [&](u32 limit) { return least<u32>(KERNEL, ceil_div<u32>(greatest(limit, start) - start, DILATION)); };
  return before(end) - before(first);
}

// A position outside the image is clamped to its edge, or else wraps to a large number if it is negative.
DEVICE u32 position(s32 along, s32 length) { return REPEATS_EDGE ? greatest(0, least(along, length - 1)) : along; }

struct Tap {
  Source::Fetched<WIDTH> values;
  bool is_inside;
};

// A thread's windows, of which the first gives the result's pixel (y, x).
struct Tile {
  const Params& params;
  Index image, channel;
  u32 y, x;

  // Loads the pixel at this distance from the first window's corner.
  DEVICE Tap load(u32 down, u32 across, bool exists = true) const {
    u32 tap_y = position(y * STRIDE_Y + down - PAD_Y, params.height);
    u32 tap_x = position(x * STRIDE_X + across - PAD_X, params.width);
    bool is_inside = REPEATS_EDGE || exists && tap_y < params.height && tap_x < params.width;
    RowCoord<3, Index> pixel{{image, tap_y, tap_x}, channel + (is_inside ? WIDTH : 0)};
    return {params.source.fetch<WIDTH>(pixel, channel), is_inside};
  }

  // One window of any size.
  DEVICE void reduce(Reducer (&reducers)[1][1]) const {
    constexpr u32 TAPS = u32(KERNEL_Y) * KERNEL_X;
#pragma unroll 1
    for (u32 first = 0; first < TAPS; first += BATCH) {
      Tap taps[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        u32 tap = least(first + i, TAPS - 1);
        taps[i] = load(tap / KERNEL_X * DILATION_Y, tap % KERNEL_X * DILATION_X, first + i < TAPS);
      }
#pragma unroll
      for (const Tap& tap : taps)
        if (tap.is_inside) reducers[0][0].add(params.source, tap.values);
    }
  }

  // Several small windows without dilation. All of their loads are in flight at once.
  template <int DOWN, int ACROSS> DEVICE void reduce(Reducer (&reducers)[DOWN][ACROSS]) const {
    constexpr int LINES = (DOWN - 1) * STRIDE_Y + KERNEL_Y, LENGTH = (ACROSS - 1) * STRIDE_X + KERNEL_X;
    Tap taps[LINES][LENGTH];
#pragma unroll
    for (int i = 0; i < LINES * LENGTH; ++i) taps[i / LENGTH][i % LENGTH] = load(i / LENGTH, i % LENGTH);
#pragma unroll
    for (int i = 0; i < LINES * ACROSS; ++i) {
      const int line = i / ACROSS, across = i % ACROSS;
      Reducer of_line;
#pragma unroll
      for (int k = 0; k < KERNEL_X; ++k) {
        const Tap& tap = taps[line][across * STRIDE_X + k];
        if (tap.is_inside) of_line.add(params.source, tap.values);
      }
#pragma unroll
      for (int down = 0; down < DOWN; ++down)
        if (u32(line - down * STRIDE_Y) < KERNEL_Y) merge_into(reducers[down][across], of_line);
    }
  }

  DEVICE Epilogue::Row coord(u32 down, u32 across) const {
    Index row = (image * params.result_height + y + down) * params.result_width + x + across;
    bool is_inside = y + down < params.result_height && x + across < params.result_width;
    return params.epilogue.coord(row, is_inside && row < Index(params.epilogue.rows));
  }

  DEVICE void finish(u32 down, u32 across, const Reducer& reducer) const {
    auto pixels_within = [&](u32 top, u32 bottom, u32 left, u32 right) {
      return taps_within<KERNEL_Y, DILATION_Y>((y + down) * STRIDE_Y, top, bottom) *
             taps_within<KERNEL_X, DILATION_X>((x + across) * STRIDE_X, left, right);
    };
    u32 pixels = pixels_within(PAD_Y, PAD_Y + params.height, PAD_X, PAD_X + params.width);
    f32 values[WIDTH];
    reducer.finish(params.source, pixels, values);
    if constexpr (COUNTS_PADDING) pixels = pixels_within(0, params.padded_height, 0, params.padded_width);
    if constexpr (AVERAGES) {
#pragma unroll
      for (f32& value : values) value *= real::reciprocal(pixels);
    }
    params.epilogue.finish<WIDTH>(coord(down, across), channel, values);
  }
};

extern "C" __global__ LAUNCH_BOUNDS(THREADS) void pool(const __grid_constant__ Params params) {
  pdl_launch_dependents();

  // Neighbouring threads go along the axis that is fastest in memory.
  Index image = Index(block_index(params.reversed)) * THREADS + threadIdx.x, channel = 0;
  if constexpr (CHANNELS_LAST) channel = params.vectors_in_pixel.divmod(image) * WIDTH;
  u32 x = params.tiles_x.divmod(image) * PIXELS_X, y = params.tiles_y.divmod(image) * PIXELS_Y;
  if constexpr (!CHANNELS_LAST) channel = params.vectors_in_pixel.divmod(image) * WIDTH;
  const Tile tile{params, image, channel, y, x};
  pdl_wait();
  if (tile.coord(0, 0).columns == 0) return;

  Reducer reducers[PIXELS_Y][PIXELS_X];
  tile.reduce(reducers);
#pragma unroll
  for (int i = 0; i < PIXELS_Y * PIXELS_X; ++i)
    tile.finish(i / PIXELS_X, i % PIXELS_X, reducers[i / PIXELS_X][i % PIXELS_X]);
}
