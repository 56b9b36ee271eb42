// A linear layer with float activations and packed weights, by `mma.sync`. With a few rows it runs at the memory's speed.
//
// A block computes TILE_M rows of TILE_N columns. SPLIT_K of its warps share the same columns, take turns at the STEPS
// along K, and add their sums in shared memory. Each warp streams its own weights through its own STAGES stages, and
// fills them while the previous kernel still runs. The activations are shared, in chunks of ROUNDS steps for each warp.
//
// The tensor cores multiply whole levels, and each group's sum is scaled in f32, so no weight is rounded. The terms of
// f32 activations are further columns of the MMA, which cost nothing while there are at most eight in all.
//
// Up to three problems share the kernel:
//   HAS_NORM  A norm whose result is the source; see source_loader.cuh.
//   HAS_DUAL  A dual GEMM: a product of the same source and shape, which is load FORWARDED of Main's chain.
//   Main      The product itself. A thread finishes WIDTH neighbouring columns at once.
#include "mma/instructions.cuh"
#include "weight_only/source_loader.cuh"

struct Params {
  SourceParams source;
#if HAS_DUAL
  Layer<Dual> dual;
#endif
  Layer<Main> main;
  TileGrid grid;
};

constexpr int GEMMS = 1 + HAS_DUAL, WARPS = THREADS / WARP, WARP_N = TILE_N / (WARPS / SPLIT_K);

// A warp's tiles of weights in one step are Main's and then the dual GEMM's.
constexpr int GEMM_TILES = WARP_N / WEIGHT_TILE_N, TILES = GEMMS * GEMM_TILES, LINE_TILES = ceil_div(LINES, MMA_N);
constexpr int CHUNKS = ceil_div(STEPS, SPLIT_K* ROUNDS), STAGE_BYTES = TILES * WEIGHT_TILE_BYTES;

// Shared memory holds one or two chunks, whose start also serves the norm's reduction, and then each warp's stages. The
// sums take the place of both at the end.
constexpr int SOURCE_BYTES = greatest(least(CHUNKS, 2) * CHUNK_BYTES, THREADS * 4);
using Sums = f32[GEMMS][SPLIT_K][LINES][TILE_N + 4];
static_assert(SOURCE_BYTES + WARPS * STAGES * STAGE_BYTES <= SHARED_BYTES && sizeof(Sums) <= SHARED_BYTES);

// The bits of f32s, as `mma_sync` takes them.
using Accumulators = s32[TILES][LINE_TILES][4];

// One warp's pipeline of weights. Its items are numbered from 0, and each is one group of `cp.async`.
struct WeightPipeline {
  const Params& params;
  u8* stages;
  u32 first_step, column;

  DEVICE u32 step(u32 item) const { return first_step + item * SPLIT_K; }
  DEVICE u8* stage(u32 item) const { return stages + item % STAGES * STAGE_BYTES; }

  DEVICE static void copy(u8* to, const u8* from) {
    constexpr int BYTES = STAGE_BYTES / GEMMS;
    const int own = threadIdx.x % WARP * 16;
#pragma unroll
    for (int first = 0; first < BYTES; first += WARP * 16)
      cp_async<16, false>(to + first + own, from + first + own, first + WARP * 16 <= BYTES || first + own < BYTES);
  }

  DEVICE void start(u32 item) const {
    if (step(item) < STEPS) {
      copy(stage(item), params.main.tiles(step(item), column));
#if HAS_DUAL
      copy(stage(item) + STAGE_BYTES / GEMMS, params.dual.tiles(step(item), column));
#endif
    }
    cp_async_commit();
  }

  DEVICE const u8* wait(u32 item) const {
    cp_async_wait<STAGES - 1>();
    __syncwarp();
    return stage(item);
  }

  DEVICE void refill(u32 item) const {
    __syncwarp();
    if constexpr (STAGES * SPLIT_K < STEPS) start(item + STAGES);
    else cp_async_commit();
  }
};

// Scales a group's sums into the accumulators. An offset multiplies the sum of the group's activations.
DEVICE void add_group(const WeightTile (&tiles)[TILES], const Accumulators& group_sums,
                      const s32 (&source_sums)[LINE_TILES][4], Accumulators& acc) {
#pragma unroll
  for (int index = 0; index < TILES * LINE_TILES * 4; ++index) {
    const int tile = index / 4 / LINE_TILES, n = index / 4 % LINE_TILES, i = index % 4;
    f32 sum = fmaf(__int_as_float(group_sums[tile][n][i]), tiles[tile].scale(i / 2), __int_as_float(acc[tile][n][i]));
    if constexpr (HAS_OFFSETS) sum = fmaf(__int_as_float(source_sums[n][i]), tiles[tile].offset(i / 2), sum);
    acc[tile][n][i] = __float_as_int(sum);
  }
}

// `source` is the shared address of the step's first activation.
DEVICE void multiply_step(const Params& params, const u8* stage, u32 source, Accumulators& acc) {
  const u32 lane = threadIdx.x % WARP;
  WeightTile tiles[TILES];
  Accumulators group_sums;
  s32 source_sums[LINE_TILES][4];
  u32 b[LINE_TILES][4];
#pragma unroll
  for (int k = 0; k < STEP_K; k += FRAGMENT_K) {
    const int half = k / FRAGMENT_K % 2 * 2;
    auto multiply = [&](s32(&sums)[4], const u32(&a)[4], int n, bool starts) {
      if (starts) sums[0] = sums[1] = sums[2] = sums[3] = 0;
      mma_sync<Half, Half>(sums, a, b[n][half], b[n][half + 1]);
    };
#pragma unroll
    for (int n = 0; n < LINE_TILES; ++n) {
      const u32 line = least<u32>(n * MMA_N + lane % 8, LINES - 1);
      if (half == 0) ldmatrix(b[n], source + line * LINE_BYTES + (k + lane / 8 * 8) * sizeof(Half));
      if constexpr (HAS_OFFSETS) multiply(source_sums[n], {ONES, ONES, ONES, ONES}, n, k % GROUP == 0);
    }
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      u32 a[4], zero_point = params.main.zero_point;
#if HAS_DUAL
      if (tile >= GEMM_TILES) zero_point = params.dual.zero_point;
#endif
      tiles[tile].start = stage + tile * WEIGHT_TILE_BYTES;
      tiles[tile].widen_fragment(k, zero_point, a);
#pragma unroll
      for (int n = 0; n < LINE_TILES; ++n)
        multiply((HAS_SCALES ? group_sums : acc)[tile][n], a, n, HAS_SCALES && k % GROUP == 0);
    }
    if (HAS_SCALES && (k + FRAGMENT_K) % GROUP == 0) add_group(tiles, group_sums, source_sums, acc);
  }
}

// The WIDTH neighbouring results that are number `index` in the block's tile.
struct Results {
  static constexpr int COUNT = TILE_M * TILE_N / WIDTH;
  const Params& params;
  u32 row, column, first_column;
  Main::Row coord;
  Main::Fetched<WIDTH> fetched;
#if HAS_DUAL
  Dual::Row dual_coord;
  Dual::Fetched<WIDTH> dual_fetched;
#endif

  DEVICE explicit Results(const Params& params) : params(params) {}

  DEVICE void locate(uint2 corner, u32 index) {
    row = index / (TILE_N / WIDTH), column = index % (TILE_N / WIDTH) * WIDTH, first_column = corner.y + column;
    const bool exists = index < COUNT && corner.x + row < params.source.rows;
    coord = params.main.epilogue.coord(corner.x + row, exists);
#if HAS_DUAL
    dual_coord = params.dual.epilogue.coord(corner.x + row, exists);
#endif
  }

  DEVICE void fetch() {
    fetched = params.main.epilogue.fetch<WIDTH>(coord, first_column);
#if HAS_DUAL
    dual_fetched = params.dual.epilogue.fetch<WIDTH>(dual_coord, first_column);
#endif
  }

  // Adds the warps' sums and their terms, the smallest terms first.
  template <class L, class Fetched>
  DEVICE auto compute(const L& layer, const Fetched& loads, const Sums& sums, int gemm) const {
    f32 values[WIDTH] = {};
#pragma unroll
    for (int part = TERMS * SPLIT_K - 1; part >= 0; --part) {
      Packet<f32, WIDTH> partial;
      partial.read<WIDTH>(0, &sums[gemm][part % SPLIT_K][part / SPLIT_K * TILE_M + row][column]);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) values[i] += partial.real(i, 0);
    }
#pragma unroll
    for (f32& value : values) value = fmaf(value, layer.scale, layer.offset);
    return layer.epilogue.compute(loads, values);
  }

  DEVICE void finish(const Sums& sums) {
#if HAS_DUAL
    get<FORWARDED>(fetched) = compute(params.dual, dual_fetched, sums, 1);
#endif
    params.main.epilogue.store(coord, first_column, compute(params.main, fetched, sums, 0));
  }
};

extern "C" __global__ __launch_bounds__(THREADS, OCCUPANCY) void weight_only(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) u8 shared_memory[];
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;
  const u32 split = warp % SPLIT_K, warp_column = warp / SPLIT_K * WARP_N;
  const uint2 corner = params.grid.corner(blockIdx.x);
  pdl_launch_dependents();

  const WeightPipeline weights{params, shared_memory + SOURCE_BYTES + warp * STAGES * STAGE_BYTES, split,
                               corner.y + warp_column};
#pragma unroll
  for (int item = 0; item < STAGES; ++item) weights.start(item);
  SourceLoader source(params.source, corner.x);
  Results results(params);
  results.locate(corner, threadIdx.x);
  pdl_wait();
  source.fetch(0);
  results.fetch();

  Accumulators acc = {};
#pragma unroll 1
  for (u32 chunk = 0; chunk < CHUNKS; ++chunk) {
    // Every warp has finished with this buffer, since it has passed the previous chunk's barrier.
    u8* buffer = shared_memory + chunk % 2 * CHUNK_BYTES;
    source.store(buffer, corner.y == 0);
    if (chunk + 1 < CHUNKS) source.fetch(chunk + 1);
    __syncthreads();
#pragma unroll 1
    for (u32 round = 0, item = chunk * ROUNDS; round < ROUNDS && weights.step(item) < STEPS; ++round, ++item) {
      const u32 first = shared_address(buffer) + (round * SPLIT_K + split) * STEP_K * sizeof(Half);
      multiply_step(params, weights.wait(item), first, acc);
      weights.refill(item);
    }
  }

  __syncthreads();
  Sums& sums = *(Sums*)shared_memory;
#pragma unroll
  for (int index = 0; index < TILES * LINE_TILES * 2; ++index) {
    const int tile = index / 2 / LINE_TILES, n = index / 2 % LINE_TILES, i = index % 2;
    const u32 line = n * MMA_N + lane % 4 * 2 + i;
    const u32 column = warp_column + tile % GEMM_TILES * WEIGHT_TILE_N + lane / 4 * 2;
    if (line < LINES) *(int2*)&sums[tile / GEMM_TILES][split][line][column] = {acc[tile][n][i], acc[tile][n][2 + i]};
  }
  __syncthreads();

  if (threadIdx.x < Results::COUNT) results.finish(sums);
#pragma unroll 1
  for (u32 first = THREADS; first < Results::COUNT; first += THREADS) {
    results.locate(corner, first + threadIdx.x);
    results.fetch();
    results.finish(sums);
  }
}
