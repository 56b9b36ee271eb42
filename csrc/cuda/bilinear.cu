// Bilinear upsampling with the channels last. Each thread makes a vector of WIDTH channels at RUN neighbouring pixels
// of one line. It interpolates each column of the source vertically once, and keeps the last two results for the
// horizontal interpolation. WIDTH divides the channels, and is one aligned access.
//
// The host defines OutputIndexer and AXES (see output_indexer.cuh), whose last two row axes are y and x, and Source.
//
// An 8-bit source is never converted. A byte in bits 16 to 23 of a word reads as the float `byte * 2^-133`, so an FMA
// weights it directly. The host has folded that unit and the source's scale into the factors below.

using Index = OutputIndexer::Index;
using Element = Source::Element;
constexpr int Y = AXES - 2, X = AXES - 1;

// The two taps of each position along an axis.
struct Table {
  const int2* indices;
  const float2* weights;
  // The source's length along this axis.
  u32 length;

  DEVICE bool contains(s32 position) const { return u32(position) < length; }
};

struct Params {
  OutputIndexer output;
  Source source;
  Table vertical, horizontal;
  // What multiplies the weights along each axis, and what is added to the result.
  f32 vertical_factor, horizontal_factor, offset;
  // What a tap adds for each unit of its weight, besides its stored value. A tap outside the source reads the
  // first pixel, and gives that no weight.
  f32 inside_term, outside_term;
};

DEVICE f32 stored_value(const Packet<Element, WIDTH>& packet, int index) {
  if constexpr (sizeof(Element) == 1) {
    constexpr u32 TO_UNSIGNED = is_same<Element, s8> ? 0x80808080 : 0;
    return __uint_as_float(__byte_perm(packet.words[index / 4] ^ TO_UNSIGNED, 0, 0x4044 + index % 4 * 0x100));
  } else {
    return packet.real(index, 0);
  }
}

struct Interpolator {
  const Params& params;

  // The thread's channels in the two lines of the source, and the weights of those lines. The constants are for a column
  // inside the source and for one outside.
  const Element* lines[2];
  bool has_line[2];
  f32 weights[2], inside_constant, outside_constant;

  // The columns that the last pixel read, interpolated vertically.
  int2 positions;
  f32 left[WIDTH], right[WIDTH];

  DEVICE void start(const Index* at) {
    const int2 taps = __ldg(params.vertical.indices + at[Y]);
    const float2 own = __ldg(params.vertical.weights + at[Y]);
    RowCoord<AXES, Index> line{};
#pragma unroll
    for (int axis = 0; axis < Y; ++axis) line.along[axis] = at[axis];
    inside_constant = 0, outside_constant = own.x * params.outside_term + own.y * params.outside_term;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const s32 y = i ? taps.y : taps.x;
      const f32 weight = i ? own.y : own.x;
      const bool is_inside = params.vertical.contains(y);
      has_line[i] = is_inside, line.along[Y] = is_inside ? y : 0;
      lines[i] = params.source.stored.at(line, at[AXES]);
      weights[i] = is_inside ? weight * params.vertical_factor : 0;
      inside_constant += weight * (is_inside ? params.inside_term : params.outside_term);
    }
  }

  DEVICE void interpolate_column(s32 x, f32 (&column)[WIDTH]) const {
    const bool is_inside = params.horizontal.contains(x);
    const Index offset = Index(is_inside ? x : 0) * Index(params.source.stored.row_strides[X]);
    Packet<Element, WIDTH> pixels[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pixels[i].read<WIDTH>(0, lines[i] + offset);
      // A weight of 0 does not cancel an infinity.
      if (sizeof(Element) > 1 && !(is_inside && has_line[i])) pixels[i] = {};
    }
    const f32 upper = is_inside ? weights[0] : 0, lower = is_inside ? weights[1] : 0;
    const f32 constant = is_inside ? inside_constant : outside_constant;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i)
      column[i] = fmaf(stored_value(pixels[1], i), lower, fmaf(stored_value(pixels[0], i), upper, constant));
  }

  DEVICE void step(const Index* at, f32 (&values)[WIDTH], bool is_first) {
    const int2 taps = __ldg(params.horizontal.indices + at[X]);
    const float2 own = __ldg(params.horizontal.weights + at[X]);
    if (is_first) start(at);
    if (is_first || taps.x != positions.x || taps.y != positions.y) {
      if (is_first || taps.x != positions.y) interpolate_column(taps.x, right);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) left[i] = right[i];
      interpolate_column(taps.y, right);
      positions = taps;
    }
    const f32 of_left = own.x * params.horizontal_factor, of_right = own.y * params.horizontal_factor;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = fmaf(right[i], of_right, fmaf(left[i], of_left, params.offset));
  }
};

extern "C" __global__ LAUNCH_BOUNDS(THREADS) void bilinear(const __grid_constant__ Params params) {
  Interpolator interpolator{params};
  params.output.run(
      [&](const Index* at, f32(&values)[WIDTH], bool is_first = true) { interpolator.step(at, values, is_first); });
}
