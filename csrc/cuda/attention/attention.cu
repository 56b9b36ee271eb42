// Attention. A block takes 16 queries a warp of one head, and their scores never leave the registers.
//
// A chain may round the probabilities, so they must be normalized before they meet the values. The block walks up
// the tiles of keys to find each row's peak and total, and then down again to weigh the values. The last tile is
// scored only once, so a sequence that is one tile takes one pass.
//
// Given: QuerySource, KeySource and ValueSource (a row for each position) with AXES; for each of those and the
// PROBABILITY, its _PLANES, and for the sources _IS_COPY; ScoreHalf and ValueHalf, the types of the two products;
// the chains Scores, Probabilities and Epilogue; SCORES_ARE_SCALED, PROBABILITIES_ARE_STEPS, IS_ONE_TILE,
// TILES_ARE_WHOLE; THREADS, KEYS (of a tile), and DEPTH and WIDTH, the sizes of a key and a value in whole squares.
// With GATHERS_RANGE, the result's dynamic scale and zero point are stored too.
#include "attention/strip.cuh"
#include "attention/tile.cuh"
#include "range.cuh"

constexpr int QUERIES = THREADS / WARP * SIDE;

using QueryTile = Tile<Role::QUERY, ScoreHalf, QUERY_PLANES, QUERIES, DEPTH, QUERY_IS_COPY>;
using KeyTile = Tile<Role::KEY, ScoreHalf, KEY_PLANES, KEYS, DEPTH, KEY_IS_COPY>;
using ValueTile = Tile<Role::VALUE, ValueHalf, VALUE_PLANES, KEYS, WIDTH, VALUE_IS_COPY>;
using Sums = Square[WIDTH / SIDE];

struct Params {
  Scores scores;
  Probabilities probabilities;
  Epilogue epilogue;
  QuerySource query;
  KeySource key;
  ValueSource value;
  Divisor head_extents[AXES - 1], blocks_in_head;
  u32 queries, keys, depth;
  // What makes real values of each product's sums, and whole steps of quantized probabilities.
  f32 score_scale, result_scale, probability_steps;
#ifdef GATHERS_RANGE
  RangeResults range;
#endif
};

DEVICE Strip compare(const QueryTile& queries, const KeyTile& keys, f32 scale) {
  Strip strip{};
#pragma unroll
  for (int depth = 0; depth < DEPTH / SIDE; ++depth) {
    u32 left[QUERY_PLANES][4], right[KEY_PLANES][4];
    queries.fragments(threadIdx.x / WARP, depth, left);
#pragma unroll
    for (int square = 0; square < Strip::SQUARES; ++square) {
      keys.fragments(square, depth, right);
      multiply_square<ScoreHalf>(strip.squares[square], left, right);
    }
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) strip.for_row(row, [&](f32& sum, int) { sum *= SCORES_ARE_SCALED ? scale : 1; });
  return strip;
}

DEVICE void weigh(const Strip& strip, const ValueTile& values, f32 steps, Sums& sums) {
#pragma unroll
  for (int square = 0; square < Strip::SQUARES; ++square) {
    u32 left[PROBABILITY_PLANES][4], right[VALUE_PLANES][4];
    as_factor<ValueHalf>(strip.squares[square], PROBABILITIES_ARE_STEPS ? steps : 1, left);
#pragma unroll
    for (int column = 0; column < WIDTH / SIDE; ++column) {
      values.fragments(square, column, right);
      multiply_square<ValueHalf>(sums[column], left, right);
    }
  }
}

// The sums pass through the warp's part of `shared`, so that a lane ends with eight neighbours.
DEVICE Range finish(const Params& params, const Sums& sums, f32* shared, u32 first_row, u32 rows_end) {
  constexpr int RUN = 8, PITCH = WIDTH + RUN, RUNS = WIDTH / RUN;
  u32 lane = threadIdx.x % WARP;
  f32* own = shared + threadIdx.x / WARP * SIDE * PITCH;
#pragma unroll
  for (int pair = 0; pair < 2 * RUNS; ++pair) {
    int row = pair % 2, run = pair / 2;
    const f32* from = sums[run / 2][row] + run % 2 * 2;
    *(float2*)(own + (lane / 4 + 8 * row) * PITCH + run * RUN + lane % 4 * 2) = make_float2(from[0], from[1]);
  }
  __syncwarp();
  Range seen;
#pragma unroll 4
  for (int pass = 0; pass < SIDE * RUNS / WARP; ++pass) {
    u32 row = (pass * WARP + lane) / RUNS, column = (pass * WARP + lane) % RUNS * RUN;
    Packet<f32, RUN> held;
    held.read<4>(0, own + row * PITCH + column);
    held.read<4>(4, own + row * PITCH + column + 4);
    f32 values[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) values[i] = held.real(i, 0) * params.result_scale;
    Epilogue::Row place = params.epilogue.place(first_row + row, first_row + row < rows_end);
    auto results = params.epilogue.compute(params.epilogue.fetch<RUN>(place, column), values);
    seen.store(params.epilogue, place, column, results);
  }
  return seen;
}

extern "C" __global__ __launch_bounds__(THREADS) void attention(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) u8 shared[];
  let_next_kernel_start();

  QueryTile queries{shared};
  KeyTile keys{queries.start + QueryTile::BYTES};
  ValueTile values{keys.start + KeyTile::BYTES};
  u32 head = blockIdx.x, first_query = params.blocks_in_head.peel(head) * QUERIES;
  Place<AXES, u32> head_place{};
  unravel(head, params.head_extents, head_place.along);
  auto rows_from = [&](u32 position, u32 columns) {
    Place<AXES, u32> place = head_place;
    place.along[AXES - 1] = position, place.columns = columns;
    return place;
  };
  // Rows of the chains run over all heads.
  u32 first_row = head * params.queries + first_query + threadIdx.x / WARP * SIDE,
      rows_end = (head + 1) * params.queries;
  Rows own{first_row + threadIdx.x % WARP / 4, rows_end, params.keys};
  u32 last = IS_ONE_TILE ? 0 : (params.keys - 1) / KEYS;
  wait_for_previous_kernel();

  queries.load(params.query, rows_from(first_query, params.depth), params.queries);
  Normalizer normalizers[2];
  Sums sums{};
#pragma unroll 1
  for (u32 step = 0; step <= 2 * last; ++step) {
    u32 first_key = (step <= last ? step : 2 * last - step) * KEYS;
    keys.load(params.key, rows_from(first_key, params.depth), params.keys);
    end_copy_group();
    if (step >= last) values.load(params.value, rows_from(first_key, params.epilogue.columns), params.keys);
    end_copy_group();
    wait_for_copies<1>();
    __syncthreads();

    Strip strip = compare(queries, keys, params.score_scale);
    strip.apply(params.scores, own, first_key, minus_infinity());
#pragma unroll
    for (int row = 0; row < 2; ++row) strip.exponentiate(row, normalizers[row], step <= last);
    if (step >= last) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        strip.for_row(row, [share = normalizers[row].share()](f32& value, int) { value *= share; });
      strip.apply(params.probabilities, own, first_key, 0);
      wait_for_copies<0>();
      __syncthreads();
      weigh(strip, values, params.probability_steps, sums);
    }
    __syncthreads();
  }
  [[maybe_unused]] Range seen = finish(params, sums, (f32*)shared, first_row, rows_end);
#ifdef GATHERS_RANGE
  params.range.report_block(seen);
#endif
}
