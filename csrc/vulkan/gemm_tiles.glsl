// The shared memory of the integer GEMM: TILE_M rows of the source and TILE_N rows of the weights, each TILE_K bytes of
// s8. After the main loop it holds the accumulators instead, PASS_M rows at a time.
//
// It has one stage, and the next tiles wait in registers. A core has as little as 64 KB for all its workgroups, so a
// second stage would halve the loads that it can have in flight.
//
// Sizes count chunks of 16 bytes. Each row is padded by one chunk, so that neighbouring rows start in other banks.

const uint CHUNKS_K = TILE_K / 16, PITCH = CHUNKS_K + 1, STAGE = (TILE_M + TILE_N) * PITCH;
const uint SUMS_PITCH = TILE_N / 4 + 1;

// A cooperative matrix is addressed in whole array elements, so those are no longer than its rows.
#if defined(MMA_K) && MMA_K < 16
const uint UNITS = 2;
shared uvec2 tiles[2 * max(STAGE, PASS_M * SUMS_PITCH)];
uvec4 read_chunk(uint at) { return uvec4(tiles[2 * at], tiles[2 * at + 1]); }

void write_chunk(uint at, uvec4 words) {
  tiles[2 * at] = words.xy;
  tiles[2 * at + 1] = words.zw;
}
#else
const uint UNITS = 1;
shared uvec4 tiles[max(STAGE, PASS_M * SUMS_PITCH)];
uvec4 read_chunk(uint at) { return tiles[at]; }
void write_chunk(uint at, uvec4 words) { tiles[at] = words; }
#endif

// The sum of the products of four signed bytes.
#if HAS_DOT_PRODUCT
// This is OpSDot on packed bytes, which older compilers have no GLSL function for.
spirv_instruction(capabilities = [6018, 6019], id = 4450) int signed_dot(uint a, uint b, spirv_literal int format);
int dot4(uint a, uint b) { return signed_dot(a, b, 0); }
#else
ivec4 signed_bytes(uint word) { return ivec4(word) << ivec4(24, 16, 8, 0) >> 24; }

int dot4(uint a, uint b) {
  ivec4 products = signed_bytes(a) * signed_bytes(b);
  return products.x + products.y + products.z + products.w;
}
#endif

int dot16(uvec4 a, uvec4 b) { return dot4(a.x, b.x) + dot4(a.y, b.y) + dot4(a.z, b.z) + dot4(a.w, b.w); }
