// The end of every kernel: the post-op chain and the store, in registers.
//
// A result is seen as rows and columns. A kernel finds a row's `Place`, calls `fetch` for some neighbouring
// columns as early as it can, and calls `finish` when it has their first values.
// src/backend/cuda/epilogue/ writes the template arguments and the bytes of an `Epilogue`.
#pragma once
#include "functions.cuh"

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

template <class NumberType, int SCALAR_COUNT, class Result, class... Steps> struct Chain {
  using Number = NumberType;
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
// The number of columns is a multiple of EVEN.
template <class T, int RUN, int EVEN, int AXES> struct Tensor {
  T* start;
  s64 row_strides[AXES], column_stride;
  f32 zero_point;

  template <int WIDTH> using Held = Packet<T, RUN ? WIDTH : 1>;

  template <class Index> DEVICE T* at(const Place<AXES, Index>& place, Index column) const {
    T* pointer = start + (RUN > 1 ? s64(column) : RUN ? column * column_stride : 0);
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) pointer += place.along[axis] * row_strides[axis];
    return pointer;
  }

  // Calls `access(run, first, pointer)` for each aligned run of the WIDTH columns from `column` that exist.
  template <int WIDTH, class Index, class Access>
  DEVICE void for_runs(const Place<AXES, Index>& place, Index column, Access access) const {
    constexpr int STEP = RUN ? least(RUN, WIDTH) : 1;
    T* pointer = at(place, column);
#pragma unroll
    for (int first = 0; first < (RUN ? WIDTH : 1); first += STEP) {
      if (column + first + STEP <= place.columns) {
        access(Constant<STEP>(), first, pointer + (RUN > 1 ? first : first * column_stride));
      } else if constexpr (STEP > EVEN) {
#pragma unroll
        for (int i = first; i < first + STEP - 1; ++i)
          if (column + i < place.columns) access(Constant<1>(), i, pointer + i);
      }
    }
  }

  template <int WIDTH, class Index> DEVICE Held<WIDTH> read(const Place<AXES, Index>& place, Index column) const {
    Held<WIDTH> held{};
    for_runs<WIDTH>(place, column, [&](auto run, int first, const T* from) {
      held.template read<decltype(run)::value>(first, from);
    });
    return held;
  }

  template <class Number, int COUNT> DEVICE Number number(const Packet<T, COUNT>& held, int index) const {
    return held.template number<Number>(RUN ? index : 0, zero_point);
  }

  template <class Number, int WIDTH, class Index>
  DEVICE void write(const Place<AXES, Index>& place, Index column, const Number (&values)[WIDTH]) const {
    auto packet = Packet<T, WIDTH>::of(values);
    for_runs<WIDTH>(place, column, [&](auto run, int first, T* to) {
      packet.template write<decltype(run)::value>(first, to);
    });
  }

  // Asks L2 for every `parts`-th line of `width` columns, from the `part`-th on.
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

  // `column` is a multiple of WIDTH, which is a power of two.
  template <int WIDTH> DEVICE Fetched<WIDTH> fetch(const Row& place, Index column) const {
    Fetched<WIDTH> fetched;
    repeat<LOADS>([&](auto load) {
      constexpr int LOAD = decltype(load)::value;
      item<LOAD>(fetched) = item<1 + LOAD>(tensors).template read<WIDTH>(place, column);
    });
    return fetched;
  }

  template <int WIDTH, int PARTS> DEVICE void prefetch(const Row& place, Index column, int part) const {
    repeat<LOADS>([&](auto load) {
      item<1 + decltype(load)::value>(tensors).template prefetch<WIDTH, PARTS>(place, column, part);
    });
  }

  // Replaces each first value with the one to store.
  template <int WIDTH> DEVICE void apply(const Fetched<WIDTH>& fetched, Number (&values)[WIDTH]) const {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      Number loads[LOADS + 1];
      repeat<LOADS>([&](auto load) {
        constexpr int LOAD = decltype(load)::value;
        loads[LOAD] = item<1 + LOAD>(tensors).template number<Number>(item<LOAD>(fetched), i);
      });
      values[i] = chain.apply(values[i], loads);
    }
  }

  template <int WIDTH>
  DEVICE void finish(const Row& place, Index column, const Fetched<WIDTH>& fetched, Number (&values)[WIDTH]) const {
    apply<WIDTH>(fetched, values);
    tensors.first.write(place, column, values);
  }

  template <int WIDTH> DEVICE void finish(const Row& place, Index column, Number (&values)[WIDTH]) const {
    finish<WIDTH>(place, column, fetch<WIDTH>(place, column), values);
  }
};
