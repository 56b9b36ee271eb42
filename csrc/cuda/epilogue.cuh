// The end of every kernel: the post-op chain and the store, in registers.
//
// A result is seen as rows and columns. A kernel finds a row's `Place`, calls `fetch` for some neighbouring
// columns as early as it can, and calls `finish` when it has their first values.
// src/backend/cuda/epilogue/ writes the template arguments and the bytes of an `Epilogue`.
#pragma once
#include "functions.cuh"

// What the epilogue is given for an exact sum; see src/backend/cuda/templates/sums.rs.
template <class Number> DEVICE Number first_value(s32 sum, f32 scale, f32 offset) {
  if constexpr (same<Number, s64>) return sum;
  else return fmaf(f32(sum), scale, offset);
}

// What a step of the chain can read.
template <class Number> struct Scope {
  const Number *values, *loads, *scalars;
};

// Value 0 is the kernel's own, and value `i` is the result of the `i`-th step.
template <int INDEX> struct Value {
  template <class Number> DEVICE static Number of(Scope<Number> scope) { return scope.values[INDEX]; }
};

template <int INDEX> struct Load {
  template <class Number> DEVICE static Number of(Scope<Number> scope) { return scope.loads[INDEX]; }
};

template <int INDEX> struct Scalar {
  template <class Number> DEVICE static Number of(Scope<Number> scope) { return scope.scalars[INDEX]; }
};

template <auto FUNCTION, class... Terms> struct Step {
  template <class Number> DEVICE static Number of(Scope<Number> scope) { return FUNCTION(Terms::of(scope)...); }
};

// A COMPLEMENTED chain gives the value whose bits, once rounded and saturated, are the result's inverted.
template <class NumberType, int SCALAR_COUNT, bool IS_COMPLEMENTED, class Result, class... Steps> struct Chain {
  using Number = NumberType;
  static constexpr bool COMPLEMENTED = IS_COMPLEMENTED;
  Number scalars[SCALAR_COUNT ? SCALAR_COUNT : 1];

  DEVICE Number apply(Number first, const Number* loads) const {
    Number values[1 + sizeof...(Steps)] = {first};
    Scope<Number> scope{values, loads, scalars};
    [[maybe_unused]] int count = 0;
    ((values[++count] = Steps::of(scope)), ...);
    return Result::of(scope);
  }
};

// A row's position along each of the axes that rows run over, the slowest first.
template <int AXES, class Index> struct Place {
  Index along[AXES];
  // 0 for a row past the end, so that one comparison guards both.
  Index columns;
};

// RUN neighbouring columns can be one aligned access; with a RUN of 0 all columns are the same element.
// The number of columns is a multiple of EVEN, and the strides of rows fit in a Stride.
template <class T, int RUN, int EVEN, int AXES, class Stride = s64> struct Tensor {
  using Element = T;
  T* start;
  s64 row_strides[AXES], column_stride;
  f32 zero_point;

  template <int WIDTH> using Held = Packet<T, RUN ? WIDTH : 1>;

  template <class Index> DEVICE T* at(const Place<AXES, Index>& place, Index column) const {
    T* pointer = start + (RUN > 1 ? s64(column) : RUN ? column * column_stride : 0);
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) pointer += u64(place.along[axis]) * Stride(row_strides[axis]);
    return pointer;
  }

  // Calls `access(run, first, pointer)` for each aligned run of the WIDTH columns from `column + skip` that
  // exist. A constant `skip` costs nothing, where another `column` would cost an address.
  template <int WIDTH, class Index, class Access>
  DEVICE void for_runs(const Place<AXES, Index>& place, Index column, int skip, Access access) const {
    constexpr int STEP = RUN ? least(RUN, WIDTH) : 1;
    T* pointer = at(place, column) + (RUN > 1 ? skip : RUN ? skip * column_stride : 0);
    auto left = as_signed(place.columns - column);
#pragma unroll
    for (int first = 0; first < (RUN ? WIDTH : 1); first += STEP) {
      if (skip + first + STEP <= left) {
        access(Constant<STEP>(), first, pointer + (RUN > 1 ? first : first * column_stride));
      } else if constexpr (STEP > EVEN) {
#pragma unroll
        for (int i = first; i < first + STEP - 1; ++i)
          if (skip + i < left) access(Constant<1>(), i, pointer + i);
      }
    }
  }

  template <int WIDTH, class Index>
  DEVICE Held<WIDTH> read(const Place<AXES, Index>& place, Index column, int skip = 0) const {
    Held<WIDTH> held{};
    for_runs<WIDTH>(place, column, skip, [&](auto run, int first, const T* from) {
      held.template read<decltype(run)::value>(first, from);
    });
    return held;
  }

  template <class Number, int COUNT> DEVICE Number number(const Packet<T, COUNT>& held, int index) const {
    return held.template number<Number>(RUN ? index : 0, zero_point);
  }

  template <int WIDTH, class Index>
  DEVICE void write(const Place<AXES, Index>& place, Index column, int skip, const Packet<T, WIDTH>& packet) const {
    for_runs<WIDTH>(place, column, skip, [&](auto run, int first, T* to) {
      packet.template write<decltype(run)::value>(first, to);
    });
  }

  // Asks L2 for every PARTS-th line of WIDTH columns, from the `part`-th on.
  template <int WIDTH, int PARTS, class Index>
  DEVICE void prefetch(const Place<AXES, Index>& place, Index column, int part) const {
    constexpr int LINE = 128 / sizeof(T);
    if constexpr (RUN > 1) {
#pragma unroll
      for (int pass = 0; pass < divide_up(WIDTH, LINE * PARTS); ++pass) {
        int skip = (pass * PARTS + part) * LINE;
        if (skip < WIDTH && column + skip < place.columns) prefetch_to_l2(at(place, column + skip));
      }
    }
  }
};

// A tensor that the kernel has in registers, and puts among the fetched ones itself.
template <class Stored> struct Forwarded : Stored {
  template <int WIDTH, class... Where> DEVICE auto read(Where...) const {
    return typename Stored::template Held<WIDTH>{};
  }
  template <int, int, class... Where> DEVICE void prefetch(Where...) const {}
};

// A tuple.
template <class... Items> struct List {};
template <class Item> struct List<Item> { Item first; };
template <class Item, class Next, class... Rest> struct List<Item, Next, Rest...> {
  Item first;
  List<Next, Rest...> rest;
};

template <int INDEX, class Items> DEVICE auto& item(Items& items) {
  if constexpr (INDEX == 0) return items.first;
  else return item<INDEX - 1>(items.rest);
}

template <class IndexType, int AXES, class Steps, class Result, class... Loads> struct EpilogueOf {
  using Index = IndexType;
  using Number = typename Steps::Number;
  using Row = Place<AXES, Index>;
  static constexpr int LOADS = sizeof...(Loads);

  // The chain's tensors at WIDTH columns, as they lie in memory.
  template <int WIDTH> using Fetched = List<typename Loads::template Held<WIDTH>...>;

  template <int WIDTH> using Results = Packet<typename Result::Element, WIDTH>;

  u64 rows, columns;
  Divisor extents[AXES];
  List<Result, Loads...> tensors;
  Steps chain;

  DEVICE Row place(Index row, bool exists) const {
    Row place;
    place.columns = exists ? Index(columns) : 0;
#pragma unroll
    for (int axis = AXES - 1; axis > 0; --axis) place.along[axis] = extents[axis].peel(row);
    place.along[0] = row;
    return place;
  }

  DEVICE Row place(Index row) const { return place(row, row < Index(rows)); }

  // `column + skip` is a multiple of WIDTH, which is a power of two.
  template <int WIDTH> DEVICE Fetched<WIDTH> fetch(const Row& place, Index column, int skip = 0) const {
    Fetched<WIDTH> fetched;
    repeat<LOADS>([&](auto load) {
      constexpr int LOAD = decltype(load)::value;
      item<LOAD>(fetched) = item<1 + LOAD>(tensors).template read<WIDTH>(place, column, skip);
    });
    return fetched;
  }

  template <int WIDTH, int PARTS> DEVICE void prefetch(const Row& place, Index column, int part) const {
    repeat<LOADS>([&](auto load) {
      item<1 + decltype(load)::value>(tensors).template prefetch<WIDTH, PARTS>(place, column, part);
    });
  }

  // What to store in COUNT of the fetched columns, from the `first` on, given their first values.
  template <int COUNT, class Held>
  DEVICE Results<COUNT> compute(const Held& fetched, const Number (&values)[COUNT], int first = 0) const {
    Number last[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      Number loads[LOADS + 1];
      repeat<LOADS>([&](auto load) {
        constexpr int LOAD = decltype(load)::value;
        loads[LOAD] = item<1 + LOAD>(tensors).template number<Number>(item<LOAD>(fetched), first + i);
      });
      last[i] = chain.apply(values[i], loads);
    }
    auto results = Results<COUNT>::of(last);
#pragma unroll
    for (u32& word : results.words) word = Steps::COMPLEMENTED ? ~word : word;
    return results;
  }

  template <int WIDTH>
  DEVICE void store(const Row& place, Index column, const Results<WIDTH>& results, int skip = 0) const {
    tensors.first.write(place, column, skip, results);
  }

  template <int WIDTH>
  DEVICE void finish(const Row& place, Index column, const Fetched<WIDTH>& fetched, Number (&values)[WIDTH]) const {
    store(place, column, compute(fetched, values));
  }

  template <int WIDTH> DEVICE void finish(const Row& place, Index column, Number (&values)[WIDTH]) const {
    finish<WIDTH>(place, column, fetch<WIDTH>(place, column), values);
  }
};
