/* For Helium, on Cortex-M55 and M85. Elsewhere, plain C twins of its kernels give the same bits. */
#if defined(__GNUC__) && defined(__ARM_FEATURE_MVE) && !defined(__ARM_BIG_ENDIAN)
#define TUNED
#endif

/* Weights lie in the order that the tuned loops read them. */
enum { TILE_PIXELS = 2, TILE_CHANNELS = 4, VECTOR_BYTES = 16, DEPTHWISE_LANES = 8, MULTIPLIER_BITS = 31 };

/* At 8 bits, the depthwise kernel lifts each product by 16256 and sums two lanes in a word. Biases allow for both. */
INLINE int32_t depthwise_bias(const uint32_t *words, int lane, int taps, int size) {
  if (size == 2) return (int32_t)words[lane % 2 * 4 + lane / 2];
  uint32_t odd = words[4 + lane / 2], even = words[lane / 2] - (odd << 16);
  return (int32_t)((lane % 2 ? odd : even) + (uint32_t)taps * 16256);
}
INLINE int8_t depthwise_weight(const uint32_t *words, int lane, int tap, int taps UNUSED) {
  return byte_of(words[2 * tap + lane / 4], lane % 4);
}
INLINE int depthwise_multiplier_at(int lane) { return lane % 2 * 4 + lane / 2; }
