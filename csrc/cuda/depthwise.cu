// A depthwise convolution of bytes. A thread makes a tile of pixels at WIDTH neighbouring channels.
//
// It goes down the patch of the source under its tile, loading LINES_AHEAD. For each column and channel, one word
// holds the bytes of the last four rows, so one dp4a takes up to four taps, and a new row costs one permutation.
//
// With dilation, a tile's pixels are STEP apart, so that their taps still fall on one grid: that is the patch, and
// windows are ADVANCE apart in it.
//
// Given: Epilogue, Source (rows are image, y, x), THREADS, WIDTH (at most 4; it divides the channels and is one
// load), TILE, STEP, ADVANCE, KERNEL, STRIDE, DILATION, PAD, CHANNELS, PIXEL_STRIDE and CHANNELS_LAST.

using Index = Epilogue::Index;
using Byte = Source::Element;

constexpr int PATCH_Y = (TILE_Y - 1) * ADVANCE_Y + KERNEL_Y, PATCH_X = (TILE_X - 1) * ADVANCE_X + KERNEL_X;
// A band is up to four rows of the kernel.
constexpr int BANDS = divide_up(KERNEL_Y, 4);

struct Params {
  Epilogue epilogue;
  Source source;
  // [BANDS][KERNEL_X][CHANNELS] words, each with the band's last row in its high byte.
  const s32* weights;
  const f32 *scales, *offsets;
  Divisor tiles_y, tiles_x;
  u32 height, width, result_height, result_width, backwards;
};

// What a thread knows of its channels in advance.
struct Filter {
  Packet<s32, WIDTH> weights[BANDS][KERNEL_X];
  Packet<f32, WIDTH> scales, offsets;

  DEVICE Filter(const Params& params, u32 channel) {
#pragma unroll
    for (int i = 0; i < BANDS * KERNEL_X; ++i)
      weights[i / KERNEL_X][i % KERNEL_X].read<WIDTH>(0, params.weights + channel + i * s64(CHANNELS));
    scales.read<WIDTH>(0, params.scales + channel);
    offsets.read<WIDTH>(0, params.offsets + channel);
  }

  DEVICE s32 add_band(s32 sum, int band, int x, int channel, u32 bytes) const {
    return dot_bytes<Byte>(bytes, weights[band][x].words[channel], sum);
  }

  template <class Number> DEVICE Number first_value(s32 sum, int channel) const {
    if constexpr (same<Number, s64>) return sum;
    else return fmaf(f32(sum), scales.real(channel, 0), offsets.real(channel, 0));
  }
};

// The first pixel of a tile along one axis. STEP tiles interleave.
template <int TILE, int STEP> DEVICE u32 tile_start(u32 tile) { return tile / STEP * STEP * TILE + tile % STEP; }

// The source under a tile. Only the lines that are loaded and not yet used take registers.
struct Patch {
  const Params& params;
  const Byte* line;
  s32 top, left;
  u32 padding, pixels[PATCH_Y][PATCH_X];

  DEVICE Patch(const Params& params, const Byte* image, s32 top, s32 left, u32 padding)
      : params(params), line(image + top * line_stride() + left * PIXEL_STRIDE), top(top), left(left), padding(padding) {}

  DEVICE s64 line_stride() const { return params.source.stored.row_strides[1]; }

  // Lines are loaded in order.
  DEVICE void load(int y) {
    // Positions before the image wrap to large ones, and a line outside it has no width: one comparison a load.
    const u32 width = u32(top + y * DILATION_Y) < params.height ? params.width : 0;
#pragma unroll
    for (int x = 0; x < PATCH_X; ++x) {
      Packet<Byte, WIDTH> pixel{padding};
      if (u32(left + x * DILATION_X) < width) pixel.read<WIDTH>(0, line + x * DILATION_X * PIXEL_STRIDE);
      pixels[y][x] = pixel.words[0];
    }
    line += DILATION_Y * line_stride();
  }
};

DEVICE void finish(const Params& params, Index image_row, u32 y, u32 x, Index channel,
                   Epilogue::Number (&values)[WIDTH]) {
  Epilogue::Row place = params.epilogue.place(image_row + Index(y) * params.result_width + x);
  // Said so, the epilogue's own guard folds into this one.
  place.columns = channel + (y < params.result_height && x < params.result_width ? WIDTH : 0);
  params.epilogue.finish<WIDTH>(place, channel, values);
}

extern "C" __global__ __launch_bounds__(THREADS) void depthwise(const __grid_constant__ Params params) {
  constexpr u32 VECTORS = CHANNELS / WIDTH;
  const Epilogue& epilogue = params.epilogue;
  let_next_kernel_start();

  // Neighbouring threads go along the axis that is fastest in memory.
  Index image = Index(block_in_order(params.backwards)) * THREADS + threadIdx.x;
  u32 channel = 0;
  if constexpr (CHANNELS_LAST) channel = image % VECTORS * WIDTH, image /= VECTORS;
  const u32 first_x = tile_start<TILE_X, STEP_X>(params.tiles_x.peel(image));
  const u32 first_y = tile_start<TILE_Y, STEP_Y>(params.tiles_y.peel(image));
  if constexpr (!CHANNELS_LAST) channel = image % VECTORS * WIDTH, image /= VECTORS;
  const Index image_row = image * params.result_height * params.result_width;
  const Filter filter(params, channel);
  wait_for_previous_kernel();
  if (image_row >= Index(epilogue.rows)) return;

  const Place<3, Index> corner{{image, 0, 0}, CHANNELS};
  const auto& zero_points = params.source.zero_points;
  const u32 padding = u8(s32(zero_points.number<f32>(zero_points.read<1>(corner, Index(0)), 0))) * 0x01010101u;
  Patch patch(params, params.source.stored.at(corner, Index(channel)), first_y * STRIDE_Y - PAD_Y,
              first_x * STRIDE_X - PAD_X, padding);
#pragma unroll
  for (int y = 0; y < LINES_AHEAD; ++y) patch.load(y);

  // Each sum starts from minus that of a window of zero points.
  s32 starts[WIDTH] = {}, sums[TILE_Y][TILE_X][WIDTH];
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) {
#pragma unroll
    for (int i = 0; i < BANDS * KERNEL_X; ++i)
      starts[c] = filter.add_band(starts[c], i / KERNEL_X, i % KERNEL_X, c, padding);
    starts[c] = -starts[c];
  }

  u32 recent[PATCH_X][WIDTH] = {};
  repeat<PATCH_Y>([&](auto line) {
    constexpr int LINE = decltype(line)::value;
#pragma unroll
    for (int i = 0; i < PATCH_X * WIDTH; ++i) {
      u32& bytes = recent[i / WIDTH][i % WIDTH];
      bytes = __byte_perm(bytes, patch.pixels[LINE][i / WIDTH], 0x4321 + i % WIDTH * 0x1000);
    }
    if constexpr (LINE + LINES_AHEAD < PATCH_Y) patch.load(LINE + LINES_AHEAD);
    // Each band that ends on this line, of whichever row of the tile.
    repeat<BANDS>([&](auto band) {
      constexpr int BAND = decltype(band)::value, TOP = LINE + 1 - least(4 * BAND + 4, KERNEL_Y), Y = TOP / ADVANCE_Y;
      if constexpr (TOP >= 0 && TOP % ADVANCE_Y == 0 && Y < TILE_Y) {
#pragma unroll
        for (int x = 0; x < TILE_X; ++x) {
          Epilogue::Number values[WIDTH];
#pragma unroll
          for (int c = 0; c < WIDTH; ++c) {
            s32& sum = sums[Y][x][c];
            if (BAND == 0) sum = starts[c];
#pragma unroll
            for (int tap = 0; tap < KERNEL_X; ++tap)
              sum = filter.add_band(sum, BAND, tap, c, recent[x * ADVANCE_X + tap][c]);
            values[c] = filter.first_value<Epilogue::Number>(sum, c);
          }
          if constexpr (BAND == BANDS - 1)
            finish(params, image_row, first_y + Y * STEP_Y, first_x + x * STEP_X, channel, values);
        }
      }
    });
  });
}
