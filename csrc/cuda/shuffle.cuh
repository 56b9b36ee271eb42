// Stores a convolution's results through a pixel shuffle, which sends each run of PHASE_COLUMNS to another pixel.
//
// The host defines Shuffle, an epilogue for the shuffled tensor. Its rows run over PIXEL_AXES and then over PHASE_AXES.
#pragma once
#include "epilogue.cuh"

struct ShuffledStores {
  const Shuffle& shuffle;

  template <int FIRST, int AXES> DEVICE void unravel(u32 index, Shuffle::Row& to) const {
#pragma unroll
    for (int axis = FIRST + AXES - 1; axis > FIRST; --axis) to.along[axis] = shuffle.extents[axis].divmod(index);
    to.along[FIRST] = index;
  }

  // Takes the place of the convolution's own `epilogue.store`.
  template <class Epilogue, class T, int WIDTH>
  DEVICE void store(const Epilogue&, const typename Epilogue::Row& coord, u32 first_column,
                    const Packet<T, WIDTH>& results, int skip = 0) const {
    // So many neighbouring columns always lie in one phase.
    constexpr int RUN = least(WIDTH, PHASE_COLUMNS & -PHASE_COLUMNS);
    Shuffle::Row to;
    unravel<0, PIXEL_AXES>(coord.along[0], to);
#pragma unroll
    for (int first = 0; first < WIDTH; first += RUN) {
      const u32 column = first_column + skip + first;
      unravel<PIXEL_AXES, PHASE_AXES>(column / PHASE_COLUMNS, to);
      to.columns = column < coord.columns ? PHASE_COLUMNS : 0;
      shuffle.store(to, column % PHASE_COLUMNS, results.template part<RUN>(first));
    }
  }
};
