/* (a * by[0] + b * by[1] + by[2]) >> 16 */
OUTLINE void add(int8_t *y, const int8_t *a, const int8_t *b, int32_t count, const int32_t *by) {
  const int32_t first = by[0], second = by[1], offset = by[2];
  UNROLL(4) for (int32_t i = 0; i < count; i++) y[i] = saturate((a[i] * first + b[i] * second + offset) >> 16);
}

/* (a + offsets[0]) * (b + offsets[1]), scaled */
OUTLINE void multiply(int8_t *y, const int8_t *a, const int8_t *b, int32_t count, const int32_t *offsets,
                      const Scaling *by) {
  const int32_t first = offsets[0], second = offsets[1];
  const Scaling scaling = {0, by->shift, by->multiplier, by->zero_point};
  for (int32_t i = 0; i < count; i++) y[i] = scaled((a[i] + first) * (b[i] + second), &scaling);
}

/* The table has a result for each value of a byte. */
OUTLINE void look_up(void *y, const void *x, int32_t count, const void *table) {
  UNROLL(4) for (int32_t i = 0; i < count; i++) ((uint8_t *)y)[i] = ((const uint8_t *)table)[((const uint8_t *)x)[i]];
}
