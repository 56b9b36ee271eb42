// The positions of a row's largest or smallest elements, in order. A thread group takes a row. Each thread keeps the best
// CANDIDATES of its own columns in registers, and each result is the best of the threads' first candidates. A thread
// reads its columns again when it has run out.
//
// The host defines ThreadGroup, THREADS, CANDIDATES, LARGEST, AXES (of the source's rows), Compared (the type that
// elements are compared in), and Epilogue and Source, whose columns are the searched axis.

struct Params {
  Epilogue epilogue;
  Source source;
  FastDivmod extents[AXES];
  u64 length;
};

using Index = Epilogue::Index;

// An unsigned integer with the order of the numbers. Both zeros are equal, and NaN is above all others.
DEVICE u64 sort_key(s64 x) { return u64(x) ^ 1ull << 63; }
DEVICE u32 sort_key(f32 x) {
  u32 bits = x == 0 ? 0 : __float_as_uint(x);
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

using Key = decltype(sort_key(Compared()));

// The default one comes after every element.
struct Candidate {
  Key key = 0;
  Index position = ~Index(0);

  DEVICE bool precedes(Candidate other) const {
    return key > other.key || (key == other.key && position < other.position);
  }
};

extern "C" __global__ __launch_bounds__(THREADS) void topk(const __grid_constant__ Params params) {
  // All threads refill this often, so that the group seldom has to wait for just one of them.
  constexpr int REFILL_PERIOD = CANDIDATES * (ThreadGroup::SIZE > 4 ? ThreadGroup::SIZE / 4 : 1);
  pdl_launch_dependents();

  Index row = ThreadGroup::number<Index>();
  Epilogue::Row coord = params.epilogue.coord(row);
  RowCoord<AXES, Index> from{{}, coord.columns ? Index(params.length) : 0};
  unravel(row, params.extents, from.along);
  pdl_wait();

  Candidate candidates[CANDIDATES], last;
  int taken = 0;
  for (Index result = 0; result < Index(params.epilogue.columns); ++result) {
    if (result % REFILL_PERIOD == 0 || taken == CANDIDATES) {
      taken = 0;
#pragma unroll
      for (Candidate& candidate : candidates) candidate = {};
#pragma unroll 4
      for (Index column = ThreadGroup::rank(); column < from.columns; column += ThreadGroup::SIZE) {
        Compared value[1];
        params.source.read(from, column, value);
        Candidate next{LARGEST ? sort_key(value[0]) : ~sort_key(value[0]), column};
        if ((result > 0 && !last.precedes(next)) || !next.precedes(candidates[CANDIDATES - 1])) continue;
#pragma unroll
        for (Candidate& candidate : candidates) {
          if (next.precedes(candidate)) {
            Candidate displaced = candidate;
            candidate = next, next = displaced;
          }
        }
      }
    }

    Key key[] = {candidates[0].key};
    ThreadGroup::all_reduce(key, [](Key a, Key b) { return greatest(a, b); });
    Index position[] = {candidates[0].key == key[0] ? candidates[0].position : ~Index(0)};
    ThreadGroup::all_reduce(position, [](Index a, Index b) { return least(a, b); });
    last = {key[0], position[0]};
    if (coord.columns == 0 || candidates[0].position != last.position) continue;

    Epilogue::Number value[] = {Epilogue::Number(last.position)};
    params.epilogue.finish<1>(coord, result, value);
    ++taken;
#pragma unroll
    for (int i = 0; i + 1 < CANDIDATES; ++i) candidates[i] = candidates[i + 1];
    candidates[CANDIDATES - 1] = {};
  }
}
