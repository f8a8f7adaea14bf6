/* Depthwise convolutions: each pixel has `taps` runs of `channels` inputs, and the pixels lie `step` inputs apart.
   The weights start with the result's zero point. Then each DEPTHWISE_LANES channels have their biases, their weights
   and their multipliers. */
SPECIALIZED void depthwise_lanes(void *y, const void *x, const uint32_t *weights, int32_t first, int lanes, int size,
                                 int taps, int32_t channels, int ending) {
  const uint32_t *biases = weights + 1 + first * (8 + taps) / 4, *w = biases + DEPTHWISE_LANES;
  const uint32_t *multipliers = w + taps * DEPTHWISE_LANES / 4;
  int32_t sums[DEPTHWISE_LANES];
  UNROLL(8) for (int lane = 0; lane < lanes; lane++) sums[lane] = depthwise_bias(biases, lane, taps, size);
  for (int tap = 0; tap < taps; tap++) {
    UNROLL(8) for (int lane = 0; lane < lanes; lane++)
      sums[lane] += depthwise_weight(w, lane, tap, taps) * input_at(x, tap * channels + first + lane, size);
  }
  UNROLL(8) for (int lane = 0; lane < lanes; lane++) {
    const int32_t multiplier = (int32_t)multipliers[depthwise_multiplier_at(lane)];
    put_result(y, first + lane, requantize(sums[lane], multiplier, MULTIPLIER_BITS, (int32_t)*weights), size, ending);
  }
}

#define DEPTHWISE(name, size, taps, channels, step, ending) \
  OUTLINE void name(void *y, const void *x, const uint32_t *weights, int32_t pixels) { \
    for (; pixels; pixels--, y = (char *)y + channels * size, x = (const char *)x + step * size) { \
      int32_t done = 0; \
      for (; done + DEPTHWISE_LANES <= channels; done += DEPTHWISE_LANES) \
        depthwise_lanes(y, x, weights, done, DEPTHWISE_LANES, size, taps, channels, ending); \
      depthwise_lanes(y, x, weights, done, channels % DEPTHWISE_LANES, size, taps, channels, ending); \
    } \
  }
