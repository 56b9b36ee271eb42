// One token's attention over a cache, split along the keys (flash-decoding), with the rotary embedding and the append.
//
// A cluster of SPLITS blocks takes HEADS heads of queries that share one head of keys. LANES neighbouring threads hold
// one key, 8 features each, so a block takes SLOTS keys in a pass, and the cluster's blocks take turns. Each warp keeps
// an online softmax. Those are merged in shared memory, first within each block and then in the cluster's first one.
// A length or a position out of range sets the stream's fault flag.
//
// The host defines:
//   THREADS, SPLITS, HEADS, CLUSTER_ATTRIBUTE
//   SIZE, GROUP, SHARED_HEADS  A head's features, the heads of queries for each one of keys, and the heads of keys.
//   ANGLES, INTERLEAVED        The pairs of features that are rotated, and whether a pair's features are neighbours.
//   HAS_WINDOW, HAS_SOFTCAP, APPENDS
//   Query, NewKey, NewValue, Result, Cache, Table, Length, Position  The element types.

template <class T> struct Heads {
  T* start;
  s64 strides[3];

  DEVICE T* at(int sequence, int head, int feature) const {
    return start + sequence * strides[0] + head * strides[1] + feature * strides[2];
  }
};

struct Params {
  Heads<Query> query;
  Heads<NewKey> key;
  Heads<NewValue> value;
  Heads<Result> result;
  Cache *past_keys, *past_values;
  const Length* lengths;
  s64 length_stride;
  const Table *cos, *sin;
  const Position* positions;
  s64 position_stride, table_rows;
  u32* fault;
  s32 capacity, window;
  f32 scale, softcap;
};

constexpr int WIDTH = 8, VECTOR = 16 / sizeof(Cache), WARPS = THREADS / WARP;
constexpr int LANES = SIZE <= 8 ? 1 : SIZE <= 16 ? 2 : SIZE <= 32 ? 4 : SIZE <= 64 ? 8 : SIZE <= 128 ? 16 : 32;
constexpr int SLOTS = THREADS / LANES, PASS = SPLITS * SLOTS;

// The passes whose loads are in flight together.
constexpr int UNROLL = sizeof(Cache) == 2 ? 4 : 2;

// The most rows that are fetched into L2 while the previous kernel still runs.
constexpr int PREFETCHED_ROWS = 1024;

// A finite peak keeps NaN out of the softmax of a warp that has no key.
constexpr f32 LOWEST = -3.402823466e38f;

using Row = Packet<Cache, WIDTH>;

// The softmax of each head over some of the keys, before it is normalized.
struct alignas(16) Partial {
  f32 sums[HEADS][SIZE], peaks[HEADS], totals[HEADS];
};

struct Merged {
  f32 sum, peak, total;
};

template <int COUNT> DEVICE Merged merge(const Partial (&partials)[COUNT], int head, int feature) {
  Merged merged{0, LOWEST, 0};
#pragma unroll
  for (int i = 0; i < COUNT; ++i) merged.peak = fmaxf(merged.peak, partials[i].peaks[head]);
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    f32 factor = expf(partials[i].peaks[head] - merged.peak);
    merged.sum += partials[i].sums[head][feature] * factor;
    merged.total += partials[i].totals[head] * factor;
  }
  return merged;
}

template <class T> DEVICE f32 load(const T* from) {
  if constexpr (is_same<T, f32>) return *from;
  else return widen(*from);
}

template <class T> DEVICE T narrow(f32 value) {
  if constexpr (is_same<T, f32>) return value;
  else return T{u16(narrow_pair<T>(value, value))};
}

DEVICE Row load_row(const Cache* from) {
  Row row;
#pragma unroll
  for (int first = 0; first < WIDTH; first += VECTOR) row.read<VECTOR>(first, from + first);
  return row;
}

// Combines the values of the warp's threads that hold the same features of different keys.
template <class Combine> DEVICE f32 across_slots(f32 value, Combine combine) {
#pragma unroll
  for (int distance = LANES; distance < WARP; distance *= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

// Waits for all the cluster's threads, whose writes to shared memory are then visible.
DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

DEVICE void store_in_first_block(f32* own, f32 value) {
#if __CUDA_ARCH__ >= 900
  u32 address = shared_address(own);
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(0));
  asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
#endif
}

// A feature of the new token, and the other one of its pair with the sign of its term.
struct Pair {
  f32 own, other;
};

DEVICE int angle_of(int feature) { return INTERLEAVED ? feature / 2 : feature < ANGLES ? feature : feature - ANGLES; }

template <class T> DEVICE Pair load_pair(const Heads<T>& heads, int sequence, int head, int feature) {
  bool is_first = INTERLEAVED ? feature % 2 == 0 : feature < ANGLES;
  int distance = feature >= 2 * ANGLES ? 0 : INTERLEAVED ? 1 : ANGLES;
  f32 other = load(heads.at(sequence, head, is_first ? feature + distance : feature - distance));
  return {load(heads.at(sequence, head, feature)), is_first ? -other : other};
}

extern "C" __global__ LAUNCH_BOUNDS(THREADS)
CLUSTER_ATTRIBUTE void cached_attention(const __grid_constant__ Params params) {
  __shared__ __align__(16) f32 queries[HEADS][SIZE];
  __shared__ __align__(16) Cache new_key[SIZE];
  __shared__ __align__(16) Cache new_value[SIZE];
  __shared__ Partial of_warps[WARPS];
  pdl_launch_dependents();

  constexpr int PARTS = GROUP / HEADS;
  const int thread = threadIdx.x, split = blockIdx.x % SPLITS, part = blockIdx.x / SPLITS % PARTS;
  const int group = blockIdx.x / (SPLITS * PARTS), sequence = group / SHARED_HEADS, shared_head = group % SHARED_HEADS;
  const int first_head = shared_head * GROUP + part * HEADS;
  const int slot = split * SLOTS + thread / LANES, feature = thread % LANES * WIDTH;
  const bool has_features = feature < SIZE;
  Cache* const past_keys = params.past_keys + s64(group) * params.capacity * SIZE;
  Cache* const past_values = params.past_values + s64(group) * params.capacity * SIZE;

  // A prefetch returns no data, so it may come before the wait. The length may not be read yet.
  if (!HAS_WINDOW && has_features && part == 0) {
    for (int row = slot; row < least(params.capacity, PREFETCHED_ROWS); row += PASS)
      prefetch_to_l2(past_keys + row * SIZE + feature), prefetch_to_l2(past_values + row * SIZE + feature);
  }
  // The first block must be running before another writes to its shared memory.
  if constexpr (SPLITS > 1) sync_cluster();
  pdl_wait();

  const s64 length = params.lengths[sequence * params.length_stride];
  const s64 position = ANGLES > 0 ? s64(params.positions[sequence * params.position_stride]) : 0;

  // The threads share out the features of the token's queries and then of its key. These loads need no length.
  constexpr int ROTATED = (HEADS + 1) * SIZE, ROUNDS = (ROTATED + THREADS - 1) / THREADS;
  static_assert(SIZE <= THREADS);
  Pair pairs[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    int at = least(round * THREADS + thread, ROTATED - 1), head = at / SIZE;
    pairs[round] = head < HEADS ? load_pair(params.query, sequence, first_head + head, at % SIZE)
                                : load_pair(params.key, sequence, shared_head, at % SIZE);
  }
  const f32 own_value = load(params.value.at(sequence, shared_head, least(thread, SIZE - 1)));

  // The whole cluster has one sequence, so it leaves together.
  if (length < 0 || length >= params.capacity || position < 0 || position >= params.table_rows) {
    *params.fault = 1;
    return;
  }
  const int last = int(length);
  int row = (HAS_WINDOW ? greatest(last + 1 - params.window, 0) : 0) + slot;

  // The token's own row is never read from the cache, since another block may be writing it.
  Row keys[UNROLL], values[UNROLL];
  auto load_passes = [&] {
#pragma unroll
    for (int pass = 0; pass < UNROLL; ++pass) {
      keys[pass] = values[pass] = Row{};
      if (has_features && row + pass * PASS < last) {
        s64 offset = s64(row + pass * PASS) * SIZE + feature;
        keys[pass] = load_row(past_keys + offset), values[pass] = load_row(past_values + offset);
      }
    }
  };
  load_passes();

  const bool appends = APPENDS && split == 0 && part == 0;
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    int at = round * THREADS + thread, head = at / SIZE, own = at % SIZE;
    f32 rotated = pairs[round].own;
    if (own < 2 * ANGLES) {
      s64 angle = position * ANGLES + angle_of(own);
      rotated = rotated * load(params.cos + angle) + pairs[round].other * load(params.sin + angle);
    }
    if (head < HEADS) queries[head][own] = rotated;
    if (head == HEADS) new_key[own] = narrow<Cache>(rotated);
  }
  if (thread < SIZE) new_value[thread] = narrow<Cache>(own_value);
  __syncthreads();
  if (appends && thread < SIZE) {
    past_keys[s64(last) * SIZE + thread] = new_key[thread];
    past_values[s64(last) * SIZE + thread] = new_value[thread];
  }

  f32 query[HEADS][WIDTH], sums[HEADS][WIDTH], peaks[HEADS], totals[HEADS];
#pragma unroll
  for (int head = 0; head < HEADS; ++head) {
    peaks[head] = LOWEST, totals[head] = 0;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) query[head][i] = has_features ? queries[head][feature + i] : 0, sums[head][i] = 0;
  }

  // Every condition on `row - lag`, the warp's first row, holds for the whole warp, as the shuffles need.
  const int lag = thread % WARP / LANES;
  while (row - lag <= last) {
    f32 scores[UNROLL][HEADS];
#pragma unroll
    for (int pass = 0; pass < UNROLL; ++pass) {
      const int own = row + pass * PASS;
      if (has_features && own == last)
        keys[pass] = load_row(new_key + feature), values[pass] = load_row(new_value + feature);
#pragma unroll
      for (int head = 0; head < HEADS; ++head) {
        f32 score = 0;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) score += query[head][i] * keys[pass].real(i, 0);
#pragma unroll
        for (int distance = 1; distance < LANES; distance *= 2) score += __shfl_xor_sync(ALL_LANES, score, distance);
        score *= params.scale;
        if constexpr (HAS_SOFTCAP) score = tanhf(score / params.softcap) * params.softcap;
        scores[pass][head] = own <= last ? score : __uint_as_float(0xff800000);
      }
    }
#pragma unroll
    for (int head = 0; head < HEADS; ++head) {
      f32 peak = peaks[head];
#pragma unroll
      for (int pass = 0; pass < UNROLL; ++pass) peak = fmaxf(peak, scores[pass][head]);
      peak = across_slots(peak, [](f32 a, f32 b) { return fmaxf(a, b); });
      const f32 factor = expf(peaks[head] - peak);
      peaks[head] = peak, totals[head] *= factor;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) sums[head][i] *= factor;
#pragma unroll
      for (int pass = 0; pass < UNROLL; ++pass) {
        const f32 weight = expf(scores[pass][head] - peak);
        totals[head] += weight;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) sums[head][i] += weight * values[pass].real(i, 0);
      }
    }
    row += UNROLL * PASS;
    if (row - lag <= last) load_passes();
  }

  Partial& of_warp = of_warps[thread / WARP];
  const auto add = [](f32 a, f32 b) { return a + b; };
#pragma unroll
  for (int head = 0; head < HEADS; ++head) {
    const f32 total = across_slots(totals[head], add);
    if (thread % WARP == 0) of_warp.peaks[head] = peaks[head], of_warp.totals[head] = total;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const f32 sum = across_slots(sums[head][i], add);
      if (lag == 0 && has_features) of_warp.sums[head][feature + i] = sum;
    }
  }
  __syncthreads();

  auto finish = [&](const auto& partials) {
    for (int at = thread; at < HEADS * SIZE; at += THREADS) {
      const Merged merged = merge(partials, at / SIZE, at % SIZE);
      *params.result.at(sequence, first_head + at / SIZE, at % SIZE) = narrow<Result>(merged.sum / merged.total);
    }
  };
  if constexpr (SPLITS == 1) {
    finish(of_warps);
  } else {
    __shared__ Partial of_blocks[SPLITS];
    for (int at = thread; at < HEADS * SIZE; at += THREADS) {
      const int head = at / SIZE, own = at % SIZE;
      const Merged merged = merge(of_warps, head, own);
      store_in_first_block(&of_blocks[split].sums[head][own], merged.sum);
      if (own == 0) {
        store_in_first_block(&of_blocks[split].peaks[head], merged.peak);
        store_in_first_block(&of_blocks[split].totals[head], merged.total);
      }
    }
    sync_cluster();
    if (split == 0) finish(of_blocks);
  }
}
