// One token's attention over a cache. A workgroup takes one head of queries, with an online softmax over tiles of
// THREADS keys: each thread scores a key, and then sums the values of its own features. A length or a position out of
// range sets the stream's fault flag.

const uint OWNED = CEIL_DIV(SIZE, THREADS);

// The token's rotated query, and its key and value as the cache stores them.
shared float own_query[SIZE], own_key[SIZE], own_value[SIZE];
shared float scores[THREADS], weights[THREADS];

#define EACH_FEATURE(feature) for (uint feature = THREAD; feature < SIZE; feature += THREADS)

void prepare_token(uint sequence, uint head, uint position, uint feature) {
  float q = query(sequence, head, feature), k = key(sequence, head / GROUP, feature);
#if ANGLES > 0
  if (feature < 2 * ANGLES) {
    bool is_first = INTERLEAVED ? feature % 2 == 0 : feature < ANGLES;
    uint angle = INTERLEAVED ? feature / 2 : feature % ANGLES, reach = INTERLEAVED ? 1 : ANGLES;
    uint other = is_first ? feature + reach : feature - reach;
    float c = cosine(position, angle), s = is_first ? -sine(position, angle) : sine(position, angle);
    q = q * c + query(sequence, head, other) * s;
    k = k * c + key(sequence, head / GROUP, other) * s;
  }
#endif
  own_query[feature] = q;
  own_key[feature] = AS_CACHED(k);
  own_value[feature] = AS_CACHED(value(sequence, head / GROUP, feature));
}

void run(uint workgroup) {
  uint sequence = workgroup / HEADS, head = workgroup % HEADS, shared_head = head / GROUP;
  int64_t held = lengths(sequence), position = 0;
#if ANGLES > 0
  position = positions(sequence);
#endif
  if (held < 0 || held >= CAPACITY || position < 0 || position >= TABLE_ROWS) {
    store4(FAULT_FLAG, uvec4(1));
    return;
  }
  uint last = uint(held);
  EACH_FEATURE(feature) prepare_token(sequence, head, uint(position), feature);
  barrier();
#if APPENDS
  // Other workgroups take the token's row from their own shared memory, never from the cache.
  if (head % GROUP == 0) EACH_FEATURE(feature) {
    store_past_key(sequence, shared_head, last, feature, own_key[feature]);
    store_past_value(sequence, shared_head, last, feature, own_value[feature]);
  }
#endif

  float peak = FLOAT(0xff7fffffu), total = 0, sums[OWNED];
  UNROLLED(i, OWNED) sums[i] = 0;
  for (uint first = last + 1 - min(last + 1, WINDOW); first <= last; first += THREADS) {
    uint row = first + THREAD, count = min(last + 1 - first, THREADS);
    float score = 0;
    for (uint feature = 0; feature < SIZE && row <= last; feature++)
      score += own_query[feature] * (row == last ? own_key[feature] : past_key(sequence, shared_head, row, feature));
    score *= SCALE;
#ifdef SOFTCAP
    score = op_tanh(op_div(score, SOFTCAP)) * SOFTCAP;
#endif
    scores[THREAD] = score;
    barrier();
    float earlier = peak;
    for (uint at = 0; at < count; at++) peak = op_max(peak, scores[at]);
    weights[THREAD] = op_exp(op_sub(score, peak));
    barrier();
    float factor = op_exp(op_sub(earlier, peak));
    total *= factor;
    UNROLLED(i, OWNED) sums[i] *= factor;
    for (uint at = 0; at < count; at++) {
      total += weights[at];
      UNROLLED(i, OWNED) {
        uint feature = min(i * THREADS + THREAD, SIZE - 1);
        sums[i] +=
            weights[at] * (first + at == last ? own_value[feature] : past_value(sequence, shared_head, first + at, feature));
      }
    }
  }
  UNROLLED(i, OWNED) {
    if (i * THREADS + THREAD < SIZE) store_result(sequence, head, i * THREADS + THREAD, op_div(sums[i], total));
  }
}
