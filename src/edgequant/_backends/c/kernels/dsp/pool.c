typedef Word Lanes;
INLINE Lanes larger(Lanes a, Lanes b) {
  Lanes top;
  __asm__("ssub8 %0, %1, %2\n sel %0, %1, %2" : "=&r"(top) : "r"(a), "r"(b) : "cc");
  return top;
}

/* Four channels at a time, in 16-bit halves, which hold the sum of 256 inputs. */
OUTLINE void pool_sum(int8_t *y, const int8_t *x, int32_t count, int32_t channels, const Scaling *by) {
  const Scaling scaling = *by;
  for (int32_t channel = 0; channel < channels; channel += 4) {
    int32_t sums[4] = {0, 0, 0, 0};
    for (int32_t first = 0; first < count; first += 256) {
      int32_t even = 0, odd = 0;
      for (int32_t at = first * channels, end = least(first + 256, count) * channels; at != end; at += channels)
        __asm__("sxtab16 %0, %0, %2\n sxtab16 %1, %1, %2, ror #8"
                : "+&r"(even), "+r"(odd)
                : "r"(*(const Word *)(const void *)(x + channel + at)));
      sums[0] += (int16_t)even, sums[1] += (int16_t)odd, sums[2] += even >> 16, sums[3] += odd >> 16;
    }
    UNROLL(8) for (int lane = 0; lane < 4; lane++)
      if (channel + lane < channels) y[channel + lane] = scaled(sums[lane], &scaling);
  }
}
