// One-pass attention of f16 or bf16 on Hopper, in the manner of FlashAttention-3: persistent and warp-specialized.
//
// A work tile is QUERIES queries of one head. A producer thread loads them with TMA, and then streams the head's keys
// and values through pipelines, KEYS at a time. Each consumer warpgroup takes 64 of the queries. It computes a tile's
// scores with `wgmma`, runs the online softmax on them in registers, and multiplies the unnormalized probabilities with
// the values. The softmax of one tile overlaps the previous tile's product with the values, and the consumers take the
// tensor cores in ping-pong order.
//
// The host defines those sizes, CONSUMERS, THREADS, OCCUPANCY, the registers of `setmaxnreg`, and:
//   Half                 The type of the query, the key, the value and the probabilities.
//   DEPTH, WIDTH         The sizes of a key and of a value, padded to a multiple of 16.
//   ScoreMma, ValueMma   The two `wgmma` instructions.
//   Scores, Epilogue     The chains before the softmax and after the product with the values.
//   HAS_SCORE_CHAIN      False if Scores only multiplies by a positive number, which then joins the exponent's FMA.
//   QUERIES_SHARE_MASKS  Whether the tensors that Scores reads are the same for all queries of a head.
//   PREFETCHED_PAIRS     The pairs of keys for which a thread loads those tensors before their scores are ready.
//   MASK_BYTES           The shared memory through which the warps pass shared masks.
//   GUARDS_NAN           Whether a row whose probabilities are NaN, as a fully masked one's are, gives zeros.
//   SCANS_MASK           Optional. mask_ranges.cu may run first. It says which tiles need no work, and packs the mask into bits.
//   GATHERS_RANGE        Optional. The kernel also reports the result's range; see range.cuh.
#include "attention/online_softmax.cuh"
#include "attention/wgmma_operands.cuh"
#include "range.cuh"

struct Params {
  Operand query, key, value;
  Scores scores;
  Epilogue epilogue;
  Scheduler scheduler;
  u32 queries, keys;
  // What multiplies a score to give a power of two.
  f32 exponent_scale;
#ifdef GATHERS_RANGE
  Range* reports;
#endif
};

DEVICE void produce(const SharedStorage& shared, const Params& params) {
  prefetch(params.query.map), prefetch(params.key.map), prefetch(params.value.map);
  QueryPipeline::State queries(0);
  KeyPipeline::State keys(0);
  ValuePipeline::State values(0);
  pdl_wait();
#pragma unroll 1
  for (u32 index = blockIdx.x; index < params.scheduler.work_tiles; index += gridDim.x) {
    const WorkTile work = params.scheduler.work_tile(index);
    params.query.load<QueryTile>(shared.queries.producer_acquire(queries), work, work.first_query);
#pragma unroll 1
    for (u32 tile = work.first_tile; tile < work.end_tile; ++tile) {
      params.key.load<KeyTile>(shared.keys.producer_acquire(keys), work, tile * KEYS);
      params.value.load<ValueTile>(shared.values.producer_acquire(values), work, tile * KEYS);
    }
  }
}

// Of each 8 columns of a `wgmma`'s accumulators, a thread holds two neighbours in each of two rows that are 8 apart.
DEVICE constexpr int accumulator(int row, int index) { return index / 2 * 4 + row * 2 + index % 2; }
DEVICE u32 own_column() { return threadIdx.x % 4 * 2; }

template <class T, int COUNT> DEVICE void fence_operands(T (&values)[COUNT]) {
#pragma unroll
  for (T& value : values) fence_operand(value);
}

// The four lanes of a quad exchange their words, so that lane `t` ends with every lane's word `t`.
DEVICE void transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int distance = i < 2 ? 1 : 2, low = i < 2 ? 2 * i : i - 2, high = low + distance;
    const bool is_high = threadIdx.x & distance;
    const u32 other = __shfl_xor_sync(ALL_LANES, is_high ? words[low] : words[high], distance);
    words[low] = is_high ? other : words[low], words[high] = is_high ? words[high] : other;
  }
}

// What the chain before the softmax reads for two neighbouring keys.
struct alignas(8) MaskPair {
  Scores::Fetched<2> fetched;
};
static_assert(!QUERIES_SHARE_MASKS || CONSUMER_WARPS * KEYS / 2 * sizeof(MaskPair) <= MASK_BYTES);

struct Consumer {
  const SharedStorage& shared;
  const Params& params;
  u32 warpgroup;
  QueryPipeline::State queries{0};
  KeyPipeline::State keys{0};
  ValuePipeline::State values{0};
  StoredRange seen;

  // A thread's part of the current tile's scores, the previous tile's probabilities, and the result.
  f32 scores[KEYS / 2];
  u32 probabilities[KEYS / 4];
  f32 acc[WIDTH / 2];
  MaskPair prefetched[greatest(PREFETCHED_PAIRS, 1)];
#ifdef SCANS_MASK
  KeyBits bits[2];
#endif

  // The ping-pong order: a consumer issues its MMAs between these two calls, and then lets the next one issue its own.
  DEVICE void await_turn() const {
    if constexpr (CONSUMERS > 1) named_barrier_sync<2 * WARPGROUP>(1 + warpgroup);
  }
  DEVICE void pass_turn() const {
    if constexpr (CONSUMERS > 1) named_barrier_arrive<2 * WARPGROUP>(warpgroup + 1 == CONSUMERS ? 1 : 2 + warpgroup);
  }

  DEVICE void issue_scores(QueryTile query, KeyTile key) {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16)
      ScoreMma::wgmma(scores, query.k_major(warpgroup * WGMMA_M, k), key.k_major(0, k), k > 0);
    wgmma_commit();
  }

  DEVICE void issue_values(bool accumulate) {
    const ValueTile value(shared.values.consumer_wait(values));
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
      const u32* a = probabilities + key / 4;
      ValueMma::wgmma(acc, {a[0], a[1], a[2], a[3]}, value.n_major(key), accumulate || key > 0);
    }
    wgmma_commit();
  }

  DEVICE void finish_values() {
    wgmma_wait<0>();
    fence_operands(acc);
    shared.values.consumer_release(values), values.advance();
  }

  DEVICE Scores::Fetched<2> fetch_pair(const Scores::Row& row, u32 first_key, int pair) const {
    return params.scores.fetch<2>(row, first_key + own_column(), 8 * pair);
  }

  // Starts the loads of a tile's masks, so that their latency hides behind the MMAs. Of masks that all queries share,
  // each lane loads a different part.
  DEVICE void prefetch_masks([[maybe_unused]] const WorkTile& work, const Scores::Row (&rows)[2], u32 tile) {
#ifdef SCANS_MASK
    if (work.bits) {
      bits[0] = params.scheduler.mask.own_bits(work, tile, 0), bits[1] = params.scheduler.mask.own_bits(work, tile, 1);
      return;
    }
#endif
    const u32 first_key = tile * KEYS;
#pragma unroll
    for (int i = 0; i < PREFETCHED_PAIRS; ++i) {
      prefetched[i].fetched = QUERIES_SHARE_MASKS
                                  ? params.scores.fetch<2>(rows[0], first_key + threadIdx.x % WARP * 2, 2 * WARP * i)
                                  : fetch_pair(rows[i % 2], first_key, i / 2);
    }
  }

  // `masks(row, pair)` gives what the chain reads for two neighbouring keys.
  template <class Masks> DEVICE void apply_chain(Masks masks) {
#pragma unroll
    for (int pair = 0; pair < KEYS / 8; ++pair) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        f32* own = scores + accumulator(row, 2 * pair);
        const auto results = params.scores.compute<2>(masks(row, pair), {own[0], own[1]});
        own[0] = results.real(0, 0), own[1] = results.real(1, 0);
      }
    }
  }

  DEVICE void apply_loaded_masks(const Scores::Row (&rows)[2], u32 first_key) {
    [[maybe_unused]] MaskPair* of_warp =
        (MaskPair*)__cvta_shared_to_generic(shared.end()) + threadIdx.x / WARP * (KEYS / 2);
    if constexpr (QUERIES_SHARE_MASKS) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < PREFETCHED_PAIRS; ++i)
        if (u32 pair = i * WARP + threadIdx.x % WARP; pair < KEYS / 2) of_warp[pair] = prefetched[i];
      __syncwarp();
    }
    apply_chain([&](int row, int pair) {
      MaskPair masks;
      if constexpr (QUERIES_SHARE_MASKS) masks = of_warp[4 * pair + threadIdx.x % 4];
      else if constexpr (PREFETCHED_PAIRS > 0) masks = prefetched[2 * pair + row];
      else masks.fetched = fetch_pair(rows[row], first_key, pair);
      return masks.fetched;
    });
  }

#ifdef SCANS_MASK
  DEVICE void apply_packed_mask(f32 fill) {
    using Fetched = Scores::Fetched<2>;
    if (__all_sync(ALL_LANES, (bits[0] | bits[1]) == 0)) return apply_chain([](int, int) { return Fetched{}; });
    apply_chain([&](int row, int pair) {
      const f32 values[] = {bits[row] >> 2 * pair & 1 ? fill : 0, bits[row] >> 2 * pair & 2 ? fill : 0};
      return Fetched{decltype(Fetched::first)::of(values)};
    });
  }
#endif

  // Applies the chain, and masks the keys past the end.
  DEVICE void mask([[maybe_unused]] const WorkTile& work, const Scores::Row (&rows)[2], u32 first_key) {
#ifdef SCANS_MASK
    if (work.bits) apply_packed_mask(work.fill);
    else apply_loaded_masks(rows, first_key);
#else
    if constexpr (HAS_SCORE_CHAIN) apply_loaded_masks(rows, first_key);
#endif
    if (first_key + KEYS <= params.keys) return;
    const s32 keys_left = params.keys - first_key - own_column();
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) scores[i] = i / 4 * 8 + i % 2 < keys_left ? scores[i] : minus_infinity();
  }

  // Turns the scores into exponentials, and gives the factor by which each row's earlier ones shrink.
  DEVICE void exponentiate(OnlineSoftmax (&softmax)[2], f32 (&corrections)[2]) {
    auto of_row = [&](int row) { return [this, row](int index) -> f32& { return scores[accumulator(row, index)]; }; };
#pragma unroll
    for (int row = 0; row < 2; ++row)
      corrections[row] = softmax[row].raise_max<KEYS / 4, HAS_SCORE_CHAIN>(of_row(row), params.exponent_scale);
#pragma unroll
    for (int row = 0; row < 2; ++row)
      softmax[row].row_sum += softmax[row].exponentiate<KEYS / 4, HAS_SCORE_CHAIN>(of_row(row), params.exponent_scale);
  }

  DEVICE void round_probabilities() {
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) probabilities[i] = narrow_pair<Half>(scores[2 * i], scores[2 * i + 1]);
    fence_operands(probabilities);
  }

  DEVICE void store_row(const Epilogue::Row& coord, int row, const OnlineSoftmax& softmax) {
    using Element = decltype(Epilogue::tensors.first)::Element;
    const f32 share = softmax.reciprocal_sum();
    auto compute = [&](int pair) {
      const f32* own = acc + accumulator(row, 2 * pair);
      const f32 values[] = {normalized<GUARDS_NAN>(own[0], share), normalized<GUARDS_NAN>(own[1], share)};
      return params.epilogue.compute(params.epilogue.fetch<2>(coord, own_column(), 8 * pair), values);
    };
    // Two narrow values of each lane would not fill a sector of memory, so a quad trades them for eight neighbours.
    constexpr int TRADED = sizeof(Element) <= 2 ? WIDTH / 32 * 32 : 0;
#pragma unroll
    for (int column = 0; column < TRADED; column += 32) {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = compute(column / 8 + i).words[0];
      transpose_in_quad(words);
      Packet<Element, 8> eight;
#pragma unroll
      for (int i = 0; i < least(eight.WORDS, 4); ++i)
        eight.words[i] =
            sizeof(Element) == 1 ? __byte_perm(words[2 * i % 4], words[(2 * i + 1) % 4], 0x5410) : words[i];
      seen.store(params.epilogue, coord, 4 * own_column(), eight, column);
    }
#pragma unroll
    for (int column = TRADED; column < WIDTH; column += 8)
      seen.store(params.epilogue, coord, own_column(), compute(column / 8), column);
  }

  DEVICE void compute(const WorkTile& work) {
    // The rows of both chains run over all heads.
    const u32 query = work.first_query + threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4;
    auto coord = [&](const auto& chain, int row) {
      return chain.coord(work.head * params.queries + query + 8 * row, query + 8 * row < params.queries);
    };
    const Scores::Row rows[] = {
        QUERIES_SHARE_MASKS ? params.scores.coord(work.head * params.queries, true) : coord(params.scores, 0),
        coord(params.scores, 1)};
    prefetch_masks(work, rows, work.first_tile);
    const QueryTile query_tile(shared.queries.consumer_wait(queries));
    OnlineSoftmax softmax[2];
    f32 corrections[2];
    auto take_scores = [&](u32 tile) {
      fence_operands(scores);
      shared.keys.consumer_release(keys), keys.advance();
      mask(work, rows, tile * KEYS);
      exponentiate(softmax, corrections);
    };

    issue_scores(query_tile, KeyTile(shared.keys.consumer_wait(keys)));
    wgmma_wait<0>();
    take_scores(work.first_tile);
    round_probabilities();
#pragma unroll 1
    for (u32 tile = work.first_tile + 1; tile < work.end_tile; ++tile) {
      prefetch_masks(work, rows, tile);
      const KeyTile key_tile(shared.keys.consumer_wait(keys));
      await_turn();
      issue_scores(query_tile, key_tile);
      issue_values(tile > work.first_tile + 1);
      pass_turn();
      wgmma_wait<1>();
      take_scores(tile);
      finish_values();
#pragma unroll
      for (int i = 0; i < WIDTH / 2; ++i) acc[i] *= corrections[i / 2 % 2];
      fence_operands(acc);
      round_probabilities();
    }
    shared.queries.consumer_release(queries), queries.advance();
    issue_values(work.end_tile > work.first_tile + 1);
    finish_values();
#pragma unroll
    for (int row = 0; row < 2; ++row) store_row(coord(params.epilogue, row), row, softmax[row]);
  }

  DEVICE void run() {
    if (warpgroup + 1 == CONSUMERS) pass_turn();
    pdl_wait();
#pragma unroll 1
    for (u32 index = blockIdx.x; index < params.scheduler.work_tiles; index += gridDim.x)
      compute(params.scheduler.work_tile(index));
    // The last consumer has passed the turn once more than the first has taken it.
    if (warpgroup == 0) await_turn();
#ifdef GATHERS_RANGE
    seen.range().report_warp(params.reports, CONSUMER_WARPS);
#endif
  }
};

extern "C" __global__ __launch_bounds__(THREADS,
                                        OCCUPANCY) void attention_wgmma(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  const SharedStorage shared(shared_address(shared_memory));
  // The shuffle tells the compiler that a warp's lanes agree, which keeps descriptors in uniform registers.
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;
  pdl_launch_dependents();
  shared.initialise(warp, lane);

  if (warp >= CONSUMER_WARPS) {
    if constexpr (CONSUMER_REGISTERS > 0) setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (lane == 0 && warp == CONSUMER_WARPS) produce(shared, params);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer{shared, params, warp / 4}.run();
  }
}
