// Brings a block's rows of activations into shared memory, through registers, and applies the norm before them.
//
// Shared memory holds a chunk of K, in LINES lines: the first 16-bit term of every row, then the second, and so on.
#pragma once
#include "source.cuh"
#include "thread_group.cuh"
#include "weight_only/weight_tile.cuh"

constexpr int CHUNK_K = ROUNDS * SPLIT_K * STEP_K, LINES = TERMS * TILE_M;

// The padding puts the eight lines of an `ldmatrix` in different banks.
constexpr int LINE_BYTES = CHUNK_K * sizeof(Half) + 16, CHUNK_BYTES = LINES * LINE_BYTES;

struct SourceParams {
  Source source;
  FastDivmod extents[AXES];
  u32 rows, depth;
#if HAS_NORM
  Norm norm;
  f32 epsilon, reciprocal;
#endif
};

// The threads of a group share a row, and each holds HELD vectors of a chunk. With a norm, one chunk covers the row.
struct SourceLoader {
  using Group = ThreadGroupOf<THREADS, THREADS / TILE_M, 1>;
  static constexpr int VECTOR = 8, HELD = ceil_div(CHUNK_K / VECTOR, Group::SIZE);

  const SourceParams& params;
  RowCoord<AXES, u32> coord;
  Source::Fetched<VECTOR> held[HELD];
#if HAS_NORM
  Norm::Row norm_coord;
  Norm::Fetched<VECTOR> gains[HELD];
#endif

  DEVICE static u32 own_row() { return threadIdx.x / Group::SIZE; }
  DEVICE static u32 column(int vector) { return (vector * Group::SIZE + Group::rank()) * VECTOR; }

  // It touches no memory, except to prefetch, so it can come before `pdl_wait`.
  DEVICE SourceLoader(const SourceParams& params, u32 first_row) : params(params) {
    const u32 row = first_row + own_row();
    coord.columns = row < params.rows ? params.depth : 0;
    unravel(row, params.extents, coord.along);
#if HAS_NORM
    norm_coord = params.norm.coord(row);
#pragma unroll
    for (int i = 0; i < HELD; ++i) params.norm.prefetch<VECTOR, 1>(norm_coord, column(i), 0);
#endif
  }

  // Starts the loads. What lies past the end of K, or of the rows, reads as zeros.
  DEVICE void fetch(u32 chunk) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      held[i] = params.source.fetch<VECTOR>(coord, chunk * CHUNK_K + column(i));
#if HAS_NORM
      gains[i] = params.norm.fetch<VECTOR>(norm_coord, column(i));
#endif
    }
  }

  template <class T> DEVICE static void put(u8* chunk, int vector, const Packet<T, VECTOR>& values) {
    if (CHUNK_K % (Group::SIZE * VECTOR) && column(vector) >= CHUNK_K) return;
    Half* to = (Half*)(chunk + own_row() * LINE_BYTES) + column(vector);
    if constexpr (TERMS == 1) {
      values.template write<VECTOR>(0, to);
    } else {
      u32 terms[TERMS][VECTOR / 2];
#pragma unroll
      for (int word = 0; word < VECTOR / 2; ++word)
        split_pair<Half>(values.real(2 * word, 0), values.real(2 * word + 1, 0), terms, word);
#pragma unroll
      for (int term = 0; term < TERMS; ++term)
        *(uint4*)((u8*)to + term * TILE_M * LINE_BYTES) = {terms[term][0], terms[term][1], terms[term][2],
                                                           terms[term][3]};
    }
  }

#if HAS_NORM
  template <class Term> DEVICE f32 mean(Term term) const {
    f32 sum[] = {0};
#pragma unroll
    for (int i = 0; i < HELD * VECTOR; ++i)
      if (column(i / VECTOR) < coord.columns) sum[0] += term(params.source.number<f32>(held[i / VECTOR], i % VECTOR));
    Group::all_reduce(sum, [](f32 a, f32 b) { return a + b; });
    return sum[0] * params.reciprocal;
  }
#endif

  // Writes what was fetched. Every block normalizes its rows for itself, and one that `stores_norm` also stores them.
  DEVICE void store(u8* chunk, [[maybe_unused]] bool stores_norm) const {
#if HAS_NORM
    const f32 centre = SUBTRACTS_MEAN ? mean([](f32 x) { return x; }) : 0;
    const f32 factor = rsqrtf(mean([&](f32 x) { return (x - centre) * (x - centre); }) + params.epsilon);
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      f32 values[VECTOR];
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) values[j] = (params.source.number<f32>(held[i], j) - centre) * factor;
      Norm::Results<VECTOR> results{};
      if (column(i) < coord.columns) results = params.norm.compute(gains[i], values);
      put(chunk, i, results);
      if (STORES_NORM && stores_norm) params.norm.store(norm_coord, column(i), results);
    }
#else
#pragma unroll
    for (int i = 0; i < HELD; ++i) put(chunk, i, held[i].stored);
#endif
  }
};
