// Constant weights of WEIGHT_BITS, read as they are stored. `stored_weights(n, byte)` loads UNIT_BYTES of a column, which
// lie within one block. `weight_scale` and `weight_zero_point` take a column and a block.

const uint UNIT_WEIGHTS = UNIT_BYTES * 8 / WEIGHT_BITS;

// Stored integer `i` of a unit.
float weight_level(uvec4 unit, uint i) {
  uint word = unit[i * WEIGHT_BITS / 32];
  int first = int(i * WEIGHT_BITS % 32);
  return ARE_WEIGHTS_SIGNED ? float(bitfieldExtract(int(word), first, WEIGHT_BITS)) : float(bitfieldExtract(word, first, WEIGHT_BITS));
}

float weights(uint n, uint k) {
  float level = weight_level(stored_weights(n, k / UNIT_WEIGHTS * UNIT_BYTES), k % UNIT_WEIGHTS);
  return (level - weight_zero_point(n, k / WEIGHT_BLOCK)) * weight_scale(n, k / WEIGHT_BLOCK);
}
