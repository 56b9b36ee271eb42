// The work tiles of attention_wgmma.cu, and the way of its operands from global memory to the tensor cores.
#pragma once
#include "attention/key_ranges.cuh"
#include "wgmma/pipeline.cuh"

constexpr int WARPGROUP = 4 * WARP, WGMMA_M = 64, CONSUMER_WARPS = 4 * CONSUMERS, QUERIES = CONSUMERS * WGMMA_M;

struct WorkTile {
  // The head's number, and its position along each axis, the fastest first.
  u32 head, along[HEAD_AXES];
  u32 first_query, first_tile, end_tile;
#ifdef SCANS_MASK
  // If the mask holds only 0 and `fill`, the bits of the first query in tile 0. Otherwise it is null.
  const KeyBits* bits;
  f32 fill;
#endif
};

#ifdef SCANS_MASK
// What mask_ranges.cu found. Its queries are padded to whole work tiles.
struct MaskTable {
  // It is null if the mask has not been scanned.
  const KeyRange* ranges;
  const KeyBits* bits;
  // The matrices from one head to the next along each axis.
  u32 steps[HEAD_AXES], queries;

  DEVICE void narrow(WorkTile& work, u32 key_tiles) const {
    u32 matrix = 0;
#pragma unroll
    for (int axis = 0; axis < HEAD_AXES; ++axis) matrix += work.along[axis] * steps[axis];
    const KeyRange* own = ranges + matrix * (queries / SCANNED_QUERIES) + work.first_query / SCANNED_QUERIES;
    KeyRange keys;
#pragma unroll
    for (int i = 0; i < QUERIES / SCANNED_QUERIES; ++i) keys.merge(own[i]);
    // Queries that see no key still take one tile, which makes their probabilities NaN.
    work.end_tile = ceil_div<u32>(greatest(keys.end, 1u), KEYS);
    work.first_tile = least(keys.first / KEYS, work.end_tile - 1);
    work.bits = keys.has_one_fill() ? bits + 4 * (u64(matrix) * key_tiles * queries + work.first_query) : nullptr;
    work.fill = __uint_as_float(keys.greatest_fill);
  }

  // A consumer thread's bits for one of its two rows.
  DEVICE KeyBits own_bits(const WorkTile& work, u32 tile, int row) const {
    return work.bits[4 * (u64(tile) * queries + threadIdx.x / WARP * 16 + 8 * row) + threadIdx.x % WARP];
  }
};
#endif

// Neighbouring blocks take the same head, so that they share its keys and values in L2. But under a causal mask the last
// queries take longest, and if it `is_by_length` those of all heads come first, which evens out the blocks' work.
struct Scheduler {
  // `fastest` is the number of heads if it is by length, and otherwise `query_tiles`.
  FastDivmod fastest, head_extents[HEAD_AXES];
#ifdef SCANS_MASK
  MaskTable mask;
#endif
  // For each tile of queries, the first tile of keys and the end of those that a constant mask leaves visible.
  // It is null if they all are.
  const uint2* visible;
  u32 is_by_length, query_tiles, key_tiles, work_tiles;

  DEVICE WorkTile work_tile(u32 index) const {
    const u32 fast = fastest.divmod(index), query_tile = query_tiles - 1 - (is_by_length ? index : fast);
    u32 head = is_by_length ? fast : index;
    const uint2 tiles = visible ? __ldg(visible + query_tile) : make_uint2(0, key_tiles);
    WorkTile work{head, {}, query_tile * QUERIES, tiles.x, tiles.y};
#pragma unroll
    for (int axis = 0; axis < HEAD_AXES; ++axis) work.along[axis] = head_extents[axis].divmod(head);
#ifdef SCANS_MASK
    if (mask.ranges) mask.narrow(work, key_tiles);
#endif
    return work;
  }
};

// ROWS positions with COLUMNS features in shared memory, as matrices side by side that are each one swizzle wide.
template <int ROWS, int COLUMNS> struct OperandTile {
  static constexpr int SWIZZLE_BYTES = COLUMNS % 64 == 0 ? 128 : COLUMNS % 32 == 0 ? 64 : 32;
  static constexpr int PARTS = 2 * COLUMNS / SWIZZLE_BYTES, PART_BYTES = ROWS * SWIZZLE_BYTES;
  static constexpr int BYTES = PARTS * PART_BYTES;
  SharedMatrix<SWIZZLE_BYTES> matrix;

  DEVICE explicit OperandTile(u32 address) : matrix(address) {}

  // The descriptor for a product that sums over 16 features.
  DEVICE u64 k_major(int row, int feature) const {
    return matrix.descriptor(row, 2 * feature / SWIZZLE_BYTES * PART_BYTES + 2 * feature % SWIZZLE_BYTES);
  }

  // The descriptor for a product that sums over 16 positions. Its leading offset is the distance between the matrices.
  DEVICE u64 n_major(int row) const { return matrix.descriptor(row, 0) + (u32(PART_BYTES / 16 - 1) << 16); }
};

using QueryTile = OperandTile<QUERIES, DEPTH>;
using KeyTile = OperandTile<KEYS, DEPTH>;
using ValueTile = OperandTile<KEYS, WIDTH>;

// TMA fills what lies past the end of a head's positions or features with zeros.
struct Operand {
  TensorMap map;
  // 0 for an axis along which heads share it, and otherwise 1.
  u32 steps[HEAD_AXES];

  template <class Tile> DEVICE void load(CopyTarget to, const WorkTile& work, u32 position) const {
#pragma unroll
    for (int part = 0; part < Tile::PARTS; ++part) {
      tma_load_5d(to + part * Tile::PART_BYTES, map, part * Tile::SWIZZLE_BYTES, position, work.along[0] * steps[0],
                  work.along[1] * steps[1], work.along[2] * steps[2]);
    }
  }
};

using QueryPipeline = Pipeline<QUERY_STAGES, QueryTile::BYTES, CONSUMER_WARPS>;
using KeyPipeline = Pipeline<STAGES, KeyTile::BYTES, CONSUMER_WARPS>;
using ValuePipeline = Pipeline<STAGES, ValueTile::BYTES, CONSUMER_WARPS>;

struct SharedStorage {
  QueryPipeline queries;
  KeyPipeline keys;
  ValuePipeline values;

  DEVICE explicit SharedStorage(u32 start)
      : queries{start, start + QueryPipeline::BYTES + KeyPipeline::BYTES + ValuePipeline::BYTES},
        keys{queries.stages + QueryPipeline::BYTES, queries.barriers + QueryPipeline::BARRIER_BYTES},
        values{keys.stages + KeyPipeline::BYTES, keys.barriers + KeyPipeline::BARRIER_BYTES} {}

  DEVICE u32 end() const { return values.barriers + ValuePipeline::BARRIER_BYTES; }

  DEVICE void initialise(int warp, int lane) const {
    if (warp == 0) queries.initialise(lane);
    if (warp == 1) keys.initialise(lane);
    if (warp == 2) values.initialise(lane);
    publish_barriers<false>();
  }
};
