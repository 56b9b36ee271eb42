// Merges the ranges that the previous kernel reported, and computes the scale and the zero point of a dynamic
// quantization. Either result may be null, if nothing reads it.
//
// If the host defines QUANTIZES, as the tensor's type, the kernel also rounds the tensor to u8. Every block then merges
// the ranges for itself while its first loads are in flight, which is quicker than another launch. The tensor and the
// result are dense, in the same layout.
#include "range.cuh"

struct Params {
  const Range* reports;
  f32* scale;
  u8* zero_point;
  u32 count;
#ifdef QUANTIZES
  u32 reversed;
  const QUANTIZES* source;
  u8* result;
  u64 length;
#endif
};

struct Quantization {
  f32 scale, zero_point;

  // Every thread of the block calls this. The grid's first thread also stores the results.
  DEVICE explicit Quantization(const Params& params) {
    constexpr int IN_FLIGHT = 1024 / THREADS;
    Range all;
    for (u32 first = threadIdx.x; first < params.count; first += IN_FLIGHT * THREADS) {
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) all.merge(params.reports[least(first + i * THREADS, params.count - 1)]);
    }
    all = all.of_block();
    const f32 lowest = __uint_as_float(greatest(all.low, 0x80000000u)), span = __int_as_float(all.high) - lowest;
    scale = span == 0 ? 1 : __fdiv_rn(span, 255);
    zero_point = real::round_to_byte(__fdiv_rn(-lowest, scale));
    if (blockIdx.x != 0 || threadIdx.x != 0) return;
    if (params.scale) *params.scale = scale;
    if (params.zero_point) *params.zero_point = u8(zero_point);
  }

  template <class T, int WIDTH> DEVICE Packet<u8, WIDTH> apply(const Packet<T, WIDTH>& source, f32 reciprocal) const {
    f32 values[WIDTH];
    // With such a scale every value is finite, and one correction makes a product with the reciprocal the correctly
    // rounded quotient (Markstein's division).
    if (scale > 0x1p-60f && scale < 0x1p60f) {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        const f32 x = source.real(i, 0), estimate = __fmul_rn(x, reciprocal);
        values[i] = fmaf(fmaf(-estimate, scale, x), reciprocal, estimate);
      }
    } else {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) values[i] = real::nan_to_zero(__fdiv_rn(source.real(i, 0), scale));
    }
#pragma unroll
    for (f32& value : values) value = real::round_and_add(value, zero_point);
    return Packet<u8, WIDTH>::of(values);
  }
};

#ifdef QUANTIZES
// The grid passes over the tensor in vectors, of which each thread has VECTORS in flight. After a product it goes the
// other way, so that it starts on what that left in L2.
template <class T> DEVICE void quantize(const Params& params, const T* source) {
  constexpr int WIDTH = 16 / sizeof(T);
  const u64 vectors = params.length / WIDTH, stride = gridDim.x * THREADS;
  const u64 first = blockIdx.x * THREADS + threadIdx.x;
  auto element = [&](u64 vector) { return (params.reversed ? vector : vectors - 1 - vector) * WIDTH; };
  Packet<T, WIDTH> loaded[VECTORS];
  auto load = [&](int slot, u64 vector) {
    if (vector < vectors) loaded[slot].template read<WIDTH>(0, source + element(vector));
  };
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) load(i, first + i * stride);

  const Quantization quantization(params);
  const f32 reciprocal = __frcp_rn(quantization.scale);
#pragma unroll 1
  for (u64 start = first; start < vectors; start += VECTORS * stride) {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      const u64 vector = start + i * stride;
      if (vector >= vectors) break;
      quantization.apply(loaded[i], reciprocal).template write<WIDTH>(0, params.result + element(vector));
      load(i, vector + VECTORS * stride);
    }
  }
  if (const u64 at = vectors * WIDTH + first; at < params.length) {
    Packet<T, 1> last;
    last.template read<1>(0, source + at);
    quantization.apply(last, reciprocal).template write<1>(0, params.result + at);
  }
}
#endif

extern "C" __global__ __launch_bounds__(THREADS, OCCUPANCY) void range_scale(const __grid_constant__ Params params) {
  pdl_launch_dependents();
  pdl_wait();
#ifdef QUANTIZES
  quantize(params, params.source);
#else
  Quantization{params};
#endif
}
