// Scans an additive mask that several heads share, so that attention_wgmma.cu can skip the tiles that it hides, and read
// a bit for each key in place of the mask. A warp takes one query, and a block those of one `KeyRange`.
//
// The bits are set where the mask is not 0. They lie in the order `[matrix][tile][query][lane of a quad]`, and each word
// has the keys that one thread of the attention kernel holds, in that thread's order.
//
// The host defines Mask (the element type), KEYS (a tile's) and KeyBits (a word).
#include "attention/key_ranges.cuh"

struct Params {
  const Mask* mask;
  // Of the mask's matrices along each axis of the heads, the fastest first.
  FastDivmod extents[HEAD_AXES];
  s64 strides[HEAD_AXES], query_stride, key_stride;
  FastDivmod groups;
  KeyRange* ranges;
  KeyBits* bits;
  u32 queries, keys, tiles;
  // Beside any visible score, one with a mask at or below this has an exponential of exactly 0.
  f32 hidden;
};

constexpr int CHUNKS = ceil_div(KEYS, WARP), TILES_IN_FLIGHT = 16 / CHUNKS;
constexpr u32 MINUS_INFINITY = 0xff800000;

DEVICE KeyRange merge_lanes(KeyRange own) {
  return {__reduce_min_sync(ALL_LANES, own.first), __reduce_max_sync(ALL_LANES, own.end),
          __reduce_min_sync(ALL_LANES, own.least_fill), __reduce_max_sync(ALL_LANES, own.greatest_fill)};
}

DEVICE KeyRange scan_row(const Params& params, const Mask* row, KeyBits* bits) {
  // With this order of a chunk's keys, each byte of a ballot belongs to one lane of a quad.
  const u32 lane = threadIdx.x % WARP, own = lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
  const u64 tile_stride = 4 * SCANNED_QUERIES * params.groups.value;
  KeyRange found;
#pragma unroll 1
  for (u32 start = 0; start < params.tiles; start += TILES_IN_FLIGHT) {
    auto key_at = [&](int tile, int chunk) { return (start + tile) * KEYS + chunk * WARP + own; };
    Packet<Mask, 1> loaded[TILES_IN_FLIGHT][CHUNKS];
#pragma unroll
    for (int i = 0; i < TILES_IN_FLIGHT * CHUNKS; ++i) {
      const u32 key = least(key_at(i / CHUNKS, i % CHUNKS), params.keys - 1);
      loaded[i / CHUNKS][i % CHUNKS].read<1>(0, row + key * params.key_stride);
    }
#pragma unroll
    for (int tile = 0; tile < TILES_IN_FLIGHT; ++tile) {
      KeyBits word = 0;
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        // A key past the end repeats the last one, and one past its tile repeats a key of the next.
        const u32 key = least(key_at(tile, chunk), params.keys - 1);
        const f32 value = loaded[tile][chunk].real(0, 0);
        KeyRange of_key;
        if (!(value <= params.hidden)) of_key.first = key, of_key.end = key + 1;
        if (value != 0) of_key.least_fill = of_key.greatest_fill = __float_as_uint(value);
        found.merge(of_key);
        const u32 filled = __ballot_sync(ALL_LANES, value != 0 && chunk * WARP + own < KEYS);
        word |= KeyBits(u8(filled >> lane % 4 * 8)) << 8 * chunk;
      }
      if (lane < 4 && start + tile < params.tiles) bits[(start + tile) * tile_stride + lane] = word;
    }
  }
  found = merge_lanes(found);
  // Where a finite mask hides every key, none is negligible beside the others.
  if (found.end == 0 && found.least_fill != MINUS_INFINITY) found.first = 0, found.end = params.keys;
  return found;
}

extern "C" __global__ __launch_bounds__(SCANNED_QUERIES* WARP) void mask_ranges(const __grid_constant__ Params params) {
  static_assert(SCANNED_QUERIES == WARP);
  __shared__ uint4 of_warps[SCANNED_QUERIES];
  pdl_launch_dependents();
  u32 matrix = blockIdx.x;
  const u32 warp = threadIdx.x / WARP, query = params.groups.divmod(matrix) * SCANNED_QUERIES + warp;
  KeyBits* bits = params.bits + 4 * (u64(matrix) * params.tiles * params.groups.value * SCANNED_QUERIES + query);
  const Mask* mask = params.mask;
#pragma unroll
  for (int axis = 0; axis < HEAD_AXES; ++axis) mask += params.extents[axis].divmod(matrix) * params.strides[axis];
  pdl_wait();

  // The queries that pad the last work tile repeat the last one.
  const KeyRange own = scan_row(params, mask + least(query, params.queries - 1) * params.query_stride, bits);
  if (threadIdx.x % WARP == 0) of_warps[warp] = {own.first, own.end, own.least_fill, own.greatest_fill};
  __syncthreads();
  if (warp != 0) return;
  const uint4 other = of_warps[threadIdx.x];
  const KeyRange all = merge_lanes({other.x, other.y, other.z, other.w});
  if (threadIdx.x == 0) params.ranges[blockIdx.x] = all;
}
