// What mask_ranges.cu tells attention_wgmma.cu about a mask.
#pragma once
#include "elements.cuh"

// A tensor map has five axes: the features, the positions, and these.
constexpr int HEAD_AXES = 3;

// The queries that share one `KeyRange`.
constexpr int SCANNED_QUERIES = 32;

// For a group of queries: the keys that any of them may see, and the least and the greatest bit pattern among the
// mask's nonzero values, as f32s.
struct alignas(16) KeyRange {
  u32 first = ~0u, end = 0, least_fill = ~0u, greatest_fill = 0;

  DEVICE void merge(const KeyRange& other) {
    first = least(first, other.first), end = greatest(end, other.end);
    least_fill = least(least_fill, other.least_fill), greatest_fill = greatest(greatest_fill, other.greatest_fill);
  }

  // Whether the mask holds at most one value besides 0, so that a bit for each key describes it.
  DEVICE bool has_one_fill() const { return least_fill >= greatest_fill; }
};
