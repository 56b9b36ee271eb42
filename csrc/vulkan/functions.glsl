// The pointwise functions, for floats and for 64-bit integers. Their meaning is in src/op/post_op.rs.
//
// Vulkan promises correctly rounded sums and products, a quotient within 2.5 units in the last place, and `exp`
// within 3 + 2|x| units. It promises little of `log`, `sin`, `atan`, `pow` and `mod`, nothing of `min` and `max` at
// NaN, and not that `fma` is fused. Everything here rests on the promises alone. `precise` forbids reassociation.

#define SHARED_FUNCTIONS(Number)                                           \
  Number op_eq(Number a, Number b) { return Number(a == b); }              \
  Number op_ne(Number a, Number b) { return Number(!(a == b)); }           \
  Number op_gt(Number a, Number b) { return Number(a > b); }               \
  Number op_lt(Number a, Number b) { return Number(a < b); }               \
  Number op_ge(Number a, Number b) { return Number(a >= b); }              \
  Number op_le(Number a, Number b) { return Number(a <= b); }              \
  Number op_and(Number a, Number b) { return Number(!(a == 0 || b == 0)); } \
  Number op_or(Number a, Number b) { return Number(!(a == 0 && b == 0)); } \
  Number op_where(Number a, Number b, Number c) { return a == 0 ? c : b; }

SHARED_FUNCTIONS(float)
SHARED_FUNCTIONS(int64_t)

float op_add(float a, float b) { precise float sum = a + b; return sum; }
float op_sub(float a, float b) { precise float difference = a - b; return difference; }
float op_mul(float a, float b) { precise float product = a * b; return product; }
float op_fma(float a, float b, float c) { precise float sum = fma(a, b, c); return sum; }
float op_min(float a, float b) { return isnan(b) ? b : a >= b ? b : a; }
float op_max(float a, float b) { return isnan(b) ? b : a <= b ? b : a; }
float op_abs(float x) { return FLOAT(BITS(x) & ~SIGN_BIT); }
float op_floor(float x) { return floor(x); }
float op_ceil(float x) { return ceil(x); }
float op_round(float x) { return roundEven(x); }
float op_trunc(float x) { return trunc(x); }

// These read the bits, so they hold on a device that flushes subnormals.
bool is_zero(float x) { return BITS(x) << 1 == 0; }
bool is_negative(float x) { return BITS(x) >= SIGN_BIT; }
bool is_finite(float x) { return BITS(x) << 1 < 0xff000000u; }

// A finite magnitude that is not 0, as mantissa * 2^(exponent - 150), with the mantissa's bit 23 set.
struct Unpacked {
  uint mantissa;
  int exponent;
};

Unpacked unpacked(float x) {
  uint bits = BITS(x) & ~SIGN_BIT;
  if (bits >= 0x800000) return Unpacked(bits & 0x7fffff | 0x800000, int(bits >> 23));
  int shift = 23 - findMSB(bits);
  return Unpacked(bits << shift, 1 - shift);
}

// The inverse of `unpacked`. A mantissa of 2^24 carries into the exponent, and a subnormal is cut short.
float repacked(uint mantissa, int exponent) {
  if (exponent < 1) return FLOAT(mantissa >> min(1 - exponent, 31));
  return exponent > 254 ? INFINITY : FLOAT((uint(exponent - 1) << 23) + mantissa);
}

// Correctly rounded: the device's quotient of the mantissas is corrected by its exact integer remainder.
float op_div(float a, float b) {
  uint sign = BITS(a) ^ BITS(b);
  if (!is_finite(a) || !is_finite(b) || is_zero(a) || is_zero(b)) {
    if (isnan(a) || isnan(b) || is_zero(a) && is_zero(b) || isinf(a) && isinf(b)) return NAN;
    return with_sign(isinf(a) || is_zero(b) ? INFINITY : 0.0, sign);
  }
  Unpacked x = unpacked(a), y = unpacked(b);
  int doubled = int(x.mantissa < y.mantissa), dividend = int(x.mantissa) << doubled, divisor = int(y.mantissa);
  float inverse = 1.0 / float(divisor);
  int quotient = int(float(dividend) * inverse * 8388608.0);
  quotient += int(roundEven(float((dividend << 23) - quotient * divisor) * inverse));
  int twice_rest = 2 * ((dividend << 23) - quotient * divisor);
  quotient += int(twice_rest > divisor) - int(twice_rest < -divisor);
  return with_sign(repacked(uint(quotient), x.exponent - y.exponent - doubled + 127), sign);
}

// Long division of the mantissas, eight bits at a time, which is exact.
float op_fmod(float a, float b) {
  if (!is_finite(a) || isnan(b) || is_zero(b)) return NAN;
  if (BITS(a) << 1 < BITS(b) << 1) return a;
  Unpacked x = unpacked(a), y = unpacked(b);
  uint rest = x.mantissa % y.mantissa;
  for (int left = x.exponent - y.exponent; left > 0; left -= 8) rest = (rest << min(left, 8)) % y.mantissa;
  int shift = 23 - findMSB(rest);
  return with_sign(rest == 0 ? 0.0 : repacked(rest << shift, y.exponent - shift), BITS(a));
}

bool crosses_zero(float rest, float divisor) { return !is_zero(rest) && is_negative(rest) != is_negative(divisor); }

float op_remainder(float a, float b) {
  float rest = op_fmod(a, b);
  return crosses_zero(rest, b) ? op_add(rest, b) : rest;
}

// The floor of a rounded quotient can be one too high, so the quotient comes from the exact remainder.
float op_floor_divide(float a, float b) {
  if (is_zero(b)) return op_div(a, b);
  float rest = op_fmod(a, b);
  float quotient = op_sub(op_div(op_sub(a, rest), b), float(crosses_zero(rest, b))), whole = floor(quotient);
  if (quotient == 0) return with_sign(0.0, BITS(a) ^ BITS(b));
  return op_sub(quotient, whole) > 0.5 ? whole + 1 : whole;
}

// From the nearer end, so that both ends are exact.
float op_lerp(float a, float b, float c) {
  bool is_near_a = abs(c) < 0.5;
  return op_fma(is_near_a ? c : op_sub(c, 1.0), op_sub(b, a), is_near_a ? a : b);
}

// One Newton step on the device's root of the mantissa.
float op_sqrt(float x) {
  if (is_zero(x) || x == INFINITY) return x;
  if (is_negative(x) || isnan(x)) return NAN;
  Unpacked parts = unpacked(x);
  int power = parts.exponent - 127;
  float scaled = repacked(parts.mantissa, 127 + (power & 1)), root = sqrt(scaled);
  return op_add(root, op_div(scaled, root)) * FLOAT(uint(126 + (power >> 1)) << 23);
}

// The first part has so few bits that its product with an exponent is exact.
const float LN_2_HIGH = 0.693145751953125, LN_2_LOW = 1.42860682030942e-6, LOG2_E = 1.44269504089;

// e^(high + low), for a small `low`. The device's `exp` gets only an argument below 0.35.
float exp_of_sum(float high, float low) {
  float bounded = clamp(high, -110.0, 90.0), whole = roundEven(bounded * LOG2_E);
  precise float rest = (bounded - whole * LN_2_HIGH) + (low - whole * LN_2_LOW);
  int first = int(whole) >> 1, second = int(whole) - first;
  precise float power = exp(rest) * FLOAT(uint(first + 127) << 23) * FLOAT(uint(second + 127) << 23);
  return isnan(high) ? high : power;
}

float op_exp(float x) { return exp_of_sum(x, 0.0); }

// A product and its rounding error, from halves whose products are exact.
vec2 two_product(float a, float b) {
  float a_high = FLOAT(BITS(a) & 0xfffff000u), b_high = FLOAT(BITS(b) & 0xfffff000u);
  precise float a_low = a - a_high, b_low = b - b_high, product = a * b;
  precise float error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low;
  return vec2(product, error);
}

// The logarithm of a finite magnitude that is not 0, as a sum of two floats. For x = m * 2^e with m near 1, log(m) is
// the series of 2 atanh(s) at s = (m - 1) / (m + 1).
vec2 precise_log(float x) {
  Unpacked parts = unpacked(x);
  int halved = int(parts.mantissa > 0xb504f3);
  float e = float(parts.exponent - 127 + halved), m = repacked(parts.mantissa, 127 - halved);
  precise float above = m - 1, inverse = 1 / (m + 1), s = above * inverse, z = s * s;
  vec2 product = two_product(s, above);
  precise float s_low = inverse * (above - 2 * s - product.x - product.y);
  float series = z * (2. / 3 + z * (2. / 5 + z * (2. / 7 + z * (2. / 9 + z * (2. / 11)))));
  precise float high = e * LN_2_HIGH + 2 * s;
  precise float low = (e * LN_2_HIGH - high + 2 * s) + (s * series + 2 * s_low * (1 + z) + e * LN_2_LOW);
  precise float sum = high + low, error = low - (sum - high);
  return vec2(sum, error);
}

float op_log(float x) {
  if (is_zero(x)) return -INFINITY;
  if (is_negative(x) || isnan(x)) return NAN;
  return x == INFINITY ? x : precise_log(x).x;
}

float op_pow(float a, float b) {
  if (is_zero(b) || a == 1) return 1;
  if (isnan(a) || isnan(b)) return NAN;
  bool is_whole = floor(b) == b && abs(b) >= 1, is_odd = is_whole && abs(b) < 16777216.0 && (int(b) & 1) == 1;
  float magnitude;
  if (is_zero(a) || isinf(a) || isinf(b)) {
    magnitude = a == -1 ? 1.0 : abs(a) > 1 != is_negative(b) ? INFINITY : 0.0;
  } else {
    if (is_negative(a) && !is_whole) return NAN;
    vec2 logarithm = precise_log(a), exponent = two_product(b, logarithm.x);
    magnitude = exp_of_sum(exponent.x, abs(exponent.x) < 128 ? exponent.y + b * logarithm.y : 0.0);
  }
  return with_sign(magnitude, is_odd ? BITS(a) : 0);
}

// Below 1 it is Lambert's continued fraction, since the quotient of exponentials cancels there.
float op_tanh(float x) {
  float z = x * x;
  if (z < 1) return x * op_div(10395 + z * (1260 + z * 21), 10395 + z * (4725 + z * (210 + z)));
  return isnan(x) ? x : with_sign(1 - 2 / (op_exp(2 * min(abs(x), 20.0)) + 1), BITS(x));
}

// Below 1 it is the Taylor series, and above it Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
float op_erf(float x) {
  float z = x * x;
  if (z < 1) {
    float series = 0;
    [[unroll]] for (int n = 10; n >= 0; n--) series = 1.0 / (2 * n + 1) - z * (1.0 / (n + 1)) * series;
    return x * 1.12837916710 * series;
  }
  float t = 1 / (1 + 0.3275911 * min(abs(x), 8.0));
  float factor = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  return isnan(x) ? x : with_sign(1 - factor * op_exp(-z), BITS(x));
}

const float HALF_PI = 1.57079632679;

// The sine of |x| plus a number of quarter turns. Payne and Hanek's reduction multiplies the mantissa by just the
// 96 bits of 2 / pi that decide the quadrant and the fraction, so it is accurate for any argument.
float shifted_sine(float x, uint quarters) {
  const uint TWO_OVER_PI[] = {0, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu};
  if (!is_finite(x)) return NAN;
  float angle = abs(x);
  if (angle > 0.78) {
    Unpacked parts = unpacked(x);
    int first = parts.exponent - 120, word = first / 32;
    uint64_t products[3];
    [[unroll]] for (int i = 0; i < 3; i++) {
      uint64_t pair = packUint2x32(uvec2(TWO_OVER_PI[word + i + 1], TWO_OVER_PI[word + i]));
      products[i] = (pair << first % 32 >> 32) * parts.mantissa;
    }
    uint64_t turns = (products[0] << 32) + products[1] + (products[2] >> 32);
    quarters += uint(turns + (1ul << 61) >> 62);
    angle = float(int64_t(turns << 2)) * (HALF_PI / 18446744073709551616.0);
  }
  float z = angle * angle;
  float sine = angle + angle * z * (-1. / 6 + z * (1. / 120 + z * (-1. / 5040 + z * (1. / 362880))));
  float cosine = 1 + z * (-0.5 + z * (1. / 24 + z * (-1. / 720 + z * (1. / 40320 - z * (1. / 3628800)))));
  return FLOAT(BITS((quarters & 1) == 0 ? sine : cosine) ^ quarters >> 1 << 31);
}

float op_sin(float x) { return FLOAT(BITS(shifted_sine(x, 0)) ^ BITS(x) & SIGN_BIT); }
float op_cos(float x) { return shifted_sine(x, 1); }

// The Taylor series around the nearest of 0, 1 and infinity.
float op_atan(float x) {
  float t = abs(x), base = t > 2.4142 ? HALF_PI : t > 0.4142 ? HALF_PI / 2 : 0.0;
  if (t > 0.4142) t = op_div(t > 2.4142 ? -1.0 : t - 1, t > 2.4142 ? t : t + 1);
  float series = 0;
  [[unroll]] for (int n = 9; n >= 0; n--) series = 1.0 / (2 * n + 1) - t * t * series;
  return with_sign(base + t * series, BITS(x));
}

float op_leaky_relu(float x, float slope) { return x > 0 ? x : op_mul(slope, x); }
float op_hardswish(float x) { return op_mul(x, clamp(op_fma(x, 1. / 6, 0.5), 0.0, 1.0)); }

// A quotient is accurate only for a divisor up to 2^126.
float op_sigmoid(float x) { return x < -87 ? 0.0 : 1 / (1 + op_exp(-x)); }
float op_silu(float x) { return op_mul(x, op_sigmoid(x)); }

// The polynomial is a minimax fit of log2 of the normal distribution's tail, and gives the tail to within 3e-7.
float op_gelu(float x) {
  float t = min(abs(x), 16.0);
  float logarithm = -1 + t * (-1.15109136 + t * (-0.459254683 + t * (-5.25612365e-2 + t * (7.39751002e-3 - t * 5.20458374e-4))));
  float tail = t < 16 ? exp2(logarithm) : 0.0;
  return op_mul(x, x > 0 ? 1 - tail : tail);
}

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
float op_gelu_tanh(float x) { return op_mul(x, op_sigmoid(x * (1.5957691216 + 0.0713548163 * (x * x)))); }

float op_nearest_f16(float x) { return widen_f16(narrow_f16(x)); }
float op_nearest_bf16(float x) { return FLOAT(narrow_bf16(x) << 16); }
float op_nan_to_zero(float x) { return isnan(x) ? 0.0 : x; }
float op_round_and_add(float x, float whole) { return op_add(roundEven(x), whole); }

float op_nearest_byte(float x, float offset) {
  return op_fma(op_sub(op_add(clamp(x, 0.0, 255.0), SHIFTER), SHIFTER), 1.0 / 8388608, offset);
}

int64_t op_add(int64_t a, int64_t b) { return a + b; }
int64_t op_sub(int64_t a, int64_t b) { return a - b; }
int64_t op_mul(int64_t a, int64_t b) { return a * b; }
int64_t op_neg(int64_t x) { return -x; }
int64_t op_abs(int64_t x) { return x < 0 ? -x : x; }
int64_t op_relu(int64_t x) { return max(x, 0l); }
int64_t op_min(int64_t a, int64_t b) { return min(a, b); }
int64_t op_max(int64_t a, int64_t b) { return max(a, b); }
int64_t op_bitwise_and(int64_t a, int64_t b) { return a & b; }
int64_t op_bitwise_or(int64_t a, int64_t b) { return a | b; }
int64_t op_bitwise_xor(int64_t a, int64_t b) { return a ^ b; }

// Division is defined only for operands that are not negative.
int64_t op_div(int64_t a, int64_t b) {
  if (b == 0) return 0;
  int64_t quotient = int64_t(uint64_t(op_abs(a)) / uint64_t(op_abs(b)));
  return a < 0 != b < 0 ? -quotient : quotient;
}

int64_t op_fmod(int64_t a, int64_t b) { return b == 0 ? 0l : a - op_div(a, b) * b; }
bool crosses_zero(int64_t rest, int64_t divisor) { return rest != 0 && rest < 0 != divisor < 0; }
int64_t op_remainder(int64_t a, int64_t b) { int64_t rest = op_fmod(a, b); return crosses_zero(rest, b) ? rest + b : rest; }
int64_t op_floor_divide(int64_t a, int64_t b) { return op_div(a, b) - int64_t(crosses_zero(op_fmod(a, b), b)); }
