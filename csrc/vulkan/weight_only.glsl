// A few rows times quantized weights. A group of LANES threads runs along K for four columns, each thread a unit of
// weights at a time, and adds up its sums in a fixed order.

shared vec4 partials[TILE_M][THREADS];

void accumulate_unit(uint unit, uvec4 columns, inout vec4 accumulators[TILE_M]) {
  uint first_k = unit * UNIT_WEIGHTS;
  uvec4 stored[4];
  vec4 scales, zero_points, sums[TILE_M];
  UNROLLED(j, 4) {
    stored[j] = stored_weights(columns[j], unit * UNIT_BYTES);
    scales[j] = weight_scale(columns[j], first_k / WEIGHT_BLOCK);
    zero_points[j] = weight_zero_point(columns[j], first_k / WEIGHT_BLOCK);
  }
  UNROLLED(m, TILE_M) sums[m] = vec4(0);
  UNROLLED_ON_GPU(step, UNIT_WEIGHTS / SOURCE_WIDTH) {
    // Only the upper half of a column's last byte can lie beyond K.
    if (K % UNIT_WEIGHTS != 0 && first_k + step * SOURCE_WIDTH >= K) break;
    float values[TILE_M][SOURCE_WIDTH];
    UNROLLED(m, TILE_M) source(min(first_m + m, M - 1), first_k + step * SOURCE_WIDTH, values[m]);
    UNROLLED(i, SOURCE_WIDTH) {
      vec4 levels;
      UNROLLED(j, 4) levels[j] = weight_level(stored[j], step * SOURCE_WIDTH + i);
      UNROLLED(m, TILE_M) sums[m] += values[m][i] * (levels - zero_points);
    }
  }
  UNROLLED(m, TILE_M) accumulators[m] += sums[m] * scales;
}

void run(uint workgroup) {
  find_tile(workgroup);
  uint lane = THREAD % LANES, left = first_n + THREAD / LANES * 4;
  uvec4 columns = min(left + uvec4(0, 1, 2, 3), N - 1);
  vec4 accumulators[TILE_M];
  UNROLLED(m, TILE_M) accumulators[m] = vec4(0);
  for (uint unit = lane; unit < CEIL_DIV(K, UNIT_WEIGHTS); unit += LANES) accumulate_unit(unit, columns, accumulators);
  UNROLLED(m, TILE_M) partials[m][THREAD] = accumulators[m];
  for (uint reach = LANES / 2; reach > 0; reach /= 2) {
    barrier();
    if (lane < reach) UNROLLED(m, TILE_M) partials[m][THREAD] += partials[m][THREAD + reach];
  }
  barrier();
  for (uint slot = lane; slot < TILE_M * 4; slot += LANES) {
    uint m = slot / 4, column = left + slot % 4;
    if (first_m + m >= M || column >= N) continue;
    load_column_constants(column);
    finish(first_m + m, column, float[1](partials[m][THREAD - lane][slot % 4]));
  }
}
