// Loads and stores of 1 to 16 aligned bytes, and the conversions between stored bits and a chain's numbers.

// `load` is for memory that the shader does not write, and `reload` for the destination.
#define ACCESS(BYTES, Bits, widened, narrowed)                                                             \
  layout(buffer_reference, buffer_reference_align = BYTES) readonly buffer Input##BYTES { Bits bits; };    \
  layout(buffer_reference, buffer_reference_align = BYTES) buffer Output##BYTES { Bits bits; };            \
  uvec4 load##BYTES(uint64_t address) { Bits bits = Input##BYTES(address).bits; return widened; }          \
  uvec4 reload##BYTES(uint64_t address) { Bits bits = Output##BYTES(address).bits; return widened; }       \
  void store##BYTES(uint64_t address, uvec4 words) { Output##BYTES(address).bits = narrowed; }

ACCESS(1, uint8_t, uvec4(uint(bits), 0, 0, 0), uint8_t(words.x))
ACCESS(2, uint16_t, uvec4(uint(bits), 0, 0, 0), uint16_t(words.x))
ACCESS(4, uint, uvec4(bits, 0, 0, 0), words.x)
ACCESS(8, uvec2, uvec4(bits, 0, 0), words.xy)
ACCESS(16, uvec4, bits, words)

#define FLOAT(bits) uintBitsToFloat(bits)
#define BITS(x) floatBitsToUint(x)
#define SIGN_BIT 0x80000000u
#define INFINITY FLOAT(0x7f800000u)
#define NAN FLOAT(0x7fc00000u)
#define INT64_MAX 0x7fffffffffffffffl
#define INT64_MIN (-INT64_MAX - 1l)

// Adding this to a number below 2^22 leaves no bits for a fraction, so it rounds to nearest even.
const float SHIFTER = 12582912.0;

float with_sign(float magnitude, uint sign) { return FLOAT(BITS(magnitude) | sign & SIGN_BIT); }

// GLSL's own conversions of f16 may round either way and may flush subnormals, so these work on the bits.
float widen_f16(uint bits) {
  uint magnitude = bits & 0x7fff;
  uint normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000u : 0x38000000u);
  return with_sign(magnitude < 0x400 ? float(magnitude) * FLOAT(0x33800000u) : FLOAT(normal), bits << 16);
}

uint narrow_f16(float x) {
  uint magnitude = BITS(x) & ~SIGN_BIT;
  // The last place of 0.5 is the least subnormal f16.
  precise float aligned = FLOAT(magnitude) + 0.5;
  uint normal = min((magnitude - 0x38000000u + 0xfff + (magnitude >> 13 & 1)) >> 13, 0x7c00u);
  uint bits = magnitude > 0x7f800000u ? 0x7e00u : magnitude < 0x38800000u ? BITS(aligned) & 0x7ff : normal;
  return bits | BITS(x) >> 16 & 0x8000;
}

uint narrow_bf16(float x) { return isnan(x) ? 0x7fc0u : (BITS(x) + 0x7fff + (BITS(x) >> 16 & 1)) >> 16; }

// Element `i` of loaded words.
uint byte_at(uvec4 words, int i) { return bitfieldExtract(words[i / 4], i % 4 * 8, 8); }
uint half_at(uvec4 words, int i) { return bitfieldExtract(words[i / 2], i % 2 * 16, 16); }
int decode_u8(uvec4 words, int i) { return int(byte_at(words, i)); }
int decode_s8(uvec4 words, int i) { return bitfieldExtract(int(words[i / 4]), i % 4 * 8, 8); }
int decode_bool(uvec4 words, int i) { return int(byte_at(words, i) != 0); }
int decode_s32(uvec4 words, int i) { return int(words[i]); }
int64_t decode_s64(uvec4 words, int i) { return int64_t(packUint2x32(uvec2(words[2 * i], words[2 * i + 1]))); }
float decode_f16(uvec4 words, int i) { return widen_f16(half_at(words, i)); }
float decode_bf16(uvec4 words, int i) { return FLOAT(half_at(words, i) << 16); }
float decode_f32(uvec4 words, int i) { return FLOAT(words[i]); }

// The bits to store, of which only the type's own matter. A float rounds to nearest even and saturates, and NaN
// becomes 0. An integer wraps.
uint rounded_byte(float x, float low, bool never_nan) {
  precise float shifted = clamp(!never_nan && isnan(x) ? 0.0 : x, low, low + 255.0) + SHIFTER;
  return BITS(shifted);
}

// The epilogue says whether its result is known not to be NaN.
#ifndef NEVER_NAN
#define NEVER_NAN false
#endif
uint encode_u8(float x) { return rounded_byte(x, 0.0, NEVER_NAN); }
uint encode_s8(float x) { return rounded_byte(x, -128.0, NEVER_NAN); }
uint encode_bool(float x) { return uint(BITS(x) << 1 != 0); }
uint encode_f16(float x) { return narrow_f16(x); }
uint encode_bf16(float x) { return narrow_bf16(x); }
uint encode_f32(float x) { return BITS(x); }

uint encode_s32(float x) {
  if (isnan(x)) return 0;
  return abs(x) < 2147483648.0 ? uint(int(roundEven(x))) : x < 0 ? SIGN_BIT : ~SIGN_BIT;
}

uvec2 encode_s64(int64_t x) { return unpackUint2x32(uint64_t(x)); }

uvec2 encode_s64(float x) {
  if (isnan(x)) return uvec2(0);
  return encode_s64(abs(x) < 9223372036854775808.0 ? int64_t(roundEven(x)) : x < 0 ? INT64_MIN : INT64_MAX);
}

uint encode_u8(int64_t x) { return uint(x); }
uint encode_s8(int64_t x) { return uint(x); }
uint encode_s32(int64_t x) { return uint(x); }
uint encode_bool(int64_t x) { return uint(x != 0); }
