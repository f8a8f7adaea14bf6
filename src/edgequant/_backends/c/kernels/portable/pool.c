typedef int8_t Lanes;
INLINE Lanes larger(Lanes a, Lanes b) { return a > b ? a : b; }

/* Each of `channels` results is the scaled sum of `count` inputs that lie `channels` apart. */
OUTLINE void pool_sum(int8_t *y, const int8_t *x, int32_t count, int32_t channels, const Scaling *by) {
  for (int32_t channel = 0; channel < channels; channel++) {
    int32_t sum = 0;
    for (int32_t i = 0; i < count; i++) sum += x[i * channels + channel];
    y[channel] = scaled(sum, by);
  }
}
