// What mask_ranges.cu tells attention_wgmma.cu about a mask.
#pragma once
#include "elements.cuh"

// A tensor map has five axes: the features, the positions, and these.
constexpr int HEAD_AXES = 3;

// For a group of queries: the keys that any of them may see, and keys at which the mask is 0 for all of them.
struct alignas(16) KeyRanges {
  u32 first, end, first_zero, end_zero;

  DEVICE static KeyRanges of_no_query() { return {~0u, 0, 0, ~0u}; }

  DEVICE void merge(const KeyRanges& other) {
    first = least(first, other.first), end = greatest(end, other.end);
    first_zero = greatest(first_zero, other.first_zero), end_zero = least(end_zero, other.end_zero);
  }
};
