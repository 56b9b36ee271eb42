// The step from an integer product's exact sum, with its integer bias, to the value that the chain starts from.

Number scaled(int sum, int bias) {
#if YIELDS_SUMS
  return int64_t(sum + bias);
#else
  // If the two may pass 32 bits together, they are added in halves, each of which a float holds exactly.
  if (BIAS_MAY_OVERFLOW) {
    float high = float((sum >> 16) + (bias >> 16)), low = float((sum & 0xffff) + (bias & 0xffff));
    return op_fma(high, 65536.0, low) * SUM_SCALE;
  }
  return float(sum + bias) * SUM_SCALE;
#endif
}
