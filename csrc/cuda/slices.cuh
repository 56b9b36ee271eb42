// Reductions that are too long for one thread group, when there are too few to fill the GPU.
//
// Their terms are dealt out among several slices of the grid. One launch writes each slice's partial result to the
// workspace, and the next merges those, always in the same order. A kernel with several reductions in a row is launched
// once for each, and once more.
//
// The host defines ThreadGroup, THREADS and IS_SLICED.
#pragma once
#include "thread_group.cuh"

struct Slices {
  // The blocks in one slice.
  FastDivmod blocks;
  void* partials;
  u32 count, launch;

  DEVICE u32 block() const { return IS_SLICED ? blockIdx.x - slice() * u32(blocks.value) : blockIdx.x; }
  DEVICE u32 slice() const { return IS_SLICED ? blocks.divide(blockIdx.x) : 0; }

  // A thread takes `batch` terms at a time, ThreadGroup::SIZE apart. These are its first batch, and the step to the next.
  DEVICE u32 first_term(u32 batch) const { return slice() * batch * ThreadGroup::SIZE + ThreadGroup::rank(); }
  DEVICE u32 step(u32 batch) const { return (IS_SLICED ? count : 1) * batch * ThreadGroup::SIZE; }

  // The kernel's reduction number `index`. `parts` start as the identity, and `accumulate` adds the thread's terms to them.
  // The result is false if the block has done its part in this launch. Otherwise each thread has its group's total.
  template <class T, int COUNT, class Merge, class Accumulate>
  DEVICE bool reduce(u32 index, T (&parts)[COUNT], Merge merge, Accumulate accumulate) const {
    const u32 groups = u32(blocks.value) * (THREADS / ThreadGroup::SIZE);
    T* own = (T*)partials + u64(index * groups + ThreadGroup::number<u32>(block())) * count * COUNT;
    if (!IS_SLICED || launch == index) {
      accumulate();
    } else {
      for (u32 other = ThreadGroup::rank(); other < count; other += ThreadGroup::SIZE) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) parts[i] = merge(parts[i], own[other * COUNT + i]);
      }
    }
    ThreadGroup::all_reduce(parts, merge);
    const bool is_partial = IS_SLICED && launch == index;
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (is_partial && ThreadGroup::rank() == 0) own[slice() * COUNT + i] = parts[i];
    return !is_partial;
  }
};
