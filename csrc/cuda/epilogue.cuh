// The epilogue that ends every kernel: it applies the post-op chain in registers and stores the result.
//
// The result is seen as a matrix. A kernel gets a row's `RowCoord` from `coord`, calls `fetch` as early as it can to
// start the loads that the chain needs for some neighbouring columns, and calls `finish` with its own values for those
// columns. src/backend/cuda/epilogue.rs prints the template arguments of an `EpilogueOf` and writes its bytes.
#pragma once
#include "functions.cuh"

// Turns a product's accumulator, which holds the bits of an f32 if it IS_FLOAT, into the chain's first value. The host
// has folded the operands' scales, the bias and the chain's leading affine steps into `scale` and `offset`.
template <class Number, bool IS_FLOAT = false> DEVICE Number scale_accumulator(s32 sum, f32 scale, f32 offset) {
  if constexpr (is_same<Number, s64>) return sum;
  else return fmaf(IS_FLOAT ? __int_as_float(sum) : f32(sum), scale, offset);
}

// The numbers that a step of the chain can read: earlier steps' results, one element of each tensor that the chain
// loads, and the scalars among the kernel's arguments.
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

// Straight-line code for one element, printed from `codegen::Chain`. If it is COMPLEMENTED, the store must invert the
// bits of the rounded result, which is how an odd zero point keeps ties even.
template <class NumberType, int SCALAR_COUNT, bool IS_COMPLEMENTED, class Result, class... Steps> struct Chain {
  using Number = NumberType;
  static constexpr bool COMPLEMENTED = IS_COMPLEMENTED;
  Number scalars[SCALAR_COUNT ? SCALAR_COUNT : 1];

  DEVICE Number apply(Number first, const Number* loads) const { return of(first, loads, scalars); }

  DEVICE static Number of(Number first, const Number* loads, const Number* scalars) {
    Number values[1 + sizeof...(Steps)] = {first};
    Scope<Number> scope{values, loads, scalars};
    [[maybe_unused]] int count = 0;
    ((values[++count] = Steps::of(scope)), ...);
    return Result::of(scope);
  }

  // Every thread of a block calls this before the first `apply`, in the kernels that may be given a `Tabulated`.
  DEVICE void fill_table() const {}
};

// Each chain in a kernel has a table with an INDEX of its own.
template <class T, int INDEX> DEVICE T* byte_table() {
  __shared__ T entries[256];
  return entries;
}

// The step that stands for a function of the byte nearest to `x`.
template <class T, int INDEX> DEVICE f32 look_up(f32 x) { return byte_table<T, INDEX>()[real::round_to_byte(x)]; }

// A chain with a `look_up` step. Each block fills the table for itself with Function, which has the steps that were
// replaced, so the results are those of the whole chain.
template <class Rest, class Function, class T, int INDEX> struct Tabulated : Rest {
  DEVICE void fill_table() const {
    for (u32 byte = threadIdx.x; byte < 256; byte += blockDim.x)
      byte_table<T, INDEX>()[byte] = T(push_bytes<T>(0, Function::of(byte, nullptr, this->scalars), 0));
    __syncthreads();
  }
};

// A row's position along each of the axes that rows run over, the slowest first.
template <int AXES, class Index> struct RowCoord {
  Index along[AXES];
  // The number of columns, or 0 for a row past the end, so that one comparison guards both the row and the column.
  Index columns;
};

// A strided tensor in global memory. VECTOR neighbouring columns can be one aligned access, and a VECTOR of 0 means
// that the tensor is broadcast along the columns. TAIL columns follow the last whole vector of a row, and the
// strides of rows fit in a Stride. If it IS_CONTIGUOUS, the stride of the columns is 1.
template <class T, int VECTOR, int TAIL, int AXES, class Stride = s64, bool IS_CONTIGUOUS = (VECTOR > 1)>
struct Tensor {
  using Element = T;
  T* start;
  s64 row_strides[AXES], column_stride;
  f32 zero_point;

  template <int WIDTH> using Fragment = Packet<T, VECTOR ? WIDTH : 1>;

  template <class Index> DEVICE T* at(const RowCoord<AXES, Index>& coord, Index column) const {
    T* pointer = start + (IS_CONTIGUOUS ? s64(column) : VECTOR ? column * column_stride : 0);
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) pointer += u64(coord.along[axis]) * Stride(row_strides[axis]);
    return pointer;
  }

  // Splits the WIDTH columns from `column + skip` into aligned accesses, and calls `access(length, first, pointer)` for
  // each that is inside the tensor. A constant `skip` becomes an immediate offset, so calls that differ only in it
  // share their address.
  template <int WIDTH, class Index, class Access>
  DEVICE void for_each_access(const RowCoord<AXES, Index>& coord, Index column, int skip, Access access) const {
    constexpr int STEP = VECTOR ? least(VECTOR, WIDTH) : 1;
    T* pointer = at(coord, column) + (IS_CONTIGUOUS ? skip : VECTOR ? skip * column_stride : 0);
    auto left = as_signed(coord.columns - column);
#pragma unroll
    for (int first = 0; first < (VECTOR ? WIDTH : 1); first += STEP) {
      if (skip + first + STEP <= left) {
        access(Int<STEP>(), first, pointer + (IS_CONTIGUOUS ? first : first * column_stride));
      } else if (TAIL % STEP != 0 && skip + first < left) {
        // The tail takes one access for each bit of its length, the widest first.
        static_for<4>([&](auto bit) {
          constexpr int LENGTH = 8 >> decltype(bit)::value, BEFORE = TAIL % STEP & -2 * LENGTH;
          if constexpr (TAIL % STEP & LENGTH) access(Int<LENGTH>(), first + BEFORE, pointer + first + BEFORE);
        });
      }
    }
  }

  template <int WIDTH, class Index>
  DEVICE Fragment<WIDTH> read(const RowCoord<AXES, Index>& coord, Index column, int skip = 0) const {
    Fragment<WIDTH> fragment{};
    for_each_access<WIDTH>(coord, column, skip, [&](auto length, int first, const T* from) {
      fragment.template read<decltype(length)::value>(first, from);
    });
    return fragment;
  }

  template <class Number, int COUNT> DEVICE Number number(const Packet<T, COUNT>& fragment, int index) const {
    return fragment.template number<Number>(VECTOR ? index : 0, zero_point);
  }

  template <int WIDTH, class Index>
  DEVICE void write(const RowCoord<AXES, Index>& coord, Index column, int skip, const Packet<T, WIDTH>& packet) const {
    for_each_access<WIDTH>(coord, column, skip, [&](auto length, int first, T* to) {
      packet.template write<decltype(length)::value>(first, to);
    });
  }

  // Prefetches WIDTH columns into L2. PARTS threads share the cache lines, and this is thread number `part`.
  template <int WIDTH, int PARTS, class Index>
  DEVICE void prefetch(const RowCoord<AXES, Index>& coord, Index column, int part) const {
    constexpr int LINE = 128 / sizeof(T);
    if constexpr (VECTOR > 1) {
#pragma unroll
      for (int pass = 0; pass < ceil_div(WIDTH, LINE * PARTS); ++pass) {
        int skip = (pass * PARTS + part) * LINE;
        if (skip < WIDTH && column + skip < coord.columns) prefetch_to_l2(at(coord, column + skip));
      }
    }
  }
};

// A tensor of the chain that never reaches memory. The kernel has it in registers, and puts it among the fetched values
// itself.
template <class Stored> struct Forwarded : Stored {
  template <int WIDTH, class... Where> DEVICE auto read(Where...) const {
    return typename Stored::template Fragment<WIDTH>{};
  }
  template <int, int, class... Where> DEVICE void prefetch(Where...) const {}
};

template <class... Items> struct Tuple {};
template <class Item> struct Tuple<Item> {
  Item first;
};
template <class Item, class Next, class... Rest> struct Tuple<Item, Next, Rest...> {
  Item first;
  Tuple<Next, Rest...> rest;
};

template <int INDEX, class Items> DEVICE auto& get(Items& items) {
  if constexpr (INDEX == 0) return items.first;
  else return get<INDEX - 1>(items.rest);
}

// `Steps` is a `Chain`, `Result` is the `Tensor` that it is stored in, and `Loads` are the tensors that it reads.
template <class IndexType, int AXES, class Steps, class Result, class... Loads> struct EpilogueOf {
  using Index = IndexType;
  using Number = typename Steps::Number;
  using Row = RowCoord<AXES, Index>;
  static constexpr int LOADS = sizeof...(Loads);

  // The values of the chain's tensors at WIDTH columns, in their stored types.
  template <int WIDTH> using Fetched = Tuple<typename Loads::template Fragment<WIDTH>...>;

  template <int WIDTH> using Results = Packet<typename Result::Element, WIDTH>;

  u64 rows, columns;
  FastDivmod extents[AXES];
  Tuple<Result, Loads...> tensors;
  Steps chain;

  DEVICE Row coord(Index row, bool exists) const {
    Row coord;
    coord.columns = exists ? Index(columns) : 0;
#pragma unroll
    for (int axis = AXES - 1; axis > 0; --axis) coord.along[axis] = extents[axis].divmod(row);
    coord.along[0] = row;
    return coord;
  }

  DEVICE Row coord(Index row) const { return coord(row, row < Index(rows)); }

  // Starts the loads for WIDTH columns. WIDTH is a power of two that divides `column + skip`, which in a peeled row
  // counts from its first aligned element.
  template <int WIDTH> DEVICE Fetched<WIDTH> fetch(const Row& coord, Index column, int skip = 0) const {
    Fetched<WIDTH> fetched;
    static_for<LOADS>([&](auto load) {
      constexpr int LOAD = decltype(load)::value;
      get<LOAD>(fetched) = get<1 + LOAD>(tensors).template read<WIDTH>(coord, column, skip);
    });
    return fetched;
  }

  // As `fetch`, but takes the loads in the bit mask COLUMN_LOADS, which are the same in all rows, from another row's.
  template <int WIDTH, u32 COLUMN_LOADS>
  DEVICE Fetched<WIDTH> refetch(Fetched<WIDTH> fetched, const Row& coord, Index column) const {
    static_for<LOADS>([&](auto load) {
      constexpr int LOAD = decltype(load)::value;
      if constexpr (!has_bit(COLUMN_LOADS, LOAD))
        get<LOAD>(fetched) = get<1 + LOAD>(tensors).template read<WIDTH>(coord, column);
    });
    return fetched;
  }

  template <int WIDTH, int PARTS> DEVICE void prefetch(const Row& coord, Index column, int part) const {
    static_for<LOADS>([&](auto load) {
      get<1 + decltype(load)::value>(tensors).template prefetch<WIDTH, PARTS>(coord, column, part);
    });
  }

  // Applies the chain to COUNT of the fetched columns, from the `first` on, and packs the results for `store`.
  template <int COUNT, class Fragment>
  DEVICE Results<COUNT> compute(const Fragment& fetched, const Number (&values)[COUNT], int first = 0) const {
    Number last[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      Number loads[LOADS + 1];
      static_for<LOADS>([&](auto load) {
        constexpr int LOAD = decltype(load)::value;
        loads[LOAD] = get<1 + LOAD>(tensors).template number<Number>(get<LOAD>(fetched), first + i);
      });
      last[i] = chain.apply(values[i], loads);
    }
    auto results = Results<COUNT>::of(last);
#pragma unroll
    for (u32& word : results.words) word = Steps::COMPLEMENTED ? ~word : word;
    return results;
  }

  template <int WIDTH>
  DEVICE void store(const Row& coord, Index column, const Results<WIDTH>& results, int skip = 0) const {
    tensors.first.write(coord, column, skip, results);
  }

  template <int WIDTH>
  DEVICE void finish(const Row& coord, Index column, const Fetched<WIDTH>& fetched, Number (&values)[WIDTH]) const {
    store(coord, column, compute(fetched, values));
  }

  // As `finish`, for a pointwise problem whose source is another epilogue's float results.
  template <class T, int WIDTH>
  DEVICE void finish_from(const Row& coord, Index column, const Fetched<WIDTH>& fetched,
                          const Packet<T, WIDTH>& source) const {
    Number values[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values[i] = source.real(i, 0);
    store(coord, column, compute(fetched, values));
  }

  template <int WIDTH> DEVICE void finish(const Row& coord, Index column, Number (&values)[WIDTH]) const {
    finish<WIDTH>(coord, column, fetch<WIDTH>(coord, column), values);
  }
};
