// A depthwise convolution of bytes. A thread makes a tile of pixels at WIDTH neighbouring channels.
//
// It goes down the patch of the source under its tile, loading LINES_AHEAD, in one straight line of code.
//
// Given: Epilogue, Source (rows are image, y, x), THREADS, WIDTH (at most 4; it divides the channels and is one
// load), the axes Y and X of span.cuh, LINES_AHEAD, ACROSS, CHANNELS, CHANNELS_LAST, PIXEL_STRIDE, FIXED_IMAGE, and
// with that LINE_STRIDE and FLAT (each tensor of the epilogue has one row straight after another).
#include "depthwise/span.cuh"
#include "depthwise/taps.cuh"

using Index = Epilogue::Index;
using Byte = Source::Element;

constexpr int PATCH_Y = Span<Y>::PATCH, PATCH_X = Span<X>::PATCH;

struct Params {
  Epilogue epilogue;
  Source source;
  // [FILTER_WORDS][CHANNELS], and for each channel minus the sum of its weights.
  const s32 *weights, *corrections;
  const f32 *scales, *offsets;
  Extents y, x;
  u32 backwards;
};

// What a thread knows of its channels in advance.
struct Filter {
  Packet<s32, WIDTH> weights[FILTER_WORDS], corrections;
  Packet<f32, WIDTH> scales, offsets;

  DEVICE Filter(const Params& params, u32 channel) {
#pragma unroll
    for (int i = 0; i < FILTER_WORDS; ++i) weights[i].read<WIDTH>(0, params.weights + channel + i * s64(CHANNELS));
    corrections.read<WIDTH>(0, params.corrections + channel);
    scales.read<WIDTH>(0, params.scales + channel);
    offsets.read<WIDTH>(0, params.offsets + channel);
  }

  DEVICE void start(s32 (&sums)[WIDTH], s32 zero_point) const {
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) sums[c] = zero_point * corrections.words[c];
  }

  DEVICE void add(s32 (&sums)[WIDTH], int word, const Recent& bytes) const {
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) sums[c] = dot_bytes<Byte>(bytes.words[c], weights[word].words[c], sums[c]);
  }
};

// A thread's pixels of the result, and the source under them.
struct Tile {
  const Params& params;
  Span<Y> down;
  Span<X> along;
  Index image;
  u32 channel;

  DEVICE Index image_row() const { return image * down.results() * along.results(); }

  DEVICE void finish(int y, int x, const Filter& filter, const s32 (&sums)[WIDTH]) const {
    const Epilogue& epilogue = params.epilogue;
    Epilogue::Number values[WIDTH];
#pragma unroll
    for (int c = 0; c < WIDTH; ++c)
      values[c] = first_value<Epilogue::Number>(sums[c], filter.scales.real(c, 0), filter.offsets.real(c, 0));

    const Index corner = image_row() + Index(down.first_result()) * along.results() + along.first_result();
    const Index rows_on = Index(y * Y::STEP) * along.results() + x * X::STEP;
    // The pixels of a FLAT tile share their addresses. No huge tensor is FLAT, so the distance fits.
    const int skip = FLAT ? rows_on * CHANNELS : 0;
    Epilogue::Row place = epilogue.place(FLAT ? corner : corner + rows_on);
    // Said so, the epilogue's own guard folds into this one.
    place.columns = channel + (down.has_result(y) && along.has_result(x) ? skip + WIDTH : 0);
    const auto fetched = epilogue.fetch<WIDTH>(place, Index(channel), skip);
    epilogue.store(place, Index(channel), epilogue.compute(fetched, values), skip);
  }
};

// The source under a tile. Only the lines that are loaded and not yet used take registers.
struct Patch {
  const Tile& tile;
  const Byte* line;
  s32 zero_point;
  u32 pixels[PATCH_Y][PATCH_X];

  DEVICE Patch(const Tile& tile) : tile(tile) {
    const Source& source = tile.params.source;
    const Place<3, Index> corner{{tile.image, 0, 0}, CHANNELS};
    zero_point = s32(source.zero_points.number<f32>(source.zero_points.read<1>(corner, Index(0)), 0));
    line = source.stored.at(corner, Index(tile.channel)) + tile.down.first_pixel() * line_stride() +
           tile.along.first_pixel() * PIXEL_STRIDE;
  }

  DEVICE s64 line_stride() const { return FIXED_IMAGE ? LINE_STRIDE : tile.params.source.stored.row_strides[1]; }

  // Lines are loaded in order.
  DEVICE void load(int y) {
#pragma unroll
    for (int x = 0; x < PATCH_X; ++x) {
      Packet<Byte, WIDTH> pixel{u8(zero_point) * 0x01010101u};
      if (tile.down.has_pixel(y) & tile.along.has_pixel(x)) pixel.read<WIDTH>(0, line + x * X::DILATION * PIXEL_STRIDE);
      pixels[y][x] = pixel.words[0];
    }
    line += Y::DILATION * line_stride();
  }
};

// Neighbouring threads go along the axis that is fastest in memory.
DEVICE Tile own_tile(const Params& params) {
  constexpr u32 VECTORS = CHANNELS / WIDTH;
  Index index = Index(block_in_order(params.backwards)) * THREADS + threadIdx.x;
  u32 channel = 0;
  if constexpr (CHANNELS_LAST) channel = index % VECTORS * WIDTH, index /= VECTORS;
  const Span<X> along(params.x, index);
  const Span<Y> down(params.y, index);
  if constexpr (!CHANNELS_LAST) channel = index % VECTORS * WIDTH, index /= VECTORS;
  return {params, down, along, index, channel};
}

// The row of the tile whose windows have their `tap`-th row on `line`, or -1.
DEVICE constexpr int row_at(int line, int tap) {
  const int top = line - tap;
  return top >= 0 && top % Y::ADVANCE == 0 && top / Y::ADVANCE < Y::TILE ? top / Y::ADVANCE : -1;
}

// Told that one block will do, the assembler spends registers on loading early, which is worth more than warps.
extern "C" __global__ __launch_bounds__(THREADS, 1) void depthwise(const __grid_constant__ Params params) {
  let_next_kernel_start();
  const Tile tile = own_tile(params);
  const Filter filter(params, tile.channel);
  if (tile.image_row() >= Index(params.epilogue.rows)) return;
  wait_for_previous_kernel();

  Patch patch(tile);
#pragma unroll
  for (int y = 0; y < LINES_AHEAD; ++y) patch.load(y);

  s32 sums[Y::TILE][X::TILE][WIDTH];
#pragma unroll
  for (int i = 0; i < Y::TILE * X::TILE; ++i) filter.start(sums[i / X::TILE][i % X::TILE], patch.zero_point);

  Recent columns[PATCH_X] = {};
  repeat<PATCH_Y>([&](auto line) {
    constexpr int LINE = decltype(line)::value;
#pragma unroll
    for (int x = 0; x < PATCH_X; ++x)
      columns[x].reach<LINE, last_tap(0, Y::KERNEL)>([&](int y) { return patch.pixels[y][x]; });
    if constexpr (LINE + LINES_AHEAD < PATCH_Y) patch.load(LINE + LINES_AHEAD);

    repeat<BANDS>([&](auto band) {
      constexpr int BAND = decltype(band)::value, ROW = row_at(LINE, last_tap(BAND, Y::KERNEL));
      if constexpr (ROW >= 0) {
#pragma unroll
        for (int i = 0; i < X::TILE * X::KERNEL; ++i) {
          const int x = i / X::KERNEL, tap = i % X::KERNEL;
          filter.add(sums[ROW][x], BAND * X::KERNEL + tap, columns[x * X::ADVANCE + tap]);
        }
      }
    });

    constexpr int LAST = row_at(LINE, Y::KERNEL - 1);
    if constexpr (LAST >= 0) {
      // Unless this row is taken ACROSS, there are no RUNS, and nothing is left of these permutations.
      Recent row = {}, runs[PATCH_X];
      repeat<PATCH_X>([&](auto column) {
        row.reach<decltype(column)::value, last_tap(0, X::KERNEL)>([&](int x) { return patch.pixels[LINE][x]; });
        runs[column] = row;
      });
#pragma unroll
      for (int x = 0; x < X::TILE; ++x) {
        repeat<RUNS>([&](int run) {
          filter.add(sums[LAST][x], BANDS * X::KERNEL + run, runs[x * X::ADVANCE + last_tap(run, X::KERNEL)]);
        });
        tile.finish(LAST, x, filter, sums[LAST][x]);
      }
    }
  });
}
