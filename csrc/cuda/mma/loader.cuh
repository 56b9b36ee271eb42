// Copies tiles of an operand into shared memory, in chunks of 16 bytes.
#pragma once
#include "mma/operand.cuh"
#include "mma/instructions.cuh"

constexpr int CHUNK = 16, CHUNKS_IN_LINE = TILE_K / CHUNK;

// Where a chunk lies in a tile. It is swizzled so that the same chunk of any eight neighbouring lines covers all banks.
DEVICE u32 chunk_offset(u32 line, u32 chunk) {
  constexpr int CHUNKS_IN_BANKS = 8, PERIOD = least(CHUNKS_IN_LINE, CHUNKS_IN_BANKS);
  return line * TILE_K + (chunk ^ line / (CHUNKS_IN_BANKS / PERIOD) % PERIOD) * CHUNK;
}

// Each thread copies the same chunk of several lines, so it works out the chunk's tap and channel once for all of them.
template <class Operand, int LINES> struct Loader {
  static constexpr int LINES_IN_PASS = THREADS / CHUNKS_IN_LINE, PASSES = ceil_div(LINES, LINES_IN_PASS);
  static constexpr int ACCESS = Operand::ACCESS;

  const Operand& operand;
  u32 chunk = threadIdx.x % CHUNKS_IN_LINE, first_line = threadIdx.x / CHUNKS_IN_LINE;
  Position<typename Operand::Offset> lines[PASSES];

  // `line_of` gives the factor's line for each line of the tile.
  template <class LineOf> DEVICE Loader(const Operand& operand, LineOf line_of) : operand(operand) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) lines[pass] = operand.line(line_of(first_line + pass * LINES_IN_PASS));
  }

  // The swizzle repeats every eight lines, so most passes share its arithmetic.
  DEVICE u32 offset(int pass) const {
    int skip = pass * LINES_IN_PASS;
    return chunk_offset(first_line + skip % 8, chunk) + skip / 8 * 8 * TILE_K;
  }

  // Bytes past the depth are 0, so they add to no sum.
  DEVICE void start_copies(u8* tile, int step, u32 padding) const {
    if (LINES < LINES_IN_PASS && first_line >= LINES) return;
#pragma unroll(ACCESS == 1 ? 2 : CHUNK)
    for (int byte = 0; byte < CHUNK; byte += ACCESS) {
      u32 index = step * TILE_K + chunk * CHUNK + byte;
      auto depth = operand.at_depth(index);
      bool is_in_depth = index < operand.depth, exists[PASSES];
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) exists[pass] = is_in_depth & operand.is_in_image(lines[pass], depth);
      // A copy that follows a store is slow to issue, so all the stores come first.
      if constexpr (!Operand::PADS_WITH_ZEROS) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass)
          fill_unless<ACCESS>(exists[pass], tile + offset(pass) + byte, is_in_depth ? padding : 0);
      }
      auto from = [&](int pass) { return operand.lines.start + (lines[pass].offset + depth.offset); };
      if (Operand::HAS_TAIL && is_in_depth && operand.depth - index < CHUNK) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) cp_async_part(tile + offset(pass), from(pass), operand.depth - index);
        return;
      }
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass)
        cp_async<ACCESS, Operand::PADS_WITH_ZEROS>(tile + offset(pass) + byte, from(pass), exists[pass]);
    }
  }
};
