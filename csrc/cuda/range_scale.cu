// One block of THREADS merges the ranges that the previous kernel reported, and computes the scale and the zero point of
// a dynamic quantization. Either result may be null, if nothing reads it.
#include "range.cuh"

struct Params {
  const Range* reports;
  f32* scale;
  u8* zero_point;
  u32 count;
};

extern "C" __global__ __launch_bounds__(THREADS) void range_scale(const __grid_constant__ Params params) {
  constexpr int IN_FLIGHT = 8;
  pdl_launch_dependents();
  pdl_wait();

  Range all;
  for (u32 first = threadIdx.x; first < params.count; first += IN_FLIGHT * THREADS) {
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) all.merge(params.reports[least(first + i * THREADS, params.count - 1)]);
  }
  all = all.of_block();
  if (threadIdx.x != 0) return;
  const f32 lowest = __uint_as_float(greatest(all.low, 0x80000000u));
  const f32 span = __int_as_float(all.high) - lowest, step = span == 0 ? 1 : __fdiv_rn(span, 255);
  if (params.scale) *params.scale = step;
  if (params.zero_point) *params.zero_point = u8(push_bytes<u8>(0, __fdiv_rn(-lowest, step), 0));
}
