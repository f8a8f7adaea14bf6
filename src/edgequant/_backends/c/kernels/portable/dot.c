/* An 8-bit sum must be of fewer than 2^17 products. */
#define DOT(name, Sum, A, B) \
  OUTLINE Sum name(const A *a, const B *b, int32_t count) { \
    Sum sum = 0; \
    for (int32_t i = 0; i < count; i++) sum += (int32_t)a[i] * b[i]; \
    return sum; \
  }

DOT(dot_int8_int8, int32_t, int8_t, int8_t)
DOT(dot_int16_int8, int64_t, int16_t, int8_t)
DOT(dot_int16_int16, int64_t, int16_t, int16_t)
