// Fused attention on `mma.sync`, in the manner of FlashAttention-2: each warp takes 16 queries of one head against a
// tile of KEYS keys at a time, and its scores never leave the registers.
//
// If the kernel IS_ONE_PASS, it multiplies the values with unnormalized probabilities, and divides at the end. But a chain
// that quantizes the probabilities needs them normalized. The block then goes up the tiles of keys to find each row's
// maximum and sum, and down again to accumulate the values. The last tile is scored only once.
//
// The host defines THREADS, KEYS, the chains Scores, Probabilities and Epilogue, and:
//   QuerySource, KeySource, ValueSource  Matrices with a row for each position, whose rows run over AXES axes.
//   DEPTH, WIDTH             The sizes of a key and of a value, padded to whole MMA tiles.
//   QueryType, KeyType, ProbabilityType, ValueType  The types in which each is multiplied: 16-bit floats, or bytes.
//   ZERO_POINT_TERMS         For a product of bytes; see byte_products.cuh.
//   *_TERMS                  The 16-bit terms that each operand is split into; see mma_tile.cuh.
//   *_IS_COPY                Whether a source can be copied to shared memory as it is.
//   *_IS_TRANSPOSED          Whether positions, and not features, are neighbours in a source or in the result.
//   SCORES_ARE_SCALED        Whether the query or the key is quantized.
//   PROBABILITIES_ARE_STEPS  Whether the probabilities are quantized, and so are multiplied as integers.
//   IS_ONE_TILE, TILES_ARE_WHOLE  What is known of the number of keys. One tile has KEYS_IN_TILE of them.
//   GUARDS_NAN               Whether, in one pass, a row whose probabilities are NaN gives zeros.
//   GATHERS_RANGE            Optional. The kernel also reports the result's range; see range.cuh.
#include "attention/byte_products.cuh"
#include "attention/scores.cuh"
#include "attention/tile.cuh"
#include "range.cuh"

constexpr int QUERIES = THREADS / WARP * MMA_SIDE;
constexpr bool NORMALIZES_LAST = IS_ONE_PASS && !IS_ONE_TILE;

using QueryTile = Tile<Role::QUERY, QueryType, QUERY_TERMS, QUERIES, DEPTH, QUERY_IS_COPY, QUERY_IS_TRANSPOSED>;
using KeyTile = Tile<Role::KEY, KeyType, KEY_TERMS, KEYS, DEPTH, KEY_IS_COPY, KEY_IS_TRANSPOSED>;
using ValueTile = Tile<Role::VALUE, ValueType, VALUE_TERMS, KEYS, WIDTH, VALUE_IS_COPY, VALUE_IS_TRANSPOSED>;
using Accumulators = MmaTile[WIDTH / MMA_SIDE];

struct Params {
  Scores scores;
  Probabilities probabilities;
  Epilogue epilogue;
  QuerySource query;
  KeySource key;
  ValueSource value;
  FastDivmod head_extents[AXES - 1], blocks_in_head;
  // For each block of a head, the first tile of keys and the end of those that a constant mask leaves visible, or null.
  const uint2* visible;
  u32 queries, keys, depth;
  // What is applied to the scores and to the normalized probabilities before their chains.
  f32 score_scale, score_offset, probability_scale, probability_offset;
  // The scale of the result's accumulators, and the reciprocal of quantized probabilities' scale.
  f32 result_scale, probability_steps;
#ifdef GATHERS_RANGE
  Range* reports;
#endif
};

// These two are templates so that the branch for the other kind of operand is not compiled.
template <class Query>
DEVICE ScoreFragment compute_scores(const Params& params, const Query& queries, const KeyTile& keys) {
  ScoreFragment fragment{};
  if constexpr (sizeof(typename Query::Element) == 1) {
    multiply_bytes<ZERO_POINT_TERMS>(queries, params.query.zero_points.value, keys, params.key.zero_points.value,
                                     params.depth, fragment);
  } else {
#pragma unroll
    for (int depth = 0; depth < DEPTH / MMA_SIDE; ++depth) {
      u32 left[QUERY_TERMS][4], right[KEY_TERMS][4];
      queries.fragments(threadIdx.x / WARP, depth, left);
#pragma unroll
      for (int tile = 0; tile < ScoreFragment::MMA_TILES; ++tile) {
        keys.fragments(tile, depth, right);
        mma_tile<typename Query::Element>(fragment.tiles[tile], left, right);
      }
    }
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    fragment.for_row(row, [&](f32& sum, int) {
      sum = SCORES_ARE_SCALED ? fmaf(sum, params.score_scale, params.score_offset) : sum;
    });
  }
  return fragment;
}

template <class Value>
DEVICE void accumulate_values(const Params& params, const ScoreFragment& fragment, const Value& values,
                              Accumulators& acc) {
  using Element = typename Value::Element;
  if constexpr (sizeof(Element) == 1) {
    accumulate_bytes<ProbabilityType>(fragment, values, params.value.zero_points.value, acc);
  } else {
#pragma unroll
    for (int tile = 0; tile < ScoreFragment::MMA_TILES; ++tile) {
      u32 left[PROBABILITY_TERMS][4], right[VALUE_TERMS][4];
      as_operand<Element>(fragment.tiles[tile], PROBABILITIES_ARE_STEPS ? params.probability_steps : 1, left);
#pragma unroll
      for (int column = 0; column < WIDTH / MMA_SIDE; ++column) {
        values.fragments(tile, column, right);
        mma_tile<Element>(acc[column], left, right);
      }
    }
  }
}

template <class Change> DEVICE void change_row(Accumulators& acc, int row, Change change) {
#pragma unroll
  for (int i = 0; i < WIDTH / 4; ++i) acc[i / 4][row][i % 4] = change(acc[i / 4][row][i % 4]);
}

// The accumulators are transposed through the warp's part of `shared`, so that each lane stores eight neighbours.
DEVICE StoredRange finish(const Params& params, const Accumulators& acc, f32* shared, u32 first_row, u32 rows_end) {
  constexpr int RUN = 8, PITCH = WIDTH + RUN, RUNS = WIDTH / RUN;
  u32 lane = threadIdx.x % WARP;
  f32* own = shared + threadIdx.x / WARP * MMA_SIDE * PITCH;
#pragma unroll
  for (int pair = 0; pair < 2 * RUNS; ++pair) {
    int row = pair % 2, run = pair / 2;
    const f32* from = acc[run / 2][row] + run % 2 * 2;
    const u32 column =
        sizeof(ValueType) == 1 ? run / 2 * MMA_SIDE + lane % 4 * 4 + run % 2 * 2 : run * RUN + lane % 4 * 2;
    *(float2*)(own + (lane / 4 + 8 * row) * PITCH + column) = make_float2(from[0], from[1]);
  }
  __syncwarp();
  StoredRange seen;
#pragma unroll 4
  for (int pass = 0; pass < MMA_SIDE * RUNS / WARP; ++pass) {
    const u32 index = pass * WARP + lane, row = RESULT_IS_TRANSPOSED ? index % MMA_SIDE : index / RUNS,
              column = (RESULT_IS_TRANSPOSED ? index / MMA_SIDE : index % RUNS) * RUN;
    Packet<f32, RUN> held;
    held.read<4>(0, own + row * PITCH + column);
    held.read<4>(4, own + row * PITCH + column + 4);
    f32 values[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) values[i] = held.real(i, 0) * params.result_scale;
    Epilogue::Row coord = params.epilogue.coord(first_row + row, first_row + row < rows_end);
    auto results = params.epilogue.compute(params.epilogue.fetch<RUN>(coord, column), values);
    seen.store(params.epilogue, coord, column, results);
  }
  return seen;
}

extern "C" __global__ LAUNCH_BOUNDS(THREADS) void attention(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) u8 shared[];
  pdl_launch_dependents();

  QueryTile queries{shared};
  KeyTile keys{queries.start + QueryTile::BYTES};
  ValueTile values{keys.start + KeyTile::BYTES};
  u32 head = blockIdx.x, block = params.blocks_in_head.divmod(head), first_query = block * QUERIES;
  RowCoord<AXES, u32> head_coord{};
  unravel(head, params.head_extents, head_coord.along);
  auto rows_from = [&](u32 position, u32 columns) {
    RowCoord<AXES, u32> coord = head_coord;
    coord.along[AXES - 1] = position, coord.columns = columns;
    return coord;
  };
  // Rows of the chains run over all heads.
  u32 first_row = head * params.queries + first_query + threadIdx.x / WARP * MMA_SIDE,
      rows_end = (head + 1) * params.queries;
  Rows own{first_row + threadIdx.x % WARP / 4, rows_end, IS_ONE_TILE ? KEYS_IN_TILE : params.keys};
  // A warp past the last query only helps to load.
  const bool has_queries = first_row < rows_end;
  const u32 last = IS_ONE_TILE ? 0 : (params.keys - 1) / KEYS;
  // Steps up to `last` go up the tiles, and later ones come down again.
  const uint2 steps = !IS_ONE_PASS                     ? make_uint2(0, 2 * last + 1)
                      : !IS_ONE_TILE && params.visible ? __ldg(params.visible + block)
                                                       : make_uint2(0, last + 1);
  auto first_key_of = [&](u32 step) { return (step <= last ? step : 2 * last - step) * KEYS; };
  auto load_keys = [&](u32 step) {
    if (step < steps.y) keys.load(params.key, rows_from(first_key_of(step), params.depth), params.keys);
    cp_async_commit();
  };
  pdl_wait();

  queries.load(params.query, rows_from(first_query, params.depth), params.queries);
  load_keys(steps.x);
  OnlineSoftmax softmax[2];
  Accumulators acc{};
#pragma unroll 1
  for (u32 step = steps.x; step < (IS_ONE_TILE ? 1 : steps.y); ++step) {
    const u32 first_key = first_key_of(step);
    const bool takes_values = IS_ONE_PASS || IS_ONE_TILE || step >= last;
    if (takes_values) values.load(params.value, rows_from(first_key, params.epilogue.columns), params.keys);
    cp_async_commit();
    cp_async_wait<1>();
    __syncthreads();

    ScoreFragment fragment;
    if (has_queries) {
      fragment = compute_scores(params, queries, keys);
      fragment.apply(params.scores, own, first_key, minus_infinity());
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const f32 correction = fragment.exponentiate(row, softmax[row], step <= last);
        if constexpr (NORMALIZES_LAST) change_row(acc, row, [&](f32 sum) { return sum * correction; });
        if (NORMALIZES_LAST || !takes_values) continue;
        const f32 share = softmax[row].reciprocal_sum() * params.probability_scale;
        fragment.for_row(row, [&](f32& value, int) {
          value = IS_ONE_PASS ? normalized<GUARDS_NAN>(value, share) : fmaf(value, share, params.probability_offset);
        });
      }
      if (takes_values) fragment.apply(params.probabilities, own, first_key, 0);
    }
    cp_async_wait<0>();
    __syncthreads();
    // The next keys arrive during the product with the values.
    if constexpr (!IS_ONE_TILE) load_keys(step + 1);
    if (takes_values && has_queries) accumulate_values(params, fragment, values, acc);
    __syncthreads();
  }
  if constexpr (NORMALIZES_LAST) {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      change_row(acc, row,
                 [share = softmax[row].reciprocal_sum()](f32 sum) { return normalized<GUARDS_NAN>(sum, share); });
  }
  [[maybe_unused]] StoredRange seen = finish(params, acc, (f32*)shared, first_row, rows_end);
#ifdef GATHERS_RANGE
  seen.range().report_block(params.reports);
#endif
}
