// The pointwise functions, once for every kernel. Their meaning is in src/op/post_op.rs.
#pragma once
#include "elements.cuh"

// The functions that are written the same way for floats and integers.
#define SHARED_FUNCTIONS(Number)                                   \
  DEVICE Number eq(Number a, Number b) { return a == b; }          \
  DEVICE Number ne(Number a, Number b) { return a != b; }          \
  DEVICE Number gt(Number a, Number b) { return a > b; }           \
  DEVICE Number lt(Number a, Number b) { return a < b; }           \
  DEVICE Number ge(Number a, Number b) { return a >= b; }          \
  DEVICE Number le(Number a, Number b) { return a <= b; }          \
  DEVICE Number logical_and(Number a, Number b) { return a && b; } \
  DEVICE Number logical_or(Number a, Number b) { return a || b; }  \
  DEVICE Number where(Number a, Number b, Number c) { return a != 0 ? b : c; }

namespace real {

SHARED_FUNCTIONS(f32)

DEVICE f32 add(f32 a, f32 b) { return a + b; }
DEVICE f32 sub(f32 a, f32 b) { return a - b; }
DEVICE f32 mul(f32 a, f32 b) { return a * b; }
DEVICE f32 div(f32 a, f32 b) { return a / b; }
DEVICE f32 fma(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }

DEVICE f32 min(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE f32 max(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// It is within two units in the last place over the whole range, and has no slow path, which `div` takes even for a
// dividend of 0. Quotients with one divisor share its reciprocal.
DEVICE f32 fast_div(f32 a, f32 b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// These two are one instruction each, within two units in the last place, and flush subnormals to zero.
DEVICE f32 reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE f32 power_of_two(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Adding this to a number below 2^22 leaves no bits for a fraction, so it rounds, and does so faster than a conversion.
constexpr f32 SHIFTER = 0x1.8p23f;

// |a| = whole * |b| + rest, exactly if `is_exact`, which fails only for large quotients and edge values.
// The nearest whole quotient is the right one or one too high, and an FMA does not round a remainder.
struct ShortDivision {
  f32 whole, rest;
  bool is_exact;

  DEVICE ShortDivision(f32 a, f32 b) {
    a = fabsf(a), b = fabsf(b);
    whole = fmaf(a, reciprocal(b), SHIFTER) - SHIFTER;
    if (fmaf(-whole, b, a) < 0) whole -= 1;
    rest = fmaf(-whole, b, a);
    is_exact = whole < 0x1p20f && rest < b;
  }
};

DEVICE f32 fmod(f32 a, f32 b) {
  ShortDivision division(a, b);
  return __builtin_expect(division.is_exact, true) ? copysignf(division.rest, a) : fmodf(a, b);
}

DEVICE bool crosses_zero(f32 rest, f32 divisor) { return rest != 0 && (rest < 0) != (divisor < 0); }

DEVICE f32 remainder(f32 a, f32 b) {
  f32 rest = fmod(a, b);
  return crosses_zero(rest, b) ? rest + b : rest;
}

// The floor of a rounded quotient can be one too high, so the quotient comes from the exact remainder.
DEVICE f32 floor_divide(f32 a, f32 b) {
  ShortDivision division(a, b);
  if (__builtin_expect(division.is_exact, true)) {
    bool is_negative = (__float_as_int(a) ^ __float_as_int(b)) < 0;
    return is_negative ? -(division.whole + (division.rest != 0)) : division.whole;
  }
  if (b == 0) return a / b;
  f32 rest = fmodf(a, b), quotient = (a - rest) / b - crosses_zero(rest, b), whole = floorf(quotient);
  if (quotient == 0) return copysignf(0, a / b);
  return quotient - whole > 0.5f ? whole + 1 : whole;
}

// From the nearer end, so that both ends are exact.
DEVICE f32 lerp(f32 a, f32 b, f32 c) {
  bool is_near_a = fabsf(c) < 0.5f;
  return fmaf(is_near_a ? c : c - 1.0f, b - a, is_near_a ? a : b);
}

// A number with about twice the bits of an f32.
struct Precise {
  f32 high, low;
};

// For a positive normal x = m * 2^e, with m near 1: log(m) is the series of 2 atanh(s), at s = (m - 1) / (m + 1).
DEVICE Precise precise_log2(f32 x) {
  constexpr s32 ROOT_OF_HALF = 0x3f3504f3, EXPONENT = 0xff800000;
  constexpr double FACTOR = 2.8853900817779268;
  constexpr f32 FIRST = FACTOR, FIRST_LOW = FACTOR - FIRST;
  s32 exponent_bits = (__float_as_int(x) - ROOT_OF_HALF) & EXPONENT;
  f32 e = exponent_bits >> 23, m = __int_as_float(__float_as_int(x) - exponent_bits);
  f32 above = m - 1, inverse = reciprocal(m + 1), s = __fmul_rn(above, inverse), z = s * s;
  f32 s_low = inverse * fmaf(-s, above, fmaf(-2, s, above));
  f32 rest = fmaf(z, fmaf(z, fmaf(z, fmaf(z, FACTOR / 9, FACTOR / 7), FACTOR / 5), FACTOR / 3), FIRST_LOW);
  f32 high = fmaf(s, FIRST, e), low = fmaf(s, rest, fmaf(s_low, FIRST, fmaf(s, FIRST, e - high)));
  f32 sum = high + low;
  return {sum, low - (sum - high)};
}

// Half the instructions of `powf`, which is left with the edge values.
DEVICE f32 pow(f32 a, f32 b) {
  constexpr f32 LN_2 = 0.693147181f;
  Precise logarithm = precise_log2(fabsf(a));
  f32 high = __fmul_rn(b, logarithm.high), low = fmaf(b, logarithm.low, fmaf(b, logarithm.high, -high));
  bool is_ordinary = fabsf(a) >= 0x1p-126f && fabsf(a) < 0x1p127f && fabsf(b) < 0x1p22f && fabsf(high) < 125;
  if (__builtin_expect(!is_ordinary, false)) return powf(a, b);
  f32 power = power_of_two(high), shifted = __fadd_rn(b, SHIFTER);
  power = fmaf(power, low * LN_2, power);
  // A negative base has a power only at whole exponents, whose parity is the lowest bit of `shifted`.
  u32 of_negative = shifted - SHIFTER == b ? __float_as_uint(shifted) << 31 : 0x7fffffff;
  return __uint_as_float(__float_as_uint(power) | (a < 0 ? of_negative : 0));
}

DEVICE f32 abs(f32 x) { return fabsf(x); }
DEVICE f32 exp(f32 x) { return expf(x); }
DEVICE f32 log(f32 x) { return logf(x); }
DEVICE f32 sqrt(f32 x) { return sqrtf(x); }
DEVICE f32 erf(f32 x) { return erff(x); }
DEVICE f32 tanh(f32 x) { return tanhf(x); }
DEVICE f32 sin(f32 x) { return sinf(x); }
DEVICE f32 cos(f32 x) { return cosf(x); }
DEVICE f32 atan(f32 x) { return atanf(x); }
DEVICE f32 floor(f32 x) { return floorf(x); }
DEVICE f32 ceil(f32 x) { return ceilf(x); }
DEVICE f32 round(f32 x) { return rintf(x); }
DEVICE f32 trunc(f32 x) { return truncf(x); }

constexpr f32 LOG2_E = 1.44269504f;

DEVICE f32 leaky_relu(f32 x, f32 slope) { return x > 0 ? x : slope * x; }
DEVICE f32 hardswish(f32 x) { return x * __saturatef(fmaf(x, 1.f / 6, 0.5f)); }
DEVICE f32 sigmoid(f32 x) { return reciprocal(1 + power_of_two(-LOG2_E * x)); }
DEVICE f32 silu(f32 x) { return x * sigmoid(x); }

// The polynomial is a minimax fit of log2 of the normal distribution's tail, and gives the tail to within 3e-7. It
// decreases without bound, so a large argument needs no clamp.
DEVICE f32 gelu(f32 x) {
  constexpr f32 COEFFICIENTS[] = {7.39751002e-3f, -5.25612365e-2f, -0.459254683f, -1.15109136f, -1};
  f32 logarithm = -5.20458374e-4f;
#pragma unroll
  for (f32 coefficient : COEFFICIENTS) logarithm = fmaf(logarithm, fabsf(x), coefficient);
  f32 tail = power_of_two(logarithm);
  return x * (x > 0 ? 1 - tail : tail);
}

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
DEVICE f32 gelu_tanh(f32 x) {
  constexpr f32 LINEAR = -2 * 0.7978845608 * LOG2_E, CUBIC = 0.044715 * LINEAR;
  return x * reciprocal(1 + power_of_two(x * fmaf(x * x, CUBIC, LINEAR)));
}

DEVICE f32 nearest_f16(f32 x) { return widen(f16{u16(narrow_pair<f16>(x, x))}); }
DEVICE f32 nearest_bf16(f32 x) { return widen(bf16{u16(narrow_pair<bf16>(x, x))}); }
DEVICE f32 nan_to_zero(f32 x) { return x == x ? x : 0; }

// `round(x) + whole` for |x| below 2^22, and a large value of x's sign beyond.
DEVICE f32 round_and_add(f32 x, f32 whole) { return __fadd_rn(x, SHIFTER) - (SHIFTER - whole); }

DEVICE u32 round_to_byte(f32 x) {
  u32 byte;
  asm("cvt.rni.sat.u8.f32 %0, %1;" : "=r"(byte) : "f"(x));
  return byte;
}

// Rounds `x` to the nearest of 0 to 255, and gives that times 2^-23 plus `offset`. The byte's bits, read as a float,
// are a subnormal that is proportional to it, so one FMA both converts and offsets it.
DEVICE f32 nearest_byte(f32 x, f32 offset) { return fmaf(__uint_as_float(round_to_byte(x)), 0x1p126f, offset); }

}  // namespace real

namespace integer {

SHARED_FUNCTIONS(s64)

DEVICE s64 add(s64 a, s64 b) { return u64(a) + u64(b); }
DEVICE s64 sub(s64 a, s64 b) { return u64(a) - u64(b); }
DEVICE s64 mul(s64 a, s64 b) { return u64(a) * u64(b); }
DEVICE s64 neg(s64 x) { return sub(0, x); }
DEVICE s64 abs(s64 x) { return x < 0 ? neg(x) : x; }
DEVICE s64 relu(s64 x) { return x < 0 ? 0 : x; }
DEVICE s64 min(s64 a, s64 b) { return least(a, b); }
DEVICE s64 max(s64 a, s64 b) { return greatest(a, b); }
DEVICE s64 bitwise_and(s64 a, s64 b) { return a & b; }
DEVICE s64 bitwise_or(s64 a, s64 b) { return a | b; }
DEVICE s64 bitwise_xor(s64 a, s64 b) { return a ^ b; }

DEVICE s64 div(s64 a, s64 b) { return b == 0 ? 0 : b == -1 ? neg(a) : a / b; }
DEVICE s64 fmod(s64 a, s64 b) { return b == 0 || b == -1 ? 0 : a % b; }
DEVICE bool crosses_zero(s64 a, s64 b) { return fmod(a, b) != 0 && (a < 0) != (b < 0); }
DEVICE s64 remainder(s64 a, s64 b) { return fmod(a, b) + (crosses_zero(a, b) ? b : 0); }
DEVICE s64 floor_divide(s64 a, s64 b) { return div(a, b) - crosses_zero(a, b); }

}  // namespace integer
