// A direct depthwise convolution of bytes with `dp4a`, tiled in registers.
//
// Each thread computes Y::TILE x X::TILE pixels at WIDTH neighbouring channels. It goes down the patch of the source
// under its tile line by line, in fully unrolled code, and uses no shared memory.
//
// The host defines Epilogue, THREADS, CHANNELS, PIXEL_STRIDE, the axes Y and X of span.cuh, and:
//   Source                  The image. Its rows are (image, y, x), and its columns are the channels.
//   WIDTH                   At most 4, and one aligned load. Where it does not divide the channels, a pixel's last
//                           load takes in the padding after them, whose results are not stored.
//   LINES_AHEAD             The lines of the patch that are loaded before they are needed.
//   LAST_ROW_IS_HORIZONTAL  How the window's last row is packed; see taps.cuh.
//   CHANNELS_LAST           Whether the channels are the fastest axis in memory.
//   FIXED_IMAGE             Whether the image's size and LINE_STRIDE are compiled in.
//   FLAT                    Whether in each tensor of the epilogue a row starts where the previous one ends.
//   SUMS_TILES              If it is defined, each thread also reports the sums of its results; see mean.cu.
#include "depthwise/span.cuh"
#include "depthwise/taps.cuh"
#include "depthwise/tile_sums.cuh"

using Index = Epilogue::Index;
using Byte = Source::Element;

constexpr int PADDED_CHANNELS = ceil_div(CHANNELS, 4) * 4;
constexpr int PATCH_Y = Span<Y>::PATCH, PATCH_X = Span<X>::PATCH;

struct Params {
  Epilogue epilogue;
  Source source;
  // The weights are [FILTER_WORDS][PADDED_CHANNELS]. A channel's correction is minus the sum of its weights.
  const s32 *weights, *corrections;
  const f32 *scales, *offsets;
  Extents y, x;
  u32 reversed;
#ifdef SUMS_TILES
  TileSums* sums;
#endif
};

// The weights and constants of a thread's channels.
struct Filter {
  Packet<s32, WIDTH> weights[FILTER_WORDS], corrections;
  Packet<f32, WIDTH> scales, offsets;

  DEVICE Filter(const Params& params, u32 channel) {
#pragma unroll
    for (int i = 0; i < FILTER_WORDS; ++i)
      weights[i].read<WIDTH>(0, params.weights + channel + i * s64(PADDED_CHANNELS));
    corrections.read<WIDTH>(0, params.corrections + channel);
    scales.read<WIDTH>(0, params.scales + channel);
    offsets.read<WIDTH>(0, params.offsets + channel);
  }

  DEVICE void start(s32 (&acc)[WIDTH], s32 zero_point) const {
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) acc[c] = zero_point * corrections.words[c];
  }

  DEVICE void add(s32 (&acc)[WIDTH], int word, const TapWords& bytes) const {
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) acc[c] = dp4a<Byte>(bytes.words[c], weights[word].words[c], acc[c]);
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

  DEVICE void finish(int y, int x, const Filter& filter, const s32 (&acc)[WIDTH], TileSums& sums) const {
    const Epilogue& epilogue = params.epilogue;
    Epilogue::Number values[WIDTH];
#pragma unroll
    for (int c = 0; c < WIDTH; ++c)
      values[c] = scale_accumulator<Epilogue::Number>(acc[c], filter.scales.real(c, 0), filter.offsets.real(c, 0));

    const Index corner = image_row() + Index(down.first_result()) * along.results() + along.first_result();
    const Index rows_on = Index(y * Y::STEP) * along.results() + x * X::STEP;
    // The pixels of a FLAT tile share their addresses. No huge tensor is FLAT, so the distance fits.
    const int skip = FLAT ? rows_on * CHANNELS : 0;
    Epilogue::Row coord = epilogue.coord(FLAT ? corner : corner + rows_on);
    // Expressing the bounds check as a number of columns lets the compiler merge it with the epilogue's own.
    const u32 own = CHANNELS % WIDTH ? least<u32>(WIDTH, CHANNELS - channel) : WIDTH;
    coord.columns = channel + (down.has_result(y) && along.has_result(x) ? skip + own : 0);
    const auto fetched = epilogue.fetch<WIDTH>(coord, Index(channel), skip);
    const auto results = epilogue.compute(fetched, values);
    epilogue.store(coord, Index(channel), results, skip);
#ifdef SUMS_TILES
    if (down.has_result(y) && along.has_result(x)) sums.add(results);
#endif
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
    const RowCoord<3, Index> corner{{tile.image, 0, 0}, CHANNELS};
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

DEVICE Index thread_index(const Params& params) { return Index(block_index(params.reversed)) * THREADS + threadIdx.x; }

// Neighbouring threads go along the axis that is fastest in memory.
DEVICE Tile own_tile(const Params& params) {
  constexpr u32 VECTORS = ceil_div(CHANNELS, WIDTH);
  Index index = thread_index(params);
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

// With a minimum of one block, ptxas spends registers on loading early, which gains more than extra warps would.
extern "C" __global__ __launch_bounds__(THREADS, 1) void depthwise(const __grid_constant__ Params params) {
  pdl_launch_dependents();
  params.epilogue.chain.fill_table();
  const Tile tile = own_tile(params);
  const Filter filter(params, tile.channel);
  if (tile.image_row() >= Index(params.epilogue.rows)) return;
  pdl_wait();

  Patch patch(tile);
#pragma unroll
  for (int y = 0; y < LINES_AHEAD; ++y) patch.load(y);

  s32 acc[Y::TILE][X::TILE][WIDTH];
#pragma unroll
  for (int i = 0; i < Y::TILE * X::TILE; ++i) filter.start(acc[i / X::TILE][i % X::TILE], patch.zero_point);

  TileSums sums = {};
  TapWords columns[PATCH_X] = {};
  static_for<PATCH_Y>([&](auto line) {
    constexpr int LINE = decltype(line)::value;
#pragma unroll
    for (int x = 0; x < PATCH_X; ++x)
      columns[x].advance<LINE, last_tap(0, Y::KERNEL)>([&](int y) { return patch.pixels[y][x]; });
    if constexpr (LINE + LINES_AHEAD < PATCH_Y) patch.load(LINE + LINES_AHEAD);

    static_for<ROW_GROUPS>([&](auto group) {
      constexpr int ROW_GROUP = decltype(group)::value, ROW = row_at(LINE, last_tap(ROW_GROUP, Y::KERNEL));
      if constexpr (ROW >= 0) {
#pragma unroll
        for (int i = 0; i < X::TILE * X::KERNEL; ++i) {
          const int x = i / X::KERNEL, tap = i % X::KERNEL;
          filter.add(acc[ROW][x], ROW_GROUP * X::KERNEL + tap, columns[x * X::ADVANCE + tap]);
        }
      }
    });

    constexpr int LAST = row_at(LINE, Y::KERNEL - 1);
    if constexpr (LAST >= 0) {
      // If the last row is not horizontal there are no COLUMN_GROUPS, and the compiler removes these permutations.
      TapWords row = {}, runs[PATCH_X];
      static_for<PATCH_X>([&](auto column) {
        row.advance<decltype(column)::value, last_tap(0, X::KERNEL)>([&](int x) { return patch.pixels[LINE][x]; });
        runs[column] = row;
      });
#pragma unroll
      for (int x = 0; x < X::TILE; ++x) {
        static_for<COLUMN_GROUPS>([&](int run) {
          filter.add(acc[LAST][x], ROW_GROUPS * X::KERNEL + run, runs[x * X::ADVANCE + last_tap(run, X::KERNEL)]);
        });
        tile.finish(LAST, x, filter, acc[LAST][x], sums);
      }
    }
  });
#ifdef SUMS_TILES
  params.sums[thread_index(params)] = sums;
#endif
}
