// Prepares an operand of a float product for the 16-bit tensor cores: it writes a dense matrix whose rows hold, for each
// group, one 16-bit term of it for each of PAIRS products of terms. See templates/split.rs.
//
// A thread writes one vector of each term. The host defines THREADS, Half, Source, whose rows run over AXES axes, and:
//   SOURCE_TERMS   The source's term in each product, in two bits each from the lowest.
//   UNFOLDS        Whether a row holds all the taps of a window (im2col), rather than one pixel.
//   READS_VECTORS  Whether a thread's elements are neighbouring columns of the source, from a multiple of their number.
//   ROW_RUN        The neighbouring threads that take neighbouring rows.
#include "source.cuh"

constexpr int VECTOR = 8;

struct Params {
  Source source;
  uint4* terms;
  // `vectors` and `channels` are those of one group.
  FastDivmod extents[AXES], vectors, groups, channels;
  u32 rows, height, width;
};

// One element of a row, or 0 if it lies in the padding.
DEVICE f32 gather(const Params& params, RowCoord<AXES, u32> coord, u32 group, u32 index) {
  const u32 channel = params.channels.divmod(index), tap = index;
  bool exists = tap < KERNEL_Y * KERNEL_X;
  if constexpr (UNFOLDS) {
    u32 &y = coord.along[least(1, AXES - 1)], &x = coord.along[AXES - 1];
    y = y * STRIDE_Y + tap / KERNEL_X * DILATION_Y - PAD_Y, x = x * STRIDE_X + tap % KERNEL_X * DILATION_X - PAD_X;
    exists &= y < params.height && x < params.width;
  }
  if (!exists) coord.columns = 0;
  f32 value[1];
  params.source.read(coord, group * u32(params.channels.value) + channel, value);
  return exists ? value[0] : 0;
}

extern "C" __global__ LAUNCH_BOUNDS(THREADS) void split(const __grid_constant__ Params params) {
  pdl_launch_dependents();
  u32 rest = (blockIdx.x * THREADS + threadIdx.x) / ROW_RUN;
  const u32 vector = params.vectors.divmod(rest), group = params.groups.divmod(rest);
  const u32 row = rest * ROW_RUN + threadIdx.x % ROW_RUN, channels = params.channels.value;
  RowCoord<AXES, u32> coord{{}, (group + 1) * channels};
  unravel(row, params.extents, coord.along);
  pdl_wait();
  if (row >= params.rows) return;

  f32 values[VECTOR];
  if constexpr (READS_VECTORS) params.source.read(coord, group * channels + vector * VECTOR, values);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const u32 index = vector * VECTOR + i;
    values[i] = !READS_VECTORS ? gather(params, coord, group, index) : index < channels ? values[i] : 0;
  }
  u32 terms[3][VECTOR / 2];
#pragma unroll
  for (int word = 0; word < VECTOR / 2; ++word) split_pair<Half>(values[2 * word], values[2 * word + 1], terms, word);
  uint4* first = params.terms + (row * params.groups.value + group) * PAIRS * params.vectors.value + vector;
  static_for<PAIRS>([&](auto pair) {
    const u32* words = terms[SOURCE_TERMS >> 2 * pair & 3];
    first[pair * params.vectors.value] = make_uint4(words[0], words[1], words[2], words[3]);
  });
}
