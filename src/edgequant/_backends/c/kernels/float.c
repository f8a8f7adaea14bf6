/* Rounded on its own, since only some cores would fuse it with the addition that follows. */
INLINE float times(float a, float b) {
  volatile float product = a * b;
  return product;
}

INLINE float bounded(float value, float low, float high) { return value < low ? low : value > high ? high : value; }

/* To the nearest step, and from a tie to the even one. */
INLINE int32_t quantize(float value, float scale, int32_t zero_point, int32_t low, int32_t high) {
  const float steps = bounded(value / scale, (float)(low - zero_point), (float)(high - zero_point));
  volatile float lifted = (steps == steps ? steps : 0) + 12582912.0f; /* Floats of this size have no fraction. */
  return (int32_t)lifted - 12582912 + zero_point;
}

INLINE float dot_float32_float32(const float *a, const float *b, int32_t count) {
  float sum = 0;
  for (int32_t i = 0; i < count; i++) sum += times(a[i], b[i]);
  return sum;
}

/* e^x = 2^n * e^r, with r within half of ln 2. It is held within the range of normal floats. */
OUTLINE float exponential(float x) {
  const int32_t n = quantize(x = bounded(x, -87.0f, 88.0f), 0.693147181f, 0, -126, 127);
  const float r = x - times((float)n, 0.693359375f) + times((float)n, 2.12194440e-4f);
  float sum = 1, power = n < 0 ? 0.5f : 2.0f;
  for (int term = 7; term > 0; term--) sum = 1 + times(sum, r) / (float)term;
  for (int32_t bits = n < 0 ? -n : n; bits; bits >>= 1, power = bits ? power * power : 1)
    if (bits & 1) sum = times(sum, power);
  return sum;
}
